"""Finds 8-bit attention by its structure, and makes it one node where that is quicker.

From each softmax, the probabilities are followed forward to the product that they weight, and the scores back to the
products that made them. Reshapes and transposes may lie on either way, and a constant factor before or after the first
product. Where only one way leads to its product, the block is that half.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from pydelegate.compiler import cost
from pydelegate.compiler.ir.layout import Layout
from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.values import Value
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.ops.activations import Rescale
from pydelegate.compiler.ops.attention import (
    ATTENTION,
    BOUND,
    MAX_DEPTH,
    Attention,
    AttentionBlock,
    Probabilities,
    Scores,
)
from pydelegate.compiler.ops.concatenation import Concatenation
from pydelegate.compiler.ops.elementwise import Binary
from pydelegate.compiler.ops.matmul import Matrices, Product
from pydelegate.compiler.ops.movement import Reshape, Transpose
from pydelegate.compiler.ops.softmax import Softmax
from pydelegate.compiler.refusals import CompileError
from pydelegate.compiler.rewrites.zeros import added_to_zero
from pydelegate.compiler.target import Target
from pydelegate.npu.description import Combine

Changes = dict[Node, list[Node]]


class _NoMatchError(Exception):
    """The nodes around a softmax are not those of attention."""


class _Weighting(NamedTuple):
    """The product that takes a softmax's rows as the weights of its values."""

    node: Node
    moves: list[Node]  # between the softmax and it
    shape: tuple[int, int, int]  # heads, queries and keys
    values: Matrices
    is_transposed: bool


class _Scoring(NamedTuple):
    """A product whose result becomes a run of a softmax's rows."""

    node: Node
    layout: Layout  # of those rows, within the product's result
    factor: float = 1.0


def fuse_attention(network: Network, target: Target) -> Network:
    """Replace each softmax and its products by the most exact block that fits them and is quicker than they are."""
    changes: Changes = {}
    places, times = {node: place for place, node in enumerate(network.nodes)}, _Times(target)
    for softmax in network.nodes if target.allows(ATTENTION) else ():
        if not isinstance(softmax.op, Softmax) or softmax.source.element.is_float:
            continue
        for way in _Finder(network, softmax, softmax.op.beta).ways():
            members = sorted(way, key=places.__getitem__)
            apart, together = times.of(members), times.of([new for node in members for new in way[node]])
            if sum(together) < sum(apart) and changes.keys().isdisjoint(way):
                apart_ms = {node.origins[0]: ms for node, ms in zip(members, apart, strict=True)}
                changes |= {old: [_knowing(node, apart_ms) for node in new] for old, new in way.items()}
                break
    return network.replaced(changes)


def _knowing(node: Node, apart_ms: dict[int, float]) -> Node:
    return replace(node, op=replace(node.op, apart_ms=apart_ms)) if isinstance(node.op, AttentionBlock) else node


class _Times:
    """Prices some nodes by lowering them alone. A transformer's layers are all alike, so each form is lowered once."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._known: dict[Hashable, list[float]] = {}

    def of(self, nodes: Sequence[Node]) -> list[float]:
        """Return each node's time, which is infinite if it cannot be lowered."""
        form = tuple((type(node.op), *(value.shape for value in node.inputs + node.outputs)) for node in nodes)
        if form not in self._known:
            builder = Builder(self._target, {})
            self._known[form] = [self._lowered_ms(builder, node) for node in nodes]
        return self._known[form]

    def _lowered_ms(self, builder: Builder, node: Node) -> float:
        first = len(builder.entries)
        try:
            builder.begin(node.origins)
            node.op.lower(builder, node)
        except CompileError:
            return math.inf
        return float(sum(cost.layer_ms(each.layer, self._target) for each in builder.entries[first:]))


