"""Computes only the rows that are read. A classifier takes one token of the hundreds that its last layers work on."""

import math
from dataclasses import replace

from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.values import Value
from pydelegate.compiler.lower.basics import FEWEST_COMBINED_PIXELS
from pydelegate.compiler.ops.activations import Rescale
from pydelegate.compiler.ops.dense import Dense
from pydelegate.compiler.ops.elementwise import Binary
from pydelegate.compiler.ops.movement import Reshape, Slice
from pydelegate.compiler.ops.norm import Norm
from pydelegate.compiler.ops.tables import Lookup


def drop_dead_rows(network: Network) -> Network:
    """Move each slice of rows back, past the nodes that work row by row and that nothing else needs.

    It keeps enough rows for every node to be lowered as before, so no result changes.
    """
    live: dict[Node, range] = {}
    for node in reversed(network.nodes):
        if rows := _sliced_rows(node):
            first = min(rows.start, max(_row_count(node.source) - FEWEST_COMBINED_PIXELS, 0))
            live[node] = range(first, max(rows.stop, first + FEWEST_COMBINED_PIXELS))
        elif _is_row_by_row(node):
            wanted = {live.get(reader, range(0)) for reader in network.only_readers(node.output)}
            if len(wanted) == 1 and (rows := wanted.pop()) and len(rows) < _row_count(node.output):
                live[node] = rows

    shortened: dict[Value, Value] = {}
    changes: dict[Node, list[Node]] = {}
    for node, rows in reversed(live.items()):
        if not isinstance(node.op, Slice):
            changes[node] = _on_rows(node, rows, shortened)
        elif source := shortened.get(node.source):
            kept = _sliced_rows(node)
            box = (range(kept.start - rows.start, kept.stop - rows.start), range(source.shape[-1]))
            changes[node] = [replace(node, op=Slice((box,)), inputs=(source,))]
    return network.replaced(changes)


def _on_rows(node: Node, rows: range, shortened: dict[Value, Value]) -> list[Node]:
    """Return the node for these rows alone, after slices of any inputs that still have all theirs."""
    nodes, inputs = list[Node](), []
    for value in node.inputs:
        width = value.shape[-1] if value.shape else 1
        if value.data is not None:
            inputs.append(replace(value, shape=(value.size,), data=value.data.ravel()))
        elif value in shortened:
            inputs.append(shortened[value])
        else:
            matrix, part = value.like((_row_count(value), width)), value.like((len(rows), width))
            nodes.append(Node(Reshape(), (value,), (matrix,), node.origins, 0))
            nodes.append(Node(Slice(((rows, range(width)),)), (matrix,), (part,), node.origins, 0))
            inputs.append(part)
    shortened[node.output] = node.output.like((len(rows), node.output.shape[-1]))
    return [*nodes, replace(node, inputs=tuple(inputs), outputs=(shortened[node.output],))]


def _row_count(value: Value) -> int:
    return math.prod(value.shape[:-1])


def _sliced_rows(node: Node) -> range:
    """Return the run of whole rows that a slice takes. It is empty for any other slice, and any other node."""
    if not isinstance(node.op, Slice) or len(node.op.boxes) > 1 or not node.source.shape:
        return range(0)
    (*cuts, columns), first, last = node.op.boxes[0], 0, 0
    for cut, size in zip(cuts, node.source.shape, strict=False):
        first, last = first * size + cut[0], last * size + cut[-1]
    is_run = len(columns) == node.source.shape[-1] and last + 1 - first == math.prod(map(len, cuts))
    return range(first, last + 1) if is_run else range(0)


def _is_row_by_row(node: Node) -> bool:
    """Tell whether each row of the result is made of the same row of each input, and of constants for its channels."""
    if not isinstance(node.op, Norm | Dense | Lookup | Binary | Rescale | Reshape):
        return False
    rows = _row_count(node.output)
    if isinstance(node.op, Dense) and any(value.data is not None for value in node.inputs):
        return False
    return all(_row_count(value) == (rows if value.data is None else 1) for value in node.inputs)
