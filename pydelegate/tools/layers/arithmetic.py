"""TFLite's operations on real numbers, in NumPy. Nothing here comes from the compiler, whose results it judges."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.graph import Activation, Operation, Tensor

Array = NDArray[Any]
Formula = Callable[[Operation, Sequence[Any]], Array]  # the operands are in TFLite's order

_RANGES = {Activation.RELU: (0, math.inf), Activation.RELU6: (0, 6), Activation.RELU_N1_TO_1: (-1, 1)}


def centred(tensor: Tensor, values: Array, dtype: type) -> Array:
    """Subtract the tensor's zero point from its stored values."""
    return np.asarray(values.astype(dtype) - _along_axis(tensor, tensor.zero_points, dtype))


def real(tensor: Tensor, values: Array, dtype: type) -> Array:
    """Dequantise a tensor's values. Integers without a scale, such as axes, stay as they are."""
    if values.dtype.kind == "f":
        return values.astype(dtype, copy=False)
    if blocks := tensor.block_scales:
        return np.asarray(values * blocks.for_each_value(), dtype)
    if not tensor.scales.size:
        return values
    return np.asarray(centred(tensor, values, dtype) * _along_axis(tensor, tensor.scales, dtype))


def stored(tensor: Tensor, values: Array) -> Array:
    """Round real values to the nearest that the tensor can hold."""
    if tensor.dtype == "float32":
        return values.astype(np.float32)
    limits = np.iinfo(tensor.dtype)
    steps = np.rint(values / tensor.scales[0]) + tensor.zero_points[0]
    return np.asarray(np.clip(steps, limits.min, limits.max), tensor.dtype)


def activated(op: Operation, values: Array) -> Array:
    return np.clip(values, *_RANGES[op.activation]) if op.activation in _RANGES else values


def _along_axis(tensor: Tensor, numbers: Array, dtype: type) -> Array:
    trailing = len(tensor.shape) - 1 - tensor.quantized_axis if numbers.size > 1 else -1
    return numbers.astype(dtype).reshape((-1,) * (numbers.size > 1) + (1,) * trailing)


