"""The one way to get a value from one layout into another.

Whole atoms are moved by copies. Where values must also change lanes, a selecting convolution first lines them up in
atoms, and another afterwards closes the gaps between those atoms. Each step is left out when it would do nothing.
Where nothing at all stays in the lanes, the DPU's transposing mode takes the convolutions' place.

A selection among many channels has as many weights as the square of their count. Such a value takes a detour through
layouts with fewer channels, which `detours.py` chooses.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydelegate.axes import Axis
from pydelegate.compiler.ir.layout import Factor, Layout, extent, paired, positions
from pydelegate.compiler.ir.views import View, new_view, surface_pixels
from pydelegate.compiler.lower.basics import mask_lanes, select, selection_bytes
from pydelegate.compiler.lower.detours import detours, packed_strides
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.lower.moves import BLOCK_TRANSPOSE, move_atoms, transposed_blocks
from pydelegate.compiler.refusals import RELAYOUT_PAYS
from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.elements import ATOM_BYTES

ViewShape = tuple[int, int, int]  # rows, columns, channels
Pairs = Sequence[tuple[Factor, Factor]]  # of the source and of the destination

# For one selection: so many bytes, and so many times the value's own. A detour costs a few more tasks, so it is taken
# only past the first budget. Past the second, fetching the weights alone takes longer than the CPU's transpose.
_WEIGHT_BUDGETS = ((2 << 20, 4), (16 << 20, 16))


class Placed(NamedTuple):
    """Where a value lies. The view gives only the address, the type and the surfaces' pitch; the layout the rest."""

    view: View
    layout: Layout


class _OverBudgetError(Exception):
    """A selection would need more weights than this attempt allows."""


def relayout(layers: LayerList, placed: Placed, destination: Layout, grid: ViewShape) -> View:
    """Return a view of `grid` that holds the value as `destination` says, by the shortest route with few weights."""
    if placed.layout == destination:
        return _at(placed, grid, placed.view.surface)
    if paired(placed.layout, destination) is None:
        placed = _by_common_factor(layers, placed, destination)
    value_bytes = math.prod(factor.size for factor in destination.factors) * placed.view.element.bytes
    routes = [[], *detours(placed.layout, destination, placed.view.lanes)]
    start = len(layers.entries)
    for (fixed, share), route in itertools.product(_WEIGHT_BUDGETS, routes):
        budget, reached = fixed + share * value_bytes, placed
        try:
            for stop in route:
                reached = Placed(_directly(layers, reached, stop, _grid_of(stop), budget), stop)
            return _directly(layers, reached, destination, grid, budget)
        except _OverBudgetError:
            del layers.entries[start:]
    raise RELAYOUT_PAYS.error(f"rearranging its {value_bytes} bytes takes over {budget >> 20} MiB of weights")


def _grid_of(layout: Layout) -> ViewShape:
    pixels = extent(factor for factor in layout.factors if not factor.in_lanes)
    return 1, pixels, extent(factor for factor in layout.factors if factor.in_lanes)


