"""Finds attention masks, and brings their values into a range that half precision can work with.

A mask closes a position by adding -10000, -1e9 or minus infinity to its score. Half precision either cannot hold that
number, or loses the score beside it. But a softmax is the same for any shift of a whole row, and very low values are
all alike to it. So the host sums the masks, shifts each closed row up, and clips the rest.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.frontend.idioms import RESHAPES, Idiom
from pydelegate.compiler.frontend.ranges import scalar_of
from pydelegate.compiler.ir.values import is_float
from pydelegate.compiler.refusals import Refusal, Rule
from pydelegate.graph import Graph, Operation, Tensor

CLOSED = -64.0  # a row whose largest value lies below this is shifted
_LOWEST = -57344.0  # leaves room below it for a score
_WIDEST_SPACING = 32.0  # between neighbouring values of half precision
_MIDDLE_OF_AN_OCTAVE = 1536  # in spacings
_LEAST_BETA = 0.01  # with less, a position at _LOWEST would still get some weight
_CLOSING_FACTOR = 1000  # turns ones into a mask; no model scales its scores by as much
_ADDING = ("ADD", "SUB", "ADD_N")
_IN_A_CHAIN = (*RESHAPES, "TRANSPOSE", "ADD", "SUB", "MUL", "DIV")
_PASSING_SCORES_ON = (
    *_IN_A_CHAIN,
    *("ADD_N", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "SELECT", "SELECT_V2", "CONCATENATION", "SLICE", "STRIDED_SLICE"),
)

MASKS_ON_THE_HOST = Rule(
    "An attention mask is made on the CPU. It is added there too, unless the masks are added to a product one after "
    "another, and only a softmax sees the sum, row for row.",
    "Nothing: half precision cannot hold a closed position beside its score.",
)


@dataclass(frozen=True)
class Mask:
    """An input of a program that the host makes anew for each run, from tensors that only a softmax sees."""

    addends: tuple[Tensor, ...]
    subtracted: frozenset[int] = frozenset()  # places among the addends

    def values(self, read: Callable[[int], NDArray[Any]]) -> NDArray[Any]:
        """Return what to hand over. `read` gives a computed tensor's values by its index, in any shape."""
        parts = [read(each.index).reshape(each.shape) if each.data is None else each.data for each in self.addends]
        parts = [-part if place in self.subtracted else part for place, part in enumerate(parts)]
        with np.errstate(over="ignore", invalid="ignore"):
            return levelled(sum(parts[1:], parts[0]))


@dataclass
class Masks:
    """What `find_masks` has found."""

    by_index: dict[int, Mask] = field(default_factory=dict)  # a negative index is that of a sum which TFLite lacks
    additions: list[Idiom] = field(default_factory=list)  # each adds one such sum, in place of one or more ADDs
    refusals: dict[int, Refusal] = field(default_factory=dict)


def levelled(values: NDArray[Any]) -> NDArray[Any]:
    """Return values that give the same softmax along the last axis, and that half precision holds.

    Beside -10000 float32 keeps a score, and beside -1e9 it loses it. To do the same, a closed row is moved to where
    half precision is spaced as float32 was.
    """
    if not values.min(initial=0) < CLOSED:
        return values
    rows = np.maximum(np.atleast_1d(values), np.finfo(np.float32).min)
    tops = rows.max(axis=-1, keepdims=True)
    spacings = np.minimum(np.spacing(-tops / 2) * 2, np.float32(_WIDEST_SPACING))
    closed = tops < CLOSED
    shifted = rows - np.where(closed, tops, 0) - np.where(closed, _MIDDLE_OF_AN_OCTAVE * spacings, 0)
    result: NDArray[Any] = np.maximum(shifted, _LOWEST).astype(np.float32).reshape(values.shape)
    return result


def find_masks(graph: Graph) -> Masks:
    """Follow the operand of each float softmax back to the product that made the scores."""
    finder = _MaskFinder(graph)
    for op in graph.operations:
        if op.op == "SOFTMAX" and not op.precomputed and _is_float32(op.output) and op.input(0).shape:
            finder.follow(op)
    finder.keep_other_masks_on_cpu()
    return finder.found


def _is_float32(tensor: Tensor) -> bool:
    """Tell whether a tensor is float32 in the model. An int16 holds no value that half precision cannot."""
    return is_float(tensor) and not tensor.stands_for