def _windows(op: Operation, x: Array, kernel: Sequence[int]) -> dict[tuple[int, int], Array]:
    """For each tap of the kernel, gather the input pixel that it meets at each pixel of the result."""
    outputs, stride, dilation = op.output.shape[1:3], op.stride, op.dilation
    spans = [(count - 1) * step + 1 for count, step in zip(outputs, stride, strict=True)]
    lacking = [max(spans[a] + (kernel[a] - 1) * dilation[a] - x.shape[1 + a], 0) for a in (0, 1)]
    x = np.pad(x, [(0, 0), *((count // 2, count - count // 2) for count in lacking), (0, 0)])
    return {
        (row, column): x[:, row * dilation[0] :, column * dilation[1] :][
            :, : spans[0] : stride[0], : spans[1] : stride[1]
        ]
        for row, column in np.ndindex(*kernel)
    }


def _convolution(op: Operation, x: Array, weights: Array) -> Array:
    depth = weights.shape[-1]
    groups = x.shape[-1] // depth
    total = np.zeros((groups, math.prod(op.output.shape[:3]), len(weights) // groups), x.dtype)
    for (row, column), pixels in _windows(op, x, weights.shape[1:3]).items():
        matrices = np.ascontiguousarray(weights[:, row, column].reshape(groups, -1, depth).transpose(0, 2, 1))
        total += np.ascontiguousarray(pixels.reshape(-1, groups, depth).transpose(1, 0, 2)) @ matrices
    return total.transpose(1, 0, 2).reshape(op.output.shape)


def _depthwise(op: Operation, x: Array, weights: Array) -> Array:
    total, repeats = np.zeros(op.output.shape, x.dtype), weights.shape[-1] // x.shape[-1]
    for (row, column), pixels in _windows(op, np.repeat(x, repeats, -1), weights.shape[1:3]).items():
        total += pixels * weights[0, row, column]
    return total


def _transposed(op: Operation, x: Array, weights: Array) -> Array:
    (batch, *sizes, kernels), stride, leads, spans = op.output.shape, op.stride, [], []
    for size, inputs, kernel, step in zip(sizes, x.shape[1:3], weights.shape[1:3], stride, strict=True):
        forward = -(-size // step) if op.attributes["same_padding"] else (size + step - kernel) // step
        leads.append(max((forward - 1) * step + kernel - size, 0) // 2)
        spans.append(max(inputs * step + kernel, leads[-1] + size))
    total = np.zeros((batch, *spans, kernels), x.dtype)
    for row, column in np.ndindex(*weights.shape[1:3]):
        total[:, row :: stride[0], column :: stride[1]][:, : x.shape[1], : x.shape[2]] += x @ weights[:, row, column].T
    return total[:, leads[0] :, leads[1] :][:, : sizes[0], : sizes[1]]


def _matrix_product(op: Operation, first: Array, second: Array) -> Array:
    first = first.swapaxes(-1, -2) if op.attributes["adj_x"] else first
    return np.asarray(first @ (second.swapaxes(-1, -2) if op.attributes["adj_y"] else second))


# Without the bias, so each is linear in its input and in its weights.
PRODUCTS: dict[str, Callable[[Operation, Array, Array], Array]] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": lambda op, x, weights: (x.reshape(-1, weights.shape[-1]) @ weights.T).reshape(op.output.shape),
    "BATCH_MATMUL": _matrix_product,
}


def parts(op: Operation, operands: Sequence[Any]) -> tuple[Any, Any, Any]:
    """Return the input, the weights, and the bias or None, of one of the PRODUCTS."""
    first, weights, third, fourth, *_ = *operands, None, None
    return (third, weights, fourth) if op.op == "TRANSPOSE_CONV" else (first, weights, third)


def _weighted(op: Operation, operands: Sequence[Any]) -> Array:
    x, weights, bias = parts(op, operands)
    sums = PRODUCTS[op.op](op, x, weights)
    return sums if bias is None else sums + bias.ravel()


def _average(op: Operation, operands: Sequence[Any]) -> Array:
    totals, counts = (
        sum(_windows(op, x, op.window).values()) for x in (operands[0], np.ones_like(operands[0][..., :1]))
    )
    return np.asarray(totals / counts)


def _reduction(reduce: Callable[..., Any]) -> Formula:
    def function(op: Operation, operands: Sequence[Any]) -> Array:
        x, axes = operands
        return np.reshape(reduce(x, tuple({int(axis) % x.ndim for axis in axes.flat})), op.output.shape)

    return function


def _batch_to_space(op: Operation, operands: Sequence[Any]) -> Array:
    x, blocks, crops = operands
    if x.ndim == 3:
        x, blocks, crops = x[:, :, None], (*blocks, 1), (*crops, (0, 0))
    _, height, width, channels = x.shape
    spread = x.reshape(*blocks, -1, height, width, channels).transpose(2, 3, 0, 4, 1, 5)
    image = spread.reshape(-1, height * blocks[0], width * blocks[1], channels)
    rows, columns = (slice(start, size - end) for size, (start, end) in zip(image.shape[1:3], crops, strict=True))
    return np.reshape(image[:, rows, columns], op.output.shape)


def exponentials(op: Operation, x: Array) -> Array:
    """Compute a softmax's numerators, of which the largest in each row is 1."""
    return np.asarray(np.exp((x - x.max(axis=-1, keepdims=True)) * op.attributes["beta"]))


def _softmax(op: Operation, operands: Sequence[Any]) -> Array:
    numerators = exponentials(op, operands[0])
    return np.asarray(numerators / numerators.sum(axis=-1, keepdims=True))


def _each(function: Callable[..., Any]) -> Formula:
    return lambda op, operands: np.asarray(function(*operands))


# Each result is a sum of the first operand's values, with no negative weight.
BLENDS: dict[str, Formula] = {
    **dict.fromkeys(
        ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE"),
        lambda op, operands: np.reshape(operands[0], op.output.shape),
    ),
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "AVERAGE_POOL_2D": _average,
    "MEAN": _reduction(np.mean),
    "SUM": _reduction(np.sum),
}
# Without the fused activation.
FUNCTIONS: dict[str, Formula] = {
    **dict.fromkeys(PRODUCTS, _weighted),
    **BLENDS,
    "SOFTMAX": _softmax,
    "L2_NORMALIZATION": _each(lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-6)),
    "ADD_N": _each(lambda *terms: sum(terms)),
    "ADD": _each(np.add),
    "SUB": _each(np.subtract),
    "MUL": _each(np.multiply),
    "DIV": _each(np.divide),
    "POW": _each(np.power),
    "NEG": _each(np.negative),
    "EXP": _each(np.exp),
    "SQRT": _each(np.sqrt),
    "SQUARE": _each(np.square),
    "RSQRT": _each(lambda x: x**-0.5),
    "LOGISTIC": _each(lambda x: 1 / (1 + np.exp(-x))),
    "SQUARED_DIFFERENCE": _each(lambda a, b: np.square(a - b)),
}


def _gelu(op: Operation, operands: Sequence[Any]) -> Array:
    (x,) = operands
    if op.attributes.get("approximate"):
        return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)
    return np.asarray(x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2)


# What may follow a convolution inside its task, as a table. Each result depends on one value of each operand.
POINTWISE: dict[str, Formula] = {
    **{name: FUNCTIONS[name] for name in ("MUL", "EXP", "SQRT", "SQUARE", "RSQRT", "LOGISTIC")},
    "GELU": _gelu,
    "ABS": _each(np.abs),
    "TANH": _each(np.tanh),
    "ELU": _each(lambda x: np.where(x < 0, np.expm1(x), x)),
    "HARD_SWISH": _each(lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "LEAKY_RELU": lambda op, operands: np.where(operands[0] < 0, operands[0] * op.attributes["alpha"], operands[0]),
}
