"""How TFLite groups the nodes that a delegate claims."""

from collections.abc import Collection

from pydelegate.graph import Graph, Tensor

Group = tuple[int, ...]


def group_nodes(graph: Graph, declined: Collection[int]) -> list[Group]:
    """Return TFLite's partitions. It takes turns between the delegate and the CPU, starting with the first
    node's side, and each turn takes every node of that side whose inputs are ready."""
    groups: dict[int, list[int]] = {}
    ready_in: dict[Tensor | None, int] = {}
    for op in graph.operations:
        slot = max((ready_in.get(tensor, 0) for tensor in op.inputs), default=0)
        other_side = (op.index in declined) != (graph.operations[0].index in declined)
        slot += (slot + other_side) % 2
        ready_in.update(dict.fromkeys(op.outputs, slot))
        if op.index not in declined:
            groups.setdefault(slot, []).append(op.index)
    return [tuple(groups[slot]) for slot in sorted(groups)]
