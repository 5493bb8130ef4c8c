"""MAX_POOL_2D."""

import itertools
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pydelegate.compiler.ir.layers import Elementwise, MaxPool, PostOps, SecondInput, leading_padding
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import INT8_MIN, MAX_FLOAT16, Image
from pydelegate.compiler.ir.views import Pair, View, like, new_view
from pydelegate.compiler.lower.basics import clamped, copy, pad_into, select
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.modes import modes_of
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.refusals import FEW_PIECES
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Target
from pydelegate.graph import Activation
from pydelegate.npu.description import Combine

_NARROWEST_STRIP, _MOST_STRIPS = 8, 32  # these only bound the search

POOL = Strategy(
    "pool",
    "A task of the pooling unit, which only rknpu can wait for.",
    Proof.BOARD,
    "The vendor's streams, and published board results.",
    otherwise="shifted-maxima",
)
CHAINED_POOLS = Strategy(
    "chained-pools",
    "A window past 8, or one too tall for its rows, is the maximum over maxima of 5x5 or 3x3 windows.",
    Proof.VENDOR,
    "The vendor chains large pools too.",
    otherwise="shifted-maxima",
)
POOL_STRIPS = Strategy(
    "pool-strips",
    "Rows that are too wide for the pooling unit are pooled in strips of columns, which copies then join.",
    Proof.COMBINED,
    "The vendor's YOLOs pool some columns at a time too. The copies are ordinary.",
    otherwise="shifted-maxima",
)
SHIFTED_MAXIMA = Strategy(
    "shifted-maxima",
    "On rocket, and for shapes that the pooling unit is reported to fail on: element-wise maxima of shifted views.",
    Proof.COMBINED,
    "Published board results for the integer maximum, on one row; the vendor's streams for the addressing.",
)


@dataclass(frozen=True)
class WindowMaximum(Operator):
    window: Pair
    stride: Pair
    activation: Activation
    padding: Pair | None = None  # before the first row and column, where a folded PAD makes it other than TFLite's

    def lower(self, builder: Builder, node: Node) -> None:
        before, after = Image.of(node.source.shape), Image.of(node.output.shape)
        top, left = self.padding or map(leading_padding, before.size, after.size, self.window, self.stride)
        # Where no window crosses from one image into the next, the batch is one tall image.
        is_tall = before.height == after.height * self.stride[0] and self.window[0] <= self.stride[0] and not top
        images = 1 if is_tall else before.batch
        builder.expect(images)
        sources, result = builder.image(node.source).items(images), builder.result(node.output)
        for source, output in zip(sources, result.items(images), strict=True):
            whole = MaxPool(source, output, self.window, self.stride, (top, left))
            if chain := _runnable_chain(builder, whole):
                _add_chain(builder, chain)
            elif strips := _strips(builder, whole):
                builder.cheapest(partial(_by_shifting, builder, whole), partial(_in_strips, builder, strips, output))
            else:
                _by_shifting(builder, whole)
        builder.assign(node.output, clamped(builder, result, node.output.quant, self.activation))


def _runnable_chain(builder: Builder, whole: MaxPool) -> list[MaxPool]:
    """Return the pooling tasks that compute it, or none if they may not run."""
    # A chain's largest window, and that of its links. Boards have run both; the smaller allows wider rows.
    windows = ((builder.chip.max_pool_kernel, 5), (4, 3))
    chains = (_pools(whole.source, whole.output, whole.kernel, whole.stride, whole.padding, *each) for each in windows)
    return next((chain for chain in chains if chain and _may_run(builder, chain)), [])


def _add_chain(builder: Builder, pools: list[MaxPool]) -> None:
    for pool in pools:
        builder.add(pool, *_strategies(pools))


