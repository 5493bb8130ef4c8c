"""Lists the ways to divide a stage's results into a share for each core. A stage divides all of its results alike."""

import itertools
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from pydelegate.compiler.passes.schedule.boxes import NOWHERE, Boxes, Flags

_SURFACES, _PIXELS = 0, 1
# The middle band recomputes rows at both of its edges, so the deeper a stage, the narrower it should be.
_MIDDLE_BANDS = (0.3, 0.26, 0.2, 0.14)


class Sharing(NamedTuple):
    axis: int | None  # None gives each result whole to one core; so does a result too small to divide along the axis
    fractions: tuple[float, ...]  # for each core

    @property
    def name(self) -> str:
        return {None: "branches", _PIXELS: "rows", _SURFACES: "channels"}[self.axis]


@cache
def sharings(cores: int) -> list[Sharing]:
    found = [Sharing(axis, (1 / cores,) * cores) for axis in (None, _PIXELS, _SURFACES)]
    if cores == 3:
        found += [Sharing(_PIXELS, ((1 - middle) / 2, middle, (1 - middle) / 2)) for middle in _MIDDLE_BANDS]
        found.append(Sharing(_PIXELS, (0.5, 0.5, 0)))
    return found


@lru_cache(256)
def shares(cores: int, unit: tuple[int, int], size: tuple[int, int], repeats: int) -> tuple[Boxes, Flags]:
    """Divide a storage of this size, at multiples of its unit, by each sharing, so many times in a row.

    Returns the boxes by side, core and sharing, and whether each sharing divides it at all. Where one does not, every
    core's box is the whole, and the caller chooses among them.
    """
    boxes, is_divided = [], []
    for axis, fractions in sharings(cores):
        own = [[0.0, 0.0, -size[0], -size[1]] for _ in fractions]
        is_divided.append(axis is not None and size[axis] > unit[axis])
        if axis is not None and is_divided[-1]:
            count = -(-size[axis] // unit[axis])
            cuts = [round(part * count) * unit[axis] for part in itertools.accumulate(fractions, initial=0.0)]
            for box, (start, stop) in zip(own, itertools.pairwise(cuts), strict=True):
                box[axis], box[axis + 2] = start, -min(stop, size[axis])
                if start == stop:
                    box[:] = [NOWHERE] * 4
        boxes.append(own)
    return np.repeat(np.transpose(boxes), repeats, axis=2), np.repeat(is_divided, repeats)
