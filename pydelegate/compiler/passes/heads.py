"""Finds a network's heads, and gives the host each one that it computes more quickly than the NPU.

A head is a connected set of nodes at the network's end, all of which the host can compute. It joins a detector's scales
or fields with a concatenation, or it holds a node that the host has a task of its own for.
"""

import math
from collections.abc import Collection, Iterator, Sequence

from pydelegate.compiler import cost, host_cost
from pydelegate.compiler.ir.layers import Elementwise
from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.values import Image, Value
from pydelegate.compiler.ops.concatenation import Concatenation
from pydelegate.compiler.ops.detection import HOST_DETECTION, Detect
from pydelegate.compiler.passes.lowering import lower
from pydelegate.compiler.refusals import CompileError, NodesError
from pydelegate.compiler.rewrites.edges import Edges, fold_edges
from pydelegate.compiler.rewrites.expectations import ExpectedValue, find_expectations
from pydelegate.compiler.rewrites.host_nodes import HOST_HEAD, is_computable
from pydelegate.compiler.target import Target
from pydelegate.npu.alignment import round_up


def fold_heads(network: Network, target: Target, fp16: bool) -> tuple[Network, Edges]:
    """Return the network with one node for each of the host's tasks, and what the host does at its edges."""
    detections = {node for node in network.nodes if isinstance(node.op, Detect) and target.allows(HOST_DETECTION)}
    without = fold_edges(network, fp16, detections)
    if not target.allows(HOST_HEAD):
        return network, without
    changes = find_expectations(network)
    fused = network.replaced(changes)
    optional = {node for node in fused.nodes if is_computable(node) and not isinstance(node.op, Detect)}
    widest = fold_edges(fused, fp16, optional | detections) if optional else without
    chosen = {
        node
        for head in _connected(widest.last_nodes)
        if _is_head(head, optional)
        and cost.is_worth_a_strategy(_npu_ms(head, without, target) - _host_ms(head, widest, target), target)
        for node in head
    }
    if not chosen:
        return network, without
    members = {member for node in chosen for member in _members(node)}
    network = network.replaced({node: new for node, new in changes.items() if node in members})
    return network, fold_edges(network, fp16, (optional & chosen) | detections)


def _connected(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Group the nodes that share a computed value."""
    groups: dict[Value, set[Value]] = {}
    for node in nodes:
        values = [value for value in (*node.inputs, *node.outputs) if value.data is None]
        group = set[Value]().union(*(groups.get(value, {value}) for value in values))
        groups.update(dict.fromkeys(group, group))
    found: dict[int, list[Node]] = {}
    for node in nodes:
        found.setdefault(id(groups[node.output]), []).append(node)
    yield from found.values()


def _is_head(nodes: Sequence[Node], optional: Collection[Node]) -> bool:
    has_arithmetic = any(node in optional for node in nodes)
    return has_arithmetic and any(isinstance(node.op, Concatenation | ExpectedValue | Detect) for node in nodes)


def _members(node: Node) -> Sequence[Node]:
    return node.op.members if isinstance(node.op, ExpectedValue) else [node]


def _host_ms(head: Sequence[Node], edges: Edges, target: Target) -> float:
    """Price the host's part in some last nodes, with the handing over of all that it reads from the NPU for them."""
    own = set(head)
    tasks = [each for each in edges.head if each.node in own]
    results = {value for node in own for value in node.outputs}
    parts = [part for value, parts in edges.outputs.items() if value in results for part in parts]
    sources = {part.source for part in (*parts, *(part for each in tasks for part in each.parts))} - edges.computed
    handing = host_cost.handing_bytes(0, sum(map(_stored_bytes, sources)))
    return host_cost.copying_ms(handing + host_cost.head_bytes(tasks, parts), target)


def _npu_ms(head: Sequence[Node], edges: Edges, target: Target) -> float:
    """Price the same nodes where the NPU does their arithmetic.

    In its favour, uploads of tables are left out, and so is each copy that may yet be merged away.
    """
    members = [member for node in head for member in _members(node)]
    own, results = set(members), {value for node in members for value in node.outputs}
    nodes = tuple(node for node in edges.core.nodes if node in own)
    made = {value for node in nodes for value in node.outputs}
    wanted = {value: [part for part in parts if part.source in made] for value, parts in edges.outputs.items()}
    try:
        lowered = lower(Edges(Network(nodes, ()), {}, wanted, edges.origins), {}, target)
    except (CompileError, NodesError):
        return math.inf
    # `_host_ms` takes each of the NPU's results to lie with its channels last.
    views = {crossing.view.storage for crossing in lowered.outputs}
    fetched = {part.source for value in results for part in wanted.get(value, ())}
    correction = sum(storage.size for storage in views) - sum(map(_stored_bytes, fetched))
    layers = [task.layer for task in lowered.layers if not (isinstance(task.layer, Elementwise) and task.layer.merge)]
    layers_ms = float(sum(cost.layer_ms(layer, target) for layer in layers))
    correction_ms = host_cost.copying_ms(host_cost.handing_bytes(0, correction), target)
    return layers_ms + _host_ms(members, edges, target) + correction_ms


def _stored_bytes(value: Value) -> int:
    *pixels, channels = Image.of(value.shape)
    return math.prod(pixels) * round_up(channels, value.element.lanes) * value.element.bytes
