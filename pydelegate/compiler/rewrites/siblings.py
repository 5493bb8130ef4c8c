"""Merges layers with weights that read one input, so that it is fetched once and their kernels fill whole groups.

The results are slices of one tensor, which cost their readers nothing. This is the last rewrite, made as the network is
lowered: the host's work and the analysis of overflows go by the separate layers.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace

import numpy as np

from pydelegate.compiler import cost
from pydelegate.compiler.ir.layout import Order
from pydelegate.compiler.ir.network import Network, Node, Operator
from pydelegate.compiler.ir.values import Value
from pydelegate.compiler.ir.views import View, new_view
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.modes import PER_CHANNEL
from pydelegate.compiler.ops.concatenation import Concatenation
from pydelegate.compiler.ops.convolution import Conv2D
from pydelegate.compiler.ops.movement import Slice
from pydelegate.compiler.ops.weighted import Filter, Weighted
from pydelegate.compiler.quantize.epilogue import rescaled
from pydelegate.compiler.refusals import CompileError
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Target
from pydelegate.npu.alignment import round_up

# In steps. Apart, each layer's multipliers have their whole 15 bits; this keeps them nearly as exact together.
_MERGING_BUDGET = 0.15

MERGED_SIBLINGS = Strategy(
    "merged-siblings",
    "Convolutions with one input and one window are a single convolution with all their kernels.",
    Proof.COMBINED,
    "The task is an ordinary convolution.",
    otherwise="A task for each node",
)
STRATEGIES = (MERGED_SIBLINGS,)


@dataclass(frozen=True, eq=False)
class Siblings(Operator):
    """One layer whose channels hold the results of several."""

    layer: Weighted
    whole: Value
    starts: tuple[int, ...]  # the first channel of each result

    def lower(self, builder: Builder, node: Node) -> None:
        self.layer.lower(builder, replace(node, op=self.layer, outputs=(self.whole,)))
        pixels = tuple(map(range, self.whole.shape[:-1]))
        results = zip(self.starts, node.outputs, strict=True)
        parts = Slice(tuple((*pixels, range(start, start + value.shape[-1])) for start, value in results))
        parts.lower(builder, replace(node, op=parts, inputs=(self.whole,)))


def merge_siblings(network: Network, target: Target) -> Network:
    if not target.allows(MERGED_SIBLINGS):
        return network
    families: dict[Hashable, list[Node]] = defaultdict(list)
    for node in network.nodes:
        if isinstance(node.op, Weighted) and _may_merge(node, node.op, target):
            families[_likeness(network, node, node.op)].append(node)
    changes: dict[Node, list[Node]] = {}
    for family in (family for family in families.values() if len(family) > 1):
        members = _best_members(network, family, target)
        if members and (together := _merged(members)):
            first = next(each for each in family if each in members)
            changes |= {member: [together] if member is first else [] for member in members}
    return network.replaced(changes)


def _may_merge(node: Node, op: Weighted, target: Target) -> bool:
    """Tell whether a layer is dense, and its post-ops could serve other kernels: they have no table or second input."""
    kernels, *_, depth = op.filter.values.shape
    is_dense = node.source.shape[-1:] == (depth,) and not (isinstance(op, Conv2D) and op.depthwise)
    has_own_scales = node.output.element.is_float or (target.allows(PER_CHANNEL) and op.filter.zero == 0)
    is_plain = len(node.inputs) == 1 and op.epilogue is None and node.output.shape[-1:] == (kernels,)
    return is_dense and has_own_scales and is_plain


def _likeness(network: Network, node: Node, op: Weighted) -> Hashable:
    """Return all that siblings must share. The host syncs a tensor whole, so either all results leave or none."""
    attributes = tuple(getattr(op, field.name) for field in fields(op) if field.name != "filter")
    result = node.output
    bounds = None if result.element.is_float else result.quant.bounds(op.activation)
    window = op.filter.values.shape[1:]
    return type(op), attributes, window, node.source, result.shape[:-1], bounds, result in network.outputs


def _best_members(network: Network, family: Sequence[Node], target: Target) -> list[Node]:
    """Choose the layers to merge, in the order of their channels. Returns none if merging would not pay.

    A slice cannot be written straight into a concatenation, unless it starts its tensor and ends the concatenation.
    """

    def concatenations(node: Node) -> list[Node]:
        return [reader for reader in network.readers.get(node.output, ()) if isinstance(reader.op, Concatenation)]

    joined = [node for node in family if concatenations(node)]
    ending = [node for node in joined if concatenations(node)[0].inputs[-1] is node.output][:1]
    free = ending + [node for node in family if node not in joined]
    copied = [node for node in joined if node not in ending]

    def saved_ms(members: list[Node]) -> float:
        apart_ms = sum(_layer_ms(node, node.output.shape[-1], target) for node in members)
        copies_ms = sum(cost.pass_ms(_view(node.output), target) for node in members if node in copied)
        return apart_ms - copies_ms - _layer_ms(members[0], _starts(members)[-1], target)

    best = max((members for members in (free, free + copied) if len(members) > 1), key=saved_ms)
    return best if cost.is_worth_a_strategy(saved_ms(best), target) else []


def _view(value: Value) -> View:
    return new_view(*Order.plain(len(value.shape)).grid(value.shape), value.element)


def _layer_ms(node: Node, kernels: int, target: Target) -> float:
    assert isinstance(node.op, Weighted)
    _, rows, columns, _ = node.op.filter.values.shape
    output = _view(node.output)._replace(channels=kernels)
    return cost.convolution_ms(_view(node.source), output, (rows, columns), target)


def _starts(members: Sequence[Node]) -> list[int]:
    """Return each result's first channel, which begins an atom, and then the number of channels."""
    counts = [round_up(node.output.shape[-1], node.output.element.lanes) for node in members[:-1]]
    return [0, *itertools.accumulate([*counts, members[-1].output.shape[-1]])]


