"""Maps pieces of a layer to the memory that they touch, and wanted memory back to the pieces that write it.

Layers may view one storage in different shapes. To compare them, a storage is taken for a table with a row for each
surface, of `pitch` pixels each, and whatever a piece touches is rounded out to a box of that table.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pydelegate.compiler.passes.schedule.boxes import NOWHERE, Boxes, is_empty, one_box
from pydelegate.compiler.passes.schedule.grids import Access, IndexMap
from pydelegate.npu.elements import ATOM_BYTES

_CACHED = 1024
IS_EMPTY = 4  # the row that follows a piece's four sides, in what `Writers.of` returns


class Dimension(NamedTuple):
    """A view's surfaces, or its lines."""

    size: int
    stride: int  # in atoms
    touched: IndexMap


class Pattern(NamedTuple):
    """The atoms of an access, without its storage, so that layers of the same shape share their results below."""

    start: int
    surfaces: Dimension
    lines: Dimension
    line_atoms: int  # from a line's first atom to past its last

    @classmethod
    def of(cls, access: Access, axis: int) -> "Pattern":
        view = access.view
        strides = (view.line, view.column_pitch)
        surfaces = Dimension(view.atoms, view.surface, access.surfaces)
        lines = Dimension(view.extent(axis), strides[axis], access.lines)
        line_atoms = (view.extent(1 - axis) - 1) * strides[1 - axis] + 1
        # Surfaces that lie inside each line, and that every piece touches, are only a longer line.
        if not access.surfaces.scale and (all_atoms := (view.atoms - 1) * view.surface + line_atoms) <= lines.stride:
            surfaces, line_atoms = Dimension(1, view.surface, IndexMap.all_of(1)), all_atoms
        return cls(view.offset // ATOM_BYTES, surfaces, lines, line_atoms)

    @property
    def surface_atoms(self) -> int:
        """From a surface's first atom to past its last."""
        return (self.lines.size - 1) * self.lines.stride + self.line_atoms


class Footprint(NamedTuple):
    """The box of a storage that a piece touches. Each side is linear in the piece's sides, so this is a matrix."""

    matrix: Boxes
    divisor: int  # the product is divided by this, and rounded down
    bounds: Boxes  # what the whole layer touches

    def of(self, pieces: Boxes) -> Boxes:
        """Return a box for each piece. Those are in the form that `Writers.of` gives."""
        boxes = self.matrix @ pieces
        return np.maximum(boxes if self.divisor == 1 else np.floor(boxes / self.divisor), self.bounds)


@lru_cache(_CACHED)
def footprint(pattern: Pattern, pitch: int) -> Footprint:
    # An offset in atoms is so many whole rows of the table, and so many pixels more.
    offsets = (pattern.start, pattern.surfaces.stride, pattern.lines.stride)
    in_rows, in_pixels = [offset // pitch for offset in offsets], [offset % pitch for offset in offsets]
    rows, pixels, divisor = _sides(pattern, in_rows, 1), _sides(pattern, in_pixels, pattern.line_atoms), 1
    if -pixels[1][-1] > pitch:
        # The access runs on from one row of the table into the next. So count in atoms, and take whole rows.
        rows, divisor = _sides(pattern, list(offsets), pattern.line_atoms), pitch
        pixels = _sides(pattern, [0, 0, 0], pitch * pitch)
    sides = np.array([rows[0], pixels[0], rows[1], pixels[1]], np.float64)
    return Footprint(sides[:, :-1].copy(), divisor, np.floor(sides[:, -1:] / divisor))


def _sides(pattern: Pattern, offsets: list[int], size: int) -> tuple[list[float], list[float]]:
    """Return the matrix's rows for one coordinate's start and negated stop, each followed by the whole layer's.

    Line j of surface i starts at first + i·by_surface + j·by_line in that coordinate, and takes up `size`.
    """
    first, by_surface, by_line = offsets
    surfaces, lines = pattern.surfaces.touched, pattern.lines.touched
    scales = [surfaces.scale * by_surface, lines.scale * by_line]
    if_empty = NOWHERE * NOWHERE  # which is still nowhere after the division
    start = first + surfaces.lead * by_surface + lines.lead * by_line
    stop = first + (surfaces.tail - 1) * by_surface + (lines.tail - 1) * by_line + size
    end = first + (pattern.surfaces.size - 1) * by_surface + (pattern.lines.size - 1) * by_line + size
    return [*scales, 0, 0, if_empty, start, first], [0, 0, *scales, if_empty, -stop, -end]


class Writers(NamedTuple):
    """The piece of a layer that writes into a box of its result: the inverse of its output's footprint."""

    shift: Boxes  # added to a box, so that dividing by `unit` and rounding up gives the piece
    unit: Boxes  # the surfaces and pixels from one unit to the next, for the starts and again for the stops
    bounds: Boxes
    undivided: Boxes | None  # the whole grid, if the output is so laid out that any box which it meets needs all of it

    def of(self, wanted: Boxes) -> Boxes:
        """Return a piece for each box: its four sides, then 1 if it is empty, then a 1 for the matrix's constants."""
        pieces = np.ones((6, wanted.shape[1]))
        np.maximum(np.ceil((wanted + self.shift) / self.unit), self.bounds, out=pieces[:4])
        pieces[IS_EMPTY] = is_empty(pieces[:4])
        if self.undivided is not None:
            pieces[:4] = self.undivided
        return pieces


@lru_cache(_CACHED)
def writers(output: Pattern, pitch: int, groups: int, lines: int) -> Writers:
    """Invert the footprint of a layer's output, given the size of the layer's grid."""
    top, left, bottom, right = footprint(output, pitch).bounds[:, 0] * (1, 1, -1, -1)
    fits_table = output.surfaces.size == 1 or output.surfaces.stride == pitch
    fits_table &= output.start % pitch + output.surface_atoms <= pitch
    # A unit is `height` surfaces by `width` pixels, and the next starts `stride` pixels on. At first it is everything.
    height, width, stride = bottom - top, right - left, right - left
    if fits_table and output.surfaces.touched.scale:
        height = output.surfaces.touched.scale
    if fits_table and (count := output.lines.touched.scale) and output.lines.stride:
        width, stride = (count - 1) * output.lines.stride + output.line_atoms, count * output.lines.stride
    # The first unit that ends after a box's start, and the last that starts before its stop.
    shift = one_box(1 - height - top, 1 - width - left, 1 - height + top, 1 - stride + left)
    unit, whole = one_box(height, stride, height, stride), one_box(0, 0, -groups, -lines)
    return Writers(shift, unit, whole, None) if fits_table else Writers(shift, unit, one_box(0, 0, -1, -1), whole)
