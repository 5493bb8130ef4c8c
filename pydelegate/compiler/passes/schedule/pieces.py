"""How a layer may be cut among cores, and what each piece then reads and writes.

A layer is a grid of units: groups of channels by rows, or by columns where it is one row. A piece is a rectangle of it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pydelegate.compiler.ir.access import reads, writes
from pydelegate.compiler.ir.layers import BlockTranspose, Conv, Elementwise, Layer, MaxPool, Merge, Unpool
from pydelegate.compiler.ir.views import Storage, View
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
    output, source, *others = (view.reshaped(1, view.pixels) for view in (output, *reads(layer)))
    post = replace(layer.post, second=replace(second, view=others[0])) if (second := layer.post.second) else layer.post
    return replace(layer, source=source, output=output, post=post)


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
    return layer.factor if isinstance(layer, Unpool) else layer.upsampling[axis] if isinstance(layer, Conv) else 1


def _window(layer: Layer, axis: int, target: Target) -> Reach | None:
    """The source's lines under each unit, or None if all stay together."""
    if isinstance(layer, BlockTranspose):
        return None
    if isinstance(layer, Elementwise | Unpool):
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


def cut(grid: Grid, piece: Piece, moved: Mapping[Storage, Storage]) -> Layer:
    """It touches no more than the grid's accesses say, with some storages in place of others."""
    layer, axis, window = grid.layer, grid.by_columns, grid.inputs[0].lines

    def relocated(view: View) -> View:
        return View(moved[view.storage], *view[1:]) if view.storage in moved else view

    def part(view: View, access: Access) -> View:
        return relocated(_part(grid, piece, view, access))

    changes: dict[str, Any] = {"source": part(layer.source, grid.inputs[0]), "output": part(layer.output, grid.output)}
    if isinstance(layer, Conv | MaxPool) and window.scale:
        padding, start = list(layer.padding), window.indices(piece.lines, grid.extent(layer.source)).start
        padding[axis] += (start - piece.lines.start * window.scale) * _lines_in_unit(layer, axis)
        changes["padding"] = tuple(padding)
    if isinstance(layer, Conv | Elementwise):
        post, skipped = layer.post, piece.groups.start * grid.output.surfaces.scale * layer.output.lanes
        if post.second:
            post = replace(post, second=replace(post.second, view=part(post.second.view, grid.inputs[1])))
        if post.bs and isinstance(post.bs.addend, View):
            post = replace(post, bs=replace(post.bs, addend=relocated(post.bs.addend)))
        changes |= {"post": post, "first_channel": layer.first_channel + skipped}
    if isinstance(layer, Conv) and isinstance(layer.weights.source, View):
        changes["weights"] = replace(layer.weights, source=relocated(layer.weights.source))
    if isinstance(layer, Elementwise) and layer.merge:
        changes["merge"] = _merge(layer.merge, moved)
    return type(layer)(**vars(layer) | changes)


def _merge(merge: Merge, moved: Mapping[Storage, Storage]) -> Merge | None:
    """A private storage cannot lie inside a shared one, nor the other way round."""
    if (merge.part in moved) != (merge.whole in moved):
        return None
    return replace(merge, part=moved[merge.part], whole=moved[merge.whole]) if merge.part in moved else merge


def _part(grid: Grid, piece: Piece, view: View, access: Access) -> View:
    if grid.groups > len(piece.groups) and access.surfaces.scale:
        first = piece.groups.start * access.surfaces.scale * view.lanes
        count = len(piece.groups) * access.surfaces.scale * view.lanes
        view = view.channel_range(first, min(count, view.channels - first))
    extent = grid.extent(view)
    if len(lines := access.lines.indices(piece.lines, extent)) == extent:
        return view
    if not grid.by_columns:
        return view.rows(lines.start, len(lines))
    view = view.window(0, lines.start, 1, len(lines))
    return view.reshaped(1, view.width) if view.is_dense else view
