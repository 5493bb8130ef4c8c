"""The models that are timed: two that are bundled, some from ../shared, and generated ones."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from synthetic.nets import RELU6, Net

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"

# Expansion, channels, blocks and the first block's stride, from the MobileNetV2 paper's table 2.
_V2_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


class Model(NamedTuple):
    name: str
    path: Path


class Models(NamedTuple):
    v1: Model
    v2: Model
    mobiledet: Model
    v2_int8: Model
    efficientdet: Model | None


def find_models(save: Callable[[str, bytes], Path]) -> Models:
    """Without ../shared, MobileNetV2's layers with random weights stand in for it."""
    v1 = Model("MobileNetV1", ROOT / "models" / "mobilenet_v1_1.0_224_quant.tflite")
    mobiledet = Model("MobileDet", ROOT / "models" / "ssdlite_mobiledet_coco_qat_postprocess.tflite")
    if not SHARED.is_dir():
        v2, v2_int8 = (Model(f"Generated V2 {dtype}", save(dtype, mobilenet_v2(dtype))) for dtype in ("uint8", "int8"))
        return Models(v1, v2, mobiledet, v2_int8, None)
    corpus = SHARED / "corpus" / "models"
    return Models(
        v1,
        Model("MobileNetV2", corpus / "mobilenet_v2_1.0_224_quant.tflite"),
        mobiledet,
        Model("MobileNetV2 int8", corpus / "tf2_mobilenet_v2_1.0_224_ptq.tflite"),
        Model("EfficientDet-Lite0", corpus / "efficientdet_tflite_lite0_int8_v1.tflite"),
    )


def shared_model(name: str) -> Path:
    (path,) = SHARED.glob(f"corpus/*/{name}.tflite")
    return path


def mobilenet_v2(dtype: str) -> bytes:
    net = Net(seed=0, dtype=dtype)
    clamped = {"activation": RELU6, "zero": -128, "scale": 6 / 255, "spread": 4}
    x = net.conv(net.input((1, 224, 224, 3), zero=0), 32, stride=(2, 2), **clamped)
    for expansion, channels, blocks, first_stride in _V2_STAGES:
        for stride in [first_stride, *[1] * (blocks - 1)]:
            wide = net.conv(x, expansion * x.shape[3], (1, 1), **clamped) if expansion > 1 else x
            narrow = net.conv(net.conv(wide, stride=(stride, stride), **clamped), channels, (1, 1), zero=0, spread=4)
            x = net.binary("ADD", x, narrow, zero=0) if narrow.shape == x.shape else narrow
    pooled = net.pool("AVERAGE_POOL_2D", net.conv(x, 1280, (1, 1), **clamped), (7, 7))
    return net.build(net.conv(pooled, 1001, (1, 1), zero=0, spread=4))


def chain(layers: int) -> bytes:
    net = Net(seed=0, dtype="uint8")
    x = net.input((1, 28, 28, 64))
    for _ in range(layers):
        x = net.conv(x, kernels=64)
    return net.build(x)


def cut_chain(partitions: int) -> bytes:
    """Small convolutions, each followed by a node that the NPU has no way to run."""
    net = Net(seed=0, dtype="int8")
    x = net.input((1, 8, 8, 16))
    for _ in range(partitions):
        x = net.conv(x, kernels=16, spread=4)
        x = net.model.op("LOG_SOFTMAX", [x], net.tensor(x.shape, 1 / 16, 127))
    return net.build(x)
