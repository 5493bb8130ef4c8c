"""GATHER with constant indices, MIRROR_PAD and TILE, which copy values in an order that is known beforehand."""

import math
from dataclasses import dataclass

import numpy as np

from pydelegate.compiler.ir.layout import Order
from pydelegate.compiler.ir.network import Movement, Node
from pydelegate.compiler.ir.values import Shape, Value, constant, integers
from pydelegate.compiler.ir.views import View, new_view
from pydelegate.compiler.lower.basics import copy, select, selection_bytes
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.ops.elementwise import expanded
from pydelegate.compiler.ops.movement import Slice
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.refusals import OnlyInTheMiddle, Rule, rule
from pydelegate.graph import Operation

_MOST_RUNS, _MOST_WEIGHT_BYTES = 1024, 4 << 20  # past either, the CPU's copy is quicker than starting or fetching them
_REFLECT = 1  # of TfLiteMirrorPaddingMode. Unlike SYMMETRIC, it does not repeat the edge

FEW_RUNS = Rule(
    "The indices fall into at most 1024 runs of neighbours. Along the channels, they take at most 4 MiB of weights.",
    "Nothing: the CPU is quicker at scattered copies.",
)


@dataclass(frozen=True)
class Take(Movement):
    """Picks entries by their indices, along one axis after another."""

    picks: tuple[tuple[int, tuple[int, ...]], ...]  # each an axis, and its indices

    def lower(self, builder: Builder, node: Node) -> None:
        order, shape = builder.natural_order(node.source), node.source.shape
        view = builder.arranged(node.source, order)
        for axis, indices in self.picks:
            take = _take_channels if axis in order.lanes else _take_pixels
            view = take(builder, view, order, shape, axis, indices)
            shape = (*shape[:axis], len(indices), *shape[axis + 1 :])
        builder.assign(node.output, view.reshaped(*order.grid(shape)[:2]), order, shape)


def _take_channels(
    builder: Builder, source: View, order: Order, shape: Shape, axis: int, indices: tuple[int, ...]
) -> View:
    channels = np.arange(source.channels).reshape([shape[each] for each in order.lanes])
    picked = channels.take(indices, order.lanes.index(axis)).ravel()
    if (weights := selection_bytes(picked, source.element)) > _MOST_WEIGHT_BYTES:
        raise FEW_RUNS.error(f"they take {weights >> 20} MiB")
    output = new_view(source.height, source.width, len(picked), source.element)
    select(builder, source, output, picked)
    return output


def _take_pixels(
    builder: Builder, source: View, order: Order, shape: Shape, axis: int, indices: tuple[int, ...]
) -> View:
    """Copy each run of neighbouring indices with one task, which takes the outer axes for its rows."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    if len(runs) > _MOST_RUNS:
        raise FEW_RUNS.error(f"there are {len(runs)} runs")
    rows = math.prod(shape[outer] for outer in order.pixels[: order.pixels.index(axis)])
    source = source.reshaped(rows, source.pixels // rows)
    entry = source.width // shape[axis]
    output, column = new_view(rows, len(indices) * entry, source.channels, source.element), 0
    for run in runs:
        width = len(run) * entry
        copy(builder, source.window(0, int(run[0]) * entry, rows, width), output.window(0, column, rows, width))
        column += width
    return output


@dataclass(frozen=True)
class Repeat(Movement):
    """TILE. It is a broadcast along a new axis before each of the input's."""

    times: tuple[int, ...]

    def lower(self, builder: Builder, node: Node) -> None:
        source = node.source
        order = Order(
            *(tuple(2 * axis + new for axis in axes for new in (0, 1)) for axes in builder.natural_order(source))
        )
        single = tuple(size for own in source.shape for size in (1, own))
        shape = tuple(size for pair in zip(self.times, source.shape, strict=True) for size in pair)
        spread = Value(single, source.element, source.quant)
        builder.place(spread, builder.placed(source))
        builder.assign(node.output, expanded(builder, spread, shape, order), order, shape)


def _read_gather(op: Operation) -> Slice | Take:
    shape, indices = op.input(0).shape, integers(op.input(1))
    axis = op.attributes["axis"] % len(shape)
    step = max(indices[1] - indices[0], 1) if len(indices) > 1 else 1
    if list(kept := range(indices[0], indices[-1] + 1, step)) == indices:
        return Slice(((*map(range, shape[:axis]), kept, *map(range, shape[axis + 1 :])),))
    return Take(((axis, tuple(indices)),))


def _read_mirror_pad(op: Operation) -> Take:
    skipped, picks = int(op.attributes["mode"] == _REFLECT), []
    for axis, (before, after) in enumerate(constant(op.input(1)).reshape(-1, 2).tolist()):
        own = range(op.input(0).shape[axis])
        if before or after:
            picks.append((axis, (*own[skipped:][:before][::-1], *own, *own[::-1][skipped:][:after])))
    return Take(tuple(picks))


@rule(advice=OnlyInTheMiddle("Freeze the indices when you export the model."))
def indices_are_constant(op: Operation) -> str | None:
    """The indices are constants."""
    return "the indices are computed" if op.input(1).data is None else None


@rule(advice="Gather without batch dimensions.")
def indices_are_plain(op: Operation) -> str | None:
    """A gather has no batch dimensions, and its indices lie inside the axis."""
    shape, indices = op.input(0).shape, constant(op.input(1))
    if op.attributes["batch_dims"] or not shape:
        return f"it has {op.attributes['batch_dims']} batch dimensions of {len(shape)}"
    fits = 0 <= indices.min() <= indices.max() < shape[op.attributes["axis"]]
    return None if fits else f"the indices run from {indices.min()} to {indices.max()}"


@rule(advice="Pad in several steps.")
def mirror_fits(op: Operation) -> str | None:
    """Mirrored padding is not negative, and no longer than what it mirrors."""
    amounts = constant(op.input(1)).reshape(-1, 2)
    room = np.array(op.input(0).shape) - (op.attributes["mode"] == _REFLECT)
    return None if (amounts >= 0).all() and (room >= amounts.T).all() else f"the padding is {amounts.tolist()}"


_COPIES = "The strategy `copy` for each run of pixels, or `select` for channels."
SUPPORTS = (
    Support(
        ("GATHER",),
        _read_gather,
        0,
        f"Evenly spaced indices are a slice. Otherwise: {_COPIES}",
        rules=(indices_are_plain, FEW_RUNS),
        first_rules=(indices_are_constant,),
    ),
    Support(("MIRROR_PAD",), _read_mirror_pad, 0, _COPIES, rules=(mirror_fits, FEW_RUNS)),
    Support(
        ("TILE",),
        lambda op: Repeat(tuple(integers(op.input(1)))),
        0,
        "The strategy `copy`, with each copy doubling the pixels, and `select` for channels.",
    ),
)