class _MaskFinder:
    def __init__(self, graph: Graph) -> None:
        self.found = Masks()
        self._graph = graph
        self._sums: dict[Mask, Tensor] = {}
        self._after_products: set[Tensor | None] = set()
        for op in graph.operations:
            if op.macs or not self._after_products.isdisjoint(op.inputs):
                self._after_products.update(op.outputs)

    def follow(self, softmax: Operation) -> None:
        chain = list(self._chain(softmax))
        places = [place for place, (op, _) in enumerate(chain) if self._adds_a_mask(op)]
        masked = [softmax.input(0), *(source for _, source in chain)][: places[0] + 1 if places else None]
        in_rows = list(itertools.takewhile(lambda tensor: self._keeps_rows(tensor, softmax), masked))
        # Wherever the plan cuts the chain, the host hands over scores whose masks have been added.
        self.found.by_index |= {tensor.index: Mask((tensor,)) for tensor in in_rows}
        if not places:
            return
        run = chain[places[0] : places[-1] + 1]
        scores = run[-1][1]
        is_plain = len(in_rows) == len(masked) and len(run) == len(places) and scores in self._after_products
        if is_plain and self._graph.results.isdisjoint(op.output for op, _ in chain[: places[-1] + 1]):
            self._add_at_once([op for op, _ in run], scores)
        else:
            refusal = MASKS_ON_THE_HOST.refusal(f"it masks the scores of node {softmax.index}")
            self.found.refusals |= {op.index: refusal for op, _ in chain[: places[-1] + 1]}
        for op, source in run:
            for mask in (tensor for tensor in op.inputs if tensor and tensor is not source):
                self._keep_makers_on_cpu(mask)

    def keep_other_masks_on_cpu(self) -> None:
        """Refuse each addition of a mask that `follow` has not met, and all nodes from there to the softmax."""
        met = {index for _, origins in self.found.additions for index in origins}
        masked: set[Tensor | None] = set()
        for op in self._leading_to_a_softmax():
            operands = [tensor for tensor in op.inputs if tensor]
            masks = [tensor for tensor in operands if tensor not in self._after_products]
            is_new = op.index not in met and self._adds_a_mask(op) and 0 < len(masks) < len(operands)
            # A product may make the mask too, such as that of a padding mask with itself.
            is_new |= op.op == "MUL" and op.output in self._after_products and abs(scalar_of(op)) >= _CLOSING_FACTOR
            if is_new or not masked.isdisjoint(operands):
                masked.add(op.output)
                self.found.refusals.setdefault(op.index, MASKS_ON_THE_HOST.refusal("its result holds masked scores"))
                for mask in masks:
                    self._keep_makers_on_cpu(mask)

    def _leading_to_a_softmax(self) -> list[Operation]:
        """Return the nodes that pass scores on to a softmax, or to the start of one that is spelled out."""
        scores: set[Tensor | None] = set()
        found = []
        for op in (op for op in reversed(self._graph.operations) if not op.precomputed):
            if op.op in ("SOFTMAX", "LOG_SOFTMAX"):
                scores.add(op.input(0))
            elif op.op in _PASSING_SCORES_ON and _is_float32(op.output):
                readers = self._graph.consumers[op.input(0)] if op.op == "SUB" else []
                if op.output in scores or any(reader.op == "REDUCE_MAX" for reader in readers):
                    scores.update(op.inputs)
                    found.append(op)
        return found[::-1]

    def _chain(self, softmax: Operation) -> Iterator[tuple[Operation, Tensor]]:
        """Yield the nodes that hand the scores on to the softmax alone, the last first, each with its scores."""
        tensor, beta = softmax.input(0), softmax.attributes.get("beta", 0)
        while len(self._graph.consumers[tensor]) == 1 and (op := self._graph.producers.get(tensor)):
            computed = [each for each in op.inputs if each and each.data is None and _is_float32(each)]
            scores = [each for each in computed if each in self._after_products] or computed[:1]
            if op.op not in _IN_A_CHAIN or op.activation or len(scores) != 1:
                return
            if op.op in ("MUL", "DIV"):
                factor = scalar_of(op)
                beta *= min(1 / factor if factor and op.op == "DIV" else factor, 1)
            if not beta >= _LEAST_BETA or (op.op in ("SUB", "DIV") and scores[0] is not op.input(0)):
                return
            tensor = scores[0]
            yield op, tensor

    def _adds_a_mask(self, op: Operation) -> bool:
        if op.op not in _ADDING:
            return False
        constants = [tensor.data for tensor in op.inputs if tensor and tensor.data is not None]
        return not constants or bool((-constants[0] if op.op == "SUB" else constants[0]).min(initial=0) < CLOSED)

    def _keeps_rows(self, tensor: Tensor, softmax: Operation) -> bool:
        """Tell whether the tensor's one reader hands each row on as it is, and to no output."""
        reader, *others = self._graph.consumers[tensor]
        if reader is not softmax and reader.output in self._graph.results:
            return False
        is_scaled = softmax.attributes.get("beta", 0) < _LEAST_BETA
        return not (others or is_scaled or reader.op == "TRANSPOSE") and tensor.shape[-1:] == softmax.output.shape[-1:]

    def _add_at_once(self, additions: list[Operation], scores: Tensor) -> None:
        passed_on = {scores, *(op.output for op in additions)}
        terms = [(op, t) for op in reversed(additions) for t in op.inputs if t and t not in passed_on]
        addends = tuple(tensor for _, tensor in terms)
        mask = Mask(addends, frozenset(place for place, (op, _) in enumerate(terms) if op.op == "SUB"))
        if mask not in self._sums:
            index = -2 - len(self._sums)
            total = Tensor(index, "mask", np.broadcast_shapes(*(each.shape for each in addends)), "float32")
            if all(each.data is not None for each in addends):
                total = replace(total, data=mask.values(np.empty))
            self._sums[mask], self.found.by_index[index] = total, mask
        addition = replace(additions[0], op="ADD", inputs=(scores, self._sums[mask]))
        self.found.additions.append((addition, tuple(op.index for op in additions)))

    def _keep_makers_on_cpu(self, mask: Tensor) -> None:
        refusal, pending = MASKS_ON_THE_HOST.refusal(f"it makes the mask in tensor {mask.index}"), [mask]
        while pending:
            op = self._graph.producers.get(pending.pop())
            if op and not op.precomputed and op.index not in self.found.refusals:
                self.found.refusals[op.index] = refusal
                pending += [tensor for tensor in op.inputs if tensor and is_float(tensor)]
