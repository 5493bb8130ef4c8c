"""Attention on 8-bit tensors, computed as one block. `rewrites/attention.py` finds it among a network's nodes.

A softmax of its own passes over all the scores a dozen times. The block never makes the probabilities:

1. One product of the queries and the keys finds each row's maximum.
2. A second takes that maximum as one more input channel, and goes straight into a table of exponentials.
3. The product with the values has a column of ones, which gives each row's sum.
4. Only the results are divided by those sums.

The exponentials are whole numbers of 16 bits, so the products run in half precision, where 8-bit operands are exact.
With 8 bits, a row would lose its many faint keys from its sum, and one strong key would get their weight.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler import cost
from pydelegate.compiler.ir.layers import Affine, Conv, Elementwise, PostOps, SecondInput, Weights
from pydelegate.compiler.ir.layout import Order
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import INT8_MAX, INT8_MIN, MAX_FLOAT16
from pydelegate.compiler.ir.views import View, constant_view, like, new_view
from pydelegate.compiler.lower import float16
from pydelegate.compiler.lower.basics import FEWEST_COMBINED_PIXELS, fill
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.lower.functions import FLOAT16_TABLE
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.lower.packing import as_float16_weights
from pydelegate.compiler.lower.rows import Rows
from pydelegate.compiler.ops.activations import SLOPES
from pydelegate.compiler.ops.matmul import COMPUTED_WEIGHTS, Matrices
from pydelegate.compiler.quantize.floats import linear, look_up
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Target
from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.description import TABLE_ENTRIES, TABLE_LIMIT, TABLE_STEP_BITS, Combine
from pydelegate.npu.elements import FLOAT16, INT8
from pydelegate.npu.groups import CHANNEL_GROUP

ATTENTION = Strategy(
    "attention",
    "An 8-bit softmax and the products around it run as one block, which stores exponentials and divides at the end.",
    Proof.COMBINED,
    "Published board results for a float16 convolution with a maximum or a table after it. The vendor's attention "
    "computes weights too, but widens no values into their order.",
    otherwise="A lowering for each node",
)
PAIRED_TABLES = Strategy(
    "paired-tables",
    "Attention's exponentials lie in the lower half of the table whose upper half the layers beside it share.",
    Proof.COMBINED,
    "The vendor's streams load both halves, and keep them while other tasks run.",
    otherwise="An upload for each function",
)
STRATEGIES = (ATTENTION, PAIRED_TABLES)

BOUND = 2
MAX_DEPTH = 4096 - INT8.lanes  # of either product: a group of float16 kernels must fit the buffer
# The maximum is rounded up by as much as 1.5/1024 of itself, and the table must still resolve what is left.
_MAX_SCORE = 4096

_GROUP = INT8.lanes  # keys and channels are padded to this, which is a group of float16 kernels
_RUN_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_HEADS_IN_RUNS = 256  # with more, the runs could pass the limit on a node's tasks
_KEYS_FOR_EACH_SUM = 6  # in a run, at least, since each run reads and writes all the sums again
_SCORE_BITS = 14  # the queries are scaled so that no score is larger
_BELOW_ALL_SCORES = -2.5 * 2**_SCORE_BITS
_BELOW_THE_TABLE = -(2.0**30)
_LEAST_GAIN = 2.0**-32  # no score counts for anything at this gain, and half precision holds no smaller factor
_SUM_SCALE = 2.0**-19  # keeps the sum of the longest row of exponentials within half precision
_ONE = 64  # in the column of ones, which keeps the sums as large as the other results

# The table's lower half holds the exponentials, from where they round to 0 up to its last entry. Entries are signed,
# so they are stored less half of the largest.
_TABLE_REACH = 12.0
_TOP_OF_THE_TABLE = _TABLE_REACH * (1 << TABLE_STEP_BITS) / TABLE_LIMIT
_TABLE_ENDS = (_TOP_OF_THE_TABLE - _TABLE_REACH, _TOP_OF_THE_TABLE + _TABLE_REACH)
_TABLE_OFFSET = int(MAX_FLOAT16) // 2
_EXPONENTS = np.minimum(np.linspace(*_TABLE_ENDS, 2 * TABLE_ENTRIES - 1), 0)
EXPONENTIALS = np.rint(MAX_FLOAT16 * np.exp(_EXPONENTS) - _TABLE_OFFSET).astype(np.int16)


class Scores(NamedTuple):
    """factor·queries·keysᵀ, for each of a stack of heads."""

    queries: Matrices
    keys: Matrices
    factor: float

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.queries.shape[0], self.queries.rows, self.keys.rows

    @property
    def gain(self) -> float:
        """What one unit of an integer sum is worth."""
        return self.factor * self.queries.value.quant.scale * self.keys.value.quant.scale

    @property
    def largest_sum(self) -> int:
        """A bound on the integer sums, from which the keys' zero point is not taken off."""
        zero = self.queries.value.quant.zero
        return self.queries.depth * max(INT8_MAX - zero, zero - INT8_MIN) * -INT8_MIN

    @property
    def fits(self) -> bool:
        return self.queries.depth <= MAX_DEPTH and self.gain * self.largest_sum <= _MAX_SCORE


