"""Operations on two tensors, value by value."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pydelegate.compiler import cost
from pydelegate.compiler.ir.layers import Affine, Elementwise, PostOps, SecondInput
from pydelegate.compiler.ir.layout import Order
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import INT8_MAX, INT8_MIN, Quant, Shape, Value, is_float
from pydelegate.compiler.ir.views import View, like, new_view
from pydelegate.compiler.lower import float16
from pydelegate.compiler.lower.basics import BROADCAST, broadcast, clamped, copy, select
from pydelegate.compiler.lower.builder import Builder, constant_in_order
from pydelegate.compiler.ops.common import scales_are_close
from pydelegate.compiler.ops.sums import ADD_BY_CONVOLUTION, added_by_convolution
from pydelegate.compiler.ops.support import Support, at, every_input
from pydelegate.compiler.quantize.floats import linear
from pydelegate.compiler.quantize.scales import scale_pair
from pydelegate.compiler.refusals import Rule, rule
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.graph import Activation, Operation
from pydelegate.npu.description import Combine
from pydelegate.npu.elements import INT8

_ONE = 1 << 14  # the unit in which the vendor adds: a step of the coarser operand
_SQUARES_ROOM = 4  # 510² over this fits half precision
SMALLEST_FACTOR = 2.0**-24  # that two half-precision multipliers make, as they do its inverse
_MOST_TERMS = 16  # of ADD_N, which each pass through four roundings

ADD = Strategy(
    "add",
    "The DPU alone brings two tensors to one scale, and adds them.",
    Proof.VENDOR,
    "The vendor's streams.",
    otherwise=ADD_BY_CONVOLUTION.name,
)
MULTIPLY = Strategy(
    "multiply",
    "The DPU alone multiplies two tensors.",
    Proof.VENDOR,
    "The vendor's streams.",
)
EXTREME = Strategy(
    "extreme",
    "The DPU alone takes the larger or the smaller of two 8-bit values.",
    Proof.BOARD,
    "Published board results on one row, and the vendor's streams for the maximum.",
)
_STRATEGIES = {
    Combine.ADD: ADD,
    Combine.SUBTRACT: ADD,
    Combine.MULTIPLY: MULTIPLY,
    Combine.MAX: EXTREME,
    Combine.MIN: EXTREME,
}


@dataclass(frozen=True)
class Binary(Operator):
    combine: Combine
    activation: Activation = Activation.NONE
    squared: bool = False  # the difference

    def lower(self, builder: Builder, node: Node) -> None:
        (first, second), shape, quant = node.inputs, node.output.shape, node.output.quant
        # Only the second input can be broadcast by the hardware.
        swapped = first.size < second.size and self.combine != Combine.DIVIDE
        first, second = node.inputs[::-1] if swapped else node.inputs
        signs = (1, 1) if self.combine != Combine.SUBTRACT else (-1, 1) if swapped else (1, -1)
        order, in_float16 = _shared_order(builder, node), first.element.is_float
        source = expanded(builder, first, shape, order)
        relu = (
            self.activation == Activation.RELU
            if in_float16
            else quant.zero > INT8_MIN and quant.bounds(self.activation) == (quant.zero, INT8_MAX)
        )
        relu = relu and self.combine in (Combine.ADD, Combine.SUBTRACT) and not self.squared

        if (
            in_float16
            and second.size == 1
            and second.data is not None
            and (post := self._with_number(second.data.item(), signs))
        ):
            output, relu = float16.mapped(builder, source, post), False
        elif self.combine == Combine.DIVIDE or (self.squared and not in_float16):
            other = expanded(builder, second, shape, order)
            output = self._through_float16(builder, source, other, (first.quant, second.quant, quant))
            if in_float16 and second.data is None:
                output = float16.betraying_overflow(builder, output, other)
        elif not in_float16 and _STRATEGIES[self.combine] is ADD and not builder.allows(ADD):
            operands = source, expanded(builder, second, shape, order)
            output, relu = added_by_convolution(builder, operands, (first.quant, second.quant, quant), signs), False
        else:
            post_for = partial(_post, quants=(first.quant, second.quant, quant), signs=signs, relu=relu)
            output = self._in_one_pass(builder, source, second, shape, order, post_for)
        if self.squared and in_float16:
            output = float16.combined(builder, output, Combine.MULTIPLY, output)
        builder.assign(node.output, output if relu else clamped(builder, output, quant, self.activation), order)

    def _in_one_pass(
        self,
        builder: Builder,
        source: View,
        second: Value,
        shape: Shape,
        order: Order,
        post_for: Callable[[SecondInput], PostOps],
    ) -> View:
        """Combine with the second operand. A smaller one is broadcast, in a task for each pixel, or first repeated."""
        strategy = float16.FLOAT16_ARITHMETIC if source.element.is_float else _STRATEGIES[self.combine]
        output = like(source)

        def repeat() -> View:
            operand = SecondInput(expanded(builder, second, shape, order), self.combine)
            builder.add(Elementwise(source, output, post_for(operand)), strategy)
            return output

        if second.size == math.prod(shape) or not builder.allows(BROADCAST):
            return repeat()
        parts = _broadcast_parts(second, shape, order)
        count = math.prod(parts[axis] for axis in order.pixels)

        def broadcast_each() -> View:
            builder.expect(count)
            views = source, expanded(builder, second, parts, order), output
            for image, pixel, result in zip(*(_in_parts(view, count) for view in views), strict=True):
                operand = SecondInput(broadcast(builder, pixel), self.combine, broadcast=True)
                builder.add(Elementwise(image, result, post_for(operand)), strategy, BROADCAST)
            return output

        if count == 1:
            return broadcast_each()
        one_part = new_view(1, source.pixels // count, source.channels, source.element)
        if count * cost.pass_ms(one_part, builder.target) >= builder.trial_ms(repeat):  # too many even to try
            return repeat()
        return builder.cheapest(repeat, broadcast_each)

    def _with_number(self, number: float, signs: tuple[int, int]) -> PostOps | None:
        """Return post-ops that apply a constant, if they can. BS and BN hold it more exactly than a tensor could."""
        if self.combine in (Combine.ADD, Combine.SUBTRACT):
            return linear(signs[0], after=signs[1] * number)
        if self.combine in (Combine.MULTIPLY, Combine.DIVIDE) and abs(number) > SMALLEST_FACTOR:
            return linear(number if self.combine == Combine.MULTIPLY else 1 / number)
        return None

    def _through_float16(self, builder: Builder, source: View, other: View, quants: tuple[Quant, Quant, Quant]) -> View:
        """Compute an 8-bit operation in float16. Whole numbers are exact there, so the scales are applied last."""
        if source.element.is_float:
            return float16.divided(builder, source, SecondInput(other, Combine.DIVIDE))
        first, second, result = quants
        if self.combine == Combine.DIVIDE:
            source, other = (
                float16.dequantized(builder, v, Quant(1, q.zero)) for v, q in ((source, first), (other, second))
            )
            quotient = float16.divided(builder, source, SecondInput(other, Combine.DIVIDE))
            return float16.narrowed(builder, quotient, first.scale / second.scale / result.scale, result.zero)
        if first.scale > second.scale:  # in steps of the coarser, a difference is at most 510
            source, other, first, second = other, source, second, first
        subtracted = SecondInput(float16.widened(builder, other), Combine.SUBTRACT)
        post = linear(first.scale / second.scale, -first.zero, second.zero, subtracted)
        difference = float16.mapped(builder, float16.widened(builder, source), post)
        squares = float16.combined(builder, difference, Combine.MULTIPLY, difference, 1 / _SQUARES_ROOM)
        return float16.narrowed(builder, squares, second.scale**2 * _SQUARES_ROOM / result.scale, result.zero)


@dataclass(frozen=True)
class AddN(Operator):
    """Adds its inputs in pairs, so that each passes through few roundings."""

    def lower(self, builder: Builder, node: Node) -> None:
        order = _shared_order(builder, node)
        terms = deque(builder.arranged(value, order) for value in node.inputs)
        while len(terms) > 1:
            terms.append(float16.combined(builder, terms.popleft(), Combine.ADD, terms.popleft()))
        builder.assign(node.output, terms[0], order)


@rule(advice="Add them with several nodes.")
def terms_are_few(op: Operation) -> str | None:
    """ADD_N adds at most 16 floats."""
    return (
        None
        if len(op.inputs) <= _MOST_TERMS and is_float(op.output)
        else f"it has {len(op.inputs)} {op.output.dtype} inputs"
    )


def _post(second: SecondInput, quants: tuple[Quant, Quant, Quant], signs: tuple[int, int], relu: bool) -> PostOps:
    view, (one, other, result) = second.view, quants
    if view.element.is_float:
        second = replace(second, combine=Combine.ADD) if signs[0] < 0 else second
        return replace(linear(signs[0], second=second), relu=relu)
    if second.combine in (Combine.MAX, Combine.MIN):  # TFLite compares the stored bytes, whatever the scales
        return PostOps(INT8, second=second)
    if second.combine == Combine.MULTIPLY:
        scale = scale_pair(one.scale * other.scale / result.scale)
        return PostOps(
            INT8, Affine(-one.zero), second=replace(second, offset=-other.zero), scale=scale, offset=result.zero
        )
    unit = max(one.scale, other.scale) / _ONE
    gain = Affine(-one.zero, *scale_pair(signs[0] * one.scale / unit))
    second = SecondInput(view, Combine.ADD, -other.zero, scale_pair(signs[1] * other.scale / unit), second.broadcast)
    return PostOps(INT8, gain, second=second, relu=relu, scale=scale_pair(unit / result.scale), offset=result.zero)


def _shared_order(builder: Builder, node: Node) -> Order:
    """Return the order of an input that is computed and as large as the result, so that it need not move."""
    shape = node.output.shape
    whole = [value for value in node.inputs if value.data is None and value.size == node.output.size]
    return builder.natural_order(whole[0], shape) if whole else Order.plain(len(shape))


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _broadcast_parts(value: Value, shape: Shape, order: Order) -> Shape:
    """Return the shape to expand a value to, so that each of its pixels serves a whole run of the result's."""
    own = _with_rank(value.shape, len(shape))
    varying = max((place + 1 for place, axis in enumerate(order.pixels) if own[axis] > 1), default=0)
    repeated = order.pixels[varying:]
    return tuple(1 if axis in repeated else size for axis, size in enumerate(shape))


