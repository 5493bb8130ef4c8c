"""Folds a subgraph's nodes into the rows of its drawing, so that a large model has a row for each layer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pydelegate.tools.partition import NodeReport, TensorInfo

_NEGLIGIBLE = 0.01  # of the whole time; a CPU node that takes less may be folded
_MOST_SIBLINGS = 4  # rows of one operation that read the same row. An exporter may write one for each channel


@dataclass(eq=False)
class Row:
    """Either one of the subgraph's inputs, or a layer with the nodes that are folded into it."""

    given: TensorInfo | None = None
    units: list[list[NodeReport]] = field(default_factory=list)  # each is computed as one; the layer's comes first
    sources: list["Row"] = field(default_factory=list)
    is_constant: bool = False  # its nodes only prepare weights and sizes, and no edge leaves it

    @property
    def nodes(self) -> list[NodeReport]:
        """All its nodes, the layer's main one first."""
        return [node for unit in self.units for node in unit]

    @property
    def time_ms(self) -> float:
        return _time_ms(self.nodes)

    @property
    def result(self) -> NodeReport:
        """The node that gives the layer's result."""
        return max(self.units[0], key=lambda node: node.index)


def fold(nodes: Sequence[NodeReport], total_ms: float) -> list[Row]:
    """Make the rows, each after those that it reads. Only nodes that run in one place for one reason share a row."""
    folder = _Folder(total_ms)
    for unit in _units(nodes):
        folder.add(unit)
    return folder.rows


class _Folder:
    def __init__(self, total_ms: float) -> None:
        self.rows: list[Row] = []
        self._total_ms = total_ms
        self._row_of: dict[int, Row] = {}  # by tensor
        self._constants: dict[object, Row] = {}  # by place
        self._siblings: defaultdict[object, list[Row]] = defaultdict(list)

    def add(self, unit: list[NodeReport]) -> None:
        made = {tensor.index for node in unit for tensor in node.outputs}
        read = (self._source(tensor) for node in unit for tensor in node.inputs if tensor.index not in made)
        row = self._row_for(unit, [source for source in dict.fromkeys(read) if not source.is_constant])
        if not row.units:
            self.rows.append(row)
        row.units.append(unit)
        self._row_of.update(dict.fromkeys(made, row))

    def _source(self, tensor: TensorInfo) -> Row:
        if tensor.index not in self._row_of:
            self._row_of[tensor.index] = Row(given=tensor)
            self.rows.append(self._row_of[tensor.index])
        return self._row_of[tensor.index]

    def _row_for(self, unit: list[NodeReport], sources: list[Row]) -> Row:
        """Return the row that these nodes fold into, or else a new one."""
        main, time_ms = unit[0], _time_ms(unit)
        is_slight = time_ms <= (0 if main.delegated else _NEGLIGIBLE * self._total_ms)
        if is_slight and not sources:
            return self._constants.setdefault(_place(main), Row(is_constant=True))
        if is_slight and not main.macs and len(sources) == 1 and sources[0].units:
            layer = sources[0].units[0]
            if _place(layer[0]) == _place(main) and time_ms <= _time_ms(layer):
                return sources[0]
        siblings = self._siblings[tuple(sources), main.op, _place(main)]
        if len(siblings) < _MOST_SIBLINGS:
            siblings.append(Row(sources=sources))
        return siblings[-1]


def _units(nodes: Sequence[NodeReport]) -> Iterator[list[NodeReport]]:
    """Yield the nodes that are computed as one, the main one first, where the last of them stands."""
    units: dict[int, list[NodeReport]] = {}
    for node in nodes:
        main = node.index if node.fused_into is None else node.fused_into
        units[main] = [*units.pop(main, []), node]
    for main, unit in units.items():
        yield sorted(unit, key=lambda node: node.index != main)


def _place(node: NodeReport) -> object:
    return node.partition, node.rule, node.advice


def _time_ms(nodes: Sequence[NodeReport]) -> float:
    return sum(node.time_ms for node in nodes)
