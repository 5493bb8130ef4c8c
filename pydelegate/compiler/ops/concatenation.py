"""CONCATENATION and PACK."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from pydelegate.compiler.ir.layers import Merge
from pydelegate.compiler.ir.layout import Order
from pydelegate.compiler.ir.network import Movement, Node
from pydelegate.compiler.ir.values import Quant, Shape, Value
from pydelegate.compiler.ir.views import View, new_view
from pydelegate.compiler.lower.basics import clamped, requantize, select
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.ops.support import Support, every_input
from pydelegate.graph import Activation
from pydelegate.npu.elements import ATOM_BYTES


@dataclass(frozen=True)
class Concatenation(Movement):
    axis: int
    activation: Activation = Activation.NONE

    def shape_of(self, value: Value, node: Node) -> Shape:
        """Return an input's shape, with the result's rank."""
        shape = node.output.shape
        return (*shape[: self.axis], value.size * shape[self.axis] // node.output.size, *shape[self.axis + 1 :])

    def lower(self, builder: Builder, node: Node) -> None:
        largest = max(node.inputs, key=lambda value: (value.data is None, value.size))
        order = builder.natural_order(largest, self.shape_of(largest, node))
        output = new_view(*order.grid(node.output.shape), node.output.element)
        (self._join_channels if self.axis in order.lanes else self._join_pixels)(builder, node, order, output)
        builder.assign(node.output, clamped(builder, output, node.output.quant, self.activation), order)

    def _join_pixels(self, builder: Builder, node: Node, order: Order, output: View) -> None:
        rows, column = math.prod(node.output.shape[axis] for axis in order.pixels[: order.pixels.index(self.axis)]), 0
        output = output.reshaped(rows, output.pixels // rows)
        for value in node.inputs:
            source = builder.arranged(value, order, self.shape_of(value, node))
            source = source.reshaped(rows, source.pixels // rows)
            requantize(builder, source, output.window(0, column, rows, source.width), value.quant, node.output.quant)
            column += source.width

    def _join_channels(self, builder: Builder, node: Node, order: Order, output: View) -> None:
        """Join the inputs, each from a new surface. A selection then closes any gaps, and orders the channels."""
        sources = [builder.arranged(value, order, self.shape_of(value, node)) for value in node.inputs]
        starts = [0, *itertools.accumulate(source.atoms * source.lanes for source in sources)]
        channels = [
            start + np.arange(source.channels).reshape([self.shape_of(value, node)[axis] for axis in order.lanes])
            for start, source, value in zip(starts, sources, node.inputs, strict=False)
        ]
        indices = np.concatenate(channels, order.lanes.index(self.axis)).ravel()
        in_place = np.array_equal(indices, np.arange(output.channels))
        whole = output if in_place else new_view(output.height, output.width, starts[-1], output.element)
        runs = _joined_neighbours(sources, starts, [value.quant for value in node.inputs])
        for index, (source, start, quant) in enumerate(runs):
            part, size = whole.channel_range(start, source.channels), source.atoms * whole.surface * ATOM_BYTES
            # The rest of a slice's tensor can lie past the concatenation's end.
            is_last_slice = index + 1 == len(runs) and source.channels % source.lanes == 0
            fits = source.storage.size == size or is_last_slice
            may_merge = fits and (source.offset, source.surface) == (0, whole.surface)
            merge = Merge(source.storage, whole.storage, part.offset, size if index + 1 < len(runs) else None)
            requantize(builder, source, part, quant, node.output.quant, merge if may_merge else None)
        if not in_place:
            select(builder, whole, output, indices, node.output.quant.zero)


def _joined_neighbours(sources: list[View], starts: list[int], quants: list[Quant]) -> list[tuple[View, int, Quant]]:
    """Join slices of one tensor that lie side by side again, so that their producer can write in place."""
    runs: list[tuple[View, int, Quant]] = []
    for source, start, quant in zip(sources, starts, quants, strict=False):
        if runs and runs[-1][2] == quant:
            before, first, _ = runs[-1]
            if before.channel_range(start - first, source.channels) == source:
                runs[-1] = (before._replace(channels=start - first + source.channels), first, quant)
                continue
        runs.append((source, start, quant))
    return runs


SUPPORTS = (
    Support(
        ("CONCATENATION", "PACK"),
        lambda op: Concatenation(op.attributes["axis"] % len(op.output.shape), op.activation),
        1,
        "Producers write in place where channels and scales allow; otherwise copies. A selecting convolution closes "
        "the gaps after channel counts that do not fill their atoms.",
        operands=every_input,
    ),
)
