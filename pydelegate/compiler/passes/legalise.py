"""Replaces each convolution that no split into tasks could run, or that boards get wrong, by layers that they run."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pydelegate.compiler import cost
from pydelegate.compiler.ir.access import with_views
from pydelegate.compiler.ir.layers import Conv, Elementwise, Layer, ScheduledTask, Weights
from pydelegate.compiler.ir.views import View, new_view
from pydelegate.compiler.lower.basics import fill, pad_into, select
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.modes import LONG_PAD, MAX_SHOWN_PAD, TRANSPOSED
from pydelegate.compiler.passes.splits import fits_buffer, tiled_ms
from pydelegate.compiler.passes.tile import KERNEL_TILES
from pydelegate.compiler.refusals import MAX_PIECES, Blame
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Chip, Target
from pydelegate.npu.alignment import ceil_div

_SURELY_FITS_BYTES = 2048  # of one kernel: 32 of them take two banks

SPREAD_BY_COPY = Strategy(
    "spread-by-copy",
    "A copy spreads the input of a transposed convolution out, where the hardware would get that wrong.",
    Proof.VENDOR,
    "The vendor's fills and copies, and an ordinary convolution.",
)
PAD_BY_COPY = Strategy(
    "pad-by-copy",
    "A copy pads the input of a convolution whose pad is past its field.",
    Proof.VENDOR,
    "The vendor's pads.",
)
ROWS_AS_CHANNELS = Strategy(
    "rows-as-channels",
    "The rows under a large kernel are copied side by side, as more channels, which keeps clear of hazard 11.",
    Proof.VENDOR,
    "The vendor's pads, and a convolution of one row.",
)
INTERLACED = Strategy(
    "interlaced-rows",
    "Every n-th row of a widely dilated convolution is made from every n-th row of its input.",
    Proof.COMBINED,
    "The vendor's column tiles, which also read and write rows with gaps.",
    otherwise="column-tiles",
)
FEW_KERNELS = Strategy(
    "few-kernels",
    "Kernels too deep for the buffer to hold 16 go a few at a time, and a selection closes the gaps.",
    Proof.COMBINED,
    "Mesa's board tests have as few kernels, and the vendor's streams the selection.",
)
STRATEGIES = (SPREAD_BY_COPY, PAD_BY_COPY, ROWS_AS_CHANNELS, INTERLACED, FEW_KERNELS)


def legalise(lowered: Sequence[ScheduledTask], target: Target) -> list[ScheduledTask]:
    layers, blame = _Legal(target), Blame()
    for each in lowered:
        with blame.on(each.nodes):
            layers.begin(each.nodes, each.strategies)
            layers.add(each.layer)
    blame.settle()
    return layers.entries


class _Legal(LayerList):
    """A list that legalises each layer as it is added, and so also those that a legaliser adds."""

    def add(self, layer: Layer, *strategies: Strategy) -> None:
        if isinstance(layer, Elementwise) and layer.output.width > self.chip.max_table_columns:
            narrowest = ceil_div(layer.output.pixels, self.chip.max_dpu_size)
            layer = _in_other_rows(layer, range(self.chip.max_table_columns, narrowest - 1, -1)) or layer
        if not isinstance(layer, Conv) or not any(legaliser(self, layer) for legaliser in _LEGALISERS):
            super().add(layer, *strategies)


def _is_too_deep(conv: Conv, chip: Chip) -> bool:
    return not conv.depthwise and chip.is_too_deep(conv.kernel, conv.source.atoms * conv.source.lanes)


def _spread_by_copy(layers: LayerList, conv: Conv) -> bool:
    """Spread a transposed convolution's input out by a copy, where the hardware would fail (hazards 35 and 36)."""
    source, in_hardware = conv.source, layers.allows(TRANSPOSED) and not _is_too_deep(conv, layers.chip)
    for axis, stride in enumerate(conv.upsampling):
        if stride > 1 and not (in_hardware and conv.padding[axis] <= layers.chip.transposed_pads.get(stride, -1)):
            runs = source.reshaped(source.pixels, 1) if axis else source
            spread = new_view(runs.height, runs.width * stride, source.channels, source.element)
            size = (source.height, source.width * stride) if axis else (source.height * stride, source.width)
            upsampling = (conv.upsampling[0], 1) if axis else (1, conv.upsampling[1])
            with layers.using(SPREAD_BY_COPY):
                pad_into(layers, runs, spread, (0, 0), conv.pad_value)
                layers.add(replace(conv, source=spread.reshaped(*size), upsampling=upsampling))
            return True
    return False


