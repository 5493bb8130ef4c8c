"""Where a tensor's values lie among the pixels and channels of a view.

Count through the values in TFLite's order, and write the count in mixed radix. Each digit is a *factor*, and moves the
position by its stride, in pixels or in channels. The shape plays no part, so a reshape changes nothing; a transpose
reorders the factors, and a slice shortens them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.values import Shape


class Factor(NamedTuple):
    size: int
    stride: int
    in_lanes: bool = False  # the stride counts channels, not pixels

    def split(self, inner: int) -> tuple["Factor", "Factor"]:
        return Factor(self.size // inner, self.stride * inner, self.in_lanes), Factor(inner, self.stride, self.in_lanes)


class Order(NamedTuple):
    """A layout without gaps, by whole axes: those that count pixels and those that count channels, outermost first."""

    pixels: tuple[int, ...]
    lanes: tuple[int, ...]

    @classmethod
    def plain(cls, rank: int) -> "Order":
        """Return the order with the channels last."""
        return cls(tuple(range(rank - 1)), tuple(range(rank))[-1:])

    def grid(self, shape: Shape) -> tuple[int, int, int]:
        """Return the rows, columns and channels of a view that holds it."""
        sizes = [shape[axis] for axis in self.pixels]
        return math.prod(sizes[:-1]), math.prod(sizes[-1:]), math.prod(shape[axis] for axis in self.lanes)

    def layout(self, shape: Shape) -> "Layout":
        factors = {}
        for axes, in_lanes in ((self.pixels, False), (self.lanes, True)):
            stride = 1
            for axis in reversed(axes):
                factors[axis] = Factor(shape[axis], stride, in_lanes)
                stride *= shape[axis]
        return Layout.of(factors[axis] for axis in range(len(shape)))


@dataclass(frozen=True)
class Layout:
    factors: tuple[Factor, ...]  # outermost first
    first_pixel: int = 0
    first_channel: int = 0

    @classmethod
    def of(cls, factors: Iterable[Factor], first_pixel: int = 0, first_channel: int = 0) -> "Layout":
        """Make a layout with its neighbouring factors merged, so that equal layouts compare equal."""
        merged: list[Factor] = []
        for factor in factors:
            if merged and merged[-1].stride == factor.size * factor.stride and merged[-1].in_lanes == factor.in_lanes:
                merged[-1] = Factor(merged[-1].size * factor.size, factor.stride, factor.in_lanes)
            elif factor.size > 1:
                merged.append(factor)
        return cls(tuple(merged), first_pixel, first_channel)

    @classmethod
    def plain(cls, shape: Shape) -> "Layout":
        return Order.plain(len(shape)).layout(shape)

    def by_axis(self, shape: Sequence[int]) -> list[list[Factor]] | None:
        """Return each axis's factors, or None where an axis ends inside a factor that it does not divide."""
        rest, axes = list(self.factors), []
        for size in reversed(shape):
            own: list[Factor] = []
            while size > 1:
                factor = rest.pop()
                if size % factor.size:
                    if factor.size % size:
                        return None
                    outer, factor = factor.split(size)
                    rest.append(outer)
                own.append(factor)
                size //= factor.size
            axes.append(own[::-1])
        return axes[::-1]

    def transposed(self, shape: Shape, permutation: Sequence[int]) -> "Layout | None":
        if (axes := self.by_axis(shape)) is None:
            return None
        return Layout.of((f for axis in permutation for f in axes[axis]), self.first_pixel, self.first_channel)

    def sliced(self, shape: Shape, kept: Sequence[range]) -> "Layout | None":
        """Return the layout of a slice, or None where an axis that is cut has more than one factor."""
        sizes, cuts = _merge_whole_axes(shape, kept)
        if (axes := self.by_axis(sizes)) is None:
            return None
        factors, first = [], [self.first_pixel, self.first_channel]
        for size, cut, own in zip(sizes, cuts, axes, strict=True):
            if len(cut) < size:
                if len(own) > 1:
                    return None
                first[own[0].in_lanes] += cut.start * own[0].stride
                own = [Factor(len(cut), own[0].stride * cut.step, own[0].in_lanes)]
            factors += own
        return Layout.of(factors, *first)


def _merge_whole_axes(shape: Shape, kept: Sequence[range]) -> tuple[list[int], list[range]]:
    sizes: list[int] = []
    cuts: list[range] = []
    for size, cut in zip(shape, kept, strict=True):
        if cuts and len(cut) == size and len(cuts[-1]) == sizes[-1]:
            sizes[-1] *= size
            cuts[-1] = range(sizes[-1])
        else:
            sizes.append(size)
            cuts.append(cut)
    return sizes, cuts


def paired(first: Layout, second: Layout) -> list[tuple[Factor, Factor]] | None:
    """Cut two layouts of the same values into factors of the same sizes. Returns None if there are none."""
    left, right, pairs = list(first.factors), list(second.factors), []
    while left:
        one, other = left.pop(), right.pop()
        if one.size % other.size and other.size % one.size:
            return None
        if one.size > other.size:
            outer, one = one.split(other.size)
            left.append(outer)
        elif other.size > one.size:
            outer, other = other.split(one.size)
            right.append(outer)
        pairs.append((one, other))
    return pairs[::-1]


def positions(factors: Iterable[Factor], first: int = 0) -> NDArray[np.intp]:
    """Return every position that the factors reach, in their order."""
    reached = np.array([first], np.intp)
    for factor in factors:
        reached = (reached[:, None] + factor.stride * np.arange(factor.size)).ravel()
    return reached


def extent(factors: Iterable[Factor]) -> int:
    """Return the distance from the first position that the factors reach to just past the last."""
    return 1 + sum((factor.size - 1) * factor.stride for factor in factors)
