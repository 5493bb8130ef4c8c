"""A model of one node for each kind of node, in each type, at the size of a layer in the middle of a network."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tflite import TensorType

from synthetic.int16 import with_int16_activations
from synthetic.nets import Net

TYPES = ("float32", "int8", "uint8", "int16", "hybrid")
_IMAGE, _TOKENS = (1, 56, 56, 64), (1, 196, 384)
_SQUARES = (4, 196, 64), (4, 64, 196)
_BOXES, _CLASSES = 2000, 90
_TANH = 4

Build = Callable[[Net], Any]  # adds the node, and returns its result or a list of them


def _image(net: Net, shape: tuple[int, ...] = _IMAGE) -> Any:
    return net.input(shape, scale=0.04, zero=-128)


def _plain(name: str, shape: tuple[int, ...] = _IMAGE, *constants: Any, **options: Any) -> Build:
    """Describe a node with one operand, whose result has the operand's type and scale."""

    def build(net: Net) -> Any:
        x = _image(net)
        return net.model.op(name, [x, *map(net.model.integers, constants)], net.same_as(x, shape), **options)

    return build


def _unary(name: str) -> Build:
    return lambda net: net.unary(name, _image(net))


def _binary(name: str, other: tuple[int, ...] = _IMAGE, dtype: str | None = None) -> Build:
    def build(net: Net) -> Any:
        x = _image(net)
        result = net.model.tensor(_IMAGE, dtype) if dtype else net.same_as(x, _IMAGE)
        return net.model.op(name, [x, _image(net, other)], result)

    return build


def _reduction(name: str, axes: tuple[int, ...]) -> Build:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(_IMAGE))
    return _plain(name, shape, axes, KeepDims=True)


def _conversion(name: str) -> Build:
    def build(net: Net) -> Any:
        if name == "QUANTIZE":
            return net.model.op(name, [_image(net)], net.tensor(_IMAGE, dtype="int8"))
        return net.model.op(name, [_image(net)], net.model.tensor(_IMAGE, "float32" if name != "CAST" else "int32"))

    return build


def _arg_max(net: Net) -> Any:
    result = net.model.tensor(_IMAGE[:3], "int32")
    return net.model.op("ARG_MAX", [_image(net), net.model.integers(3)], result, OutputType=TensorType.INT32)


def _top_k(net: Net) -> Any:
    x = _image(net, (1, 200_000))
    return net.model.op(
        "TOPK_V2", [x, net.model.integers(300)], [net.same_as(x, (1, 300)), net.model.tensor((1, 300), "int32")]
    )


def _select(net: Net) -> Any:
    operands = [net.model.input(_IMAGE, "bool"), _image(net), _image(net)]
    return net.model.op("SELECT_V2", operands, net.same_as(operands[1], _IMAGE))


def _lstm(net: Net) -> Any:
    x, states = _image(net, (1, 50, 128)), [net.tensor((1, 128)) for _ in range(2)]
    for state in states:
        state.variable = True
    matrices, biases = [net.constant((128, 128)) for _ in range(8)], [net.constant((128,)) for _ in range(4)]
    operands = [x, *matrices, None, None, None, *biases, None, None, *states]
    return net.model.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, net.tensor(x.shape), FusedActivationFunction=_TANH)


def _detection(net: Net) -> Any:
    anchors = net.model.constant(net.rng.uniform(0.1, 0.9, (_BOXES, 4)).astype(np.float32))
    operands = [_image(net, (1, _BOXES, 4)), _image(net, (1, _BOXES, _CLASSES + 1)), anchors]
    options = {"max_detections": 20, "max_classes_per_detection": 1, "num_classes": _CLASSES}
    limits = {"nms_score_threshold": 0.0, "nms_iou_threshold": 0.6}
    scales = dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 10.0)
    results = [net.model.tensor((), "float32") for _ in range(4)]
    return net.model.op("TFLite_Detection_PostProcess", operands, results, **options, **limits, **scales)


