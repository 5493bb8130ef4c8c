"""Says how each layer may be cut among cores, and what each piece then reads and writes.

A layer is taken for a grid of *units*, the smallest pieces that it can be cut into. One axis counts *groups* of
surfaces; a surface is the image of 16 bytes of each pixel's channels, and those 16 bytes are an atom. The other axis
counts *lines*, which are rows, or columns where the layer has only one row.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pydelegate.compiler.cost import Portion
from pydelegate.compiler.ir.access import reads, with_views, writes
from pydelegate.compiler.ir.layers import BlockTranspose, Conv, Elementwise, Layer, Merge
from pydelegate.compiler.ir.views import Storage, View
from pydelegate.compiler.passes.cut import COLUMNS, ROWS, Sweep, cut
from pydelegate.compiler.passes.schedule.boxes import Rectangle
from pydelegate.compiler.passes.tile import COLUMN_TILES, KERNEL_TILES, ROW_TILES
from pydelegate.compiler.target import Target
from pydelegate.npu.alignment import Amount, ceil_div
from pydelegate.npu.groups import DENSE_GROUP_ATOMS, DEPTHWISE_GROUP_ATOMS

# A few long rows divide badly by three. Rows this long are a sequence's or a list's, which no window reads.
_FEW_ROWS, _LONG_ROW = 24, 512


class IndexMap(NamedTuple):
    """Says which surfaces, or which lines, of a view a run of units touches.

    The units from `a` to before `b` touch those from a·scale + lead to before b·scale + tail. For the rows that a
    padded 3x3 convolution reads, that is (1, -1, 1). With a scale of 0, every piece touches the same.
    """

    scale: int
    lead: int = 0
    tail: int = 0

    @classmethod
    def all_of(cls, size: int) -> "IndexMap":
        return cls(0, 0, size)

    def indices(self, units: range, size: int) -> range:
        return range(max(units.start * self.scale + self.lead, 0), min(units.stop * self.scale + self.tail, size))

    def most_touched(self, units: Amount, size: int) -> Amount:
        return np.minimum(units * self.scale + (self.tail - self.lead), size) if self.scale else size


class Access(NamedTuple):
    """A view that a layer reads or writes, and the part of it that each piece touches."""

    view: View
    surfaces: IndexMap
    lines: IndexMap


class Grid(NamedTuple):
    layer: Layer
    groups: int  # 1 if the layer cannot be cut by channels
    lines: int  # 1 if it cannot be cut by rows or columns
    axis: int  # whether its lines are ROWS or COLUMNS
    output: Access  # with the spare surfaces that a convolution may write
    inputs: tuple[Access, ...]  # the source first

    @property
    def result(self) -> Storage:
        return self.output.view.storage

    def portion(self, groups: Amount, lines: Amount) -> Portion:
        """Return the size of a piece of so many groups and lines, for pricing it."""
        output = self.layer.output

        def pixels(access: Access) -> Amount:
            extent = access.view.extent(self.axis)
            return access.lines.most_touched(lines, extent) * (access.view.pixels // extent)

        channels = self.output.surfaces.most_touched(groups, output.atoms) * output.lanes
        return Portion(channels, pixels(self.output), pixels(self.inputs[0]))


def grid_of(layer: Layer, target: Target) -> Grid:
    layer = _as_one_row(layer)
    is_one_row = isinstance(layer, Conv | Elementwise) and layer.source.height == layer.output.height == 1
    axis = COLUMNS if is_one_row else ROWS
    group, source_lines = _group_surfaces(layer, target), _source_lines(layer, axis, target)
    output_lines = IndexMap(Sweep.of(layer, axis).upsampling) if source_lines else None

    def access(view: View, by_group: bool, lines: IndexMap | None) -> Access:
        surfaces = IndexMap(group) if group and by_group else IndexMap.all_of(view.atoms)
        return Access(view, surfaces, lines or IndexMap.all_of(view.extent(axis)))

    (source, *others), output = reads(layer), writes(layer)
    inputs = [access(source, not isinstance(layer, Conv) or layer.depthwise, source_lines)]
    if isinstance(layer, Conv | Elementwise) and (second := layer.post.second):
        inputs.append(access(others.pop(0), True, None if second.broadcast else output_lines))
    inputs += (access(view, False, None) for view in others)  # weights and biases that other layers compute
    groups = ceil_div(output.atoms, group) if group else 1
    lines = ceil_div(output.extent(axis), output_lines.scale) if output_lines else 1
    return Grid(layer, groups, lines, axis, access(output, True, output_lines), tuple(inputs))


def _as_one_row(layer: Layer) -> Layer:
    """Join the few long rows of an elementwise layer, so that it can be cut anywhere."""
    output = layer.output
    if not (isinstance(layer, Elementwise) and 1 < output.height < _FEW_ROWS and output.width >= _LONG_ROW):
        return layer
    if not all(view.is_dense for view in (output, *reads(layer))):
        return layer
    return with_views(layer, lambda view: view.reshaped(1, view.pixels))


def _group_surfaces(layer: Layer, target: Target) -> int:
    """Return the surfaces in a group, or 0 if the layer cannot be cut by channels."""
    if isinstance(layer, BlockTranspose) or layer.source.lanes != layer.output.lanes:
        return 0
    if not isinstance(layer, Conv):
        return 1
    if not target.allows(KERNEL_TILES):
        return 0
    return DEPTHWISE_GROUP_ATOMS if layer.depthwise else DENSE_GROUP_ATOMS  # it may write all of these at once


def _source_lines(layer: Layer, axis: int, target: Target) -> IndexMap | None:
    """Return the source's lines that each unit reads, or None if the layer cannot be cut by lines.

    A unit has one line of the output, or in a transposed convolution as many as lie between two of the source's.
    """
    if isinstance(layer, BlockTranspose):
        return None
    if isinstance(layer, Conv):
        tiles = COLUMN_TILES if axis == COLUMNS else ROW_TILES
        if (axis == COLUMNS and layer.source.packed) or not target.allows(tiles):
            return None
    inputs, outputs, field, stride, padding, upsampling = Sweep.of(layer, axis)
    # No task can be made of a window that lies wholly in the padding.
    if padding >= field or field < upsampling or (outputs - 1) * stride - padding > (inputs - 1) * upsampling:
        return None
    return IndexMap(stride, ceil_div(-padding, upsampling), (field - 1 - stride - padding) // upsampling + 1)


def layer_of(grid: Grid, piece: Rectangle, private: Mapping[Storage, Storage]) -> Layer:
    """Return the layer that computes one piece, using the core's `private` storages in place of the common ones."""
    layer, axis, output = grid.layer, grid.axis, grid.layer.output
    bands = [Sweep.of(layer, each).whole() for each in (ROWS, COLUMNS)]
    if grid.output.lines.scale:
        bands[axis] = Sweep.of(layer, axis).band(grid.output.lines.indices(piece.lines, output.extent(axis)))
    surfaces = grid.output.surfaces.indices(piece.groups, output.atoms)
    layer = cut(layer, range(surfaces.start * output.lanes, surfaces.stop * output.lanes), *bands)

    def relocated(view: View) -> View:
        if axis == COLUMNS and view.is_dense and len(piece.lines) < grid.lines:
            view = view.reshaped(1, view.pixels)  # what is left of one row needs no gap after it
        return view._replace(storage=private[view.storage]) if view.storage in private else view

    layer = with_views(layer, relocated)
    if isinstance(layer, Elementwise) and layer.merge:
        return replace(layer, merge=_relocated_merge(layer.merge, private))
    return layer


def _relocated_merge(merge: Merge, private: Mapping[Storage, Storage]) -> Merge | None:
    """Keep a copy droppable if both its ends are private or neither is. One kind cannot lie inside the other."""
    if (merge.part in private) != (merge.whole in private):
        return None
    return replace(merge, part=private[merge.part], whole=private[merge.whole]) if merge.part in private else merge
