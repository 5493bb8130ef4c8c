"""Where the host puts a network's inputs and finds its outputs, as strided copies."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydelegate.axes import Axis, merged_axes
from pydelegate.binding import BLOCK_ROW_LANES, Features, Piece
from pydelegate.compiler.ir.layout import Factor, Layout, extent
from pydelegate.compiler.ir.spans import Along, Part, Span, TangledError
from pydelegate.compiler.ir.values import Image, Value
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.lower.basics import copied
from pydelegate.compiler.lower.builder import Builder, ImageForm
from pydelegate.compiler.lower.relayout import Placed
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.program import Region

_MOST_PIECES = 64  # of one part. Past this the lanes are so scattered that the NPU had better line them up


class Crossing(NamedTuple):
    """A part of the host's tensor. The offsets count from the start of the view."""

    tensor: Value
    view: View
    pieces: list[Piece]
    features: Features

    def pieces_at(self, offset: int) -> list[Piece]:
        """Return the pieces, for a view that starts at this offset."""
        return [piece._replace(offset=offset + piece.offset) for piece in self.pieces]


def cross_in(value: Value, view: View, form: ImageForm | None, parts: Sequence[Part]) -> list[Crossing]:
    batch, height, width, channels = Image.of(value.shape)
    features = Features(0, batch * height, width, channels, view.element)
    if form is None:
        placed = Placed(view, Layout.plain(value.shape))
        spans = [list(_in_surfaces(part.span, placed)) for part in parts]
        features = _features(placed)
    elif form.blocks:
        spans = [list(_in_blocks(part.span, Image.of(value.shape), view)) for part in parts]
        features = features._replace(blocks=True, surface_stride=view.surface * ATOM_BYTES, fill=form.fill)
    else:
        spans = [_in_image(part.span, (batch * height, width * channels), (view.line * channels, 1)) for part in parts]
        features = features._replace(packed=True, row_stride=view.line * channels, fill=form.fill)
    return [Crossing(p.source, view, _pieces(own, p, view), features) for p, own in zip(parts, spans, strict=True)]


def place_output(builder: Builder, value: Value, parts: Sequence[Part], by_rows: bool = False) -> Placed:
    """Place an output where it lies, if the host can fetch those parts from there, or else with its channels last.

    A value that the host reads `by_rows` always has its channels last.
    """
    placed = builder.placed(value)
    if by_rows or _is_foreign(placed.view) or not all(_is_handy(part.span.reversed, placed) for part in parts):
        view = builder.image(value)
        placed = Placed(copied(builder, view) if _is_foreign(view) else view, Layout.plain(value.shape))
    placed.view.storage.region = Region.OUTPUT
    return placed


def cross_out(value: Value, part: Part, placed: Placed) -> Crossing:
    pieces = _pieces(list(_in_surfaces(part.span.reversed, placed)), part, placed.view)
    return Crossing(value, placed.view, pieces, _features(placed))


def _is_foreign(view: View) -> bool:
    return view.storage.region in (Region.INPUT, Region.CONSTANTS)


def _is_handy(span: Span, placed: Placed) -> bool:
    try:
        span.by_axis(tuple(factor.size for factor in placed.layout.factors))
    except TangledError:
        return False
    return next(itertools.islice(_in_surfaces(span, placed), _MOST_PIECES, None), None) is None


def _pieces(spans: Sequence[Span], part: Part, view: View) -> list[Piece]:
    return [Piece(s.source, s.destination * view.element.bytes, s.loops, view.element, part.conversion) for s in spans]


