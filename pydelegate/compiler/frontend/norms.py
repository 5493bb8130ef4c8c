"""Finds layer norms and RMS norms, in whatever order an exporter has spelled them out.

From a tensor x on, each node's result is worked out as a polynomial in x, its mean, the mean of its squares, and an
inverse square root. A norm is the first result of the form gains·(x - mean)·root + offsets. Terms that only
correct for rounding, such as Keras's mean(x - mean), come out as zero.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pydelegate.compiler.frontend.idioms import RESHAPES, Idiom
from pydelegate.compiler.ir.values import Floats, integers, quant_of, signed
from pydelegate.compiler.ops.common import MAX_ROW
from pydelegate.compiler.ops.norm import NAME
from pydelegate.graph import Activation, Graph, Operation, Tensor

_MOST_NODES = 24  # the longest spelling that we know has 14
_UNCHANGING = (*RESHAPES, "QUANTIZE", "DEQUANTIZE")


class Powers(NamedTuple):
    x: int = 0
    mean: int = 0
    mean_square: int = 0
    root: int = 0


Polynomial = dict[Powers, Floats]  # a coefficient is one number, or one for each channel; zero has no terms
_ONE = Powers()


def find_norms(graph: Graph) -> Iterator[Idiom]:
    places = {op: place for place, op in enumerate(graph.operations)}
    for x in dict.fromkeys(source for op in graph.operations for source in _possible_sources(graph, op)):
        if x.shape and 1 < x.shape[-1] <= MAX_ROW and x.data is None and (found := _Search(graph, x, places).run()):
            yield found


def _possible_sources(graph: Graph, op: Operation) -> Iterator[Tensor]:
    """Yield the tensors that a mean is taken of, or of whose square it is."""
    if op.op in ("MEAN", "SUM") and not op.precomputed:
        square = graph.producers.get(op.input(0))
        yield square.input(0) if square and square.op in ("SQUARE", "POW", "MUL") and square.inputs else op.input(0)
        yield op.input(0)


def _sum(first: Polynomial, second: Polynomial, sign: float = 1.0) -> Polynomial:
    terms = {powers: first.get(powers, 0) + sign * second.get(powers, np.zeros(1)) for powers in first | second}
    return {powers: coefficient for powers, coefficient in terms.items() if coefficient.any()}


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for one, a in first.items():
        total = _sum(
            total, {Powers(*(p + q for p, q in zip(one, other, strict=True))): a * b for other, b in second.items()}
        )
    return total


class _Variance(NamedTuple):
    """factor·(mean(x²) - mean(x)² + epsilon), without the second term unless it is centred."""

    factor: float
    centred: bool
    epsilon: float


def _as_variance(terms: Polynomial) -> _Variance | None:
    if any(coefficient.size > 1 for coefficient in terms.values()):
        return None
    numbers = {powers: coefficient.item() for powers, coefficient in terms.items()}
    factor, mean, epsilon = (numbers.pop(powers, 0.0) for powers in (Powers(mean_square=1), Powers(mean=2), _ONE))
    if numbers or factor <= 0 or epsilon < 0 or not (mean == 0 or np.isclose(mean, -factor)):
        return None
    return _Variance(factor, mean != 0, epsilon / factor)


def _negates_truly(op: Operation) -> bool:
    """Tell whether a NEG negates real values. In 8 bits TFLite negates the bytes, whatever their scales say."""
    source, result = quant_of(op.input(0)), quant_of(op.output)
    return source.scale == result.scale and source.zero == -result.zero


class _Search:
    def __init__(self, graph: Graph, x: Tensor, places: dict[Operation, int]) -> None:
        self._graph, self._x, self._places = graph, x, places
        self._known: dict[Tensor, Polynomial] = {x: {Powers(x=1): np.ones(1)}}
        self._under_root: tuple[bool, float] | None = None  # whether it is centred, and epsilon

    def run(self) -> Idiom | None:
        waiting = [self._places[op] for op in self._graph.consumers[self._x]]
        heapq.heapify(waiting)
        while waiting and len(self._known) <= _MOST_NODES:
            op = self._graph.operations[heapq.heappop(waiting)]
            if len(op.outputs) != 1 or op.output in self._known or (result := self._evaluate(op)) is None:
                continue
            self._known[op.output] = result
            if attributes := self._as_norm(op.output, result):
                return self._idiom(op, attributes)
            for reader in self._graph.consumers.get(op.output, ()):
                heapq.heappush(waiting, self._places[reader])
        return None

    def _is_full(self, tensor: Tensor) -> bool:
        return tensor.size == self._x.size and tensor.shape[-1:] == self._x.shape[-1:]

    def _operand(self, tensor: Tensor | None, result: Tensor) -> Polynomial | None:
        """Return an operand's polynomial, or None unless each value meets the right row and channel of the result."""
        if tensor is None or tensor.dtype not in ("uint8", "int8", "float32"):
            return None
        if tensor.data is None:
            by_row = self._is_full(result) and tensor.shape[-1:] == (1,)
            fits = tensor.size == result.size or (by_row and tensor.size * result.shape[-1] == result.size)
            return self._known.get(tensor) if fits else None
        by_channel = (
            self._is_full(result) and tensor.size == tensor.shape[-1:][0] == result.shape[-1] if tensor.shape else False
        )
        if not (tensor.size == 1 or by_channel) or (tensor.dtype != "float32" and len(tensor.scales) != 1):
            return None
        quant = quant_of(tensor)
        return _sum({}, {_ONE: (signed(tensor).ravel().astype(np.float64) - quant.zero) * quant.scale})

    def _evaluate(self, op: Operation) -> Polynomial | None:
        """Return the node's result. Flax clamps a variance at zero, which in exact arithmetic changes nothing."""
        terms = self._arithmetic(op)
        if op.activation == Activation.RELU or op.op in ("RELU", "MAXIMUM"):
            return terms if terms and _as_variance(terms) else None
        return None if op.activation else terms

    def _arithmetic(self, op: Operation) -> Polynomial | None:
        """Return the node's result before any clamp at zero."""
        result, depth = op.output, self._x.shape[-1]
        if not (self._is_full(result) or result.size * depth == self._x.size):
            return None
        if op.op in ("MEAN", "SUM"):
            return self._mean(op, depth if op.op == "SUM" else 1)
        if (first := self._operand(op.optional_input(0), result)) is None:
            return None
        if op.op in _UNCHANGING or op.op == "RELU":
            return first
        if op.op == "NEG" and result.dtype != "float32" and not _negates_truly(op):
            return None
        if op.op in ("SQUARE", "NEG", "RSQRT", "SQRT"):
            return self._unary(op.op, first)
        if (second := self._operand(op.optional_input(1), result)) is None:
            return None
        if op.op in ("ADD", "SUB"):
            return _sum(first, second, 1 if op.op == "ADD" else -1)
        if op.op == "MUL":
            return _product(first, second)
        if op.op == "MAXIMUM":
            return None if first and second else first or second
        if op.op == "SQUARED_DIFFERENCE":
            return self._unary("SQUARE", _sum(first, second, -1))
        if op.op == "POW" and list(second) == [_ONE] and second[_ONE].size == 1:
            return self._unary({2: "SQUARE", 0.5: "SQRT", -0.5: "RSQRT"}.get(second[_ONE].item(), ""), first)
        if op.op == "DIV" and len(second) == 1 and (term := next(iter(second.items())))[1].all():
            return _product(first, {Powers(*(-power for power in term[0])): 1 / term[1]})
        return None

    def _mean(self, op: Operation, factor: int) -> Polynomial | None:
        source, axes = op.input(0), op.input(1)
        terms = self._known.get(source)
        if terms is None or axes.data is None or not self._is_full(source):
            return None
        last = len(source.shape) - 1
        if last not in (axis % len(source.shape) for axis in integers(axes)) or op.output.size == source.size:
            return None
        total: Polynomial = {}
        for powers, coefficient in terms.items():
            if coefficient.size > 1 or not 0 <= powers.x <= 2:
                return None
            averaged = Powers(0, powers.mean + (powers.x == 1), powers.mean_square + (powers.x == 2), powers.root)
            total = _sum(total, {averaged: coefficient * factor})
        return total

    def _unary(self, name: str, terms: Polynomial) -> Polynomial | None:
        if name in ("SQUARE", "NEG"):
            return _product(terms, terms) if name == "SQUARE" else _sum({}, terms, -1)
        if not name or not (variance := _as_variance(terms)):
            return None
        factor, found = variance.factor, (variance.centred, variance.epsilon)
        if self._under_root not in (None, found):
            return None
        self._under_root, power = found, 1 if name == "RSQRT" else -1
        return {Powers(root=power): np.array([factor ** (-power / 2)])}

    def _as_norm(self, result: Tensor, terms: Polynomial) -> dict[str, object] | None:
        gains = terms.get(Powers(x=1, root=1))
        if gains is None or self._under_root is None or not self._is_full(result):
            return None
        (centred, epsilon), depth = self._under_root, self._x.shape[-1]
        rest = _sum(terms, {Powers(x=1, root=1): gains, Powers(mean=1, root=1): -gains * centred}, -1)
        if rest.keys() - {_ONE}:
            return None
        offsets = np.broadcast_to(rest.get(_ONE, np.zeros(1)), depth)
        return {"centred": centred, "epsilon": epsilon, "gains": np.broadcast_to(gains, depth), "offsets": offsets}

    def _idiom(self, last: Operation, attributes: dict[str, object]) -> Idiom | None:
        """Return the chain as an idiom, or None if anything else needs a result from inside it."""
        members, pending = {last}, [last]
        while pending:
            inner = {self._graph.producers[t] for t in pending.pop().inputs if t in self._known and t is not self._x}
            pending += inner - members
            members |= inner
        earlier = sorted(members - {last}, key=self._places.__getitem__)
        if any(
            op.output in self._graph.results or not members.issuperset(self._graph.consumers[op.output])
            for op in earlier
        ):
            return None
        return Operation(last.index, NAME, (self._x,), last.outputs, attributes), (
            last.index,
            *(op.index for op in earlier),
        )
