"""Rewrites a thin convolution so that it takes bands of its rows for more channels.

This serves where pairs of rows cannot: a depthwise kernel cannot reach into another surface, and a second input must
have no gaps between its rows. Each band is padded as if it were the whole image, so ordinary layers afterwards compute
the rows at the seams again.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pydelegate.compiler.ir.layers import Conv, Weights
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.passes.cut import ROWS, Sweep, cut_channels, cut_rows, own_weights, repeated_operands
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.groups import DENSE_GROUP_ATOMS, DEPTHWISE_GROUP_ATOMS

ROW_BANDS = Strategy(
    "row-bands",
    "A thin convolution that is depthwise, or has a second input, takes bands of its rows as more surfaces.",
    Proof.COMBINED,
    "The tasks are ordinary convolutions.",
    otherwise="One surface for all rows",
)
STRATEGIES = (ROW_BANDS,)


def in_row_bands(conv: Conv) -> Iterator[list[Conv]]:
    """Yield the ways to compute a layer with bands as surfaces, each as the layers that replace it."""
    output = conv.output
    if not conv.depthwise:
        is_plain = conv.post.second and not conv.source.packed
        if is_plain and output.atoms == 1 and (layers := _with_seams(conv, [conv], DENSE_GROUP_ATOMS)):
            yield layers
        return
    spare = output.atoms % DEPTHWISE_GROUP_ATOMS
    if not spare:
        return
    whole = (output.atoms - spare) * output.lanes
    others = [cut_channels(conv, range(whole))] if whole else []
    last = cut_channels(conv, range(whole, output.channels))
    surfaces = [cut_channels(last, range(n * output.lanes, (n + 1) * output.lanes)) for n in range(spare)]
    ways = [(surfaces, DEPTHWISE_GROUP_ATOMS)]
    if 2 * spare == DEPTHWISE_GROUP_ATOMS:
        ways.append(([last], 2))
    for parts, bands in ways:
        if layers := _with_seams(last, parts, bands):
            yield others + layers


def _with_seams(conv: Conv, parts: list[Conv], bands: int) -> list[Conv]:
    """Compute each part of a layer's channels in so many bands, and then the seams. Returns none if that cannot be."""
    sweep = Sweep.of(conv, ROWS)
    height = min(sweep.outputs, sweep.inputs // sweep.stride) // bands
    read = height * sweep.stride
    # Of each band's rows, so many at the top and from here on read its neighbours.
    top, bottom = ceil_div(sweep.padding, sweep.stride), (read + sweep.padding - sweep.field) // sweep.stride + 1
    bottom = min(bottom, height)
    views = ((parts[0].source, read), (parts[0].output, height))
    if bottom <= top or not all(view.atoms == 1 or view.surface == bands * rows * view.line for view, rows in views):
        return []
    seams = [range((band - 1) * height + bottom, band * height + top) for band in range(1, bands)]
    right_rows = height if bands * read == sweep.inputs else bottom
    seams.append(range((bands - 1) * height + right_rows, sweep.outputs))
    return [_banded(part, bands, height) for part in parts] + [cut_rows(conv, rows) for rows in seams if rows]


def _banded(conv: Conv, bands: int, height: int) -> Conv:
    """Return the layer that makes so many bands of `height` rows, each with its own copy of the kernels."""
    values, lanes, atoms = own_weights(conv), conv.output.lanes, conv.source.atoms
    kernels, rows, columns, channels = values.shape
    padding = ((0, -kernels % lanes), (0, 0), (0, 0), (0, 0 if conv.depthwise else -channels % lanes))
    values = np.pad(values, padding, constant_values=conv.weights.zero)
    if conv.depthwise:
        weights = np.repeat(values.reshape(atoms, lanes, rows, columns), bands, axis=0)
    else:
        weights = np.full((bands, lanes, rows, columns, atoms, bands, lanes), conv.weights.zero, values.dtype)
        for band in range(bands):
            weights[band, :, :, :, :, band] = values.reshape(lanes, rows, columns, atoms, lanes)
    post = repeated_operands(conv, bands, lanes)
    if post.second:
        post = replace(post, second=replace(post.second, view=_bands_as_surfaces(post.second.view, bands, height)))
    return replace(
        conv,
        source=_bands_as_surfaces(conv.source, bands, height * conv.stride[0]),
        output=_bands_as_surfaces(conv.output, bands, height),
        weights=Weights.of(weights.reshape(bands * len(values), rows, columns, -1), conv.weights.zero),
        post=post,
        first_channel=0,
    )


def _bands_as_surfaces(view: View, bands: int, height: int) -> View:
    return view._replace(height=height, surface=height * view.line, channels=bands * view.atoms * view.lanes)
