"""MAX_POOL_2D."""

from dataclasses import dataclass

import numpy as np

from pydelegate.compiler.ir.layers import Elementwise, MaxPool, PostOps, SecondInput, leading_padding
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import INT8_MIN, MAX_FLOAT16, Image
from pydelegate.compiler.ir.views import Pair, View, like, new_view
from pydelegate.compiler.lower.basics import clamped, pad_into, select
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.modes import modes_of
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.refusals import FEW_PIECES
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Target
from pydelegate.graph import Activation
from pydelegate.npu.description import Combine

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
        # A chain's largest window, and that of its links. Boards have run both; the smaller allows wider rows.
        windows = ((builder.chip.max_pool_kernel, 5), (4, 3))
        sources, result = builder.image(node.source).items(images), builder.result(node.output)
        for source, output in zip(sources, result.items(images), strict=True):
            chains = (_pools(source, output, self.window, self.stride, (top, left), *each) for each in windows)
            if pools := next((chain for chain in chains if chain and _may_run(builder, chain)), None):
                for pool in pools:
                    builder.add(pool, *_strategies(pools))
            else:
                with builder.using(SHIFTED_MAXIMA):
                    _by_shifting(builder, source, output, self.window, self.stride, (top, left))
        builder.assign(node.output, clamped(builder, result, node.output.quant, self.activation))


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


def _by_shifting(builder: Builder, source: View, output: View, kernel: Pair, stride: Pair, padding: Pair) -> None:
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
        (POOL, CHAINED_POOLS, SHIFTED_MAXIMA),
        (FEW_PIECES,),
    ),
)
