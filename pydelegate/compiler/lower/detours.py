"""Chooses the layouts that a value passes through when rearranging it at once would take too many weights."""

import math
from collections.abc import Sequence

from pydelegate.compiler.ir.layout import Factor, Layout, paired


def detours(source: Layout, destination: Layout, lanes: int) -> list[list[Layout]]:
    """Return routes from `source` to `destination`, each as its stops, the shorter route first.

    The first route turns whole atoms of channels into pixels, which takes only copies, and rearranges the few channels
    that are left. The second also goes down to a single factor in the lanes. Its selections keep the channels in their
    order, so their weights grow only with the number of channels.
    """
    first, last = (_without_whole_atoms(factors, lanes) for factors in _common_factors(source, destination))
    inner = [_innermost_alone(factors) for factors in _common_factors(first, last)]
    return [[first, last], [first, *inner, last]]


def packed_strides(factors: Sequence[Factor], stride: int = 1) -> dict[Factor, int]:
    """Return strides that lay the factors out in their order, without gaps."""
    strides = {}
    for factor in reversed(factors):
        strides[factor] = stride
        stride *= factor.size
    return strides


def _common_factors(source: Layout, destination: Layout) -> tuple[list[Factor], list[Factor]]:
    pairs = paired(source, destination)
    assert pairs is not None
    return [one for one, _ in pairs], [other for _, other in pairs]


def _without_whole_atoms(factors: Sequence[Factor], lanes: int) -> Layout:
    """Return the layout in which the outer channels that lie whole atoms apart have become pixels."""
    parts: list[Factor] = []
    for factor in factors:
        inner = lanes // math.gcd(factor.stride, lanes)
        splits = factor.in_lanes and 1 < inner < factor.size and factor.size % inner == 0
        parts += factor.split(inner) if splits else [factor]
    return _with_lanes_up_to(parts, max((f.stride for f in parts if f.in_lanes and f.stride % lanes), default=0))


def _innermost_alone(factors: Sequence[Factor]) -> Layout:
    return _with_lanes_up_to(factors, min((factor.stride for factor in factors if factor.in_lanes), default=0))


def _with_lanes_up_to(factors: Sequence[Factor], stride: int) -> Layout:
    """Return the layout in which the factors of channels with a longer stride count the outermost pixels instead."""
    pixels = [factor for factor in factors if not factor.in_lanes or factor.stride > stride]
    strides = packed_strides(sorted(pixels, key=lambda factor: (not factor.in_lanes, -factor.stride)))
    return Layout.of(Factor(factor.size, strides[factor]) if factor in strides else factor for factor in factors)
