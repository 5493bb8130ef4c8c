"""Cuts a piece into tiles of three axes that fit the cache, in the order that the loops in c/ are quick at."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.axes import Axis, merged_axes
from pydelegate.driver.packing._packing import lib
from pydelegate.npu.elements import ATOM_BYTES

_ONE = Axis(1, 1, 1)
_SHORTEST_TRANSPOSED = ATOM_BYTES // 2  # the side of a square of float16; less moves value by value anyway
_FEWEST_PIXELS = 16  # so that a tile uses whole cache lines of each surface


class Tiles(NamedTuple):
    axes: tuple[Axis, ...]
    starts: NDArray[np.int64]  # [tile, host or stored]


def cut_into_tiles(axes: Sequence[Axis], start: int, first_stored: int) -> Iterator[Tiles]:
    rest = merged_axes(axes, by_source=True)
    columns = rest.pop() if rest and rest[-1].source == 1 else _ONE
    lanes = [axis for axis in rest if axis.destination == 1]
    transposes = bool(lanes) and columns.destination != 1 and columns.size >= _SHORTEST_TRANSPOSED
    rows = lanes[0] if transposes else rest[-1] if rest else _ONE
    if rows in rest:
        rest.remove(rows)
    planes = rest.pop() if rest else _ONE

    starts = np.array([[start, first_stored]], np.int64)
    for axis in rest:
        starts = _repeated(starts, axis)
    if not transposes:
        width = min(columns.size, lib.TILE_VALUES // min(rows.size, _FEWEST_PIXELS))
        height = min(rows.size, max(1, lib.TILE_VALUES // width // min(planes.size, _FEWEST_PIXELS)))
    else:
        height = min(rows.size, ATOM_BYTES)
        width = min(columns.size, lib.TILE_VALUES // height // ATOM_BYTES * ATOM_BYTES)
    yield from _cut((planes, rows, columns), (lib.TILE_VALUES // (width * height), height, width), starts)


def _cut(
    axes: Sequence[Axis], limits: Sequence[int], starts: NDArray[np.int64], done: tuple[Axis, ...] = ()
) -> Iterator[Tiles]:
    """Cut each axis into whole tiles, and a shorter one for what they leave."""
    if not axes:
        yield Tiles(done, starts)
        return
    (size, host, stored), length = axes[0], min(axes[0].size, limits[0])
    whole, left = divmod(size, length)
    for first, count, length_here in ((0, whole, length), (size - left, 1, left)):
        if length_here:
            moved = _repeated(starts + (first * host, first * stored), Axis(count, length * host, length * stored))
            yield from _cut(axes[1:], limits[1:], moved, (*done, Axis(length_here, host, stored)))


def _repeated(starts: NDArray[np.int64], axis: Axis) -> NDArray[np.int64]:
    if axis.size == 1:
        return starts
    repeated: NDArray[np.int64] = starts[:, None] + np.arange(axis.size)[:, None] * axis[1:]
    return repeated.reshape(-1, 2)
