"""The activations that are made of straight lines."""

import math
from dataclasses import dataclass

import numpy as np

from pydelegate.compiler.ir.layers import Affine, Elementwise, PostOps, SecondInput
from pydelegate.compiler.ir.layout import Order
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import INT8_MAX, Floats, Quant, quant_of, signed
from pydelegate.compiler.ir.views import constant_view, like
from pydelegate.compiler.lower.basics import RESCALE, clamped, requantize
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.ops.common import QUANTISE, scales_are_close
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.quantize.scales import MAX_MULTIPLIER, changes_no_byte, scale_pair
from pydelegate.compiler.refusals import FIELDS_FIT, rule
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.graph import Activation, Operation
from pydelegate.npu.description import Combine
from pydelegate.npu.elements import FLOAT16, INT8

_FRACTION_BITS = 14  # of a slope, as in the vendor's streams
STEEPEST_SLOPE = 64  # leaves the gentle slopes beside it 8 bits


SATURATION = Strategy(
    "saturation",
    "The DPU alone shifts float16 values, clamps them and shifts them back, where they stand for an int16 tensor.",
    Proof.COMBINED,
    "The vendor's float16 ReLU6, and its broadcast additions.",
)
SLOPES = Strategy(
    "slopes",
    "The DPU multiplies negative values alone.",
    Proof.VENDOR,
    "The vendor's streams, which show 8-bit slopes for each channel only after a convolution.",
)


@dataclass(frozen=True)
class Rescale(Operator):
    """Moves values to the result's scale and zero point, and then clamps them to an activation's bounds."""

    activation: Activation = Activation.NONE

    def changes_nothing(self, node: Node) -> bool:
        return self.activation == Activation.NONE and changes_no_byte(node.source.quant, node.output.quant)

    def lower(self, builder: Builder, node: Node) -> None:
        if self.changes_nothing(node):
            builder.place(node.output, builder.placed(node.source))
            return
        before, after, order = node.source.quant, node.output.quant, builder.natural_order(node.source)
        view = builder.arranged(node.source, order)
        if self.activation and not view.element.is_float and after.bounds(self.activation) == (after.zero, INT8_MAX):
            scale = scale_pair(before.scale / after.scale)
            post = PostOps(INT8, Affine(-before.zero, relu=True), scale=scale, offset=after.zero)
            builder.add(Elementwise(view, builder.result(node.output, order), post), RESCALE)
            return
        if not changes_no_byte(before, after):
            requantize(builder, view, view := like(view), before, after)
        builder.assign(node.output, clamped(builder, view, after, self.activation), order)


@dataclass(frozen=True)
class Saturate(Operator):
    """Clamps floats to ±limit."""

    limit: float

    def lower(self, builder: Builder, node: Node) -> None:
        order, limit = builder.natural_order(node.source), float(np.float16(self.limit))
        source = builder.arranged(node.source, order)
        # The DPU clamps only from zero upward. So the values go up by the limit, and the last post-op brings them back.
        back = SecondInput(
            constant_view(np.full((1, 1, source.channels), -limit), FLOAT16), Combine.ADD, broadcast=True
        )
        post = PostOps(FLOAT16, Affine(limit), Affine(relu=True, limit=2 * limit), second=back)
        builder.add(Elementwise(source, builder.result(node.output, order), post), SATURATION)


@dataclass(frozen=True, eq=False)
class Leaky(Operator):
    slopes: Floats  # one, or one for each channel

    def lower(self, builder: Builder, node: Node) -> None:
        order = builder.natural_order(node.source) if len(self.slopes) == 1 else Order.plain(len(node.source.shape))
        if node.source.element.is_float:
            post = PostOps(
                FLOAT16, Affine(multiplier=self.slopes if len(self.slopes) > 1 else self.slopes[0], prelu=True)
            )
        else:
            post = self._in_8_bits(node.source.quant, node.output.quant)
        builder.add(Elementwise(builder.arranged(node.source, order), builder.result(node.output, order), post), SLOPES)

    def _in_8_bits(self, before: Quant, after: Quant) -> PostOps:
        """Return post-ops in which BS scales positive values by a power of two, and BN negative ones by the slope."""
        if not (steepest := float(np.abs(self.slopes).max())) <= STEEPEST_SLOPE:
            raise FIELDS_FIT.error(f"a slope is {steepest:g}")
        bits = min(_FRACTION_BITS, math.floor(math.log2(MAX_MULTIPLIER / max(steepest, 1))))
        multipliers = np.rint(self.slopes * 2**bits).astype(np.int16)
        return PostOps(
            INT8,
            Affine(-before.zero, 1 << _FRACTION_BITS, _FRACTION_BITS - bits, negative_shift=_FRACTION_BITS),
            Affine(multiplier=multipliers if len(multipliers) > 1 else int(multipliers[0]), prelu=True),
            scale=scale_pair(before.scale / after.scale / 2**bits),
            offset=after.zero,
        )


def _read_prelu(op: Operation) -> Leaky:
    quant = quant_of(op.input(1))
    return Leaky((signed(op.input(1)).ravel().astype(np.float64) - quant.zero) * quant.scale)


@rule(advice=QUANTISE)
def slopes_match_input(op: Operation) -> str | None:
    """Slopes have the input's type, which is not int16."""
    if op.output.stands_for:
        return "the input is int16"
    return None if op.input(1).dtype == op.output.dtype else f"{op.input(1).dtype} slopes meet {op.output.dtype} input"


@rule(advice="Share the slopes over rows and columns.")
def slopes_are_per_channel(op: Operation) -> str | None:
    """Slopes have one scale, and vary only by channel."""
    slopes = op.input(1)
    per_channel = slopes.size == (slopes.shape or (1,))[-1] and op.input(0).size == op.output.size
    return None if per_channel and len(slopes.scales) <= 1 else f"the slopes have shape {list(slopes.shape)}"


SUPPORTS = (
    Support(
        ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"),
        lambda op: Rescale(Activation[op.op]),
        1,
        "A rescale and a clamp in the DPU.",
        (SATURATION,),
    ),
    Support(
        ("LEAKY_RELU",),
        lambda op: Leaky(np.array([op.attributes["alpha"]])),
        1,
        "A task of the DPU alone, or a table after the convolution before it.",
        (SLOPES,),
        (scales_are_close(1),),
    ),
    Support(
        ("PRELU",),
        _read_prelu,
        1,
        "A task of the DPU alone.",
        (SLOPES,),
        (slopes_match_input, slopes_are_per_channel, scales_are_close(1)),
    ),
)
