"""Records where each node of a subgraph runs now, for the reports."""

from dataclasses import replace

from pydelegate.compiler.plan import Plan
from pydelegate.graph import Graph


class PlanRecord:
    """The plan that the nodes were claimed by, and what kernels have planned again since."""

    def __init__(self, first: Plan) -> None:
        self._first = first
        self._parts: dict[frozenset[int], Plan] = {}
        self._merged: Plan | None = first

    def amend(self, nodes: frozenset[int], part: Plan) -> None:
        """Record a new plan for some nodes. `part` may hold other nodes too, which compute constants for these."""
        self._parts[nodes], self._merged = part, None

    @property
    def plan(self) -> Plan:
        """The plan with all its amendments. It is merged on demand, since a resize amends it for each partition."""
        self._merged = self._merged or self._merge()
        return self._merged

    def _merge(self) -> Plan:
        first, parts = self._first, self._parts.items()
        changed = {op.index: op for nodes, part in parts for op in part.graph.operations if op.index in nodes}
        outputs = {tensor.index: tensor for _, part in parts for tensor in part.graph.outputs}
        partitions = [partition for partition in first.partitions if partition.operations[-1].index not in changed]
        refusals = {index: refusal for index, refusal in first.refusals.items() if index not in changed}
        for nodes, part in parts:
            refusals |= {index: refusal for index, refusal in part.refusals.items() if index in nodes}
            for partition in part.partitions:
                if own := tuple(operation for operation in partition.operations if operation.index in nodes):
                    partitions.append(replace(partition, operations=own))
        return replace(
            first,
            graph=Graph(
                tuple(changed.get(operation.index, operation) for operation in first.graph.operations),
                tuple(outputs.get(tensor.index, tensor) for tensor in first.graph.outputs),
            ),
            settings=next(iter(self._parts.values())).settings,
            partitions=tuple(sorted(partitions, key=lambda partition: partition.operations[0].index)),
            refusals=refusals,
        )
