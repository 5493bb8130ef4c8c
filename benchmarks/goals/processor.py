"""The model of a Cortex-A76 against published times. docs/internals/cost.md gives their sources."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import SHARED, shared_model
from pydelegate.compiler.plan.processor import nodes_ms
from pydelegate.compiler.target import Target
from pydelegate.graph import Operation
from pydelegate.npu.commands import KernelDriver
from pydelegate.tools.session import plan_model

ESTIMATES = True

_NEAR = (0.8, 1.2)
_QUICKER = (0.35, 1.2)  # the model keeps to the quicker of the published figures
_V1, _V2 = "mobilenet_v1_1.0_224_quant", "mobilenet_v2_1.0_224_quant"
_PHONE = 2.84 / 2.3  # Paddle Lite's core runs at 2.84 GHz, and sbc-bench measures 2.3 on an RK3588
# What it is, a model with its layers, the weights' type, whose time, and the time.
_PUBLISHED = (
    ("MobileNetV1 float32: fitted", _V1, "float32", "Paddle Lite", 29.22 * _PHONE),
    ("MobileNetV2 float32: fitted", _V2, "float32", "Paddle Lite", 23.17 * _PHONE),
    ("MobileNetV1 int8: fitted", _V1, "int8", "Paddle Lite", 14.81 * _PHONE),
    ("MobileNetV2 int8: fitted", _V2, "int8", "Paddle Lite", 14.06 * _PHONE),
    ("MobileNetV1 uint8: fitted", _V1, "uint8", "TFLite", 48),
    ("MobileDet uint8: fitted", "ssdlite_mobiledet_coco_qat_postprocess", "uint8", "TFLite", 183),
    ("EfficientDet-Lite0 int8: not fitted", "efficientdet_tflite_lite0_int8_v1", "int8", "TFLite", 135),
    ("MoveNet Lightning int8: not fitted", "movenet_single_pose_lightning_ptq", "int8", "TFLite", 42),
)


def _with_weights(op: Operation, dtype: str) -> Operation:
    return replace(op, inputs=(op.input(0), replace(op.input(1), dtype=dtype), *op.inputs[2:])) if op.macs else op


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    if not SHARED.is_dir():
        yield Unmeasured("the model of the CPU")
        return
    for what, name, dtype, source, ms in _PUBLISHED:
        graph = plan_model(shared_model(name), {"device": "sim"})[0].graph
        ours = nodes_ms((_with_weights(op, dtype) for op in graph.operations), Target.of(KernelDriver.ROCKET))
        yield Row(what, ours, source, ms, "ms", _QUICKER if what.endswith("not fitted") else _NEAR, goal=_NEAR)
