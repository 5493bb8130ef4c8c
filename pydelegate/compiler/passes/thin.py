"""Fills the MAC array where a convolution has too few channels or kernels, by taking rows for channels.

`row_pairs.py` and `row_bands.py` offer the ways, and the quickest is taken. All sum the same terms. The choice is made
after scheduling, for each core's own piece, unless the bytes could then depend on the number of cores.
"""

from collections.abc import Callable, Hashable, Sequence

from pydelegate.compiler import cost
from pydelegate.compiler.ir.access import reads
from pydelegate.compiler.ir.layers import Conv, ScheduledTask
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.modes import MAX_SHOWN_STRIDE, modes_of
from pydelegate.compiler.passes.cut import ROWS, Sweep
from pydelegate.compiler.passes.row_bands import ROW_BANDS, in_row_bands
from pydelegate.compiler.passes.row_pairs import ROW_PAIRS, in_row_pairs
from pydelegate.compiler.passes.splits import shape_key, tiled_ms
from pydelegate.compiler.passes.tile import KERNEL_TILES, ROW_TILES
from pydelegate.compiler.strategy import Strategy, joined
from pydelegate.compiler.target import Target

_WAYS = {ROW_PAIRS: in_row_pairs, ROW_BANDS: in_row_bands}


def fill_thin_layers(layers: Sequence[ScheduledTask], target: Target) -> list[ScheduledTask]:
    """Fill, before scheduling, the layers whose rounding depends on the way."""
    return _filled(layers, target, _may_round_otherwise)


def fill_thin_pieces(layers: Sequence[ScheduledTask], target: Target) -> list[ScheduledTask]:
    """Fill, after scheduling, the layers that give the same bytes in every way."""
    return _filled(layers, target, lambda conv: not _may_round_otherwise(conv))


def _may_round_otherwise(conv: Conv) -> bool:
    """Tell whether some way regroups a float layer's source, and so adds its terms in another order."""
    pairs_source = conv.source.atoms == 1 and conv.kernel[0] > 1
    bands_source = conv.output.atoms == 1 and conv.post.second is not None
    return conv.source.element.is_float and not conv.depthwise and (pairs_source or bands_source)


def _filled(layers: Sequence[ScheduledTask], target: Target, wanted: Callable[[Conv], bool]) -> list[ScheduledTask]:
    if not (target.allows(ROW_TILES) and target.allows(KERNEL_TILES)):  # the ways cut a layer as these do
        return list(layers)
    filled, without_gain = [], set[Hashable]()
    for each in layers:
        conv, found = each.layer, None
        if isinstance(conv, Conv) and each.strategies.isdisjoint(_WAYS) and wanted(conv) and _is_plain(conv):
            found = None if (key := shape_key(conv)) in without_gain else _quickest_way(conv, target)
            if not found:
                without_gain.add(key)
        if found:
            strategies = joined(each.strategies, found[0])
            filled += [each._replace(layer=layer, strategies=strategies) for layer in found[1]]
        else:
            filled.append(each)
    return filled


def _is_plain(conv: Conv) -> bool:
    """Tell whether a layer has constant operands and whole pixels, and every window of it reaches a real row."""
    computed = (conv.weights.source, conv.post.bs and conv.post.bs.addend)
    if any(isinstance(operand, View) for operand in computed) or conv.source.element is not conv.output.element:
        return False
    if any(view.storage is conv.output.storage for view in reads(conv)):  # a seam is computed twice
        return False
    inputs, outputs, field, stride, padding, _ = Sweep.of(conv, ROWS)
    reaches_rows = padding < field and (outputs - 1) * stride - padding < inputs
    return reaches_rows and conv.upsampling == (1, 1) and conv.output.column_pitch == 1


def _quickest_way(conv: Conv, target: Target) -> tuple[Strategy, list[Conv]] | None:
    """Return a strategy and the layers that replace this one, if any are worth it."""
    if cost.is_mostly_overhead(cost.layer_ms(conv, target), target):
        return None
    ways = [
        (strategy, layers)
        for strategy, ways_of in _WAYS.items()
        if target.allows(strategy)
        for layers in ways_of(conv)
        if all(_is_as_proven(layer, conv, target) for layer in layers)
    ]
    if not ways:
        return None
    times = [sum(tiled_ms(layer, target) for layer in layers) for _, layers in ways]
    strategy, layers = ways[times.index(min(times))]
    # What a task's start costs is the least certain of the times, so each new layer must repay it twice.
    saved_ms = tiled_ms(conv, target) - min(times)
    return (strategy, layers) if cost.is_worth_a_strategy(saved_ms / len(layers), target) else None


def _is_as_proven(layer: Conv, original: Conv, target: Target) -> bool:
    """Tell whether a layer needs no mode that the original did without, such as a stride that no board has run."""
    chip = target.chip
    if max(layer.kernel) > chip.max_kernel or layer.stride[0] > max(original.stride[0], MAX_SHOWN_STRIDE):
        return False
    if not layer.depthwise and chip.is_too_deep(layer.kernel, layer.source.atoms * layer.source.lanes):
        return False
    return set(modes_of(layer)) <= set(modes_of(original))
