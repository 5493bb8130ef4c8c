"""Reshapes, transposes and slices. They change the layout, and leave the values where they are."""

import math
from dataclasses import dataclass

import numpy as np

from pydelegate.compiler.ir.layout import Order
from pydelegate.compiler.ir.network import Movement, Node
from pydelegate.compiler.ir.values import Shape, constant, integers
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.lower.relayout import Placed
from pydelegate.compiler.ops.support import Support, at
from pydelegate.compiler.refusals import FIELDS_FIT, rule
from pydelegate.graph import Operation

Box = tuple[range, ...]  # the indices that are kept, for each axis


@dataclass(frozen=True)
class Reshape(Movement):
    def lower(self, builder: Builder, node: Node) -> None:
        builder.place(node.output, builder.placed(node.source))


@dataclass(frozen=True)
class Transpose(Movement):
    shape: Shape  # what the input is taken for
    permutation: tuple[int, ...]

    def lower(self, builder: Builder, node: Node) -> None:
        view, layout = builder.placed(node.source)
        if (moved := layout.transposed(self.shape, self.permutation)) is None:
            view = builder.arranged(node.source, order := Order.plain(len(self.shape)), self.shape)
            moved = order.layout(self.shape).transposed(self.shape, self.permutation)
            assert moved is not None
        builder.place(node.output, Placed(view, moved))


@dataclass(frozen=True)
class Slice(Movement):
    boxes: tuple[Box, ...]  # one for each result

    def lower(self, builder: Builder, node: Node) -> None:
        shape = node.source.shape
        for box, output in zip(self.boxes, node.outputs, strict=True):
            view, layout = builder.placed(node.source)
            if (cut := layout.sliced(shape, box)) is None:
                order = builder.natural_order(node.source)
                view, cut = builder.arranged(node.source, order), order.layout(shape).sliced(shape, box)
                assert cut is not None
            builder.place(output, Placed(view, cut))


def _read_transpose(op: Operation) -> Transpose:
    shape = op.input(0).shape
    return Transpose(shape, tuple(axis % len(shape) for axis in integers(op.input(1))))


def _read_blocks(op: Operation) -> Transpose:
    """Read a move between squares of pixels and their channels side by side as a transpose."""
    side, to_space = op.attributes["block_size"], op.op == "DEPTH_TO_SPACE"
    batch, height, width, channels = (op.input(0) if to_space else op.output).shape
    inner = (width, side) if to_space else (side, width)
    return Transpose((batch * height, *inner, channels // side), (0, 2, 1, 3))


def _read_unpack(op: Operation) -> Slice:
    whole = tuple(map(range, op.input(0).shape))
    axis = op.attributes["axis"] % len(whole)
    return Slice(tuple((*whole[:axis], range(index, index + 1), *whole[axis + 1 :]) for index in whole[axis]))


def _slice(op: Operation, cuts: list[slice]) -> Slice:
    shape = op.input(0).shape
    box = tuple(range(size)[cut] for size, cut in zip(shape, cuts + [slice(None)] * len(shape), strict=False))
    if math.prod(map(len, box)) != op.output.size:
        raise FIELDS_FIT.error(f"the bounds do not give the output's shape, {list(op.output.shape)}")
    return Slice((box,))


def _read_slice(op: Operation) -> Slice:
    bounds = zip(integers(op.input(1)), integers(op.input(2)), strict=True)
    return _slice(op, [slice(begin, None if size < 0 else begin + size) for begin, size in bounds])


def _read_strided_slice(op: Operation) -> Slice:
    def is_set(mask: str, axis: int) -> bool:
        return bool(op.attributes.get(mask, 0) >> axis & 1)

    cuts = []
    for axis, (begin, end, stride) in enumerate(zip(*(integers(op.input(n)) for n in (1, 2, 3)), strict=True)):
        begin = 0 if is_set("begin_mask", axis) else begin
        if is_set("shrink_axis_mask", axis):
            cuts.append(slice(begin, begin + 1 or None))
        else:
            cuts.append(slice(begin, None if is_set("end_mask", axis) else end, stride))
    return _slice(op, cuts)


def _split(op: Operation, source: int, axis: int) -> Slice:
    whole, boxes, start = tuple(map(range, op.input(source).shape)), [], 0
    axis %= len(whole)
    for output in op.outputs:
        boxes.append((*whole[:axis], range(start, start := start + output.shape[axis]), *whole[axis + 1 :]))
    return Slice(tuple(boxes))


@rule(advice="Slice with plain bounds, and reshape afterwards.")
def slice_is_plain(op: Operation) -> str | None:
    """A slice runs forward, and has no ellipsis, new axis or relative end."""
    strides = constant(op.input(3))
    if np.any(strides < 1):
        return f"the strides are {strides.tolist()}"
    unusual = any(op.attributes.get(name) for name in ("ellipsis_mask", "new_axis_mask", "offset"))
    return "it has an ellipsis, a new axis or a relative end" if unusual else None


_NOTHING = "Nothing, until a reader needs the values in another layout."
SUPPORTS = (
    Support(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), lambda op: Reshape(), 0, _NOTHING),
    Support(("TRANSPOSE",), _read_transpose, 0, _NOTHING),
    Support(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), _read_blocks, 0, _NOTHING),
    Support(("UNPACK",), _read_unpack, 0, _NOTHING),
    Support(("SLICE",), _read_slice, 0, _NOTHING),
    Support(("STRIDED_SLICE",), _read_strided_slice, 0, _NOTHING, rules=(slice_is_plain,)),
    Support(("SPLIT",), lambda op: _split(op, 1, integers(op.input(0))[0]), 0, _NOTHING, operands=at(1)),
    Support(("SPLIT_V",), lambda op: _split(op, 0, integers(op.input(2))[0]), 0, _NOTHING),
)
