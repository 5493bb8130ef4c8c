"""Searches for the cheapest way to cut a convolution into pieces that fit the convolution buffer."""

import bisect
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from pydelegate.compiler import cost
from pydelegate.compiler.ir.layers import Conv
from pydelegate.compiler.ir.views import Storage, View
from pydelegate.compiler.ir.weights import weight_bytes
from pydelegate.compiler.passes.cut import COLUMNS, ROWS, Band, Sweep
from pydelegate.compiler.refusals import STRATEGY_IS_ON, WINDOW_FITS, CompileError
from pydelegate.compiler.target import Chip, Target
from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.groups import DENSE_GROUP_ATOMS, DEPTHWISE_GROUP_ATOMS, KERNEL_GROUP

_ANYWHERE = Storage(0)
_NARROW_SLACK = 16  # with rows one pixel wide, the last 3% of the last bank are reported to come out wrong


class Split(NamedTuple):
    """The tasks for one group of a layer's channels: one for each band of rows and each band of columns."""

    channels: int
    rows: list[Band]
    columns: list[Band]
    data_banks: int = 0  # of a convolution
    streams: bool = False  # its weights exceed their banks

    @property
    def tasks(self) -> int:
        return len(self.rows) * len(self.columns)


def shape_key(conv: Conv) -> Hashable:
    """Return all that the search looks at, so that layers of one shape are searched once."""
    views = [view._replace(storage=_ANYWHERE, offset=0) for view in (conv.source, conv.output)]
    second = conv.post.second and conv.post.second.view.is_dense
    window = (conv.kernel, conv.depthwise, conv.stride, conv.dilation, conv.upsampling, conv.padding)
    return *views, window, second, conv.post.table is None, isinstance(conv.weights.source, View)


def fits_buffer(conv: Conv, chip: Chip) -> bool:
    """Tell whether some split fits. The smallest group of channels leaves the most room."""
    channels = _channel_counts(conv, chip)[-1]
    return any(_split(conv, channels, chip.banks - banks, chip) for banks in _weight_banks(conv, channels, chip))


def best_splits(conv: Conv, target: Target, allowed: Callable[[Split], bool] = lambda _: True) -> list[Split]:
    """Return the cheapest way to cut the layer: a split for each group of its channels."""
    chip = target.chip

    def best_for(channels: int) -> list[Split]:
        splits = (_split(conv, channels, chip.banks - banks, chip) for banks in _weight_banks(conv, channels, chip))
        return _cheapest(conv, [[split] for split in splits if split and allowed(split)], target)

    choices = []
    for channels in _channel_counts(conv, chip):
        groups, rest = divmod(conv.output.channels, channels)
        whole, last = best_for(channels), best_for(rest) if rest else []
        if whole and (last or not rest):
            choices.append(whole * groups + last)
            if channels == conv.output.channels and whole[0].tasks == 1:
                break
    if choices:
        return _cheapest(conv, choices, target)
    if fits_buffer(conv, chip):
        raise STRATEGY_IS_ON.error("each way to split it into tasks is turned off")
    raise WINDOW_FITS.error(f"a window spans {math.prod(conv.receptive_field) * conv.source.channels} values")


def tiled_ms(conv: Conv, target: Target) -> float:
    """Return the time of the layer when it is cut in the cheapest way, or infinity if no way fits."""
    try:
        return float(
            sum(cost.tasks_ms(conv, portion, target) for portion in _portions(conv, best_splits(conv, target)))
        )
    except CompileError:
        return math.inf


def _cheapest(conv: Conv, choices: list[list[Split]], target: Target) -> list[Split]:
    if len(choices) <= 1:
        return choices[0] if choices else []
    return choices[cost.best_tiling(conv, [_portions(conv, splits) for splits in choices], target)]


def _portions(conv: Conv, splits: list[Split]) -> list[cost.Portion]:
    portions = []
    for split in splits:
        rows, columns = (sum(len(band.inputs) for band in bands) for bands in (split.rows, split.columns))
        can_keep_weights = len(split.columns) == 1 and not split.streams and conv.post.table is None
        fetches = 1 if can_keep_weights else split.tasks
        portions.append(cost.Portion(split.channels, conv.output.pixels, rows * columns, split.tasks, fetches))
    return portions