class _Finder:
    """Follows the values on either side of one softmax."""

    def __init__(self, network: Network, softmax: Node, beta: float) -> None:
        self._network, self._softmax, self._beta = network, softmax, beta
        self._keys = softmax.source.shape[-1]
        self._rows = softmax.source.size // self._keys

    def ways(self) -> Iterator[Changes]:
        """Yield the changes for each block that fits: the whole, and then either half."""
        for way in (
            (self._whole, self._from_stored_scores, self._up_to_probabilities) if self._keys <= MAX_DEPTH else ()
        ):
            with suppress(_NoMatchError):
                yield way()

    def _whole(self) -> Changes:
        weighting, changes = self._weighting(), Changes()
        scores, *others = self._scores(changes)
        if others or scores.shape != weighting.shape:
            raise _NoMatchError
        return self._up_to_values(weighting, (scores.queries, scores.keys), scores.factor, changes)

    def _from_stored_scores(self) -> Changes:
        weighting, changes = self._weighting(), Changes()
        stored = Matrices(self._softmax.source, weighting.shape, 2, tuple(range(weighting.shape[0])))
        scores, factor = self._unscaled(stored, changes)
        return self._up_to_values(weighting, (scores,), self._beta * factor, changes)

    def _up_to_values(
        self, weighting: _Weighting, scores: tuple[Matrices, ...], factor: float, changes: Changes
    ) -> Changes:
        changes |= {node: [] for node in (self._softmax, *weighting.moves)}
        block = Attention((weighting.values, *scores), factor, weighting.is_transposed)
        return changes | {weighting.node: [_node(block, block.operands, weighting.node, changes)]}

    def _up_to_probabilities(self) -> Changes:
        parts = self._scores(changes := Changes())
        if len({part.queries.rows for part in parts}) > 1:
            raise _NoMatchError
        operands = [operand for part in parts for operand in (part.queries, part.keys)]
        return changes | {self._softmax: [_node(Probabilities(tuple(parts)), operands, self._softmax, changes)]}

    def _weighting(self) -> _Weighting:
        """Follow the probabilities to the one product that sums along their rows."""
        value, moves = self._softmax.output, list[Node]()
        layout: Layout | None = Layout.plain((value.size,))
        while layout and len(readers := self._network.only_readers(value)) == 1:
            if isinstance((node := readers[0]).op, Product) and _is_plain_product(node):
                is_transposed, operands = node.inputs[1] is value, node.op.operands(node)
                weights, values = operands[::-1] if is_transposed else operands
                by_row = layout.transposed(weights.shape, (0, weights.kept, weights.summed))
                is_in_order = by_row == Layout.plain((value.size,)) and weights.depth == self._keys
                if is_in_order and not weights.is_broadcast and values.value is not value:
                    return _Weighting(node, moves, (weights.shape[0], weights.rows, self._keys), values, is_transposed)
            if not (_is_plain_move(node) or node.op == Rescale()):
                break
            moves.append(node)
            value, layout = node.output, _moved(node, layout)
        raise _NoMatchError

    def _scores(self, changes: Changes) -> list[Scores]:
        """Return the products that make the softmax's rows, in their order. The nodes on the way go in `changes`."""
        parts = []
        for scoring in self._scorings(self._softmax.source, changes):
            (queries, keys), factor = self._queries_and_keys(scoring), self._beta * scoring.factor
            if queries.value is not keys.value:
                (queries, one), (keys, other) = (self._unscaled(each, changes) for each in (queries, keys))
                factor *= one * other
            parts.append(Scores(queries, keys, factor))
        if not all(part.fits for part in parts):
            raise _NoMatchError
        return parts

    def _scorings(self, value: Value, changes: Changes) -> list[_Scoring]:
        """Return the products that make the value, in the order in which their results lie in it."""
        if (node := self._private_producer(value)) is None or node in changes:
            raise _NoMatchError
        changes[node] = []
        if _is_plain_product(node):
            return [_Scoring(node, Layout.plain((value.size,)))]
        if scaling := _scaling(node):
            return [each._replace(factor=each.factor * scaling[1]) for each in self._scorings(scaling[0], changes)]
        if (
            isinstance(node.op, Concatenation)
            and not node.op.activation
            and math.prod(value.shape[: node.op.axis]) == 1
        ):
            return [each for part in node.inputs for each in self._scorings(part, changes)]
        if not _is_plain_move(node):
            raise _NoMatchError
        found = self._scorings(node.source, changes)
        if isinstance(node.op, Reshape):
            return found
        if len(found) > 1 or (layout := _moved(node, found[0].layout)) is None:
            raise _NoMatchError
        return [found[0]._replace(layout=layout)]

    def _queries_and_keys(self, scoring: _Scoring) -> tuple[Matrices, Matrices]:
        """Tell the product's operands apart. The scores must have reached the softmax with a row for each query."""
        assert isinstance(scoring.node.op, Product)
        first, second = scoring.node.op.operands(scoring.node)
        shape = (len(first.indices), first.rows, second.rows)
        for queries, keys, axes in ((first, second, (0, 1, 2)), (second, first, (0, 2, 1))):
            is_in_order = scoring.layout == Layout.plain((math.prod(shape),)).transposed(shape, axes)
            if is_in_order and keys.rows == self._keys and not queries.is_broadcast:
                return queries, keys
        raise _NoMatchError

    def _unscaled(self, operand: Matrices, changes: Changes) -> tuple[Matrices, float]:
        """Return the operand as it was before a constant factor, and that factor. Later moves go in `changes`."""
        moves, value = list[Node](), operand.value
        while (node := self._private_producer(value)) and _is_plain_move(node):
            moves.insert(0, node)
            value = node.source
        if not (node and (scaling := _scaling(node))):
            return operand, 1.0
        (value, factor), changes[node] = scaling, []
        for move in moves:
            changes[move] = [replace(move, inputs=(value,), outputs=(value := value.like(move.output.shape),))]
        return operand._replace(value=value), factor

    def _private_producer(self, value: Value) -> Node | None:
        """Return the node that makes the value, if only one node reads it."""
        return self._network.producers.get(value) if len(self._network.only_readers(value)) == 1 else None


