"""Sums and maxima of each row of values, and the way back from one number for each row to all of its values.

A row is a pixel's channels. Short rows would leave most lanes idle, so several then share a pixel: the pixels are cut
into equal runs, and each run's surfaces count as more channels. That moves no data.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Elementwise, PostOps, SecondInput
from pydelegate.compiler.ir.views import View, like, surface_pixels
from pydelegate.compiler.lower.float16 import MIX, mixed, row_sums, spread
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.quantize.floats import linear
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.npu.description import Combine
from pydelegate.npu.elements import FLOAT16

_LONGEST_SHARED_ROW = 16  # the weights, mostly zeros, grow with the square of a row

SHARED_PIXELS = Strategy(
    "rows-side-by-side",
    "Up to eight short rows of a softmax share a pixel.",
    Proof.COMBINED,
    "The tasks are ordinary convolutions.",
    otherwise="A pixel for each row",
)
STRATEGIES = (SHARED_PIXELS,)


class Rows:
    """Works on rows that have a pixel each. A row's one number, such as its sum, fills an atom."""

    def __init__(self, layers: LayerList) -> None:
        self.layers = layers

    def maxima(self, source: View) -> View:
        """Find each row's maximum, in float16 or in 8 bits."""
        best = self._one_atom(source)
        for shift in (1 << bit for bit in range(source.lanes.bit_length() - 1)):
            best = mixed(self.layers, best, np.roll(np.eye(source.lanes), shift, axis=1), _larger_than(best))
        return best

    def sums(self, source: View, post: PostOps) -> View:
        return row_sums(self.layers, source, post)

    def spread(self, numbers: View, gain: float, how: Combine, second: View, scale: float = 1.0) -> View:
        """Combine each row's number, times the gain, with each of the second's values."""
        return spread(self.layers, numbers, np.full(second.channels, gain), how, second, scale)

    def _one_atom(self, source: View) -> View:
        """Reduce each row to one atom of its own values, among which is its largest."""
        lanes = source.lanes
        whole, rest = divmod(source.channels, lanes)
        best = source.channel_range(0, whole * lanes) if whole else None
        while best and best.atoms > 1:
            half = (best.atoms + 1) // 2 * lanes  # of an odd count, the middle surface is in both halves
            upper = best.channel_range(best.channels - half, half)
            self.layers.add(Elementwise(best.channel_range(0, half), best := like(upper), _larger_than(upper)), MIX)
        if rest:
            repeats, last = np.eye(rest)[np.arange(lanes) % rest], source.channel_range(whole * lanes, rest)
            best = mixed(self.layers, last, repeats, _larger_than(best) if best else PostOps(source.element))
        assert best
        return best


class SharedRows(Rows):
    """Works on rows that lie `count` to a pixel. Each row's one number has a lane."""

    def __init__(self, layers: LayerList, count: int) -> None:
        super().__init__(layers)
        self.count = count

    def maxima(self, source: View) -> View:
        source = self._one_atom(source) if source.atoms > 1 else source
        best, members = self._folded(source), np.arange(self.count)[:, None] * source.lanes + np.arange(source.channels)
        with self.layers.using(SHARED_PIXELS):
            while True:
                half, indices = (members.shape[1] + 1) // 2, np.eye(best.channels)
                upper = mixed(self.layers, best, indices[members[:, -half:].ravel()], PostOps(best.element))
                best = mixed(self.layers, best, indices[members[:, :half].ravel()], _larger_than(upper))
                if half == 1:
                    return best
                members = np.arange(best.channels).reshape(self.count, half)

    def sums(self, source: View, post: PostOps) -> View:
        with self.layers.using(SHARED_PIXELS):
            return mixed(self.layers, self._folded(source), self._membership(source).T, post)

    def spread(self, numbers: View, gain: float, how: Combine, second: View, scale: float = 1.0) -> View:
        post = linear(scale, second=SecondInput(self._folded(second), how))
        with self.layers.using(SHARED_PIXELS):
            folded = mixed(self.layers, numbers, gain * self._membership(second), post)
        return second._replace(storage=folded.storage, offset=0)

    def _folded(self, view: View) -> View:
        pixels = view.pixels // self.count
        assert view.is_dense and (view.surface == view.pixels or view.atoms == 1)
        return View(
            view.storage, view.offset, 1, pixels, view.atoms * self.count * view.lanes, pixels, pixels, view.element
        )

    def _membership(self, view: View) -> NDArray[Any]:
        """Return a matrix with a one for each channel of the folded view and the row that it belongs to."""
        real = (np.arange(view.atoms * view.lanes) < view.channels).reshape(view.atoms, 1, view.lanes, 1)
        return (real * np.eye(self.count)[:, None, :]).reshape(-1, self.count)


def row_arrangements(layers: LayerList, view: View) -> list[Rows]:
    """Return the ways to work on the rows of a view: a pixel for each, and perhaps several to a pixel."""
    if view.channels <= _LONGEST_SHARED_ROW and layers.allows(SHARED_PIXELS):
        for count in (FLOAT16.lanes, FLOAT16.lanes // 2):
            pixels, rest = divmod(view.pixels, count)
            if not rest and 1 < pixels == surface_pixels(pixels):
                return [Rows(layers), SharedRows(layers, count)]
    return [Rows(layers)]


def _larger_than(view: View) -> PostOps:
    return PostOps(view.element, second=SecondInput(view, Combine.MAX))
