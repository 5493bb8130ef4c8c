"""The state of lowering: where each value lies, and the layers so far."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.binding import BLOCK_ROW_LANES
from pydelegate.compiler.ir.layout import Factor, Layout, Order
from pydelegate.compiler.ir.values import Image, Shape, Value
from pydelegate.compiler.ir.views import Storage, View, constant_view, new_view
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.lower.relayout import Placed, ViewShape, relayout
from pydelegate.compiler.refusals import RELAYOUT_PAYS, CompileError
from pydelegate.compiler.target import Target
from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.elements import Element
from pydelegate.program import Region

PACKED_WIDTH_MULTIPLE = 16  # the only widths that captures show; the host pads others with the zero point


class ImageForm(NamedTuple):
    """How the host hands over an image that only convolutions read: packed, or in blocks. See `Features`."""

    blocks: bool
    fill: int


class Builder(LayerList):
    """Tracks where each value lies. It stays where its producer left it, until a reader asks for another order."""

    def __init__(self, target: Target, images: Mapping[Value, ImageForm]) -> None:
        super().__init__(target)
        self.inputs: dict[Value, View] = {}
        self._images = images
        self._places: dict[Value, Placed] = {}
        self._placed_by: dict[Value, tuple[int, ...]] = {}
        self._moved: dict[tuple[Placed, Layout], View] = {}

    def trial_ms(self, way: Callable[[], object]) -> float:
        """Also forget the values that the trial placed or moved, which are each table's newest entries."""
        tables: list[dict[Any, Any]] = [self.inputs, self._places, self._placed_by, self._moved]
        sizes = list(map(len, tables))
        ms = super().trial_ms(way)
        for table, size in zip(tables, sizes, strict=True):
            while len(table) > size:
                table.popitem()
        return ms

    def placed(self, value: Value) -> Placed:
        if value not in self._places:
            self.assign(value, self._import(value))
        return self._places[value]

    def place(self, value: Value, placed: Placed) -> None:
        self._places[value] = placed
        self._placed_by[value] = self.nodes

    def assign(self, value: Value, view: View, order: Order | None = None, shape: Shape | None = None) -> None:
        """Record that the view holds the value, by default with its channels last. `order` may be one of `shape`."""
        shape = value.shape if shape is None else shape
        self.place(value, Placed(view, order.layout(shape) if order else Layout.plain(shape)))

    def assign_rows(self, value: Value, view: View, rows: list[Factor]) -> None:
        """Record that the view holds the value as `in_rows` arranged it."""
        self.place(value, Placed(view, Layout.of([*rows, Factor(view.channels, 1, in_lanes=True)])))

    def result(self, value: Value, order: Order | None = None) -> View:
        """Allocate a view for the value, and record that it lies there."""
        view = new_view(*(order or Order.plain(len(value.shape))).grid(value.shape), value.element)
        self.assign(value, view, order)
        return view

    def image(self, value: Value) -> View:
        """Return the value with its channels last, and a batch's images one below the other."""
        return self.arranged(value, Order.plain(len(value.shape)))

    def arranged(self, value: Value, order: Order, shape: Shape | None = None) -> View:
        """Return the value in that order, which may be one of another shape of the same size."""
        shape = value.shape if shape is None else shape
        if value.data is not None:
            return constant_in_order(value.data.reshape(shape), order, value.element)
        return self.laid_out(value, order.layout(shape), order.grid(shape))

    def laid_out(self, value: Value, layout: Layout, grid: ViewShape) -> View:
        placed = self.placed(value)
        if placed.view.packed or placed.view.blocks:
            return placed.view
        if (placed, layout) not in self._moved:
            try:
                self._moved[placed, layout] = relayout(self, placed, layout, grid)
            except CompileError as error:
                # With the transpose on the CPU, its reader can stay.
                if error.refusal.rule == RELAYOUT_PAYS.text:
                    error.culprits = self._placed_by[value]
                raise
        return self._moved[placed, layout].reshaped(*grid[:2])

    def in_rows(self, value: Value, depth: int) -> tuple[View, list[Factor]]:
        """Return the value with each run of `depth` values as a pixel's channels, and the pixels' present order."""
        shape: Shape = (value.size // depth, depth)
        rows = (self.placed(value).layout.by_axis(shape) or [[Factor(shape[0], 1)]])[0]
        shape = (*(factor.size for factor in rows), depth)
        pixels = sorted(range(len(rows)), key=lambda axis: (not rows[axis].in_lanes, -rows[axis].stride))
        order = Order(tuple(pixels), (len(rows),))
        layout = order.layout(shape)
        plain = value.shape[-1:] == (depth,) and layout == Layout.plain(value.shape)
        grid = Order.plain(len(value.shape)).grid(value.shape) if plain else order.grid(shape)
        return self.laid_out(value, layout, grid), [factor for factor in layout.factors if not factor.in_lanes]

    def natural_order(self, value: Value, shape: Shape | None = None) -> Order:
        """Return the order by whole axes that is nearest to how the value lies now."""
        shape = value.shape if shape is None else shape
        plain = Order.plain(len(shape))
        if value.data is not None or (layout := self.placed(value).layout).factors == plain.layout(shape).factors:
            return plain
        if (axes := layout.by_axis(shape)) is None:
            return plain
        by_stride = sorted((a for a in range(len(axes)) if axes[a]), key=lambda axis: -axes[axis][-1].stride)
        lanes = tuple(axis for axis in by_stride if all(factor.in_lanes for factor in axes[axis]))
        # With one or two channels, most of every atom would be carried along for nothing.
        if math.prod(shape[axis] for axis in lanes) <= 2 < shape[-1]:
            return plain
        # What must leave the lanes goes outermost, so that it leaves them as whole surfaces.
        leaving = [axis for axis in by_stride if axis not in lanes and any(f.in_lanes for f in axes[axis])]
        ones = [axis for axis in range(len(axes)) if not axes[axis]]
        return Order((*ones, *leaving, *(axis for axis in by_stride if axis not in (*lanes, *leaving))), lanes)

    def _import(self, value: Value) -> View:
        order = Order.plain(len(value.shape))
        if value.data is not None:
            return constant_in_order(value.data, order, value.element)
        batch, height, width, channels = Image.of(value.shape)
        form = self._images.get(value)
        if form and form.blocks:
            view = view_of_blocks(value)
        elif form:
            line = round_up(width, PACKED_WIDTH_MULTIPLE)
            pixels = batch * height * line
            storage = Storage(pixels * channels)
            view = View(storage, 0, batch * height, line, channels, line, pixels, value.element, packed=True)
        else:
            view = new_view(*order.grid(value.shape), value.element)
        view.storage.region = Region.INPUT
        self.inputs[value] = view
        return view


def view_of_blocks(value: Value) -> View:
    """Return a new view with a pixel for each 2x2 pixels of an image."""
    batch, height, width, _ = Image.of(value.shape)
    view = new_view(batch * ceil_div(height, 2), ceil_div(width, 2), 2 * BLOCK_ROW_LANES, value.element)
    return view._replace(blocks=True)


def constant_in_order(values: NDArray[Any], order: Order, element: Element) -> View:
    return constant_view(np.transpose(values, order.pixels + order.lanes).reshape(order.grid(values.shape)), element)