def _channel_counts(conv: Conv, chip: Chip) -> list[int]:
    """Return the numbers of output channels that a task might take, most first."""
    total, lanes = min(conv.output.channels, chip.max_task_channels), conv.source.lanes
    if conv.depthwise:
        group = DEPTHWISE_GROUP_ATOMS * lanes
        counts = [group] if conv.output.column_pitch > 1 else [total, 4 * group, 2 * group, 3 * group // 2, group]
        if conv.kernel != (7, 7):  # the one size that a capture shows on many channels
            counts = [
                count for count in counts if not chip.is_too_deep(conv.kernel, round_up(min(count, total), lanes))
            ]
    else:
        # Computed weights lie in whole groups.
        counts = [total, 16 * lanes, 4 * lanes, 2 * lanes, *([] if isinstance(conv.weights.source, View) else [lanes])]
    return [count for count in dict.fromkeys(min(count, total) for count in counts) if not _spills(conv, count)]


def _spills(conv: Conv, channels: int) -> bool:
    """Tell whether tasks of so many channels would write past the layer's own spare surfaces.

    Each task writes whole groups of surfaces. Scheduling goes by what layers write, so it would miss those writes.
    """
    lanes = conv.output.lanes
    group = (DEPTHWISE_GROUP_ATOMS if conv.depthwise else DENSE_GROUP_ATOMS) * lanes
    starts = range(0, conv.output.channels, channels)[-2:]
    end = max(start + round_up(min(channels, conv.output.channels - start), group) for start in starts)
    return end > conv.written_atoms * lanes


def _weight_banks(conv: Conv, channels: int, chip: Chip) -> list[int]:
    """Return the banks that would hold the weights, and the fewest through which they can stream (hazard 9)."""
    lanes = conv.source.lanes
    group = lanes * DEPTHWISE_GROUP_ATOMS if conv.depthwise else KERNEL_GROUP
    sizes = weight_bytes(conv, channels), weight_bytes(conv, group)
    return chip.weight_banks(*sizes, conv.depthwise, spare=not conv.source.element.is_float)


def _split(conv: Conv, channels: int, banks: int, chip: Chip) -> Split | None:
    source, output = conv.source, conv.output
    out_atoms = ceil_div(channels, output.lanes)
    atoms = out_atoms if conv.depthwise else source.atoms
    bank_size = chip.packed_bank_pixels if source.packed else chip.bank_entries

    def entries(height: int, width: int) -> int:
        row = width if source.packed else chip.row_entries(width, atoms)
        return height * row + (_NARROW_SLACK if width == 1 else 0)

    def fits(height: int, width: int) -> bool:
        return entries(height, width) <= banks * bank_size and chip.entry_offset(width, atoms) <= chip.max_entry_offset

    def widest(height: int) -> int:
        widths = range(1, min(source.width, chip.max_input_columns) + 1)
        return (
            len(widths) if fits(height, widths[-1]) else bisect.bisect(widths, False, key=lambda w: not fits(height, w))
        )

    window_rows = min(ceil_div(conv.receptive_field[0], conv.upsampling[0]), source.height)
    columns = None
    if widest(window_rows) < source.width:
        # Taller tiles fetch fewer rows twice.
        columns = _bands(conv, COLUMNS, widest(min(4 * window_rows, source.height)), chip.max_input_columns, chip)
    columns = columns or _bands(conv, COLUMNS, widest(window_rows), chip.max_input_columns, chip)
    if not columns:
        return None

    width, out_width = max(len(band.inputs) for band in columns), max(len(band.outputs) for band in columns)
    heights = range(1, min(source.height, chip.max_input_rows) + 1)
    height = bisect.bisect(heights, False, key=lambda h: not all(fits(h, w) for w in (width, len(columns[-1].inputs))))
    most_rows = min(
        chip.max_task_atoms // (out_width * out_atoms),
        chip.max_task_cycles // cost.conv_cycles(conv, out_width, out_atoms),
        # An interleaving task counts each row as a group of channels of its own.
        chip.max_dpu_size // (DEPTHWISE_GROUP_ATOMS * output.lanes if output.column_pitch > 1 else 1),
    )
    if output.column_pitch == 1 and output.line - min(len(band.outputs) for band in columns) > chip.max_notch:
        most_rows = 1
    # No capture shows a second input with a gap after each row.
    if conv.post.second and (len(columns) > 1 or not conv.post.second.view.is_dense):
        most_rows = 1
    rows = _bands(conv, ROWS, height, max(most_rows, 1), chip)
    if not rows:
        return None

    tallest = max(len(band.inputs) for band in rows)
    needed = max(ceil_div(entries(tallest, len(band.inputs)), bank_size) for band in columns)
    data_banks = banks if conv.upsampling != (1, 1) else needed  # the vendor gives a transposed layer all it can
    data_banks = max(data_banks, chip.min_data_banks)
    streams = weight_bytes(conv, channels) > (chip.banks - data_banks) * chip.bank_bytes
    return Split(channels, rows, columns, data_banks, streams)


def _bands(conv: Conv, axis: int, most_inputs: int, most_outputs: int, chip: Chip) -> list[Band]:
    """Cut one axis into the longest bands within both limits. Returns none if a single window does not fit."""
    sweep = Sweep.of(conv, axis)
    if sweep.stride > chip.max_stride:
        most_outputs = 1
    if sweep.inputs <= most_inputs and sweep.outputs <= most_outputs:
        return [sweep.whole()]
    bands: list[Band] = []
    first = 0
    while first < sweep.outputs:
        _, inputs, padding = sweep.band(range(first, first + 1))
        count = min(sweep.outputs - first, most_outputs)
        if inputs.start + most_inputs < sweep.inputs:
            count = min(count, (most_inputs * sweep.upsampling + padding - sweep.field) // sweep.stride + 1)
        if count < 1 or most_inputs < 1 or inputs.start >= sweep.inputs or padding > chip.max_padding:
            return []
        bands.append(sweep.band(range(first, first + count)))
        first += count
    return bands
