"""Tiling: splits each layer into tasks that fit the convolution buffer and the register fields."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from pydelegate.compiler.ir.layers import Conv, Elementwise, Layer, ScheduledTask, Unpool
from pydelegate.compiler.ir.views import Pair
from pydelegate.compiler.modes import MAX_SHOWN_STRIDE, modes_of
from pydelegate.compiler.passes.cut import COLUMNS, ROWS, Band, Sweep, cut
from pydelegate.compiler.passes.splits import Split, best_splits, shape_key
from pydelegate.compiler.refusals import FEW_PIECES, MAX_PIECES, Blame, check_task_count
from pydelegate.compiler.strategy import Proof, Strategy, joined
from pydelegate.compiler.target import Chip, Target
from pydelegate.npu.alignment import ceil_div

ROW_TILES = Strategy(
    "row-tiles",
    "Each task of a convolution takes some of its rows.",
    Proof.BOARD,
    "Mesa's board tests.",
)
STREAMED_WEIGHTS = Strategy(
    "streamed-weights",
    "Weights that exceed their banks stream through them.",
    Proof.BOARD,
    "Mesa's board tests.",
    otherwise="kernel-tiles",
)
COLUMN_TILES = Strategy(
    "column-tiles",
    "Each task of a convolution takes some of its columns.",
    Proof.VENDOR,
    "The vendor's streams.",
)
KERNEL_TILES = Strategy(
    "kernel-tiles",
    "Each task of a convolution takes some of its kernels.",
    Proof.VENDOR,
    "The vendor's streams.",
)
STRATEGIES = (ROW_TILES, STREAMED_WEIGHTS, COLUMN_TILES, KERNEL_TILES)


def tile(layers: Sequence[ScheduledTask], target: Target) -> list[ScheduledTask]:
    """Cut each layer into tasks. All are counted before any is made, so that too many are refused at once."""
    layers = [each._replace(layer=_stacked(each.layer)) if isinstance(each.layer, Unpool) else each for each in layers]
    blame, known, plans = Blame(), dict[Hashable, list[Split]](), list[list[Split]]()
    counts: Counter[tuple[int, ...]] = Counter()
    for each in layers:
        with blame.on(each.nodes):
            splits = _splits(each.layer, known, target)
            plans.append(splits)
            counts[each.nodes] += sum(split.tasks for split in splits)
            check_task_count(counts[each.nodes], of_one_node=True)
    blame.settle()
    check_task_count(counts.total(), of_one_node=False)

    tasks, allowed = [], set[Strategy]()
    for number, (each, splits) in enumerate(zip(layers, plans, strict=True)):
        with blame.on(each.nodes):
            for task, own in _tiles(each.layer, splits):
                used = joined(each.strategies, *own, *modes_of(task))
                for strategy in used - allowed:
                    target.require(strategy)
                allowed |= used
                tasks.append(ScheduledTask(task, each.nodes, used, number, each.slot))
    blame.settle()
    return tasks


def _splits(layer: Layer, known: dict[Hashable, list[Split]], target: Target) -> list[Split]:
    """Return a split for each group of the layer's channels. `known` keeps the searches for convolutions."""
    if isinstance(layer, Elementwise):
        return _elementwise_splits(layer, target.chip)
    if isinstance(layer, Unpool):
        return _unpool_splits(layer, target.chip)
    if not isinstance(layer, Conv):  # lowering makes the other kinds only where they fit
        return [Split(layer.output.channels, [Sweep.of(layer, ROWS).whole()], [Sweep.of(layer, COLUMNS).whole()])]
    if (key := shape_key(layer)) not in known:
        splits = best_splits(layer, target, lambda split: all(map(target.allows, _strategies(layer, split))))
        if max(layer.stride) > target.chip.max_stride and splits[0].tasks > MAX_PIECES:
            raise FEW_PIECES.error(f"a stride of {layer.stride} takes {splits[0].tasks} pieces")
        known[key] = splits
    return known[key]


