"""Lowers an alarm: a few sums of a float value, which are finite only if all of the value is."""

import numpy as np

from pydelegate.compiler.ir.layout import Layout
from pydelegate.compiler.ir.spans import Part
from pydelegate.compiler.ir.values import Value
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.lower import float16
from pydelegate.compiler.lower.boundary import Crossing, cross_out
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.lower.relayout import Placed
from pydelegate.compiler.quantize.floats import linear
from pydelegate.program import Region

_MOST_TERMS = 1 << 13  # of one sum, whose kernels then fit any chip's buffer


def lower_alarm(builder: Builder, value: Value) -> list[Crossing]:
    """Add the tasks that sum the value, and return where the host finds the sums."""
    view = builder.arranged(value, builder.natural_order(value))
    crossings = []
    for first in range(0, view.channels, _MOST_TERMS):
        sums = _summed(builder, view.channel_range(first, min(_MOST_TERMS, view.channels - first)))
        if 1 < sums.height <= _MOST_TERMS // sums.lanes:
            # Each row passes for a surface, so that the host has only one row to read.
            sums = _summed(builder, sums._replace(height=1, channels=sums.height * sums.lanes, surface=sums.line))
        sums.storage.region = Region.OUTPUT
        alarm = value.like((sums.pixels, 1))
        crossings.append(cross_out(alarm, Part.whole(alarm), Placed(sums, Layout.plain(alarm.shape))))
    return crossings


def _summed(builder: Builder, view: View) -> View:
    """Return each pixel's sum of channels, made so small that finite terms cannot overflow it."""
    return float16.mixed(builder, view, np.ones((1, view.channels)), linear(1 / (2 * _MOST_TERMS)))
