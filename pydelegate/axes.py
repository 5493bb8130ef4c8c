"""The loops of a strided copy, for the host's copies and the NPU's alike."""

from collections.abc import Iterable
from typing import NamedTuple


class Axis(NamedTuple):
    """One loop of a strided copy: how often it repeats, and its stride on either side."""

    size: int
    source: int
    destination: int


def merged_axes(axes: Iterable[Axis], by_source: bool = False) -> list[Axis]:
    """Order the axes by their strides in the destination, longest first, and join neighbours where both sides allow."""
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: -(axis.source if by_source else axis.destination)):
        if axis.size <= 1:
            continue
        whole = (axis.size * axis.source, axis.size * axis.destination)
        if merged and (merged[-1].source, merged[-1].destination) == whole:
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged
