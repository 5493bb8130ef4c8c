"""Tiling: splits each layer into tasks that fit the convolution buffer and the register fields."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from pydelegate.compiler.ir.layers import Conv, Elementwise, Layer, PostOps, ScheduledTask
from pydelegate.compiler.modes import MAX_SHOWN_STRIDE, modes_of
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
KEPT_WEIGHTS = Strategy(
    "kept-weights",
    "A row tile uses the weights that the one before left in the buffer.",
    Proof.BOARD,
    "Mesa's board tests.",
    otherwise="Fetching them again",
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
STRATEGIES = (ROW_TILES, KEPT_WEIGHTS, STREAMED_WEIGHTS, COLUMN_TILES, KERNEL_TILES)


def tile(work: Sequence[ScheduledTask], target: Target) -> list[ScheduledTask]:
    """All tasks are counted before any is made, so that too many are refused at once."""
    blame, known, plans = Blame(), dict[Hashable, list[Split]](), list[list[Split]]()
    counts: dict[tuple[int, ...], int] = {}
    for layer, nodes, *_ in work:
        with blame.on(nodes):
            if isinstance(layer, Conv) and (key := shape_key(layer)) not in known:
                known[key] = _choose(layer, target)
            plans.append(known[key] if isinstance(layer, Conv) else [])
            counts[nodes] = counts.get(nodes, 0) + (
                sum(split.tasks for split in plans[-1]) or _map_count(layer, target.chip)
            )
            check_task_count(counts[nodes], of_one_node=True)
    blame.settle()
    check_task_count(sum(counts.values()), of_one_node=False)

    tasks = []
    for number, ((layer, nodes, strategies, _, slot), splits) in enumerate(zip(work, plans, strict=True)):
        with blame.on(nodes):
            for task, own in _tiles(layer, splits, target):
                used = joined(strategies, *own, *modes_of(task))
                for strategy in used if target.turned_off else ():
                    target.require(strategy)
                tasks.append(ScheduledTask(task, nodes, used, number, slot))
    blame.settle()
    return tasks


def _choose(conv: Conv, target: Target) -> list[Split]:
    splits = best_splits(conv, target, lambda split: all(map(target.allows, _strategies(conv, split))))
    if max(conv.stride) > target.chip.max_stride and splits[0].tasks > MAX_PIECES:
        raise FEW_PIECES.error(f"a stride of {conv.stride} takes {splits[0].tasks} pieces")
    return splits


def _strategies(conv: Conv, split: Split) -> list[Strategy]:
    conditions = (
        (ROW_TILES, len(split.rows) > 1),
        (COLUMN_TILES, len(split.columns) > 1),
        (KERNEL_TILES, split.channels < conv.output.channels),
        (STREAMED_WEIGHTS, split.streams),
    )
    return [strategy for strategy, applies in conditions if applies]


def _tiles(layer: Layer, splits: list[Split], target: Target) -> Iterator[tuple[Layer, Sequence[Strategy]]]:
    if isinstance(layer, Conv):
        yield from _conv_tiles(layer, splits, target.allows(KEPT_WEIGHTS))
    elif isinstance(layer, Elementwise):
        yield from ((task, ()) for task in _map_tiles(layer, target.chip))
    else:
        yield layer, ()  # lowering uses these only where they fit


def _part(post: PostOps, first: int, channels: int, window: tuple[int, int, int, int]) -> PostOps:
    if post.second is None:
        return post
    view = post.second.view.channel_range(first, channels)
    return replace(post, second=replace(post.second, view=view if post.second.broadcast else view.window(*window)))


def _map_tile_size(layer: Elementwise, chip: Chip) -> tuple[int, int, int]:
    output, second = layer.output, layer.post.second
    channels, width = min(output.channels, chip.max_task_channels), min(output.width, chip.max_table_columns)
    height = min(chip.max_dpu_size, max(chip.max_task_atoms // (width * ceil_div(channels, output.lanes)), 1))
    narrowest = output.width % width or width
    # No capture shows a second input with a gap after each row.
    second_has_gaps = second and not second.broadcast and second.view.line != narrowest
    in_pairs_with_gaps = output.lanes > layer.source.lanes and layer.source.line != narrowest
    if second_has_gaps or in_pairs_with_gaps or max(layer.source.line, output.line) - narrowest > chip.max_notch:
        height = 1
    return height, width, channels


def _map_count(layer: Layer, chip: Chip) -> int:
    if not isinstance(layer, Elementwise):
        return 1
    (height, width, channels), output = _map_tile_size(layer, chip), layer.output
    return ceil_div(output.height, height) * ceil_div(output.width, width) * ceil_div(output.channels, channels)


def _map_tiles(layer: Elementwise, chip: Chip) -> Iterator[Elementwise]:
    (height, width, channels), output = _map_tile_size(layer, chip), layer.output
    if height >= output.height and (width, channels) == (output.width, output.channels):
        yield layer
        return
    for first in range(0, output.channels, channels):
        count = min(channels, output.channels - first)
        source, result = layer.source.channel_range(first, count), output.channel_range(first, count)
        for top in range(0, output.height, height):
            for left in range(0, output.width, width):
                window = (top, left, min(height, output.height - top), min(width, output.width - left))
                post = _part(layer.post, first, count, window)
                yield Elementwise(
                    source.window(*window), result.window(*window), post, layer.merge, layer.first_channel + first
                )


def _conv_tiles(conv: Conv, splits: list[Split], may_keep: bool) -> Iterator[tuple[Conv, list[Strategy]]]:
    dilation = (_shown_step(conv.dilation[0], conv.kernel[0]), _shown_step(conv.dilation[1], conv.kernel[1]))
    # Channels go in rising order, so that each group overwrites the spare surfaces of the one before.
    first = 0
    for split in splits:
        count, strategies = split.channels, _strategies(conv, split)
        source = conv.source.channel_range(first, count) if conv.depthwise else conv.source
        output = conv.output.channel_range(first, count)
        # Captures keep weights only from one row tile to the next, and never with a table.
        keeps = may_keep and len(split.columns) == 1 and conv.post.table is None and not split.streams
        for rows in split.rows:
            for columns in split.columns:
                window = (rows.first, columns.first, rows.outputs, columns.outputs)
                task = Conv(
                    source.window(rows.start, columns.start, rows.inputs, columns.inputs),
                    output.window(*window),
                    conv.weights,
                    _part(conv.post, first, count, window),
                    conv.depthwise,
                    (_shown_step(conv.stride[0], rows.outputs), _shown_step(conv.stride[1], columns.outputs)),
                    dilation,
                    conv.upsampling,
                    (rows.padding, columns.padding),
                    conv.pad_value,
                    conv.first_channel + first,
                    split.data_banks,
                    keeps_weights=keeps and rows.first > 0,
                )
                yield task, [*strategies, KEPT_WEIGHTS] if task.keeps_weights else strategies
        first += count


def _shown_step(step: int, count: int) -> int:
    """A stride or dilation that is never taken may as well be one that captures show."""
    return 1 if count == 1 and step > MAX_SHOWN_STRIDE else step
