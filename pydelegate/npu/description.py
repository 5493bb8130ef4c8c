"""What one task does, in plain terms: the result of decoding its registers.

All addresses are absolute NPU addresses, and all strides are bytes. `simulator/engines/reference/` gives the
arithmetic.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from pydelegate.npu.elements import ATOM_BYTES, FLOAT16, Element

OPERAND_BLOCK = 8  # per-channel operands are interleaved in blocks of this many channels
TABLE_ENTRIES = 513
TABLE_STEP_BITS = 5
TABLE_LIMIT = (TABLE_ENTRIES - 1) << TABLE_STEP_BITS
SPARE_BYTE = 0x55  # stands for whatever silicon writes where nobody has measured it

ReadMemory = Callable[[int, int], bytes]  # given an address and a size


@dataclass(frozen=True)
class Types:
    input: Element  # of the features, and of a convolution's weights
    working: Element  # of the element-wise operand; any float means arithmetic in float32
    output: Element

    @classmethod
    def of(cls, element: Element) -> "Types":
        return cls(element, element, element)

    @property
    def narrows(self) -> bool:
        return self.output.bits < self.input.bits


@dataclass(frozen=True)
class Cube:
    """Pixels in memory. Pixel (y, x) of surface s is `pixel_bytes` at surfaces[s] + y·line_stride + x·pixel_stride.

    A pixel is one atom, except in a packed image, where it is 1 to 4 channels.
    Strides are never negative; a broadcast operand has both zero.
    """

    surfaces: tuple[int, ...]
    height: int
    width: int
    line_stride: int
    pixel_stride: int = ATOM_BYTES
    pixel_bytes: int = ATOM_BYTES
    start: int = field(init=False, repr=False, compare=False)  # with `stop`, a range that holds all its bytes
    stop: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "start", min(self.surfaces))
        object.__setattr__(self, "stop", max(self.surfaces) + self.surface_span)

    @classmethod
    def of_bytes(cls, address: int, size: int) -> "Cube":
        return cls((address,), 1, 1, size, size, size)

    @property
    def atoms(self) -> int:
        return len(self.surfaces) * self.height * self.width

    @property
    def surface_span(self) -> int:
        """Bytes from a surface's address to the end of its last pixel."""
        return (self.height - 1) * self.line_stride + (self.width - 1) * self.pixel_stride + self.pixel_bytes


@dataclass(frozen=True)
class PerChannel:
    """One value for each channel: channel k's is at address + (k // 8)·block_stride + (k % 8)·item_bytes."""

    address: int
    block_stride: int
    item_bytes: int


# In a float task the integers are bit patterns: float32 for addends and limits, and float16 for multipliers, or
# bfloat16 where that is the working type.
Operand = int | PerChannel


@dataclass(frozen=True)
class InputConverter:
    """Turns byte b of channel c into (b + offsets[c])·scales[c] / 2^shifts[c]. A single entry serves all channels."""

    offsets: tuple[int, ...]
    scales: tuple[int, ...]
    shifts: tuple[int, ...]
    signed: bool = False  # how it reads b


class WeightLayout(enum.Enum):
    CHUNKED = "chunked"  # [group of kernels][chunk of channels][row][column][kernel][channel]
    PAIRED = "paired"  # depthwise: two channels take the bytes w₀, w₁, u₀ and u₁, and a weight is w + u
    FOLDED = "folded"  # of a packed image: [group of kernels][row][kernel][column][4 lanes], each row padded to atoms


class LanePads(NamedTuple):
    """A packed image's padding, for each channel. A row of padding includes its corners."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]


@dataclass(frozen=True)
class Convolution:
    """The sums that CNA and CORE feed to the DPU. Pairs are (rows, columns)."""

    features: Cube
    converter: InputConverter | None
    depthwise: bool
    weights_address: int
    weight_channels: int  # channels stored for each kernel tap; may exceed the features' own
    kernels: int  # 1 for depthwise
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    upsampling: tuple[int, int]  # a transposed convolution puts this many, less one, pad pixels between neighbours
    padding: tuple[int, int]  # top and left; the output's size implies the rest
    pad_values: tuple[int, int]  # the second serves a depthwise task's odd channels below 32, in every 64
    truncate: int
    weight_offset: Operand  # added to every weight of a kernel
    # These do not enter the arithmetic.
    weight_bytes: int
    keeps_weights: bool  # the previous task left them in the convolution buffer
    keeps_features: bool
    kept_rows: int = 0  # the first so many, where it keeps only some
    layout: WeightLayout = WeightLayout.CHUNKED
    lane_pads: LanePads | None = None  # in place of `pad_values`, where they are not all alike


@dataclass(frozen=True)
class Fetch:
    """The input of a DPU that runs alone. Each pixel repeats `repeat` times along its row."""

    features: Cube
    repeat: int = 1


@dataclass(frozen=True)
class AffineOp:
    """BS, which adds and then multiplies, or BN, which multiplies and then adds."""

    addend: Operand | None
    multiplier: Operand | None
    shift: int  # both shifts are 0 without a multiplier
    negative_shift: int
    prelu: bool  # only negative values are multiplied; the shifts still apply, and there is no addend
    relu: bool
    limit: int | None
    floor: int | None = None  # a lower bound other than a ReLU's
    adds_first: bool = False  # also in BN


class TableSpan(NamedTuple):
    """Where the entries of two tables lie, and the values outside them, from which the slopes start."""

    start: int
    end: int  # itself outside
    step_bits: tuple[int, int]  # of the negative table and of the positive one
    below: int
    above: int


@dataclass(frozen=True)
class Table:
    """Two tables of 513 entries, 32 apart: `negative` spans -16384 to 0 and `positive` 0 to 16384."""

    negative: tuple[int, ...]
    positive: tuple[int, ...]
    slope_below: tuple[int, int]  # multiplier and shift
    slope_above: tuple[int, int]
    span: TableSpan | None = None  # where it is not the usual one


class Combine(enum.Enum):
    MAX = "max"
    MIN = "min"
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"  # in float16 only


@dataclass(frozen=True)
class ElementwiseOp:
    """Combines each value with (operand + offset)·scale / 2^shift; in a float task, with the operand as it is."""

    combine: Combine
    operand: Cube | int
    offset: int
    scale: int
    shift: int


@dataclass(frozen=True)
class LaneFill:
    """The output's channels from `first` on hold `bits`, whatever was computed for them."""

    first: int
    bits: int
    proven: bool = True  # otherwise silicon may leave anything there, and `bits` are made to show any reliance on it

    @classmethod
    def unknown(cls, first: int, channels: int, element: Element) -> "LaneFill | None":
        junk = int.from_bytes(bytes([SPARE_BYTE]) * element.bytes, "little")
        return cls(first, junk, proven=False) if first < channels else None


