"""The nodes of a network's head, as the host will compute them, before anything has an address."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pydelegate.binding import Conversion
from pydelegate.compiler.ir.network import Node
from pydelegate.compiler.ir.spans import Part, TangledError
from pydelegate.compiler.ir.values import Value
from pydelegate.compiler.strategy import Strategy
from pydelegate.head import HostKernel

_MOST_RUNS = 1024  # of one part; detectors have a few dozen


class RowRun(NamedTuple):
    """Rows that lie in the same channels of neighbouring pixels of a value whose channels are last."""

    part: Part
    first: int  # the first pixel's row
    spacing: int  # in rows, from one pixel to the next
    pixels: int
    pixel: int
    channel: int


class HostOperand(NamedTuple):
    value: Value
    parts: Sequence[Part]  # none for a constant

    def is_in_place(self, computed: Collection[Value]) -> bool:
        """Tell whether it is a run of one of the host's own results, so that it needs no gathering."""
        part = self.parts[0]
        is_unchanged = part.conversion == Conversion() and part.source.element == self.value.element
        return part.source in computed and is_unchanged and part.span.run_length == self.value.size


class HostNode(NamedTuple):
    node: Node
    kernel: HostKernel
    strategy: Strategy
    size: int  # of its first operand, in rows if it reads those
    runs: Sequence[RowRun]  # the first operand's, where the host reads that in place
    operands: Sequence[HostOperand]  # the others, which it reads from dense arrays

    @property
    def parts(self) -> list[Part]:
        """All that it reads."""
        in_place = dict.fromkeys(run.part for run in self.runs)
        return [*in_place, *(part for operand in self.operands for part in operand.parts)]


def row_runs(part: Part, rows: int, depth: int) -> Iterator[RowRun]:
    """Describe a part of a tensor of rows. Raises TangledError unless each row is a run of one pixel's channels."""
    across, along = part.span.by_axis((rows, depth))
    if [(loop.size, loop.source) for loop in along.loops] != ([(depth, 1)] if depth > 1 else []):
        raise TangledError
    places = np.array([[part.span.source, across.first]])
    for loop in across.loops:
        places = (places[:, None] + np.arange(loop.size)[:, None] * loop[1:]).reshape(-1, 2)
    width = math.prod(part.source.shape[-1:])
    pixels, channels = np.divmod(places[:, 0], width)
    order = np.lexsort((pixels, channels))
    pixels, channels, indices = pixels[order], channels[order], places[order, 1]
    gaps, are_neighbours = np.diff(indices), (np.diff(pixels) == 1) & (np.diff(channels) == 0)
    spacing = max(int(gaps[are_neighbours][0]), 1) if are_neighbours.any() else 1
    starts = [0, *(np.flatnonzero(~are_neighbours | (gaps != spacing)) + 1).tolist()]
    if len(starts) > _MOST_RUNS or channels[-1] + depth > width:
        raise TangledError
    for start, stop in zip(starts, [*starts[1:], len(order)], strict=True):
        yield RowRun(part, int(indices[start]), spacing, stop - start, int(pixels[start]), int(channels[start]))