def _directly(layers: LayerList, placed: Placed, destination: Layout, grid: ViewShape, budget: int) -> View:
    """Move a value between two layouts that share their factors. No selection takes more weights than `budget`."""
    view, lanes = placed.view, placed.view.lanes
    if placed.layout == destination:
        return _at(placed, grid, view.surface)
    pairs = paired(placed.layout, destination)
    assert pairs is not None

    kept = sorted(((one, other) for one, other in pairs if one.in_lanes and other.in_lanes), key=_destination_order)
    arriving = [other for one, other in pairs if other.in_lanes and not one.in_lanes]
    leaving = [one for one, other in pairs if one.in_lanes and not other.in_lanes]
    if not kept and any(factor.stride % lanes for factor in arriving + leaving) and layers.allows(BLOCK_TRANSPOSE):
        return _directly(layers, _transposed(layers, placed, pairs, budget), destination, grid, budget)
    if any(factor.stride % lanes for factor in arriving):
        # The values that join the lanes do so as whole atoms first.
        strides = _with_whole_atoms(arriving, [other for _, other in kept], lanes)
        wide = Layout.of(other._replace(stride=strides.get(other, other.stride)) for _, other in pairs)
        channels = extent(factor for factor in wide.factors if factor.in_lanes)
        source = _directly(layers, placed, wide, (*grid[:2], channels), budget)
        output = new_view(*grid, view.element)
        _select_lanes(layers, source, output, [(f._replace(stride=strides[f]), f) for f in strides], 0, budget)
        return output

    inner = [(one, other) for one, other in kept if one.stride % lanes or other.stride % lanes]
    lined_up = all(one.stride == other.stride for one, other in inner) and placed.layout.first_channel % lanes == 0
    if not lined_up or any(factor.stride % lanes for factor in leaving):
        return _directly(layers, _lined_up(layers, placed, pairs, grid, budget), destination, grid, budget)

    surfaces = ceil_div(extent(other for _, other in inner), lanes)
    pixel_loops = [_loop(view, one, other.stride) for one, other in pairs if not other.in_lanes]
    surface_loops = [Axis(surfaces, view.surface, 1)]
    surface_loops += [
        _loop(view, one, other.stride // lanes) for one, other in pairs if other.in_lanes and (one, other) not in inner
    ]
    pitches = {loop.source / loop.destination for loop in surface_loops if loop.size > 1} or {
        surface_pixels(grid[0] * grid[1])
    }
    pitch = pitches.pop()
    if (
        not pitches
        and pitch == int(pitch) >= grid[0] * grid[1]
        and all(loop.source == loop.destination for loop in pixel_loops)
    ):
        return _at(placed, grid, int(pitch))
    output = new_view(*grid, view.element)
    loops = pixel_loops + [loop._replace(destination=loop.destination * output.surface) for loop in surface_loops]
    move_atoms(layers, _at(placed, grid, view.surface), output, loops)
    return output


def _destination_order(pair: tuple[Factor, Factor]) -> int:
    return -pair[1].stride


def _loop(view: View, source: Factor, destination: int) -> Axis:
    return Axis(
        source.size, source.stride // view.lanes * view.surface if source.in_lanes else source.stride, destination
    )


def _at(placed: Placed, grid: ViewShape, surface: int) -> View:
    """Return a view that starts with the atom of the first value."""
    view, layout = placed
    offset = view.offset + (layout.first_channel // view.lanes * view.surface + layout.first_pixel) * ATOM_BYTES
    return View(view.storage, offset, *grid, grid[1], surface, view.element)


def _with_whole_atoms(outer: Sequence[Factor], inner: Sequence[Factor], lanes: int) -> dict[Factor, int]:
    room = round_up(math.prod(factor.size for factor in inner), lanes)
    return packed_strides(inner) | packed_strides(sorted(outer, key=lambda factor: -factor.stride), room)


def _select_lanes(layers: LayerList, source: View, output: View, pairs: Pairs, first: int, budget: int) -> None:
    indices = np.full(output.channels, -1)
    indices[positions(other for _, other in pairs)] = positions((one for one, _ in pairs), first)
    if selection_bytes(indices, source.element) > budget:
        raise _OverBudgetError
    select(layers, source, output, indices)


def _lined_up(layers: LayerList, placed: Placed, pairs: Pairs, grid: ViewShape, budget: int) -> Placed:
    """Keep the pixels. Put what stays in the lanes where the destination has it, and the rest atoms apart."""
    view, layout = placed
    lanes, first = view.lanes, layout.first_channel % view.lanes
    in_lanes = [(one, other) for one, other in pairs if one.in_lanes]
    strides = {one: other.stride for one, other in in_lanes if other.in_lanes}
    room = round_up(extent(other for _, other in in_lanes if other.in_lanes), lanes)
    leaving = sorted((pair for pair in in_lanes if not pair[1].in_lanes), key=_destination_order)
    strides |= packed_strides([one for one, _ in leaving], room)
    moved = [(one, one._replace(stride=strides[one])) for one, _ in in_lanes]

    pixels = sorted((one for one, _ in pairs if not one.in_lanes), key=lambda factor: -factor.stride)
    count, read = math.prod(factor.size for factor in pixels), first + extent(one for one, _ in in_lanes)
    width = grid[1] if count % grid[1] == 0 else pixels[-1].size if pixels else 1
    source, strides = _at(placed, (count // width, width, read), view.surface), strides | packed_strides(pixels)
    if extent(pixels) > count:
        dense = new_view(source.height, width, read, view.element)
        loops = [Axis(factor.size, factor.stride, strides[factor]) for factor in pixels]
        move_atoms(layers, source, dense, [*loops, Axis(source.atoms, view.surface, dense.surface)])
        source = dense
    output = new_view(source.height, width, extent(other for _, other in moved), view.element)
    _select_lanes(layers, source, output, moved, first, budget)
    return Placed(output, Layout.of(one._replace(stride=strides[one]) for one, _ in pairs))


def _transposed(layers: LayerList, placed: Placed, pairs: Pairs, budget: int) -> Placed:
    """Transpose what the destination has in the lanes into them. The pixels that stay lie whole atoms apart."""
    lanes = placed.view.lanes
    leaving = sorted((one for one, _ in pairs if one.in_lanes), key=lambda factor: -factor.stride)
    arriving = [one for one, _ in sorted((pair for pair in pairs if pair[1].in_lanes), key=_destination_order)]
    staying = [one for one, other in pairs if not (one.in_lanes or other.in_lanes)]
    strides = packed_strides(leaving) | _with_whole_atoms(staying, arriving, lanes)
    ready = Layout.of(one._replace(stride=strides[one]) for one, _ in pairs)
    real, runs = math.prod(factor.size for factor in arriving), math.prod(factor.size for factor in staying)
    grid = (runs, round_up(real, lanes) if staying else real, math.prod(factor.size for factor in leaving))
    output = transposed_blocks(layers, _directly(layers, placed, ready, grid, budget))
    if output.element.is_float and real % lanes:
        last = output.channel_range(real // lanes * lanes, runs * lanes)
        mask_lanes(layers, last._replace(surface=ceil_div(real, lanes) * output.surface), real % lanes)
    return Placed(output, Layout.of(factor._replace(in_lanes=not factor.in_lanes) for factor in ready.factors))


def _by_common_factor(layers: LayerList, placed: Placed, destination: Layout) -> Placed:
    """Move a value to a layout that shares factors with both: rows of 2, between rows of 6 and rows of 4."""
    size = math.prod(factor.size for factor in destination.factors)
    channels = math.gcd(placed.layout.factors[-1].size, destination.factors[-1].size)
    between = Layout.plain((size // channels, channels))
    return Placed(relayout(layers, placed, between, (1, size // channels, channels)), between)
