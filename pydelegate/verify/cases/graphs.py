"""The graphs that the test cases are made of. Each adds its nodes to a builder, and returns its output."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pydelegate.compiler.ir.values import Shape
from pydelegate.graph import DETECTION_POST_PROCESS, Activation, Tensor
from pydelegate.verify.cases.builder import IMAGE, SCALE, ZERO, GraphBuilder, scale_of, window

Build = Callable[[GraphBuilder], Tensor]


def convolution(shape: Shape = IMAGE, kernels: int = 32, size: int = 3, **options: Any) -> Build:
    return lambda b: b.convolve(b.value(shape), kernels, size, **options)


def depthwise(shape: Shape = IMAGE, multiplier: int = 1, **options: Any) -> Build:
    return convolution(shape, shape[3] * multiplier, depthwise=True, **options)


def transposed(stride: int, size: int) -> Build:
    def build(b: GraphBuilder) -> Tensor:
        x, shape = b.value(), (1, 10 * stride, 10 * stride, 16)
        weights, bias, scale = b.parameters(x, (16, size, size, 32))
        return b.node(
            "TRANSPOSE_CONV", [b.integers(shape), weights, x, bias], b.value(shape, scale / stride), **window(stride)
        )

    return build


def unary(
    op: str,
    output: Shape = IMAGE,
    *parameters: Any,
    source: Shape = IMAGE,
    source_scale: float = SCALE,
    scale: float = SCALE,
    zero: int = ZERO,
    **attributes: Any,
) -> Build:
    """Apply an operation to one tensor and some lists of integers."""
    return lambda b: b.node(
        op, [b.value(source, source_scale), *map(b.integers, parameters)], b.value(output, scale, zero), **attributes
    )


def binary(
    op: str, other: Shape = IMAGE, scale: float = 0.06, constant: bool = False, other_scale: float = 0.03
) -> Build:
    def build(b: GraphBuilder) -> Tensor:
        return b.node(
            op, [b.value(), b.constant(other) if constant else b.value(other, other_scale)], b.value(scale=scale)
        )

    return build


def pool(op: str, size: int, stride: int, width: int = 10) -> Build:
    shape = (1, math.ceil(10 / stride), math.ceil(width / stride), 32)
    return unary(op, shape, source=(1, 10, width, 32), filter_height=size, filter_width=size, **window(stride))


def concatenation(axis: int, *sizes: int) -> Build:
    def shape(size: int) -> Shape:
        return (*IMAGE[:axis], size, *IMAGE[axis + 1 :])

    return lambda b: b.node("CONCATENATION", [b.value(shape(n)) for n in sizes], b.value(shape(sum(sizes))), axis=axis)


def inside(op: str, output: Shape, *parameters: Any, source: Shape) -> Build:
    """Put an operation between two convolutions, since at a partition's edge the host would do its work."""

    def build(b: GraphBuilder) -> Tensor:
        x = b.convolve(b.value((1, *source[:-1], 16)), source[-1], 1)
        return b.convolve(b.node(op, [x, *map(b.integers, parameters)], b.value((1, *output), scale_of(x))), 16, 1)

    return build


def _number(b: GraphBuilder, value: float) -> Tensor:
    return b.tensor((), "float32", data=np.array(value, np.float32))


def _positive(b: GraphBuilder) -> Tensor:
    return b.node("ADD", [b.node("ABS", [b.value()], b.value()), _number(b, 1.25)], b.value())


def of_positive(op: str, numerator: bool = False) -> Build:
    return lambda b: b.node(op, [b.value(), _positive(b)] if numerator else [_positive(b)], b.value())


def power(exponent: float) -> Build:
    return lambda b: b.node("POW", [_positive(b), _number(b, exponent)], b.value())


def saturating_sums(b: GraphBuilder) -> Tensor:
    def value() -> Tensor:
        return b.value(scale=2**-14, zero=0)

    return b.node("SUB", [b.node("ADD", [value(), value()], value()), value()], value())


def sum_of_three(b: GraphBuilder) -> Tensor:
    return b.node("ADD_N", [b.value(), b.value(), b.value()], b.value())


def to_float16_and_back(b: GraphBuilder) -> Tensor:
    real = b.node("DEQUANTIZE", [b.node("RELU", [b.value()], b.value())], b.tensor(IMAGE, "float32"))
    stored = b.node("QUANTIZE", [b.node("SQUARE", [real], b.tensor(IMAGE, "float32"))], b.value(scale=0.1, zero=-128))
    return b.node("RELU", [stored], b.value(scale=0.1, zero=-128))