def _strips(builder: Builder, whole: MaxPool) -> list[list[MaxPool]]:
    """Return a chain for each of the fewest strips of columns that may run, or none."""
    if not (builder.target.kernel.runs_pools and builder.allows(POOL_STRIPS)):
        return []
    width = whole.output.width
    for count in range(2, min(width // _NARROWEST_STRIP, _MOST_STRIPS) + 1):
        edges = [width * index // count for index in range(count + 1)]
        chains = (_runnable_chain(builder, _strip(whole, *columns)) for columns in itertools.pairwise(edges))
        if len(found := list(itertools.takewhile(bool, chains))) == count:
            return found
    return []


def _strip(whole: MaxPool, start: int, stop: int) -> MaxPool:
    """Return the pool that makes these columns, in a tensor of their own."""
    source, first = whole.source, start * whole.stride[1] - whole.padding[1]
    skipped = max(first, 0)
    return replace(
        whole,
        source=source.window(0, skipped, source.height, source.width - skipped),
        output=new_view(whole.output.height, stop - start, source.channels, source.element),
        padding=(whole.padding[0], skipped - first),
    )


def _in_strips(builder: Builder, strips: list[list[MaxPool]], output: View) -> None:
    """Copy each strip to its place, since a pool that leaves gaps between its rows may be wrong (hazard 28)."""
    left = 0
    with builder.using(POOL_STRIPS):
        for chain in strips:
            _add_chain(builder, chain)
            strip = chain[-1].output
            copy(builder, strip, output.window(0, left, strip.height, strip.width))
            left += strip.width


def _strategies(pools: list[MaxPool]) -> tuple[Strategy, ...]:
    return (POOL, CHAINED_POOLS) if len(pools) > 1 else (POOL,)


def _may_run(builder: Builder, pools: list[MaxPool]) -> bool:
    strategies = (*_strategies(pools), *(mode for pool in pools for mode in modes_of(pool)))
    is_safe = all(_is_safe(pool, builder.target) for pool in pools)
    return builder.target.kernel.runs_pools and is_safe and all(map(builder.allows, strategies))


def _read_part(source: View, output: View, kernel: Pair, stride: Pair, padding: Pair) -> tuple[View, Pair]:
    """Return the pixels that some window reaches, and the extent of the windows with their padding."""
    height, width = (output.height - 1) * stride[0] + kernel[0], (output.width - 1) * stride[1] + kernel[1]
    read = source.window(0, 0, min(height - padding[0], source.height), min(width - padding[1], source.width))
    return read, (height, width)


def _pools(
    source: View, output: View, kernel: Pair, stride: Pair, padding: Pair, largest: int, link: int
) -> list[MaxPool]:
    """Chain pools with windows up to `largest`. Each window of `link` before the last widens that by one less."""
    pools = []
    while max(kernel) > largest:
        source, extent = _read_part(source, output, kernel, stride, padding)
        first, lead, size = [], [], []
        for axis, real in enumerate((source.height, source.width)):
            first.append(link if kernel[axis] > largest else 1)
            lead.append(min(padding[axis], first[axis] // 2))
            trail = min(extent[axis] - padding[axis] - real, first[axis] // 2)
            size.append(real + lead[axis] + trail - first[axis] + 1)
        if min(size) < 1:
            return []
        maxima = new_view(size[0], size[1], source.channels, source.element)
        pools.append(MaxPool(source, maxima, (first[0], first[1]), (1, 1), (lead[0], lead[1])))
        source = pools[-1].output
        kernel = (kernel[0] - first[0] + 1, kernel[1] - first[1] + 1)
        padding = (padding[0] - lead[0], padding[1] - lead[1])
    # Along an axis with one output, the stride means nothing.
    stride = (stride[0] if output.height > 1 else 1, stride[1] if output.width > 1 else 1)
    return [*pools, MaxPool(_read_part(source, output, kernel, stride, padding)[0], output, kernel, stride, padding)]


def _is_safe(pool: MaxPool, target: Target) -> bool:
    """Tell whether the task keeps clear of hazards 27 and 28."""
    for kernel, stride, *padding in zip(pool.kernel, pool.stride, pool.padding, pool.trailing_padding, strict=True):
        if stride > kernel or max(padding) >= kernel:
            return False
    longest = max(pool.source.height, pool.source.atoms * pool.source.lanes)
    return (
        pool.output.width <= target.chip.widest_pool(pool.kernel, pool.stride) and longest <= target.chip.max_dpu_size
    )


def _by_shifting(builder: Builder, whole: MaxPool) -> None:
    with builder.using(SHIFTED_MAXIMA):
        _shifted_maxima(builder, whole.source, whole.output, whole.kernel, whole.stride, whole.padding)


def _shifted_maxima(builder: Builder, source: View, output: View, kernel: Pair, stride: Pair, padding: Pair) -> None:
    """Pool by maxima of a tensor and shifted views of it, which double the window, and then take every n-th pixel."""
    read, extent = _read_part(source, output, kernel, stride, padding)
    if extent == (read.height, read.width):
        values = source.rows(0, read.height)
    else:
        values = new_view(*extent, source.channels, source.element)
        pad_into(builder, read, values, padding, -MAX_FLOAT16 if source.element.is_float else INT8_MIN)
    for axis in (0, 1):
        covered = 1
        while covered < kernel[axis]:
            shift = min(covered, kernel[axis] - covered)
            if axis == 0:
                here, there = values.rows(0, values.height - shift), values.rows(shift, values.height - shift)
            else:
                # The shifted rows run on into the next. That spoils only columns that no window uses.
                here, there = values, values.window(0, shift, values.height, values.width)
            values = like(here)
            builder.add(Elementwise(here, values, PostOps(here.element, second=SecondInput(there, Combine.MAX))))
            covered += shift
    select(builder, values, output, np.arange(source.channels), stride=stride)


SUPPORTS = (
    Support(
        ("MAX_POOL_2D",),
        lambda op: WindowMaximum(op.window, op.stride, op.activation),
        0,
        "Pooling tasks on rknpu, and element-wise maxima on rocket.",
        (POOL, CHAINED_POOLS, POOL_STRIPS, SHIFTED_MAXIMA),
        (FEW_PIECES,),
    ),
)
