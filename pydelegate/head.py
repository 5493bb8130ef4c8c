"""A network's head: the arithmetic that the host does on the NPU's raw results, while it unpacks them.

The host's tasks read the OUTPUT region, and dense arrays in the head's own memory, which they name by their offsets.
Those arrays hold int8 or float32, and so do all the results.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.binding import Binding, Conversion
from pydelegate.npu.description import Combine

MOST_BINS = 32  # of an Expectation
BOX_VALUES = 4


class Rounding(NamedTuple):
    """How a float becomes a result: it is clamped, and for an int8 then rounded and added to `zero`."""

    low: float = -np.inf
    high: float = np.inf
    zero: int = 0


@dataclass(frozen=True)
class Arithmetic:
    """Combines two arrays value by value. An int8 operand first loses its zero point, and is scaled."""

    combine: Combine
    scales: tuple[float, float]
    zeros: tuple[int, int]
    rounding: Rounding


@dataclass(frozen=True)
class RowMaximum:
    """Finds the largest value of each row."""

    depth: int


@dataclass(frozen=True)
class SoftmaxSum:
    """Takes each row's softmax, and sums it with weights: (Σ probability · weight + bias) · gain.

    In 8 bits a probability is a whole number of 256ths, as in TFLite.
    """

    exponent: float  # for one unit of a stored value
    weights: tuple[float, ...]
    bias: float
    gain: float
    rounding: Rounding
    terms: Rounding | None = None  # of each product, where the model holds those in 8 bits

    @property
    def depth(self) -> int:
        return len(self.weights)


@dataclass(frozen=True, eq=False)
class PostProcessing:
    """TFLite's detection post-processing, with its fast suppression. It takes rows of scores, and an array of boxes.

    The results are the boxes, their classes, their scores and their number.
    """

    depth: int  # the classes
    score_scale: float
    score_zero: int
    box_depth: int  # values for each anchor, of which the first BOX_VALUES count
    box_scale: float
    box_zero: int
    divisors: tuple[float, ...]  # of a box's y, x, height and width
    anchors: NDArray[np.float32] = field(repr=False)  # [anchor, y, x, height or width]
    least_score: float
    most_overlap: float
    most_detections: int


HostKernel = Arithmetic | RowMaximum | SoftmaxSum | PostProcessing


class StoredRows(NamedTuple):
    """Some rows of an operand, where the NPU left them: the same run of channels in each of neighbouring pixels."""

    first: int  # the first pixel's row
    spacing: int  # in rows, from one pixel to the next
    pixels: int
    offset: int  # bytes into OUTPUT, of the first value
    surface_stride: int
    conversion: Conversion


class Gather(NamedTuple):
    """Fills one of the head's arrays, as an output would be filled."""

    binding: Binding
    result: int


class HostTask(NamedTuple):
    kernel: HostKernel
    is_float: bool  # its operands are
    size: int  # of its first operand, in rows if it reads those
    rows: tuple[StoredRows, ...]
    operands: tuple[int, ...]  # the others
    results: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class HostHead:
    tasks: tuple[Gather | HostTask, ...]  # in order; the outputs are filled after them
    memory_bytes: int
    constants: tuple[tuple[int, NDArray[Any]], ...]  # each with its offset
    sources: tuple[Binding, ...]  # every result of the NPU's that the host reads, whole and as it is
    nodes: tuple[int, ...]  # of the graph, whose arithmetic it does
    copied_bytes: float  # that memcpy would copy in the time that the head adds to a run