@dataclass(frozen=True, eq=False)
class AttentionBlock(Operator):
    """A softmax and one or both of the products around it, as one node."""

    apart_ms: Mapping[int, float] = field(default_factory=dict, kw_only=True)  # by origin, were they not one

    @property
    def is_exact(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Probabilities(AttentionBlock):
    """The softmax of the scores of one or more products, rounded as TFLite stores it. Its inputs are their operands.

    It serves where the probabilities go on to more than one product, as when each head has its own.
    """

    parts: tuple[Scores, ...]

    def lower(self, builder: Builder, node: Node) -> None:
        shape, quant = (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:]), node.output.quant
        output, operands = new_view(*shape, INT8), iter(node.inputs)
        parts = [
            Scores(queries._replace(value=next(operands)), keys._replace(value=next(operands)), factor)
            for queries, keys, factor in self.parts
        ]
        with builder.using(ATTENTION):
            exponentials = (head for part in parts for head in _from_products(builder, part))
            for head, result in zip(exponentials, output.items(shape[0]), strict=True):
                totals = float16.row_sums(builder, head, linear(_ONE * _SUM_SCALE))
                shares = _divided(builder, head, totals, _SUM_SCALE)
                float16.narrow_into(builder, shares, result, 1 / quant.scale, quant.zero)
        builder.assign(node.output, output, shape=shape)


@dataclass(frozen=True, eq=False)
class Attention(AttentionBlock):
    """softmax(factor·queries·keysᵀ)·values, for each of a stack of heads.

    Its operands are the values, the queries and the keys. Where a mask or a bias has been added to the scores, they
    are the values and those scores.
    """

    operands: tuple[Matrices, ...]
    factor: float
    is_transposed: bool  # each head's result has a column for each query

    def lower(self, builder: Builder, node: Node) -> None:
        values, first, *keys = (
            each._replace(value=value) for each, value in zip(self.operands, node.inputs, strict=True)
        )
        heads, key_count = first.shape[0], values.depth
        builder.expect(3 * heads)
        with builder.using(ATTENTION):
            matrices, runs = values.matrices(builder), _runs_of_keys(values, first.rows, builder.target)
            parts = [[matrix.channel_range(run.start, len(run)) for matrix in matrices] for run in runs]
            weights = [as_float16_weights(builder, part, further_kernels=_ONE) for part in parts]
            if keys:
                exponentials = _from_products(builder, Scores(first, keys[0], self.factor))
            else:
                exponentials = _from_scores(builder, first, self.factor * first.value.quant.scale)
            sums = new_view(heads, first.rows, weights[0][0].shape[0], FLOAT16)
            post = linear(2.0 ** -math.ceil(math.log2(-INT8_MIN * key_count)))  # so that no sum overflows
            for source, result, index in zip(exponentials, sums.items(heads), values.indices, strict=True):
                _weighted_sums(builder, source, [each[index] for each in weights], post, result)
            width = sums.channels - _GROUP
            averages = _divided(builder, sums.channel_range(0, width), sums.channel_range(width, sums.lanes))
            self._store(builder, node, values, averages._replace(channels=values.rows))

    def _store(self, builder: Builder, node: Node, values: Matrices, averages: View) -> None:
        """Round the averages to the result's scale. Heads that came side by side go side by side."""
        heads, queries, width = averages.height, averages.width, averages.channels
        shape, axes = ((heads, width, queries), (2, 1)) if self.is_transposed else ((heads, queries, width), (1, 2))
        is_beside = {0, values.kept} <= set(values.lanes(builder)) and width % INT8.lanes == 0
        order = Order(axes[:1], (0, axes[1])) if is_beside else Order((0, axes[0]), axes[1:])
        output, before, after = new_view(*order.grid(shape), INT8), values.value.quant, node.output.quant
        scale = before.scale / after.scale
        for head, source in enumerate(averages.items(heads) if is_beside else [averages]):
            part = output.channel_range(head * width, width)
            float16.narrow_into(builder, source, part, scale, after.zero - before.zero * scale)
        builder.assign(node.output, output, order, shape)