def _pad_by_copy(layers: LayerList, conv: Conv) -> bool:
    longest = layers.chip.max_padding if layers.allows(LONG_PAD) else MAX_SHOWN_PAD
    if max(conv.padding) <= longest or conv.upsampling != (1, 1):
        return False
    source, (top, left) = conv.source, conv.padding
    larger = new_view(source.height + top, source.width + left, source.channels, source.element)
    with layers.using(PAD_BY_COPY):
        pad_into(layers, source, larger, conv.padding, conv.pad_value)
        layers.add(replace(conv, source=larger, padding=(0, 0)))
    return True


def _rows_as_channels(layers: LayerList, conv: Conv) -> bool:
    if not _is_too_deep(conv, layers.chip):
        return False
    source, (kernels, rows, columns, channels) = conv.source, conv.weights.shape
    depth, height, stride = source.atoms * source.lanes, conv.output.height, conv.stride[0]
    stack = new_view(height, source.width, rows * depth, source.element)
    values = np.full((kernels, columns, rows, depth), conv.weights.zero, conv.weights.values.dtype)
    values[..., :channels] = conv.weights.values.transpose(0, 2, 1, 3)
    weights = Weights.of(values.reshape(kernels, 1, columns, -1), conv.weights.zero)
    with layers.using(ROWS_AS_CHANNELS):
        for row in range(rows):
            start = row * conv.dilation[0] - conv.padding[0]
            above, slab = max(ceil_div(-start, stride), 0), stack.channel_range(row * depth, channels)
            real = source.every_nth_row(start + above * stride, stride)
            if (count := min(real.height, height - above)) > 0:
                pad_into(layers, real.rows(0, count), slab, (above, 0), conv.pad_value)
            else:
                fill(layers, slab, conv.pad_value)
        steps = {"stride": (1, conv.stride[1]), "dilation": (1, conv.dilation[1]), "padding": (0, conv.padding[1])}
        layers.add(replace(conv, source=stack, weights=weights, **steps))  # type: ignore[arg-type]
    return True


