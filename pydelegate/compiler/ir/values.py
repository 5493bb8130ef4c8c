"""Tensors as the NPU holds them."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.graph import Activation, Tensor
from pydelegate.npu.elements import FLOAT16, INT8, Element

Shape = tuple[int, ...]
Floats = NDArray[np.float64]

INT8_MIN, INT8_MAX = -128, 127
FULL_RANGE = (INT8_MIN, INT8_MAX)
MAX_FLOAT16 = float(np.finfo(np.float16).max)
QUANTIZED_TYPES = ("uint8", "int8")
ACTIVATION_RANGES = {
    Activation.NONE: (-math.inf, math.inf),
    Activation.RELU: (0.0, math.inf),
    Activation.RELU6: (0.0, 6.0),
    Activation.RELU_0_TO_1: (0.0, 1.0),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
}


class Quant(NamedTuple):
    """Scale and zero point of the signed bytes that the NPU stores. A float has (1, 0)."""

    scale: float = 1.0
    zero: int = 0

    def bounds(self, activation: Activation) -> tuple[int, int]:
        """Return the stored values that TFLite clamps to."""
        low, high = (self._nearest(limit) for limit in ACTIVATION_RANGES[activation])
        return low, high

    def _nearest(self, real: float) -> int:
        steps = min(abs(float(np.float32(real) / np.float32(self.scale))), 256.0)
        return min(max(self.zero + int(math.copysign(int(steps + 0.5), real)), INT8_MIN), INT8_MAX)


@dataclass(frozen=True, eq=False)
class Value:
    """What flows between nodes. Values compare by identity."""

    shape: Shape
    element: Element
    quant: Quant
    data: NDArray[Any] | None = field(default=None, repr=False)  # a constant's: int8, or float32 not yet rounded
    tensor: Tensor | None = field(default=None, repr=False)  # None for one that a rewrite has added

    @classmethod
    def of(cls, tensor: Tensor) -> "Value":
        element = FLOAT16 if is_float(tensor) else INT8
        return cls(tensor.shape, element, quant_of(tensor), None if tensor.data is None else signed(tensor), tensor)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def limit(self) -> float:
        """The magnitude at which a float that stands for an int16 saturates. Infinity for any other value."""
        return int16_limit(self.tensor) if self.tensor else math.inf

    def like(self, shape: Shape) -> "Value":
        return Value(shape, self.element, self.quant)


class Image(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int

    @classmethod
    def of(cls, shape: Shape) -> "Image":
        """Read a shape as an image. Missing axes are 1, and all before the last three count as the batch."""
        return cls(math.prod(shape[:-3]), *(1, 1, 1, *shape)[-3:])

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype == "float32"


def int16_limit(tensor: Tensor) -> float:
    return 32767 * float(tensor.stands_for.scales[0]) if tensor.stands_for else math.inf


def quant_of(tensor: Tensor) -> Quant:
    if is_float(tensor):
        return Quant()
    return Quant(float(tensor.scales[0]), int(tensor.zero_points[0]) - (128 if tensor.dtype == "uint8" else 0))


def constant(tensor: Tensor) -> NDArray[Any]:
    assert tensor.data is not None, "the rules admit only constants here"
    return tensor.data


def integers(tensor: Tensor) -> list[int]:
    return [int(value) for value in constant(tensor).flat]


def signed(tensor: Tensor) -> NDArray[Any]:
    """Return a constant's values, with uint8 as the int8 that is 128 less."""
    data = constant(tensor)
    return (data ^ np.uint8(0x80)).view(np.int8) if tensor.dtype == "uint8" else data