def _node(block: AttentionBlock, operands: Iterable[Matrices], last: Node, earlier: Iterable[Node]) -> Node:
    origins = tuple(origin for node in (last, *earlier) for origin in node.origins)
    return Node(block, tuple(each.value for each in operands), last.outputs, origins, BOUND)


def _is_plain_product(node: Node) -> bool:
    op = node.op
    return isinstance(op, Product) and not op.activation and (op.bias is None or not op.bias.any())


def _is_plain_move(node: Node) -> bool:
    """Tell whether the node is a reshape, or a transpose of whole axes, that keeps the real values."""
    op = node.op
    is_transpose = isinstance(op, Transpose) and node.output.shape == tuple(op.shape[axis] for axis in op.permutation)
    return (is_transpose or isinstance(node.op, Reshape)) and node.source.quant == node.output.quant


def _moved(node: Node, layout: Layout) -> Layout | None:
    return layout.transposed(node.op.shape, node.op.permutation) if isinstance(node.op, Transpose) else layout


def _scaling(node: Node) -> tuple[Value, float] | None:
    """Return the source and the factor of a node that only multiplies by a positive number, or requantises."""
    if node.op == Rescale():
        return node.source, 1.0
    if unchanged := added_to_zero(node):
        return unchanged, 1.0
    if node.op not in (Binary(Combine.MULTIPLY), Binary(Combine.DIVIDE)):
        return None
    divides = node.op == Binary(Combine.DIVIDE)
    source, number = node.inputs if divides or node.inputs[1].data is not None else node.inputs[::-1]
    if number.data is None or number.data.min() != number.data.max() or source.size != node.output.size:
        return None
    factor = (int(number.data.flat[0]) - number.quant.zero) * number.quant.scale
    return (source, 1 / factor if divides else factor) if factor > 0 else None
