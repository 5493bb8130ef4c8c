"""Hands the nodes at a network's edges to the host, which must copy those values anyway.

In that one pass it can quantise, dequantise and look bytes up, and put each value anywhere. A head's arithmetic
takes tasks of its own between such passes.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.head import HostNode
from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.spans import Part, TangledError
from pydelegate.compiler.ir.values import INT8_MAX, INT8_MIN, Floats, Quant, Value
from pydelegate.compiler.ops.activations import Rescale
from pydelegate.compiler.ops.common import FLOAT_IS_ALLOWED
from pydelegate.compiler.ops.concatenation import Concatenation
from pydelegate.compiler.ops.conversion import Convert
from pydelegate.compiler.ops.convolution import Conv2D
from pydelegate.compiler.ops.detection import Detect
from pydelegate.compiler.ops.movement import Reshape, Slice, Transpose
from pydelegate.compiler.ops.tables import Lookup
from pydelegate.compiler.quantize.scales import changes_no_byte
from pydelegate.compiler.refusals import NodesError
from pydelegate.compiler.rewrites.expectations import ExpectedValue
from pydelegate.compiler.rewrites.host_nodes import NotInPlaceError, host_node, with_half_table
from pydelegate.graph import Activation

_MOST_PARTS = 256  # of one value; a chain of concatenations could double them at each node
_STORED_VALUES = np.arange(256, dtype=np.uint8).view(np.int8)  # in the order of their bits

Parts = dict[Value, list[Part]]


@dataclass(frozen=True)
class Edges:
    core: Network  # what is left for the NPU
    inputs: Mapping[Value, Sequence[Part]]  # for those of the core's that the host makes from others
    outputs: Mapping[Value, Sequence[Part]]  # each of the network's, from the core's
    origins: Mapping[Value, tuple[int, ...]]  # of each of the core's outputs
    head: Sequence[HostNode] = ()  # the arithmetic between the core's outputs and the network's
    last_nodes: Sequence[Node] = ()  # all those after the core

    def parts_of_input(self, value: Value) -> Sequence[Part]:
        return self.inputs.get(value) or [Part.whole(value)]

    @cached_property
    def computed(self) -> frozenset[Value]:
        """The head's results, which the NPU never holds."""
        return frozenset(value for host in self.head for value in host.node.outputs)

    @cached_property
    def fetched(self) -> dict[Value, list[Part]]:
        """The parts that the host reads, of each of the core's outputs."""
        found: dict[Value, list[Part]] = {}
        for parts in (*self.outputs.values(), *(host.parts for host in self.head)):
            for part in (part for part in parts if part.source not in self.computed):
                found.setdefault(part.source, []).append(part)
        return {value: list(dict.fromkeys(parts)) for value, parts in found.items()}


def fold_edges(network: Network, fp16: bool, head: Collection[Node] = ()) -> Edges:
    """Hand the light nodes before and after real work to the host. Without such work they stay on the NPU.

    The host also takes those of the computable nodes in `head` that come after all of the NPU's work.
    """
    inputs: Parts = {}
    before = _fold_inputs(network, fp16, inputs)
    stuck: set[Node] = set(before)
    while True:
        after, made, hosted = _last_nodes(network, fp16, stuck, head), Parts(), list[HostNode]()
        if (culprit := _fold_last_nodes(after, made, hosted)) is None:
            break
        stuck.add(culprit)
    outputs = {value: made.get(value) or [Part.whole(value)] for value in network.outputs}
    computed = {value for host in hosted for value in host.node.outputs}
    origins = {
        part.source: (network.producers.get(part.source) or network.producers[value]).origins
        for value, parts in (*outputs.items(), *((host.node.output, host.parts) for host in hosted))
        for part in parts
        if part.source not in computed
    }
    folded = {*before, *after}
    core = tuple(node for node in network.nodes if node not in folded)
    if not fp16 and (left := [node.origins[0] for node in core if isinstance(node.op, Convert)]):
        raise NodesError(dict.fromkeys(left, FLOAT_IS_ALLOWED.refusal("the tensors are float32")))
    return Edges(Network(core, tuple(origins)), inputs, outputs, origins, hosted, after)


def is_light(node: Node) -> bool:
    """Tell whether the host can compute this kind of node while it copies."""
    if isinstance(node.op, Reshape | Transpose | Slice | Convert):
        return True
    if not node.output.element.is_float:
        return isinstance(node.op, Concatenation | Rescale | Lookup)
    return isinstance(node.op, Concatenation) and not node.op.activation


def _fold_inputs(network: Network, fp16: bool, made: Parts) -> list[Node]:
    feeds_work: set[Value] = set()
    for node in reversed(network.nodes):
        if not is_light(node) or not feeds_work.isdisjoint(node.outputs):
            feeds_work.update(node.inputs)
    folded, given = [], set(network.inputs)
    for node in network.nodes:
        if not (is_light(node) and all(value in given or value in made for value in node.inputs)):
            continue
        useful = not feeds_work.isdisjoint(node.outputs)
        if isinstance(node.op, Convert):
            wanted = node.source.element.is_float and (useful or not fp16)
        else:  # a value that the NPU needs as it is would be handed over twice
            alone = all(network.only_readers(value) == [node] for value in node.inputs)
            wanted = useful and alone and not _empties_atoms(network, node)
        if wanted and _fold(node, made):
            folded.append(node)
    return folded