@dataclass(frozen=True)
class DpuTask:
    """source → bs → bn → table → elementwise → relu → output converter → memory.

    A table works on integers, so a float task's values are rounded before it, and stay integers after it.
    """

    types: Types
    source: Convolution | Fetch
    bs: AffineOp | None
    bn: AffineOp | None
    table: Table | None
    elementwise: ElementwiseOp | None
    relu: bool
    out_scale: int
    out_shift: int
    out_offset: int
    output: Cube
    # Surfaces past the last real channel, up to the programmed count. Silicon may write anything there, so the
    # engines fill them with SPARE_BYTE, after the output.
    spare: Cube | None = None
    fill: LaneFill | None = None
    minus_exp: int = 0  # subtracted from the exponent bits of a table's float16 result, even if that is zero
    # Another task writes the weights or per-channel operands, so they must be read as this one starts. The registers
    # do not say so: the simulator sets this.
    computed_constants: bool = False
    scalars: tuple[Cube, ...] = ()  # the memory from which some of these numbers were read
    bounds: tuple[int, int] | None = None  # applied where `relu` is, if they are other than its own

    @property
    def features(self) -> Cube:
        return self.source.features

    @property
    def channels(self) -> int:
        """The channels that are computed: every lane of `output`. Kernels past the last have zero weights."""
        return len(self.output.surfaces) * self.types.output.lanes


class Pooling(enum.Enum):
    AVERAGE = 0
    MAX = 1
    MIN = 2


@dataclass(frozen=True)
class PoolTask:
    """An average counts padding, as `pad_value`; a maximum or minimum ignores it."""

    method: Pooling
    features: Cube
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    pad_value: int
    reciprocals: tuple[int, int]  # an average is the sum times both, over 2^32
    output: Cube
    element: Element  # in float16 the reciprocals are bit patterns
    fill: LaneFill | None = None
    skips_padding: bool = False  # an average then takes the reciprocals of each window's own real rows and columns


class Move(enum.Enum):
    RESHAPE = "reshaping copy"
    SCATTER = "scatter"  # to several surfaces in turn; `output` has them as its columns
    TRANSPOSE = "transpose"  # each square of values, of as many atoms as an atom has lanes; then a scatter
    EXTRACT = "extract"  # only the first value of each atom is kept; the rest of the last atom written is SPARE_BYTE


@dataclass(frozen=True)
class MoveTask:
    """A stream of atoms, which both cubes count by surface, then by row, then by column."""

    move: Move
    element: Element  # of the values that are transposed or extracted
    features: Cube
    output: Cube


@dataclass(frozen=True)
class ChannelMaxTask:
    """The largest float16 lane of each pixel in a row, written densely. The rest of the last atom is SPARE_BYTE."""

    features: Cube
    output: Cube


Description = DpuTask | PoolTask | MoveTask | ChannelMaxTask


def output_element(task: Description) -> Element:
    if isinstance(task, DpuTask):
        return task.types.output
    return FLOAT16 if isinstance(task, ChannelMaxTask) else task.element


def is_unusual(task: Description) -> bool:
    """Tell whether the task has a setting that only the reference engine computes. Our compiler emits none."""
    if isinstance(task, DpuTask):
        has_odd_stage = any(stage.floor is not None or stage.adds_first for stage in (task.bs, task.bn) if stage)
        has_odd_pads = isinstance(task.source, Convolution) and task.source.lane_pads is not None
        return has_odd_stage or has_odd_pads or bool(task.bounds or (task.table and task.table.span))
    return isinstance(task, PoolTask) and task.skips_padding