def _elementwise_splits(layer: Elementwise, chip: Chip) -> list[Split]:
    """Make the largest tiles that the DPU takes. It has no buffer, so there is nothing to choose."""
    output, second = layer.output, layer.post.second
    channels, width = min(output.channels, chip.max_task_channels), min(output.width, chip.max_table_columns)
    height = min(chip.max_dpu_size, max(chip.max_task_atoms // (width * ceil_div(channels, output.lanes)), 1))
    narrowest = output.width % width or width
    # No capture shows a second input with a gap after each row.
    second_has_gaps = second and not second.broadcast and second.view.line != narrowest
    in_pairs_with_gaps = output.lanes > layer.source.lanes and layer.source.line != narrowest
    if second_has_gaps or in_pairs_with_gaps or max(layer.source.line, output.line) - narrowest > chip.max_notch:
        height = 1
    rows, columns = (
        [Band(part, part, 0) for part in _chunks(output.extent(axis), size)]
        for axis, size in enumerate((height, width))
    )
    return [Split(len(part), rows, columns) for part in _chunks(output.channels, channels)]


def _stacked(layer: Unpool) -> Unpool:
    """Take the surfaces for more rows of one, if they lie back to back."""
    if not layer.is_one_image:
        return layer
    source, output = (
        view._replace(height=view.atoms * view.height, channels=view.lanes, line=view.width)
        for view in (layer.source, layer.output)
    )
    return Unpool(source, output)


def _unpool_splits(layer: Unpool, chip: Chip) -> list[Split]:
    output, rows = layer.output, Sweep.of(layer, ROWS)
    height = min(chip.max_dpu_size, chip.max_task_atoms // output.width) // layer.FACTOR * layer.FACTOR
    bands = [rows.band(part) for part in _chunks(output.height, height)]
    return [Split(output.lanes, bands, [Sweep.of(layer, COLUMNS).whole()])] * output.atoms


def _chunks(total: int, size: int) -> list[range]:
    return [range(first, min(first + size, total)) for first in range(0, total, size)]


def _strategies(conv: Conv, split: Split) -> list[Strategy]:
    conditions = (
        (ROW_TILES, len(split.rows) > 1),
        (COLUMN_TILES, len(split.columns) > 1),
        (KERNEL_TILES, split.channels < conv.output.channels),
        (STREAMED_WEIGHTS, split.streams),
    )
    return [strategy for strategy, applies in conditions if applies]


def _tiles(layer: Layer, splits: list[Split]) -> Iterator[tuple[Layer, Sequence[Strategy]]]:
    """Yield each task, with the strategies that cutting it has used."""
    # Channels go in rising order, so that each group overwrites the spare surfaces of the one before.
    first = 0
    for split in splits:
        is_whole = len(splits) == split.tasks == 1 and not _drops_inputs(layer, split)
        for rows, columns in itertools.product(split.rows, split.columns):
            task = layer if is_whole else cut(layer, range(first, first + split.channels), rows, columns)
            if isinstance(layer, Conv) and isinstance(task, Conv):
                yield _programmed(task, split.data_banks), _strategies(layer, split)
            else:
                yield task, ()
        first += split.channels


def _drops_inputs(layer: Layer, split: Split) -> bool:
    """Tell whether a convolution's one task fits only without the last rows or columns, which its stride skips."""
    (rows,), (columns,) = split.rows, split.columns
    read = len(rows.inputs), len(columns.inputs)
    return isinstance(layer, Conv) and read != (layer.source.height, layer.source.width)


def _programmed(task: Conv, data_banks: int) -> Conv:
    """Give a task its banks. A stride or dilation that it never takes becomes 1, which captures show."""

    def shown(distances: Pair, counts: Pair) -> Pair:
        down, across = (1 if n == 1 and d > MAX_SHOWN_STRIDE else d for d, n in zip(distances, counts, strict=True))
        return down, across

    stride = shown(task.stride, (task.output.height, task.output.width))
    return replace(task, stride=stride, dilation=shown(task.dilation, task.kernel), data_banks=data_banks)