def _empties_atoms(network: Network, node: Node) -> bool:
    """Tell whether a node reshapes to a few channels, which its readers would rather find in full atoms."""
    if not isinstance(node.op, Reshape):
        return False
    before, after = (min(math.prod(v.shape[-1:]), v.element.lanes) for v in (node.source, node.output))
    readers = network.readers[node.output]
    return after < before and not all(isinstance(reader.op, Conv2D | Transpose) for reader in readers)


def _last_nodes(network: Network, fp16: bool, stuck: Collection[Node], head: Collection[Node]) -> list[Node]:
    """Return the light nodes, and those of `head`, whose results only the host and other such nodes read."""
    worked: set[Value] = set()
    for node in network.nodes:
        is_work = isinstance(node.op, ExpectedValue | Detect) or not (is_light(node) or node in head)
        if is_work or not worked.isdisjoint(node.inputs):
            worked.update(node.outputs)
    found: dict[Node, None] = {}
    for node in reversed(network.nodes):
        wanted = node.output in worked
        if isinstance(node.op, Convert):
            wanted = node.output.element.is_float and (wanted or not fp16)
        readers = (reader for value in node.outputs for reader in network.readers.get(value, ()))
        is_free = (is_light(node) or node in head) and node not in stuck
        if wanted and is_free and all(reader in found for reader in readers):
            found[node] = None
    return list(reversed(found))


def _fold_last_nodes(nodes: Sequence[Node], made: Parts, hosted: list[HostNode]) -> Node | None:
    """Add each node's results to `made`, or the node to `hosted`. Returns one that must stay on the NPU, if any."""
    producers = {value: node for node in nodes for value in node.outputs}
    computed: set[Value] = set()
    for node in nodes:
        inputs = [made.get(value) or [Part.whole(value)] for value in node.inputs]
        try:
            if is_light(node):
                if not _fold(node, made):
                    return node
            elif isinstance(node.op, Lookup):
                made[node.output] = with_half_table(node, node.op, inputs[0], computed)
            else:
                hosted.append(host_node(node, inputs, computed))
                computed.update(node.outputs)
        except NotInPlaceError as error:
            return producers.get(error.value, node)
    return None


def _fold(node: Node, made: Parts) -> bool:
    """Add a node's results to `made`. Returns False if they are more than a few strided copies."""
    try:
        results = _results(node, [made.get(value) or [Part.whole(value)] for value in node.inputs])
        for value, parts in zip(node.outputs, results, strict=True):
            for part in parts:  # so that either end can be stored with its channels last
                part.span.by_axis(_rows(value))
                part.span.reversed.by_axis(_rows(part.source))
    except TangledError:
        return False
    if any(len(parts) > _MOST_PARTS for parts in results):
        return False
    made.update(zip(node.outputs, results, strict=True))
    return True


def _rows(value: Value) -> tuple[int, int]:
    return math.prod(value.shape[:-1]), math.prod(value.shape[-1:])


def _results(node: Node, inputs: Sequence[list[Part]]) -> list[list[Part]]:
    op, parts, before, after = node.op, inputs[0], node.source.quant, node.output.quant
    if isinstance(op, Transpose):
        parts = [part._replace(span=part.span.transposed(op.shape, op.permutation)) for part in parts]
    elif isinstance(op, Slice):
        return [_sliced(parts, node.source, box) for box in op.boxes]
    elif isinstance(op, Concatenation):
        parts = _concatenated(node, op, inputs)
    elif isinstance(op, Rescale):
        parts = _rescaled(parts, before, after, op.activation)
    elif isinstance(op, Lookup):
        assert op.curve is not None
        parts = _looked_up(parts, np.roll(op.curve.steps, INT8_MIN), after)
    elif isinstance(op, Convert):
        quant = before if node.output.element.is_float else after
        parts = [p._replace(conversion=p.conversion._replace(scale=quant.scale, zero=quant.zero)) for p in parts]
    return [parts]


def _sliced(parts: list[Part], source: Value, box: Sequence[range]) -> list[Part]:
    shape = list(source.shape)
    for axis, kept in enumerate(box):
        if len(kept) < shape[axis]:
            parts = [p._replace(span=span) for p in parts if (span := p.span.sliced(tuple(shape), axis, kept))]
            shape[axis] = len(kept)
    return parts


def _concatenated(node: Node, op: Concatenation, inputs: Sequence[list[Part]]) -> list[Part]:
    rows, first, joined = math.prod(node.output.shape[: op.axis]), 0, []
    for value, parts in zip(node.inputs, inputs, strict=True):
        row = value.size // rows
        for part in _rescaled(parts, value.quant, node.output.quant, op.activation):
            joined.append(part._replace(span=part.span.placed(rows, row, node.output.size // rows, first)))
        first += row
    return joined


def _rescaled(parts: list[Part], before: Quant, after: Quant, activation: Activation) -> list[Part]:
    if not activation and changes_no_byte(before, after):
        return parts
    steps = (_STORED_VALUES.astype(np.float64) - before.zero) * before.scale / after.scale
    return _looked_up(parts, steps, after, after.bounds(activation))


def _looked_up(
    parts: list[Part], steps: Floats, result: Quant, bounds: tuple[int, int] = (INT8_MIN, INT8_MAX)
) -> list[Part]:
    """Add a table to each part. `steps` has the result for each byte, less its zero point and not yet rounded."""
    table: NDArray[np.int8] = np.clip(np.floor(steps + 0.5) + result.zero, *bounds).astype(np.int8)

    def then(earlier: bytes | None) -> bytes:
        return (table if earlier is None else table[np.frombuffer(earlier, np.uint8)]).tobytes()

    return [part._replace(conversion=part.conversion._replace(table=then(part.conversion.table))) for part in parts]