def _runs_of_keys(values: Matrices, queries: int, target: Target) -> list[range]:
    """Cut the keys so that each run's values leave most of the buffer to the exponentials, which saves tasks."""
    kernels = round_up(values.rows, _GROUP) + _GROUP
    longest = max(target.chip.buffer_bytes // 4 // (kernels * FLOAT16.bytes), _KEYS_FOR_EACH_SUM * kernels)
    count = ceil_div(values.depth, longest) if queries > longest // 2 else 1  # fewer queries take few tasks anyway
    length = round_up(ceil_div(values.depth, count), CHANNEL_GROUP)
    return [range(first, min(first + length, values.depth)) for first in range(0, values.depth, length)]


def _weighted_sums(layers: LayerList, exponentials: View, weights: list[Weights], post: PostOps, output: View) -> None:
    """Add the product for each run of keys to that of the runs before it."""
    first, so_far = 0, None
    for run in weights:
        source, total = exponentials.channel_range(first, run.shape[3]), output if run is weights[-1] else like(output)
        second = SecondInput(so_far, Combine.ADD) if so_far else None
        layers.add(Conv(source, total, run, replace(post, second=second)), COMPUTED_WEIGHTS)
        first, so_far = first + source.channels, total


def _from_products(builder: Builder, scores: Scores) -> Iterator[View]:
    """Yield each head's exponentials, one at a time so that they can share their memory.

    The keys keep their zero point, which adds the same to all of a row's scores.
    """
    queries, keys, _ = scores
    unit = 2.0 ** max(math.ceil(math.log2(scores.largest_sum)) - _SCORE_BITS, 0)
    heads, depth = queries.shape[0], round_up(queries.depth, _GROUP)
    packed = as_float16_weights(builder, keys.matrices(builder, spare=0), further_channels=-1)
    weights = [packed[index] for index in keys.indices]

    extended = new_view(heads, queries.rows, depth + _GROUP, FLOAT16)
    _centre(builder, queries, extended.channel_range(0, depth), unit)
    fill(builder, extended.channel_range(depth, _GROUP), 0)

    length = _quickest_run(heads, queries.rows, keys.rows, extended.channels, builder.target)
    maxima = _maxima(builder, extended, weights, keys.rows, length)
    # Half precision may have rounded a maximum down, so it is moved up by a last place. Each lane takes its share.
    upward = PostOps(FLOAT16, Affine(multiplier=1 - 2**-9, prelu=True), Affine(multiplier=(1 + 2**-10) / maxima.lanes))
    builder.add(Elementwise(maxima, extended.channel_range(depth, maxima.lanes), upward), SLOPES)

    post = _exponential(scores.gain * unit, keys.rows)
    for source, own in zip(extended.items(heads), weights, strict=True):
        output = new_view(1, queries.rows, own.shape[0], FLOAT16)
        builder.add(Conv(source, output, own, post), COMPUTED_WEIGHTS, FLOAT16_TABLE)
        yield output


def _centre(builder: Builder, queries: Matrices, output: View, unit: float) -> None:
    """Write the queries less their zero point, in so large a unit, with a row of pixels for each head."""
    heads, depth = output.height, output.channels
    if queries.is_side_by_side(builder):
        whole = float16.widened(builder, queries.side_by_side(builder))
        parts = [(whole.channel_range(head * depth, depth), output.rows(head, 1)) for head in range(heads)]
    else:
        parts = [(float16.widened(builder, queries.stacked(builder))._replace(channels=depth), output)]
    for source, part in parts:
        builder.add(Elementwise(source, part, linear(1 / unit, -queries.value.quant.zero)), float16.FLOAT16_ARITHMETIC)


@lru_cache(maxsize=16)  # a transformer's layers are all alike
def _quickest_run(heads: int, queries: int, keys: int, depth: int, target: Target) -> int:
    """Return how many keys each task of `_maxima` should take. Short runs leave less to halve, but take more tasks."""
    source = new_view(heads, queries, depth, FLOAT16)
    weights = [Weights((round_up(keys, _GROUP), 1, 1, depth), source)] * heads

    def time_ms(length: int) -> float:
        _maxima(trial := LayerList(target), source, weights, keys, length)
        return sum(cost.layer_ms(each.layer, target) for each in trial.entries)

    counts = _RUN_COUNTS if queries >= FEWEST_COMBINED_PIXELS and heads <= _MOST_HEADS_IN_RUNS else (1,)
    return min(dict.fromkeys(round_up(ceil_div(keys, count), _GROUP) for count in counts), key=time_ms)


def _maxima(layers: LayerList, queries: View, weights: list[Weights], keys: int, length: int) -> View:
    """Return each query's largest score. Each run of `length` keys is compared with those before in its task."""
    heads, padded = len(weights), round_up(keys, _GROUP)
    padding = Affine(_by_key(keys, 0, _BELOW_ALL_SCORES))
    best: View | None = None
    for start in range(0, padded, length):
        first = min(start, padded - length)  # the last run overlaps the one before
        post = PostOps(FLOAT16, padding if first + length > keys else None)
        output = new_view(heads, queries.width, length, FLOAT16)
        for head, own in enumerate(weights):
            second = best and SecondInput(best.rows(head, 1), Combine.MAX)
            conv = Conv(queries.rows(head, 1), output.rows(head, 1), own, replace(post, second=second))
            layers.add(replace(conv, first_channel=first), COMPUTED_WEIGHTS)
        best = output
    assert best
    return Rows(layers).maxima(best)


def _from_scores(builder: Builder, scores: Matrices, gain: float) -> Iterator[View]:
    """Yield each head's exponentials, from scores that are stored."""
    stored, rows = scores.stacked(builder), Rows(builder)
    maxima = float16.widened(builder, rows.maxima(stored))
    widened = float16.widened(builder, stored)._replace(channels=round_up(scores.depth, _GROUP))
    differences = rows.spread(maxima, -1, Combine.ADD, widened)
    output = new_view(stored.height, stored.width, differences.channels, FLOAT16)
    post = _exponential(min(gain, _TABLE_REACH), scores.depth)  # a larger step leaves the table all the same
    builder.add(Elementwise(differences, output, post), FLOAT16_TABLE)
    yield from output.items(stored.height)


def _exponential(gain: float, keys: int) -> PostOps:
    """Return post-ops that give exp(gain·x) as a whole number, and 0 for the channels that pad the keys."""
    post = replace(look_up(EXPONENTIALS, *_TABLE_ENDS, max(gain, _LEAST_GAIN)), offset=_TABLE_OFFSET)
    assert post.bn and isinstance(post.bn.addend, float)
    if keys % _GROUP == 0:
        return post
    return replace(post, bn=replace(post.bn, addend=_by_key(keys, post.bn.addend, _BELOW_THE_TABLE)))


def _by_key(keys: int, real: float, padding: float) -> NDArray[np.float32]:
    return np.where(np.arange(round_up(keys, _GROUP)) < keys, real, padding).astype(np.float32)


def _divided(builder: Builder, terms: View, totals: View, scale: float = 1.0) -> View:
    """Return each pixel's terms, times the scale, over its total. `totals` has `_ONE` times that in every lane."""
    ones = constant_view(np.full((totals.height, totals.width, totals.lanes), _ONE), FLOAT16)
    reciprocals = float16.divided(builder, ones, SecondInput(totals, Combine.DIVIDE))
    return float16.spread(builder, reciprocals, np.ones(terms.channels), Combine.MULTIPLY, terms, scale)
