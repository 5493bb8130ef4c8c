"""Lays a head's arrays out in the host's memory, and describes its tasks by their addresses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.binding import NO_TENSOR, Binding, Piece
from pydelegate.compiler.ir.head import HostNode, HostOperand, RowRun
from pydelegate.compiler.ir.spans import Part
from pydelegate.compiler.ir.values import Value
from pydelegate.compiler.lower.boundary import cross_out
from pydelegate.compiler.passes.allocate import MemoryMap
from pydelegate.compiler.passes.lowering import Lowered
from pydelegate.head import Gather, HostTask, StoredRows
from pydelegate.npu.alignment import round_up
from pydelegate.npu.elements import ATOM_BYTES, FLOAT32, INT8, Element


class HeadWriter:
    def __init__(self, lowered: Lowered, memory: MemoryMap) -> None:
        self._places, self._computed, self._memory = lowered.places, lowered.edges.computed, memory
        self.size = 0
        self.tasks: list[Gather | HostTask] = []
        self.constants: list[tuple[int, NDArray[Any]]] = []
        self._offsets: dict[Value, int] = {}
        for node in lowered.edges.head:
            self._add(node)

    def computed_pieces(self, parts: Sequence[Part]) -> list[Piece]:
        """Return a piece for each of the parts that lie in the head's memory."""
        return [self._piece(part) for part in parts if part.source in self._computed]

    def _piece(self, part: Part) -> Piece:
        span, element = part.span.reversed, _element(part.source)
        offset = self._offsets[part.source] + span.destination * element.bytes
        return Piece(span.source, offset, span.loops, element, part.conversion)

    def _add(self, host: HostNode) -> None:
        node = host.node
        operands = tuple(self._array(operand, node.output) for operand in host.operands)
        self._offsets |= {value: self._reserve(value) for value in node.outputs}
        results = tuple(self._offsets[value] for value in node.outputs)
        rows = tuple(map(self._rows, host.runs))
        self.tasks.append(HostTask(host.kernel, node.source.element.is_float, host.size, rows, operands, results))

    def _array(self, operand: HostOperand, result: Value) -> int:
        """Return where an operand lies densely. A constant is repeated to the result's shape."""
        value, parts = operand
        if value.data is not None:
            values = np.broadcast_to(value.data.reshape(value.shape), result.shape)
            self.constants.append((self._reserve(result), values.astype(_element(value).dtype)))
            return self.constants[-1][0]
        if operand.is_in_place(self._computed):
            return self._piece(parts[0]).offset
        if value not in self._offsets:
            self._offsets[value] = self._reserve(value)
            self.tasks.append(Gather(self._binding(value, parts), self._offsets[value]))
        return self._offsets[value]

    def _binding(self, value: Value, parts: Sequence[Part]) -> Binding:
        crossings = [cross_out(value, p, self._places[p.source]) for p in parts if p.source not in self._computed]
        pieces = [piece for each in crossings for piece in each.pieces_at(self._memory.address(each.view).offset)]
        computed = tuple(self.computed_pieces(parts))
        return Binding(NO_TENSOR, _element(value).dtype.name, value.shape, tuple(pieces), (), computed=computed)

    def _rows(self, run: RowRun) -> StoredRows:
        view = self._places[run.part.source].view
        surface, lane = divmod(run.channel, view.lanes)
        atom = surface * view.surface + run.pixel
        offset = self._memory.address(view).offset + atom * ATOM_BYTES + lane * view.element.bytes
        return StoredRows(run.first, run.spacing, run.pixels, offset, view.surface * ATOM_BYTES, run.part.conversion)

    def _reserve(self, value: Value) -> int:
        offset = self.size
        self.size = round_up(offset + value.size * _element(value).bytes, ATOM_BYTES)
        return offset


def _element(value: Value) -> Element:
    return FLOAT32 if value.element.is_float else INT8
