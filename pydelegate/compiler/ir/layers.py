"""What lowering makes and tiling splits: work for one of the NPU's pipelines."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.views import Pair, Storage, View
from pydelegate.compiler.strategy import Strategy
from pydelegate.npu.alignment import round_up
from pydelegate.npu.description import Combine
from pydelegate.npu.elements import Element
from pydelegate.npu.groups import DENSE_GROUP_ATOMS, DEPTHWISE_GROUP_ATOMS


@dataclass(frozen=True, eq=False)
class Affine:
    """BS, which adds and then multiplies, or BN, which multiplies and then adds. An array is by channel."""

    addend: float | NDArray[Any] | View | None = None  # a view holds 32-bit integers that an earlier layer computed
    multiplier: float | NDArray[Any] | None = None
    shift: int = 0
    negative_shift: int | None = None  # None: the same
    prelu: bool = False
    relu: bool = False
    limit: float | None = None


class Scale(NamedTuple):
    """The fixed-point factor multiplier / 2^shift."""

    multiplier: int = 1
    shift: int = 0


@dataclass(frozen=True)
class SecondInput:
    """What the element-wise post-op combines each value with. With `broadcast`, its one pixel serves every pixel."""

    view: View
    combine: Combine
    offset: int = 0
    scale: Scale = Scale()
    broadcast: bool = False


@dataclass(frozen=True, eq=False)
class PostOps:
    """The DPU's post-ops, in their order. Their numbers mean something only in the working type."""

    working: Element
    bs: Affine | None = None
    bn: Affine | None = None
    table: NDArray[np.int16] | None = None  # 1025 entries for -16384 to 16384
    second: SecondInput | None = None
    relu: bool = False
    scale: Scale = Scale()
    offset: int = 0
    minus_exp: int = 0  # a float16 table's result is divided by 2 to this power


@dataclass(frozen=True)
class Merge:
    """Marks a copy that is needless if `part` is allocated inside `whole`."""

    part: Storage
    whole: Storage
    offset: int
    room: int | None  # bytes up to the next part; None for the last


@dataclass(frozen=True, eq=False)
class Weights:
    """Kernels, which are constants or lie where an earlier layer has put them in the order that the NPU fetches."""

    shape: tuple[int, int, int, int]  # kernels, rows, columns and channels; one channel for depthwise
    source: NDArray[Any] | View = field(repr=False)
    zero: int = 0

    @classmethod
    def of(cls, values: NDArray[Any], zero: int = 0) -> "Weights":
        kernels, rows, columns, channels = values.shape
        return cls((kernels, rows, columns, channels), values, zero)

    @property
    def values(self) -> NDArray[Any]:
        assert not isinstance(self.source, View), "only constant weights can be rearranged"
        return self.source


@dataclass(frozen=True)
class Conv:
    source: View
    output: View
    weights: Weights
    post: PostOps
    depthwise: bool = False
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    upsampling: Pair = (1, 1)
    padding: Pair = (0, 0)
    pad_value: int = 0
    first_channel: int = 0  # of `weights` and of the arrays in `post`
    data_banks: int = 0  # set by tiling
    keeps_weights: bool = False  # set once the jobs are known

    @property
    def kernel(self) -> Pair:
        return self.weights.shape[1:3]

    @property
    def receptive_field(self) -> Pair:
        return dilated_size(self.kernel[0], self.dilation[0]), dilated_size(self.kernel[1], self.dilation[1])

    @property
    def is_pointwise(self) -> bool:
        return self.kernel == self.stride == self.upsampling == (1, 1) and self.padding == (0, 0)

    @property
    def written_atoms(self) -> int:
        """The core works on whole groups of surfaces, and may write all of the last."""
        return round_up(self.output.atoms, DEPTHWISE_GROUP_ATOMS if self.depthwise else DENSE_GROUP_ATOMS)


@dataclass(frozen=True)
class Elementwise:
    """A layer that only applies post-ops: the DPU alone, from memory to memory."""

    source: View
    output: View
    post: PostOps
    merge: Merge | None = None
    first_channel: int = 0

    @classmethod
    def copy(cls, source: View, output: View, merge: Merge | None = None) -> "Elementwise":
        return cls(source, output, PostOps(source.element), merge)


@dataclass(frozen=True)
class MaxPool:
    source: View
    output: View
    kernel: Pair
    stride: Pair
    padding: Pair

    @property
    def trailing_padding(self) -> Pair:
        bottom = (self.output.height - 1) * self.stride[0] + self.kernel[0] - self.padding[0] - self.source.height
        right = (self.output.width - 1) * self.stride[1] + self.kernel[1] - self.padding[1] - self.source.width
        return bottom, right


@dataclass(frozen=True)
class BlockTranspose:
    """Transposes squares of values. In both views each surface is one: a row of as many pixels as there are lanes."""

    source: View
    output: View


@dataclass(frozen=True)
class Unpool:
    """Repeats each pixel twice along its row, and each row twice. A task takes one surface."""

    source: View
    output: View

    FACTOR: ClassVar = 2  # the one that captures show

    @property
    def is_one_image(self) -> bool:
        """Whether each surface follows the one before with no gap, so that all can pass for the rows of one."""
        return all(view.is_dense and view.surface == view.pixels for view in (self.source, self.output))


Layer = Conv | Elementwise | MaxPool | BlockTranspose | Unpool


class Slot(NamedTuple):
    """When and where a task runs. Stages run one after another, and the cores of one at the same time."""

    stage: int = 0
    core: int = 0
    shared_by: str = ""  # as in a Job
    file: int = 0  # likewise. Allocation sets it, and it stays when the cores are numbered afresh


class ScheduledTask(NamedTuple):
    """A layer, or after tiling a task, with where it came from and its slot."""

    layer: Layer
    nodes: tuple[int, ...]
    strategies: frozenset[Strategy]
    number: int = 0  # the same for all the tiles of a layer
    slot: Slot = Slot()


def dilated_size(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def leading_padding(size: int, outputs: int, field: int, stride: int) -> int:
    """Return TFLite's padding before the first row or column, for SAME and VALID alike."""
    return max((outputs - 1) * stride + field - size, 0) // 2