def _stride_in_two(layers: LayerList, conv: Conv) -> bool:
    """Take a factor of a long stride first and then the rest, where that beats a task for each output."""
    if max(conv.stride) <= layers.chip.max_stride:
        return False
    down, across = (
        max(part for part in range(1, layers.chip.max_stride + 1) if stride % part == 0) for stride in conv.stride
    )
    output, rest = conv.output, (conv.stride[0] // down, conv.stride[1] // across)
    if (down, across) == (1, 1):
        return False
    finer = new_view(
        (output.height - 1) * rest[0] + 1, (output.width - 1) * rest[1] + 1, output.channels, output.element
    )
    first, target = replace(conv, output=finer, stride=(down, across)), layers.target
    selecting_ms = cost.convolution_ms(finer, output, (1, 1), target, depthwise=True)
    if output.pixels <= MAX_PIECES and tiled_ms(conv, target) <= cost.layer_ms(first, target) + selecting_ms:
        return False
    layers.add(first)
    select(layers, finer, output, np.arange(output.channels), stride=rest)
    return True


def _interlaced(layers: LayerList, conv: Conv) -> bool:
    """Make every n-th row apart, where that is quicker: the buffer also holds the rows that a dilated kernel skips."""
    source, skip, target = conv.source, conv.dilation[0], layers.target
    if not (1 < skip <= source.height and conv.stride[0] == 1 and conv.upsampling == (1, 1)):
        return False
    parts = []
    for row in range(min(skip, conv.output.height)):
        above, first = divmod(row - conv.padding[0], skip)
        layer = _writing(conv, partial(View.every_nth_row, first=row, n=skip))
        dilation, padding = (1, conv.dilation[1]), (-above, conv.padding[1])
        parts.append(replace(layer, source=source.every_nth_row(first, skip), dilation=dilation, padding=padding))
    whole_ms = tiled_ms(conv, target)
    if whole_ms < math.inf and not (layers.allows(INTERLACED) and len(parts) * tiled_ms(parts[0], target) < whole_ms):
        return False
    with layers.using(INTERLACED):
        for part in parts:
            layers.add(part)
    return True


def _narrower_rows(layers: LayerList, conv: Conv) -> bool:
    """Give a 1x1 convolution narrower rows, which need no split by columns."""
    source = conv.source
    if layers.chip.holds_rows(1, source.width, source.atoms) or not conv.is_pointwise or source.packed:
        return False
    divisors = (width for width in range(layers.chip.max_input_columns, 0, -1) if source.pixels % width == 0)
    if narrower := _in_other_rows(conv, (w for w in divisors if w == 1 or layers.chip.holds_rows(1, w, source.atoms))):
        layers.add(narrower)
    return narrower is not None


def _in_other_rows(layer: Conv | Elementwise, widths: Iterable[int]) -> Layer | None:
    """Return the layer in rows of the first width that divides its pixels, if those lie back to back."""
    source, second = layer.source, layer.post.second
    views = [source, layer.output, *([second.view] if second and not second.broadcast else [])]
    if not all(view.is_dense and view.size == source.size for view in views):
        return None
    width = next((width for width in widths if source.pixels % width == 0), source.width)
    if width == source.width:
        return None
    return with_views(layer, lambda view: view.reshaped(source.pixels // width, width) if view in views else view)


def _few_kernels(layers: LayerList, conv: Conv) -> bool:
    """Run a few kernels at a time, where two surfaces of them overflow the buffer. Sums cannot carry between tasks."""
    output, lanes, (_, rows, columns, channels) = conv.output, conv.output.lanes, conv.weights.shape
    if conv.depthwise or rows * columns * channels * conv.source.element.bytes < _SURELY_FITS_BYTES:
        return False

    def few(whole: Conv, index: int, count: int, spacing: int) -> Conv:
        """Return the layer for the index-th run of so many kernels, whose results lie `spacing` channels apart."""
        channels = min(count, output.channels - index * count)
        layer = _writing(whole, partial(View.channel_range, first=index * spacing, count=channels))
        return replace(layer, first_channel=conv.first_channel + index * count)

    counts = (count for count in (2 * lanes, lanes, 8, 4, 2) if fits_buffer(few(conv, 0, count, lanes), layers.chip))
    count = next(counts, None)
    if count is None or count > lanes or isinstance(conv.weights.source, View):
        return False
    runs = ceil_div(output.channels, count)
    # The runs go in rising order, so that each overwrites the spare surface of the one before.
    if count == lanes:
        with layers.using(KERNEL_TILES):
            for index in range(runs):
                layers.add(few(conv, index, count, lanes))
        return True
    # Each run gets a surface of its own, and a selection closes the gaps. A second input is first given the same gaps.
    places = np.arange(output.channels) // count * lanes + np.arange(output.channels) % count
    spread = _writing(conv, lambda view: new_view(view.height, view.width, runs * lanes, view.element))
    with layers.using(FEW_KERNELS):
        if conv.post.second and spread.post.second:
            indices = np.full(runs * lanes, -1)
            indices[places] = np.arange(output.channels)
            select(layers, conv.post.second.view, spread.post.second.view, indices)
        for index in range(runs):
            layers.add(few(spread, index, count, lanes))
        select(layers, spread.output, output, places)
    return True


def _writing(conv: Conv, changed: Callable[[View], View]) -> Conv:
    """Return the layer with the same change made to its output and to the second input that it adds."""
    second = conv.post.second and replace(conv.post.second, view=changed(conv.post.second.view))
    return replace(conv, output=changed(conv.output), post=replace(conv.post, second=second))


# In this order: each may rely on those before it having found nothing to do.
_LEGALISERS: tuple[Callable[[LayerList, Conv], bool], ...] = (
    _spread_by_copy,
    _pad_by_copy,
    _rows_as_channels,
    _stride_in_two,
    _interlaced,
    _narrower_rows,
    _few_kernels,
)