def _merged(members: Sequence[Node]) -> Node | None:
    """Return the node that computes all the members, or None if one output converter cannot serve them."""
    first, starts = members[0], _starts(members)
    assert isinstance(first.op, Weighted)
    whole = first.output.like((*first.output.shape[:-1], starts[-1]))
    parts = [
        _in_units_of(node, whole, kernels) for node, kernels in zip(members, np.diff(starts).tolist(), strict=True)
    ]
    together = replace(
        first.op.filter,
        values=np.concatenate([part.values for part in parts]),
        scales=np.concatenate([part.scales for part in parts]),
        bias=np.concatenate([part.bias for part in parts]),
    )
    op = replace(first.op, filter=together)
    layer = op if whole.element.is_float else _fitted(op, first.source, whole)
    if layer is None:
        return None
    return Node(
        Siblings(layer, whole, tuple(starts[:-1])),
        first.inputs,
        tuple(node.output for node in members),
        tuple(dict.fromkeys(origin for node in members for origin in node.origins)),
        max(node.bound for node in members),
        (*(strategy for node in members for strategy in node.strategies), MERGED_SIBLINGS),
        tuple(origin for node in members for origin in node.detachable),
    )


def _in_units_of(node: Node, whole: Value, kernels: int) -> Filter:
    """Return a layer's filter, padded to so many kernels, that gives its own bytes at another scale and zero point."""
    assert isinstance(node.op, Weighted)
    own, result = node.op.filter, node.output.quant
    scales, bias = np.broadcast_to(own.scales, len(own.values)) * whole.quant.scale / result.scale, own.bias
    if result.zero != whole.quant.zero:
        ratios = own.sums(node.source.quant, result).ratios
        bias = bias + (result.zero - whole.quant.zero) / np.maximum(ratios, np.finfo(np.float32).tiny)
    blank = (0, kernels - len(own.values))
    values = np.pad(own.values, (blank, (0, 0), (0, 0), (0, 0)))
    return replace(own, values=values, scales=np.pad(scales, blank, "edge"), bias=np.pad(bias, blank))


def _fitted(layer: Weighted, source: Value, whole: Value) -> Weighted | None:
    sums, bounds = layer.filter.sums(source.quant, whole.quant), whole.quant.bounds(layer.activation)
    with suppress(CompileError):
        found = rescaled(sums, whole.quant, bounds)
        if found.clamped and found.errors.max() <= _MERGING_BUDGET:
            return replace(layer, epilogue=found)
    return None
