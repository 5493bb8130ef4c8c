"""How a layer may be cut among cores, and what each piece then reads and writes.

A layer is a grid of units: groups of channels by rows, or by columns where it is one row. A piece is a rectangle of it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from pydelegate.compiler.ir.access import reads, with_views, writes
from pydelegate.compiler.ir.layers import BlockTranspose, Conv, Elementwise, Layer, Merge
from pydelegate.compiler.ir.views import Storage, View
from pydelegate.compiler.passes.cut import COLUMNS, ROWS, Sweep, cut
from pydelegate.compiler.passes.tile import COLUMN_TILES, KERNEL_TILES, ROW_TILES
from pydelegate.compiler.target import Target
from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.groups import DENSE_GROUP_ATOMS, DEPTHWISE_GROUP_ATOMS

# A few long rows divide badly by three. Rows this long are a sequence's or a list's, which no window reads.
_FEW_ROWS, _LONG_ROW = 24, 512
_TILES = (ROW_TILES, COLUMN_TILES)


class Reach(NamedTuple):
    """The units from `first` to before `stop` touch the indices from first·scale + lead to before stop·scale + tail."""

    scale: int
    lead: int = 0
    tail: int = 0

    @classmethod
    def every(cls, count: int) -> "Reach":
        return cls(0, 0, count)

    def indices(self, units: range, count: int) -> range:
        return range(max(units.start * self.scale + self.lead, 0), min(units.stop * self.scale + self.tail, count))


class Access(NamedTuple):
    view: View
    surfaces: Reach
    lines: Reach  # rows, or columns


class Piece(NamedTuple):
    groups: range
    lines: range


class Grid(NamedTuple):
    layer: Layer
    groups: int
    lines: int
    by_columns: bool
    output: Access  # with spare surfaces
    inputs: tuple[Access, ...]  # the source first

    @property
    def result(self) -> Storage:
        return self.output.view.storage

    def extent(self, view: View) -> int:
        return view.width if self.by_columns else view.height


def grid_of(layer: Layer, target: Target) -> Grid:
    layer = _as_one_row(layer)
    by_columns = isinstance(layer, Conv | Elementwise) and layer.source.height == layer.output.height == 1
    (source, *others), output = reads(layer), writes(layer)
    group, window = _group_atoms(layer, target), _window(layer, by_columns, target)

    def access(view: View, by_group: bool, lines: Reach | None) -> Access:
        surfaces = Reach(group) if group and by_group else Reach.every(view.atoms)
        return Access(view, surfaces, lines or Reach.every(view.width if by_columns else view.height))

    own = window and Reach(_lines_in_unit(layer, by_columns))
    inputs = [access(source, not isinstance(layer, Conv) or layer.depthwise, window)]
    if isinstance(layer, Conv | Elementwise) and (second := layer.post.second):
        inputs.append(access(others.pop(0), True, None if second.broadcast else own))
    inputs += (access(view, False, None) for view in others)
    groups = ceil_div(output.atoms, group) if group else 1
    lines = ceil_div(output.width if by_columns else output.height, own.scale) if own else 1
    return Grid(layer, groups, lines, by_columns, access(output, True, own), tuple(inputs))


def _as_one_row(layer: Layer) -> Layer:
    output = layer.output
    if not (isinstance(layer, Elementwise) and 1 < output.height < _FEW_ROWS and output.width >= _LONG_ROW):
        return layer
    if not all(view.is_dense for view in (output, *reads(layer))):
        return layer
    return with_views(layer, lambda view: view.reshaped(1, view.pixels))


def _group_atoms(layer: Layer, target: Target) -> int:
    """The surfaces in a unit, or 0 if all stay together. A convolution may write the whole of a group."""
    if isinstance(layer, BlockTranspose) or layer.source.lanes != layer.output.lanes:
        return 0
    if not isinstance(layer, Conv):
        return 1
    if not target.allows(KERNEL_TILES):
        return 0
    return DEPTHWISE_GROUP_ATOMS if layer.depthwise else DENSE_GROUP_ATOMS


def _lines_in_unit(layer: Layer, axis: int) -> int:
    """So many lines of the output lie between two of the source."""
    return layer.upsampling[axis] if isinstance(layer, Conv) else 1


def _window(layer: Layer, axis: int, target: Target) -> Reach | None:
    """The source's lines under each unit, or None if all stay together."""
    if isinstance(layer, BlockTranspose):
        return None
    if isinstance(layer, Elementwise):
        return Reach(1)
    if isinstance(layer, Conv) and ((axis and layer.source.packed) or not target.allows(_TILES[axis])):
        return None
    field = (layer.receptive_field if isinstance(layer, Conv) else layer.kernel)[axis]
    stride, padding, spread = layer.stride[axis], layer.padding[axis], _lines_in_unit(layer, axis)
    size, outputs = (view.width if axis else view.height for view in (layer.source, layer.output))
    # No task can be made of a window that lies wholly in the padding.
    if padding >= field or field < spread or (outputs - 1) * stride - padding > (size - 1) * spread:
        return None
    return Reach(stride, ceil_div(-padding, spread), (field - 1 - stride - padding) // spread + 1)


def layer_of(grid: Grid, piece: Piece, moved: Mapping[Storage, Storage]) -> Layer:
    """It touches no more than the grid's accesses say, with some storages in place of others."""
    layer, axis = grid.layer, grid.by_columns
    bands = [Sweep.of(layer, each).whole() for each in (ROWS, COLUMNS)]
    if grid.output.lines.scale:
        bands[axis] = Sweep.of(layer, axis).band(grid.output.lines.indices(piece.lines, layer.output.extent(axis)))
    surfaces = grid.output.surfaces.indices(piece.groups, layer.output.atoms)
    channels = range(surfaces.start * layer.output.lanes, surfaces.stop * layer.output.lanes)
    layer = cut(layer, channels, *bands)

    def relocated(view: View) -> View:
        if axis and view.is_dense and len(piece.lines) < grid.lines:
            view = view.reshaped(1, view.pixels)  # what is left of one row has no gap after it
        return view._replace(storage=moved[view.storage]) if view.storage in moved else view

    layer = with_views(layer, relocated)
    return replace(layer, merge=_merge(layer.merge, moved)) if isinstance(layer, Elementwise) and layer.merge else layer


def _merge(merge: Merge, moved: Mapping[Storage, Storage]) -> Merge | None:
    """A private storage cannot lie inside a shared one, nor the other way round."""
    if (merge.part in moved) != (merge.whole in moved):
        return None
    return replace(merge, part=moved[merge.part], whole=moved[merge.whole]) if merge.part in moved else merge