def sum_of_channels(b: GraphBuilder) -> Tensor:
    """Add the sum of the channels to its input, since a sum alone fills only one lane of eight."""
    x = b.value()
    return b.node(
        "ADD", [x, b.node("SUM", [x, b.integers([3])], b.value((*x.shape[:3], 1)), keep_dims=True)], b.value()
    )


def prelu(b: GraphBuilder) -> Tensor:
    return b.node("PRELU", [b.value(), b.constant((1, 1, 32), 0.005)], b.value())


def grouped_convolution(b: GraphBuilder) -> Tensor:
    weights, bias, scale = b.parameters(x := b.value(), (32, 3, 3, 4))
    attributes = {"dilation_h_factor": 1, "dilation_w_factor": 1, **window(1)}
    return b.node("CONV_2D", [x, weights, bias], b.value(scale=scale), **attributes)


def fully_connected(*shape: int) -> Build:
    def build(b: GraphBuilder) -> Tensor:
        x = b.value(shape)
        weights, bias, scale = b.parameters(x, (40, x.size))
        return b.node("FULLY_CONNECTED", [x, weights, bias], b.value((1, 40), scale))

    return build


def matrix_product(first: Shape, second: Shape, adj_y: bool) -> Build:
    def build(b: GraphBuilder) -> Tensor:
        result = b.value((*first[:-1], second[-2 if adj_y else -1]), 0.2 * math.sqrt(first[-1]))
        return b.node("BATCH_MATMUL", [b.value(first), b.value(second, zero=11)], result, adj_x=False, adj_y=adj_y)

    return build


def attention(heads: int, tokens: int, with_bias: bool = False) -> Build:
    """Build attention whose result is so coarse that TFLite's own roundings stay within two steps of it."""

    def build(b: GraphBuilder) -> Tensor:
        queries, keys, values = (b.value((heads, tokens, 24), 0.01) for _ in range(3))
        square = (heads, tokens, tokens)
        scores = b.node("BATCH_MATMUL", [queries, keys], b.value(square, 0.09), adj_x=False, adj_y=True)
        if with_bias:
            scores = b.node("ADD", [scores, b.constant(square, 0.01)], b.value(square, 0.09))
        weights = b.node("SOFTMAX", [scores], b.value(square, 1 / 256, -128), beta=1.0)
        return b.node("BATCH_MATMUL", [weights, values], b.value(values.shape), adj_x=False, adj_y=False)

    return build


def attention_and_two_functions(b: GraphBuilder) -> Tensor:
    x = attention(2, 40, with_bias=True)(b)
    first = b.node("HARD_SWISH", [x], b.value(x.shape, 0.03, -100))
    second = b.node("HARD_SWISH", [first], b.value(x.shape, 0.03, -100))
    return b.node("ADD", [first, second], b.value(x.shape, 0.06))


def layer_norm(b: GraphBuilder) -> Tensor:
    x, rows, axis = b.value((1, 20, 44)), (1, 20, 1), b.integers([2])
    mean = b.node("MEAN", [x, axis], b.value(rows, 0.01), keep_dims=True)
    centred = b.node("SUB", [x, mean], b.value(x.shape, 0.05))
    variance = b.node(
        "MEAN",
        [b.node("MUL", [centred, centred], b.value(x.shape, 0.16, -128)), axis],
        b.value(rows, 0.06, -128),
        keep_dims=True,
    )
    if b.dtype == "float32":
        variance = b.node("ADD", [variance, _number(b, 1e-5)], b.value(rows))
    return b.node("MUL", [centred, b.node("RSQRT", [variance], b.value(rows, 0.002, -128))], b.value(x.shape, 0.03))


def resize(op: str, side: int, **attributes: Any) -> Build:
    return unary(op, (1, side, side, 32), [side, side], **attributes)


def scales_far_apart(b: GraphBuilder) -> Tensor:
    """Convolve with one kernel whose scale is 2000 times the others'."""
    x = b.value((1, 6, 6, 64))
    weights, bias, scale = b.parameters(x, (32, 3, 3, 64), spread=2)
    weights.scales[0] *= 2000
    bias.scales[0] *= 2000
    return b.node("CONV_2D", [x, weights, bias], b.value((1, 6, 6, 32), scale), **window(1))


def concatenation_in_place(b: GraphBuilder) -> Tensor:
    x = b.value()
    parts = [b.convolve(x, kernels, 1) for kernels in (32, 16)]
    whole = b.node("CONCATENATION", parts, b.value((1, 10, 10, 48), float(parts[0].scales[0])), axis=3)
    return b.convolve(whole, 16, 1)


def bands_of_rows(b: GraphBuilder) -> Tensor:
    """Build layers that are just large enough to repay several cores, each of which loads the table."""
    x = b.value((1, 96, 96, 16))
    return b.convolve(b.node("TANH", [x], b.value(x.shape, 1 / 128, 0)), 16, 5, depthwise=True)