def _in_parts(view: View, count: int) -> list[View]:
    return (view.reshaped(count, view.pixels // count) if view.height % count else view).items(count)


def expanded(builder: Builder, value: Value, shape: Shape, order: Order) -> View:
    """Return the value, repeated along its axes of length 1 to fill the shape."""
    own, (height, width, channels) = _with_rank(value.shape, len(shape)), order.grid(shape)
    if value.data is not None:
        return constant_in_order(np.broadcast_to(value.data.reshape(own), shape), order, value.element)
    view = builder.arranged(value, order, own)
    if view.channels != channels:
        indices = np.arange(view.channels).reshape([own[axis] for axis in order.lanes])
        wider = new_view(view.height, view.width, channels, view.element)
        select(builder, view, wider, np.broadcast_to(indices, [shape[axis] for axis in order.lanes]).ravel())
        view = wider
    for place in reversed(range(len(order.pixels))):
        if own[axis := order.pixels[place]] != shape[axis]:
            rows = math.prod(own[outer] for outer in order.pixels[:place])
            view = _repeated(builder, view.reshaped(rows, view.pixels // rows), shape[axis])
    return view.reshaped(height, width)


def _repeated(builder: Builder, source: View, times: int) -> View:
    """Repeat each row so many times side by side. Each copy doubles what is done."""
    output = new_view(source.height, source.width * times, source.channels, source.element)
    copy(builder, source, output.window(0, 0, source.height, source.width))
    done = source.width
    while done < output.width:
        width = min(done, output.width - done)
        copy(builder, output.window(0, 0, source.height, width), output.window(0, done, source.height, width))
        done += width
    return output


def _support(op: str, combine: Combine, bound: int, lowering: str, *rules: Rule) -> Support:
    def read(operation: Operation) -> Binary:
        return Binary(combine, operation.activation, squared=op == "SQUARED_DIFFERENCE")

    return Support(
        (op,), read, bound, lowering, (_STRATEGIES[combine],) if combine in _STRATEGIES else (), rules, at(0, 1)
    )


_ALONE = "A task of the DPU alone."
SUPPORTS = (
    _support(
        "ADD",
        Combine.ADD,
        1,
        "Fused into the layer that makes one operand, or else a task of the DPU alone.",
        scales_are_close(2),
    ),
    _support("SUB", Combine.SUBTRACT, 1, _ALONE, scales_are_close(2)),
    _support("MUL", Combine.MULTIPLY, 1, _ALONE),
    _support("MAXIMUM", Combine.MAX, 0, _ALONE),
    _support("MINIMUM", Combine.MIN, 0, _ALONE),
    _support("DIV", Combine.DIVIDE, 1, "The DPU's divider, which works in half precision."),
    _support("SQUARED_DIFFERENCE", Combine.SUBTRACT, 1, "A difference and a product, in half precision."),
    Support(
        ("ADD_N",),
        lambda op: AddN(),
        2,
        "Additions in pairs, by the strategy `float16-arithmetic`.",
        rules=(terms_are_few,),
        operands=every_input,
    ),
)
