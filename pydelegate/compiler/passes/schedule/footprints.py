"""Between the pieces of a layer and the memory that they touch, for many pieces at once.

A storage is taken for a table of surfaces by pixels. A *box* is a rectangle of that table, or of a layer's grid, along
an array's first axis: its two starts, and then its two stops negated. So the least of two boxes holds both, and the
greatest is what they share.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.passes.schedule.pieces import Access, Reach
from pydelegate.npu.elements import ATOM_BYTES

Boxes = NDArray[np.float64]  # whole numbers, as floats since NumPy multiplies matrices of those far faster

NOWHERE = float(1 << 40)  # each side of an empty box; past any index, and still exact
_CACHED = 1024


class Loops(NamedTuple):
    """An access in atoms, apart from its storage."""

    start: int
    surfaces: tuple[int, int, Reach]  # how many, how far apart, and which of them a piece touches
    lines: tuple[int, int, Reach]
    line_atoms: int  # from a line's first atom to past its last

    @classmethod
    def of(cls, access: Access, by_columns: bool) -> "Loops":
        view = access.view
        rows, columns = (view.height, view.line), (view.width, view.column_pitch)
        (count, stride), (others, spacing) = (columns, rows) if by_columns else (rows, columns)
        surfaces, lines = (view.atoms, view.surface, access.surfaces), (count, stride, access.lines)
        return cls(view.offset // ATOM_BYTES, surfaces, lines, (others - 1) * spacing + 1)

    @property
    def surface_atoms(self) -> int:
        return (self.lines[0] - 1) * self.lines[1] + self.line_atoms


class Footprint(NamedTuple):
    matrix: Boxes  # from a piece's box, followed by 1 if it is empty, and by 1
    divisor: int  # the result is divided by this, and rounded down
    bounds: Boxes  # of the whole layer

    def boxes(self, pieces: Boxes) -> Boxes:
        boxes = self.matrix @ pieces
        return np.maximum(boxes if self.divisor == 1 else np.floor(boxes / self.divisor), self.bounds)


@lru_cache(_CACHED)
def footprint(loops: Loops, pitch: int) -> Footprint:
    """What pieces touch of a storage whose surfaces have `pitch` pixels."""
    first_surface, first_pixel = divmod(loops.start, pitch)
    steps = [divmod(stride, pitch) for _, stride, _ in (loops.surfaces, loops.lines)]
    surfaces = _sides(loops, first_surface, steps[0][0], steps[1][0], 1)
    pixels = _sides(loops, first_pixel, steps[0][1], steps[1][1], loops.line_atoms)
    divisor = 1
    if -pixels[1][-1] > pitch:  # it runs on from one surface into the next, so all their pixels count
        surfaces, divisor = _sides(loops, loops.start, loops.surfaces[1], loops.lines[1], loops.line_atoms), pitch
        pixels = _sides(loops, 0, 0, 0, pitch * pitch)
    rows = np.array([surfaces[0], pixels[0], surfaces[1], pixels[1]], np.float64)
    return Footprint(rows[:, :-1].copy(), divisor, np.floor(rows[:, -1:] / divisor))


def _sides(loops: Loops, first: int, by_surface: int, by_line: int, size: int) -> tuple[list[float], list[float]]:
    """One coordinate's two rows of the matrix, each followed by its bound."""
    (surfaces, _, across), (lines, _, along) = loops.surfaces, loops.lines
    scales, empty = [across.scale * by_surface, along.scale * by_line], NOWHERE * NOWHERE
    start = first + across.lead * by_surface + along.lead * by_line
    stop = first + (across.tail - 1) * by_surface + (along.tail - 1) * by_line + size
    end = first + (surfaces - 1) * by_surface + (lines - 1) * by_line + size
    return [*scales, 0, 0, empty, start, first], [0, 0, *scales, empty, -stop, -end]


class Units(NamedTuple):
    """Where a layer's units write. All are boxes."""

    shift: Boxes
    steps: Boxes
    bounds: Boxes
    undivided: Boxes | None  # the layer's whole grid, if any box that it meets needs all of it

    def pieces(self, wanted: Boxes) -> Boxes:
        """The units that write into each box, in the form that a footprint takes."""
        pieces = np.ones((6, wanted.shape[1]))
        np.maximum(np.ceil((wanted + self.shift) / self.steps), self.bounds, out=pieces[:4])
        sizes = pieces[:2] + pieces[2:4]
        pieces[4] = np.maximum(sizes[0], sizes[1]) >= 0
        if self.undivided is not None:
            pieces[:4] = self.undivided
        return pieces


@lru_cache(_CACHED)
def units(loops: Loops, pitch: int, groups: int, lines: int) -> Units:
    """`loops` is what a layer with such a grid writes."""
    first_surface, top, surface_stop, bottom = footprint(loops, pitch).bounds[:, 0] * (1, 1, -1, -1)
    (count, spacing, across), (_, stride, along) = loops.surfaces, loops.lines
    in_table = (count == 1 or spacing == pitch) and loops.start % pitch + loops.surface_atoms <= pitch
    group, step, size = surface_stop - first_surface, bottom - top, bottom - top
    if in_table and across.scale:
        group = across.scale
    if in_table and along.scale and stride:
        step, size = along.scale * stride, (along.scale - 1) * stride + loops.line_atoms
    whole = _column(0, 0, -groups, -lines)
    shift = _column(1 - group - first_surface, 1 - size - top, 1 - group + first_surface, 1 - step + top)
    steps = _column(group, step, group, step)
    return Units(shift, steps, whole, None) if in_table else Units(shift, steps, _column(0, 0, -1, -1), whole)


def _column(*values: float) -> Boxes:
    return np.array(values, np.float64)[:, None]


def overlap(boxes: Boxes) -> NDArray[np.bool_]:
    """For [side, core, plan]: the plans in which two cores' boxes meet."""
    shared = np.maximum(boxes, boxes[:, range(-1, boxes.shape[1] - 1)])
    sizes = shared[:2] + shared[2:]
    met: NDArray[np.bool_] = np.maximum(sizes[0], sizes[1]).min(axis=0) < 0
    return met
