"""Layer norm and RMS norm. TFLite has no such operations: `frontend/norms.py` finds them spelled out."""

import math
from dataclasses import dataclass

import numpy as np

from pydelegate.compiler.ir.layers import Affine, PostOps, SecondInput
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import Floats
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.lower import float16
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.ops.common import MAX_ROW
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.quantize.floats import linear
from pydelegate.compiler.refusals import rule
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.graph import Operation
from pydelegate.npu.description import Combine
from pydelegate.npu.elements import BFLOAT16, FLOAT16

NAME = "layer norm"


NORM = Strategy(
    "norm",
    "The chain of a layer norm or RMS norm runs as one, in half precision, with the squares in bfloat16.",
    Proof.VENDOR,
    "The vendor's layer norm.",
    otherwise="A lowering for each node",
)
L2_NORM = Strategy(
    "l2-norm",
    "An L2 norm is an RMS norm with a constant gain.",
    Proof.VENDOR,
    "The vendor's layer norm, whose tasks it has but for the mean.",
)


@dataclass(frozen=True, eq=False)
class Norm(Operator):
    """Computes gains·d / √(mean(d²) + epsilon) + offsets, over the last axis."""

    centred: bool  # d is x less its mean, and not x itself
    epsilon: float
    gains: Floats  # one for each channel, as are the offsets
    offsets: Floats

    @property
    def is_exact(self) -> bool:
        return True

    def lower(self, builder: Builder, node: Node) -> None:
        depth, source, result = node.source.shape[-1], node.source.quant, node.output.quant
        x, rows = builder.in_rows(node.source, depth)
        with builder.using(NORM):
            x = x if x.element.is_float else float16.widened(builder, x)  # in steps, whose size cancels
            if self.centred:
                x = float16.spread(
                    builder, float16.row_sums(builder, x, linear(-1 / depth)), np.ones(depth), Combine.ADD, x
                )
            elif source.zero:
                x = float16.mapped(builder, x, linear(before=-source.zero))
            # A bfloat16 multiplier is too coarse for 1/depth, so a power of two stands in for it until the end.
            count = 2 ** round(math.log2(depth))
            # A float row may be tiny throughout. Its inverse root then overflows, and the CPU computes it again.
            least = 0 if node.source.element.is_float and node.output.element.is_float else float16.TINY
            inverse = self._inverse_deviation(builder, x, max(self.epsilon / source.scale**2, least) * depth, count)
            x = float16.spread(builder, inverse, self.gains, Combine.MULTIPLY, x, math.sqrt(depth / count))
            offsets = (self.offsets / result.scale + result.zero).astype(np.float32)
            if not node.output.element.is_float:
                x = float16.narrowed(builder, x, 1 / result.scale, offsets if self.offsets.any() else result.zero)
            elif offsets.any():
                x = float16.mapped(builder, x, linear(before=offsets))
        builder.assign_rows(node.output, x, rows)

    def _inverse_deviation(self, builder: Builder, x: View, addend: float, count: int) -> View:
        """Compute the inverse deviation in bfloat16, since squares overflow half precision from 256 on."""
        squares = float16.mapped(builder, x, PostOps(FLOAT16, second=SecondInput(x, Combine.MULTIPLY)), BFLOAT16)
        variance = float16.row_sums(builder, squares, PostOps(BFLOAT16, Affine(addend, 1 / count)))
        guess = float16.guess_inverse_root(builder, variance)
        root = float16.mapped(builder, variance, PostOps(BFLOAT16, second=SecondInput(guess, Combine.MULTIPLY)))
        return float16.refine_inverse_root(builder, root, float16.mapped(builder, guess, PostOps(BFLOAT16)), first=True)


class L2Norm(Norm):
    def lower(self, builder: Builder, node: Node) -> None:
        with builder.using(L2_NORM):
            super().lower(builder, node)


def _read_l2_norm(op: Operation) -> Norm:
    """Read an L2 norm without its epsilon, which matters only where the inverse overflows and the CPU takes over."""
    depth = op.output.shape[-1]
    return L2Norm(False, 0, np.full(depth, depth**-0.5), np.zeros(depth))


@rule(advice="Normalise shorter rows.")
def rows_fit(op: Operation) -> str | None:
    """A row has at most 32768 values."""
    return None if op.output.shape and op.output.shape[-1] <= MAX_ROW else f"the shape is {list(op.output.shape)}"


SUPPORTS = (
    Support(("L2_NORMALIZATION",), _read_l2_norm, 3, "The tasks of an RMS norm.", (L2_NORM,), (rows_fit,)),
    Support(
        (NAME,),
        lambda op: Norm(**op.attributes),
        3,
        "About a dozen tasks for the whole chain, which is held to exact arithmetic on its input, and not to TFLite's "
        "rounding between its nodes.",
        (NORM,),
        converts=True,
    ),
)