def layers_with_a_barrier(b: GraphBuilder) -> Tensor:
    """Build two layers, so that in the second each core reads what all have written."""
    return b.convolve(b.convolve(b.value((1, 2, 2, 384)), 384), 384)


def convolution_and_add(shape: Shape = IMAGE, size: int = 1) -> Build:
    def build(b: GraphBuilder) -> Tensor:
        y = b.convolve(b.value(shape), shape[3], size)
        return b.node("ADD", [y, b.value(shape, scale_of(y))], b.value(shape, 1.6 * scale_of(y)))

    return build


def batch_norm(b: GraphBuilder) -> Tensor:
    product = b.node("MUL", [b.value(), b.constant(IMAGE[3:], 0.01)], b.value())
    total = b.node(
        "ADD",
        [product, b.constant(IMAGE[3:], SCALE / 4)],
        b.value(zero=-100),
        fused_activation_function=Activation.RELU,
    )
    return b.node("MAX_POOL_2D", [total], b.value(zero=-100), filter_height=2, filter_width=2, **window(1))


def convolution_and_hard_swish(b: GraphBuilder) -> Tensor:
    y = b.convolve(b.value(scale=0.01), 32, 1)
    return b.node("HARD_SWISH", [y], b.value(scale=1.3 * scale_of(y)))


def silu(b: GraphBuilder) -> Tensor:
    x = b.value()
    return b.node("MUL", [x, b.node("LOGISTIC", [x], b.value(scale=1 / 256, zero=-128))], b.value())


def convolution_and_silu(b: GraphBuilder) -> Tensor:
    y = b.convolve(b.value(), 32, 1)
    return b.node("MUL", [y, b.node("LOGISTIC", [y], b.value())], b.value())


def pad_and_convolution(b: GraphBuilder) -> Tensor:
    padded = b.node("PAD", [b.value(), b.integers([[0, 0], [1, 0], [0, 1], [0, 0]])], b.value((1, 11, 11, 32)))
    return b.convolve(padded, stride=2, same_padding=False)


def pad_and_pool(op: str, zero: int) -> Build:
    def build(b: GraphBuilder) -> Tensor:
        amounts = b.integers([[0, 0], [1, 1], [1, 1], [0, 0]])
        padded = b.node("PAD", [b.value(zero=zero), amounts], b.value((1, 12, 12, 32), zero=zero))
        return b.node(
            op, [padded], b.value((1, 5, 5, 32), zero=zero), filter_height=3, filter_width=3, **window(2, False)
        )

    return build


def siblings(b: GraphBuilder) -> Tensor:
    x = b.value((1, 20, 20, 128))
    first, second = (b.convolve(x, 16, 1, spread=2) for _ in range(2))
    return b.node("SUB", [first, second], b.value(first.shape, 1.6 * scale_of(first)))


def convolution_and_relu(b: GraphBuilder) -> Tensor:
    return b.node("RELU", [b.convolve(b.value(), 32, 1)], b.value())


def residual_hard_swish(b: GraphBuilder) -> Tensor:
    y = convolution_and_hard_swish(b)
    return b.node("ADD", [y, b.value(scale=scale_of(y))], b.value(scale=1.6 * scale_of(y)))


def two_layers_with_one_table(b: GraphBuilder) -> Tensor:
    x = b.node("HARD_SWISH", [b.value(scale=0.05, zero=0)], b.value(scale=0.026, zero=-113))
    y = b.convolve(x, 32, 1)
    return b.node("HARD_SWISH", [y], b.value(scale=scale_of(y)))


def expected_values(b: GraphBuilder) -> Tensor:
    """Build the softmax and the weighted sum with which a YOLO's head begins."""
    shape = (1, 4, 100, 16)
    return b.convolve(b.node("SOFTMAX", [b.value(shape)], b.value(shape, 1 / 256, -128), beta=2.0), 1, 1)


def detection(b: GraphBuilder) -> Tensor:
    """Build TFLite's detection post-processing, and return its boxes."""
    anchors, classes, most = 60, 20, 10
    places = b.tensor((anchors, 4), "uint8", 1 / 256, -128, data=b.constant((anchors, 4)).data)
    operands = [b.value((1, anchors, 4)), b.value((1, anchors, classes), 1 / 256, -128), places]
    results = [b.tensor(shape, "float32") for shape in ((1, most, 4), (1, most), (1, most), (1,))]
    options = {"max_detections": most, "max_classes_per_detection": 1, "num_classes": classes}
    limits = {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5}
    scales = dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 5.0)
    return b.node(DETECTION_POST_PROCESS, operands, *results, **options, **limits, **scales)
