"""A TFLite subgraph as plain frozen data."""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

DETECTION_POST_PROCESS = "TFLite_Detection_PostProcess"  # the one custom operator that the delegate takes


class Activation(enum.IntEnum):
    """A fused activation, numbered as in TFLite."""

    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5
    SIGMOID = 6
    RELU_0_TO_1 = -1  # TFLite has it only as an operation of its own


@dataclass(frozen=True, eq=False)
class BlockScales:
    """Blockwise quantisation. Each run of `block_size` values along the last axis has a scale, and no zero point."""

    block_size: int
    scales: NDArray[np.float32]  # in the tensor's shape, with the last axis counting blocks

    def for_each_value(self) -> NDArray[np.float32]:
        return np.repeat(self.scales, self.block_size, axis=-1)


@dataclass(frozen=True, eq=False)
class Tensor:
    """One tensor. A graph holds one object for each index, so tensors compare by identity."""

    index: int
    name: str
    shape: tuple[int, ...]
    dtype: str  # a NumPy name such as "uint8" or "float32", or TFLite's name in lower case where NumPy has none
    scales: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32), repr=False)
    zero_points: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32), repr=False)
    quantized_axis: int = 0
    data: NDArray[Any] | None = field(default=None, repr=False)  # a constant's values, in `shape`; int8 for int4
    dynamic: bool = False  # the shape is known only while the model runs
    sparse: bool = False  # and its indices make no sense; any other sparse constant is read as a dense one
    variable: bool = False
    # With either of these, `scales` and `zero_points` are empty.
    block_scales: BlockScales | None = field(default=None, repr=False)
    unknown_quantization: bool = False  # it is quantised in a way that we cannot read
    stands_for: "Tensor | None" = field(default=None, repr=False)  # the int16 tensor whose real values this float holds

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Operation:
    """One node."""

    index: int
    op: str  # the builtin operator's name, or a custom operator's own
    inputs: tuple[Tensor | None, ...]  # in TFLite's order; None for an omitted optional input
    outputs: tuple[Tensor, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)  # named as in the file format, in snake case
    precomputed: bool = False  # its results are constants, which its readers hold

    def input(self, position: int) -> Tensor:
        tensor = self.optional_input(position)
        if tensor is None:
            raise ValueError(f"{self.op} has no input {position}")
        return tensor

    def optional_input(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def activation(self) -> Activation:
        return Activation(self.attributes.get("fused_activation_function", 0))

    @property
    def stride(self) -> tuple[int, int]:
        return self._pair("stride_h", "stride_w")

    @property
    def dilation(self) -> tuple[int, int]:
        return self._pair("dilation_h_factor", "dilation_w_factor")

    @property
    def window(self) -> tuple[int, int]:
        return self._pair("filter_height", "filter_width")

    def _pair(self, rows: str, columns: str) -> tuple[int, int]:
        return self.attributes.get(rows, 1), self.attributes.get(columns, 1)

    @cached_property
    def macs(self) -> int:
        """Multiply-accumulates, for the operations that are made of them."""
        count = _MACS.get(self.op)
        shaped = all(tensor.shape and tensor.size for tensor in (self.optional_input(1), *self.outputs[:1]) if tensor)
        return count(self) if count and shaped and not self.precomputed else 0


def _for_each_result(kernel_axis: int) -> Callable[[Operation], int]:
    return lambda op: op.output.size * op.input(1).size // op.input(1).shape[kernel_axis]


def _for_each_input(op: Operation) -> int:
    return op.input(2).size * op.input(1).size // op.input(1).shape[-1]


def _matrix_product(op: Operation) -> int:
    return op.output.size * op.input(0).shape[-2 if op.attributes.get("adj_x") else -1]


def _recurrent(op: Operation) -> int:
    """Each constant matrix is applied once for each step of each sequence."""
    source = op.input(0)
    matrices = [t for t in op.inputs[1:] if t and t.data is not None and len(t.shape) == 2]
    return math.prod(source.shape[:-1]) * sum(matrix.size for matrix in matrices)


_MACS = {
    **dict.fromkeys(("CONV_2D", "FULLY_CONNECTED"), _for_each_result(0)),
    **dict.fromkeys(("DEPTHWISE_CONV_2D", "CONV_3D"), _for_each_result(-1)),
    **dict.fromkeys(("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"), _for_each_input),
    "BATCH_MATMUL": _matrix_product,
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"), _recurrent),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN", "SVDF"), _recurrent),
}


@dataclass(frozen=True, eq=False)
class Graph:
    operations: tuple[Operation, ...]  # in execution order
    outputs: tuple[Tensor, ...]

    @cached_property
    def results(self) -> frozenset[Tensor]:
        return frozenset(self.outputs)

    @cached_property
    def producers(self) -> dict[Tensor, Operation]:
        return {tensor: operation for operation in self.operations for tensor in operation.outputs}

    @cached_property
    def consumers(self) -> dict[Tensor, list[Operation]]:
        """The operations that read each tensor, each listed once."""
        readers: dict[Tensor, list[Operation]] = {}
        for operation in self.operations:
            for tensor in dict.fromkeys(operation.inputs):
                if tensor is not None:
                    readers.setdefault(tensor, []).append(operation)
        return readers