_LAYERS: dict[str, Build] = {
    "CONV_2D 3x3": lambda net: net.conv(_image(net, (1, 28, 28, 64)), 64, spread=4),
    "CONV_2D 1x1": lambda net: net.conv(_image(net, (1, 28, 28, 128)), 128, (1, 1), spread=4),
    "DEPTHWISE_CONV_2D": lambda net: net.conv(_image(net), spread=4),
    "TRANSPOSE_CONV": lambda net: net.transposed(_image(net, (1, 14, 14, 64)), 64, (4, 4), (2, 2)),
    "FULLY_CONNECTED": lambda net: net.dense(_image(net, _TOKENS), 192, spread=0),
    "FULLY_CONNECTED of one row": lambda net: net.dense(_image(net, (1, 1024)), 1000, spread=0),
}
_UNARY = "ABS NEG SQUARE RELU RELU6 HARD_SWISH LOGISTIC TANH GELU ELU EXP LOG SQRT RSQRT SIN COS FLOOR ROUND"
_BINARY = "ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE POW"
_OTHERS: dict[str, Build] = {
    "BATCH_MATMUL": lambda net: net.matmul(*(net.input(shape, zero=0) for shape in _SQUARES)),
    "BATCH_MATMUL with zero points": lambda net: net.matmul(*(net.input(shape, zero=5) for shape in _SQUARES)),
    **{name: _unary(name) for name in _UNARY.split()},
    **{name: _binary(name) for name in _BINARY.split()},
    **{f"{name} by channel": _binary(name, _IMAGE[3:]) for name in _BINARY.split()},
    "LEAKY_RELU": _plain("LEAKY_RELU", Alpha=0.1),
    "PRELU": lambda net: net.prelu(_image(net), _IMAGE[3:]),
    "GREATER": _binary("GREATER", dtype="bool"),
    "SELECT_V2": _select,
    **{name: _conversion(name) for name in ("QUANTIZE", "DEQUANTIZE", "CAST")},
    "SOFTMAX": lambda net: net.softmax(_image(net)),
    "LOG_SOFTMAX": lambda net: net.model.op("LOG_SOFTMAX", [_image(net)], net.tensor(_IMAGE, 1 / 16, 127)),
    "L2_NORMALIZATION": lambda net: net.model.op("L2_NORMALIZATION", [_image(net)], net.tensor(_IMAGE, 1 / 128, 0)),
    **{f"{name} of a map": _reduction(name, (1, 2)) for name in ("MEAN", "SUM", "REDUCE_MAX")},
    **{f"{name} of a row": _reduction(name, (3,)) for name in ("MEAN", "SUM", "REDUCE_MAX")},
    "ARG_MAX": _arg_max,
    "TOPK_V2": _top_k,
    "MAX_POOL_2D": lambda net: net.pool("MAX_POOL_2D", _image(net), (3, 3), same=True),
    "AVERAGE_POOL_2D": lambda net: net.pool("AVERAGE_POOL_2D", _image(net), (3, 3), same=True),
    "RESIZE_BILINEAR": lambda net: net.resize("RESIZE_BILINEAR", _image(net, (1, 28, 28, 64)), (56, 56), False, True),
    "RESIZE_NEAREST_NEIGHBOR": lambda net: net.resize(
        "RESIZE_NEAREST_NEIGHBOR", _image(net, (1, 28, 28, 64)), (56, 56)
    ),
    "TRANSPOSE": lambda net: net.transpose(_image(net), (0, 3, 1, 2)),
    "TRANSPOSE of rows": lambda net: net.transpose(_image(net), (0, 2, 1, 3)),
    "RESHAPE": lambda net: net.reshape(_image(net), (1, 56 * 56, 64)),
    "CONCATENATION": lambda net: net.concat([_image(net), _image(net)]),
    "SPLIT": lambda net: net.split(_image(net), (32, 32)),
    "SLICE": lambda net: net.slice(_image(net), [slice(None)] * 3 + [slice(0, 32)]),
    "STRIDED_SLICE": lambda net: net.slice(_image(net), [slice(None), *[slice(0, None, 2)] * 2, slice(None)]),
    "PAD": lambda net: net.pad(_image(net), [[0, 0], [1, 1], [1, 1], [0, 0]]),
    "MIRROR_PAD": _plain("MIRROR_PAD", (1, 58, 58, 64), [[0, 0], [1, 1], [1, 1], [0, 0]]),
    "TILE": _plain("TILE", (1, 112, 56, 64), [1, 2, 1, 1]),
    "GATHER of rows": _plain("GATHER", _IMAGE, list(range(56))[::-1], Axis=1),
    "GATHER of channels": _plain("GATHER", _IMAGE, list(range(64))[::-1], Axis=3),
    "DEPTH_TO_SPACE": _plain("DEPTH_TO_SPACE", (1, 112, 112, 16), BlockSize=2),
    "SPACE_TO_DEPTH": _plain("SPACE_TO_DEPTH", (1, 28, 28, 256), BlockSize=2),
    "SPACE_TO_BATCH_ND": _plain("SPACE_TO_BATCH_ND", (4, 28, 28, 64), [2, 2], [[0, 0], [0, 0]]),
    "REVERSE_V2": _plain("REVERSE_V2", _IMAGE, [1]),
    "TFLite_Detection_PostProcess": _detection,
}
_FLOAT_ONLY: dict[str, Build] = {"UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm}  # the integer kernels need a calibration


def one_node_model(kind: str, dtype: str) -> bytes:
    net = Net(0, dtype if dtype in ("int8", "uint8") else "float32")
    results = (_LAYERS | _OTHERS | _FLOAT_ONLY)[kind](net)
    if dtype == "int16":
        with_int16_activations(net, limit=7)  # scales that are powers of two would get a quicker kernel
    elif dtype == "hybrid":
        _quantise_weights(net.model.operations[0])
    return bytes(net.build(*(results if isinstance(results, list) else [results])))


def _quantise_weights(node: Any) -> None:
    """Give the weights a scale for each output channel, as converters do."""
    weights = node.inputs[1]
    weights.axis = 3 if node.name == "DEPTHWISE_CONV_2D" else 0
    scale = np.abs(weights.data).max() / 127
    weights.dtype, weights.scale = "int8", np.full(weights.shape[weights.axis], scale)
    weights.data = np.rint(weights.data / scale).astype(np.int8)


def kinds_and_types() -> Iterator[tuple[str, str]]:
    """List every pair. TFLite has no kernel for some of them."""
    yield from ((kind, dtype) for kind in _LAYERS for dtype in TYPES)
    yield from ((kind, dtype) for kind in _OTHERS for dtype in TYPES if dtype != "hybrid")
    yield from ((kind, "float32") for kind in _FLOAT_ONLY)