def _features(placed: Placed) -> Features:
    """Return the box around the value."""
    view, layout = placed
    surface, lane = divmod(layout.first_channel, view.lanes)
    pixels = extent(factor for factor in layout.factors if not factor.in_lanes)
    channels = lane + extent(factor for factor in layout.factors if factor.in_lanes)
    rows = view.height if pixels == view.pixels else 1
    offset = (surface * view.surface + layout.first_pixel) * ATOM_BYTES
    return Features(offset, rows, pixels // rows, channels, view.element, view.surface * ATOM_BYTES)


def _in_image(span: Span, shape: tuple[int, ...], strides: Sequence[int]) -> list[Span]:
    return [Span.joined(source, axes, strides) for source, axes in span.untangled(shape)]


def _in_blocks(span: Span, image: Image, view: View) -> Iterator[Span]:
    """Turn a span from the host's tensor to an image into spans from that tensor to the image's blocks."""
    line = view.line * view.lanes
    second_row = view.surface * view.lanes if view.atoms > 1 else BLOCK_ROW_LANES

    def by_pairs(along: Along, pair: int, odd: int) -> Iterator[tuple[int, Along]]:
        """Place rows or columns, given the distance from one pair to the next and that within a pair."""

        def stored(index: int) -> int:
            return index // 2 * pair + index % 2 * odd

        for source, first, loops in _by_atoms(0, along.first, merged_axes(along.loops), 2):
            yield source, Along(stored(first), [loop._replace(destination=stored(loop.destination)) for loop in loops])

    strides = (view.height // image.batch * line, 1, 1, 1)
    for source, (items, rows, columns, channels) in span.untangled(image):
        cuts = itertools.product(by_pairs(rows, line, second_row), by_pairs(columns, view.lanes, image.channels))
        for (down, some_rows), (across, some_columns) in cuts:
            yield Span.joined(source + down + across, (items, some_rows, some_columns, channels), strides)


def _in_surfaces(span: Span, placed: Placed) -> Iterator[Span]:
    """Turn a span from the host's tensor to a value into spans from that tensor to the value's memory."""
    view, layout = placed
    lanes, factors = view.lanes, layout.factors

    def stored(channel: int) -> int:
        return channel // lanes * view.surface * lanes + channel % lanes

    def strides(of: Sequence[Factor], in_lanes: bool) -> list[int]:
        return [factor.stride if factor.in_lanes == in_lanes else 0 for factor in of]

    for source, axes in span.untangled(tuple(factor.size for factor in factors)):
        pixels = Span.joined(0, axes, strides(factors, False), layout.first_pixel)
        channels = Span.joined(source, axes, strides(factors, True), layout.first_channel)
        across = [loop._replace(destination=loop.destination * lanes) for loop in pixels.loops if loop.destination]
        for start, channel, loops in _by_atoms(
            source, channels.destination, [s for s in channels.loops if s.destination], lanes
        ):
            along = [loop._replace(destination=stored(loop.destination)) for loop in loops]
            yield Span.of(start, pixels.destination * lanes + stored(channel), across + along)


def _by_atoms(source: int, channel: int, loops: list[Axis], lanes: int) -> Iterator[tuple[int, int, list[Axis]]]:
    """Cut loops over channels until each either stays inside one atom or goes by whole atoms."""
    whole = [loop for loop in loops if loop.destination % lanes == 0]
    inner = [loop for loop in loops if loop.destination % lanes and loop.size > 1]
    room = lanes - 1 - channel % lanes
    if sum((loop.size - 1) * loop.destination for loop in inner) <= room:
        yield source, channel, loops
        return
    (size, source_stride, stride), *rest = inner
    period = lanes // math.gcd(lanes, stride)
    if size > period and (rest or channel % lanes < stride):
        taken = size // period * period
        head = [Axis(size // period, period * source_stride, period * stride), Axis(period, source_stride, stride)]
    else:
        taken = max(room - sum((loop.size - 1) * loop.destination for loop in rest), 0) // stride + 1
        head = [Axis(taken, source_stride, stride)]
    yield from _by_atoms(source, channel, whole + head + rest, lanes)
    if taken < size:
        tail = [*whole, Axis(size - taken, source_stride, stride), *rest]
        yield from _by_atoms(source + taken * source_stride, channel + taken * stride, tail, lanes)
