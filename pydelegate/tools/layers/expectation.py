"""What a layer must give, and how large a step is for each of its values.

Half precision's error follows the terms that a value is made of, however much of them cancels or is clamped away. So a
float's step is 1/1024 of its terms' size, or what rounding the operands to half precision does to it, if that is more.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pydelegate.graph import Operation, Tensor
from pydelegate.tensor_error import HALF_STEP
from pydelegate.tools.layers.arithmetic import (
    BLENDS,
    FUNCTIONS,
    POINTWISE,
    PRODUCTS,
    Array,
    activated,
    parts,
    real,
    stored,
)

TensorReader = Callable[[Tensor], Array]  # gives the reference's values

IN_HALF_PRECISION = ("float32", "int16")
_SMALLEST_NORMAL = 2.0**-14  # below it, half precision's last place stays the same
_LARGEST = float(np.finfo(np.float16).max)
# A table resolves a fixed share of its function's range, however small the result.
_LEAST_SIZES = {"LOGISTIC": 1 / 8, "TANH": 1 / 4, "ELU": 1 / 4}
_ROOTS = ("SQRT", "RSQRT", "POW")  # Newton's step takes one as a difference of larger terms
_CLAMPED_TO_ONE = 2.0**-12  # the clamp adds 1 and takes it off again, in float32
_AS_LARGE_AS_THE_INPUT = ("GELU", "HARD_SWISH")  # they multiply it by a gate of 0 to 1


class Expectation(NamedTuple):
    values: Array
    steps: Array | None  # None where each is 1


def expect(operations: Sequence[Operation], result: Tensor, read: TensorReader, exact: bool) -> Expectation:
    """Work out one result of nodes that run as one, and its steps. With `exact`, arithmetic replaces TFLite's."""
    has_floats = any(
        tensor and tensor.dtype in IN_HALF_PRECISION for op in operations for tensor in (*op.inputs, *op.outputs)
    )
    if not (exact or has_floats):
        return Expectation(read(result), None)
    dtype = np.float64 if exact else np.float32
    with np.errstate(all="ignore"):
        chain = _Chain(operations, _as_reals(operations, read, dtype))
        values = stored(result, chain.value(result)) if exact else read(result)
        if not has_floats:
            return Expectation(values, None)
        halved = _Chain(operations, lambda tensor: _in_half_precision(tensor, chain.given(tensor)))
        rounding = _finite(np.abs(halved.value(result) - chain.value(result)))
        steps = np.maximum(np.clip(_finite(chain.size(result)), _SMALLEST_NORMAL, _LARGEST) * HALF_STEP, rounding)
    return Expectation(values, steps if result.dtype == "float32" else np.maximum(steps / result.scales[0], 1))


def _as_reals(operations: Sequence[Operation], read: TensorReader, dtype: type) -> TensorReader:
    """Return a reader of real values. TFLite counts an integer bias in units of the sums, whatever its own scale."""
    biases = {}
    for source, weights, bias in (parts(op, op.inputs) for op in operations if op.op in PRODUCTS):
        if bias and bias.dtype in ("int32", "int64") and source.scales.size and weights.scales.size:
            units = source.scales[0] * weights.scales
            biases[bias] = replace(bias, scales=units, zero_points=np.zeros(1, int), quantized_axis=0)
    return lambda tensor: real(biases.get(tensor, tensor), read(tensor), dtype)


class _Chain:
    """Computes fused nodes from their inputs. The result of a node that has no formula here is taken as given."""

    def __init__(self, operations: Sequence[Operation], given: TensorReader) -> None:
        self._producers = {tensor: op for op in operations for tensor in op.outputs}
        self.given = given
        self._values: dict[Tensor, Array] = {}
        self._sizes: dict[Tensor, Array] = {}

    def value(self, tensor: Tensor) -> Array:
        if tensor not in self._values:
            op = self._producers.get(tensor)
            # A function that is fused with a layer gets that layer's exact result, and not TFLite's.
            is_fused = op is not None and op.inputs[0] in self._producers
            if op and (formula := FUNCTIONS.get(op.op) or (POINTWISE.get(op.op) if is_fused else None)):
                self._values[tensor] = activated(op, formula(op, self._operands(op)))
            else:
                self._values[tensor] = self.given(tensor)
        return self._values[tensor]

    def size(self, tensor: Tensor) -> Array:
        """Return the size of the terms behind each of a tensor's values."""
        if tensor not in self._sizes:
            op, own = self._producers.get(tensor), _finite(np.abs(self.value(tensor)))
            if op and "RELU_N1_TO_1" in (op.op, op.activation.name):
                own = np.maximum(own, _CLAMPED_TO_ONE)
            self._sizes[tensor] = np.maximum(own, self._terms(op, own)) if op else own
        return self._sizes[tensor]

    def _operands(self, op: Operation) -> list[Array | None]:
        return [self.value(tensor) if tensor else None for tensor in op.inputs]

    def _terms(self, op: Operation, own: Array) -> Array | float:
        if op.op in PRODUCTS:
            # The terms' roundings are independent, and their plain sum would let a gain of 2% pass in a deep layer.
            squares = [np.square(self.size(tensor)) if tensor else None for tensor in op.inputs]
            return np.asarray(own + np.sqrt(FUNCTIONS[op.op](op, squares)))
        if op.op in BLENDS:
            return BLENDS[op.op](op, [self.size(op.input(0)), *self._operands(op)[1:]])
        if op.op in ("ADD", "SUB", "MUL"):
            first, second = self.size(op.input(0)), self.size(op.input(1))
            return np.asarray(first * second if op.op == "MUL" else first + second)
        if op.op == "ADD_N":
            return sum(self.size(tensor) for tensor in op.inputs if tensor)
        if op.op == "SQUARED_DIFFERENCE":
            return np.asarray(2 * np.sqrt(own) * (self.size(op.input(0)) + self.size(op.input(1))))
        if op.op == "DIV":
            divisor = np.abs(self.value(op.input(1)))
            return _finite(self.size(op.input(0)) / divisor * (self.size(op.input(1)) / divisor))
        if op.op in _ROOTS:
            return 2 * own
        if op.op == "SOFTMAX":
            return np.asarray(own.max(axis=-1, keepdims=True))
        if op.op == "RESIZE_BILINEAR":
            return np.asarray(self.size(op.input(0)).max(axis=(1, 2), keepdims=True))
        if op.op in (*_AS_LARGE_AS_THE_INPUT, "NEG"):
            return self.size(op.input(0))
        return _LEAST_SIZES.get(op.op, 0.0)


def _in_half_precision(tensor: Tensor, values: Array) -> Array:
    """Round an operand as the NPU does. 8-bit integers are exact there, but for a hybrid layer's weights."""
    is_quantised = tensor.scales.size or tensor.block_scales
    is_rounded = tensor.dtype in IN_HALF_PRECISION or (
        tensor.data is not None and tensor.data.ndim > 1 and is_quantised
    )
    return values.astype(np.float16).astype(values.dtype) if is_rounded else values


def _finite(values: Array) -> Array:
    """Replace infinities and NaN by 0, so that they must be matched exactly and excuse no other error."""
    return np.where(np.isfinite(values), values, 0)
