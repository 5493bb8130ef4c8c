"""Our programs against other compilers' for the same networks. The cost model scores both sides."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import SHARED, shared_model
from benchmarks.vendor import vendor_estimate
from pydelegate.compiler import plan_graph
from pydelegate.compiler.passes.row_pairs import ROW_PAIRS
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.latency import estimate
from pydelegate.npu.timing import Estimate, stock_timing
from pydelegate.streams.capture import load_capture
from pydelegate.tools.jobs import capture_jobs, program_jobs
from pydelegate.tools.partition import report_plans
from pydelegate.tools.session import plan_model
from synthetic.nets import Net

ESTIMATES = True

_V1, _V2_INT8 = "mobilenet_v1_1.0_224_quant", "tf2_mobilenet_v2_1.0_224_ptq"
_MOBILEDET, _EFFICIENTDET = "ssdlite_mobiledet_coco_qat_postprocess", "efficientdet_tflite_lite0_int8_v1"
# The network, our model, Rockchip's program, the limit and the goal.
_NETWORKS = (
    ("MobileNetV1", _V1, _V1, 0.92, 0.92),
    ("MobileNetV2 int8", _V2_INT8, "mobilenet_v2", 0.98, 0.98),
    ("MobileDet", _MOBILEDET, _MOBILEDET, 0.67, 0.67),
    ("EfficientDet-Lite0", _EFFICIENTDET, _EFFICIENTDET, 0.64, 0.64),
    ("YOLOv8n", "yolov8n_640_int8", "yolov8n_zoo", 0.58, 0.58),
    ("YOLO11n", "yolo11n_640_int8", "yolo11n_zoo", 0.52, 0.52),
    ("DeiT-tiny", "deit_tiny_int8", "deit_tiny", 0.51, 0.5),
)
_WHISPER_MS = 110  # we have no program of Rockchip's for it
_FLOAT_YOLO_MS = 21  # nor for this


def _ours(model: str | Path, target: KernelDriver, **options: str) -> Estimate:
    path = shared_model(model) if isinstance(model, str) else model
    (plan,) = plan_model(path, {"device": "sim", "target": target, **options})
    return estimate(
        [job for partition in plan.partitions for job in program_jobs(partition.program)], stock_timing(target)
    )


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    if not SHARED.is_dir():
        yield Unmeasured("our programs against Rockchip's and Mesa's")
        return
    for name, model, program, limit, goal in _NETWORKS:
        ours = _ours(model, KernelDriver.RKNPU)
        yield Row(f"{name} on rknpu", ours.ms, "Rockchip", vendor_estimate(program).ms, "ms", limit, goal)

    whisper = _ours("whisper_tiny_encoder_int8", KernelDriver.RKNPU)
    yield Row("Whisper's encoder on rknpu", whisper.ms, "the goal", _WHISPER_MS, "ms", 1.02, 1)

    yolo = _ours("yolov5n_640_fp16", KernelDriver.RKNPU, fp16="1")
    yield Row("YOLOv5n float on rknpu", yolo.ms, "the goal", _FLOAT_YOLO_MS, "ms", 1)

    net = Net(0, "int8")
    stem = setup.saved("stem", net.build(net.conv(net.input((1, 224, 224, 3)), 64, (7, 7), (2, 2), spread=4)))
    rknpu, rocket = (_ours(stem, target, policy="all").cycles for target in (KernelDriver.RKNPU, KernelDriver.ROCKET))
    yield Row("A 7×7 first layer on rknpu: cycles", rknpu, "on rocket", rocket, "", 1)

    ours, vendor = _ours(_V2_INT8, KernelDriver.RKNPU), vendor_estimate("mobilenet_v2")
    name = "MobileNetV2 int8 on rknpu"
    yield Row(f"{name}: tasks", len(ours.tasks), "Rockchip", len(vendor.tasks), "", 1)
    yield Row(f"{name}: cycles", ours.cycles, "Rockchip", vendor.cycles, "", 1)
    yield Row(f"{name}: traffic", ours.traffic_bytes / 1e6, "Rockchip", vendor.traffic_bytes / 1e6, "MB", 1.005, 1)

    ours = _ours("mobilenet_v2_1.0_224_quant", KernelDriver.ROCKET)
    mesa = estimate(
        capture_jobs(load_capture(SHARED / "captures/mesa/mobilenet_v2_1.0_224.npz")), stock_timing(KernelDriver.ROCKET)
    )
    yield Row("MobileNetV2 on rocket", ours.ms, "Mesa", mesa.ms, "ms", 1)
    yield Row("MobileNetV2 on rocket: jobs", len(ours.jobs), "Mesa", len(mesa.jobs), "", 1 / len(mesa.jobs))

    (plan,) = plan_model(setup.models.mobiledet.path, {"device": "sim"})
    target = replace(plan.settings.target, turned_off=frozenset({ROW_PAIRS.name}))
    narrow = plan_graph(plan.graph, replace(plan.settings, target=target))
    with_it, without = (report_plans("", [each]).estimated_ms for each in (plan, narrow))
    yield Row("MobileDet on rocket", with_it, f"without {ROW_PAIRS.name}", without, "ms", 0.99)
