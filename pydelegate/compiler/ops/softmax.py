"""SOFTMAX, which works in half precision whatever its type."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from pydelegate.compiler.ir.layers import SecondInput
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.views import View, surface_pixels
from pydelegate.compiler.lower import float16
from pydelegate.compiler.lower.basics import copied
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.lower.functions import looked_up
from pydelegate.compiler.lower.rows import Rows, row_arrangements
from pydelegate.compiler.ops.common import MAX_ROW
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.quantize.floats import linear
from pydelegate.compiler.refusals import OnlyInTheMiddle, rule
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.graph import Operation
from pydelegate.npu.description import Combine

_LARGEST_ENTRY = 32767
_LOWEST_EXPONENT = -16  # its exponential is far below one count
# Each entry is up to a count off. Over a longer row that adds up to a step of the largest result, so there the table
# holds square roots, which doubles its bits.
_LONGEST_PLAIN_ROW = {False: _LARGEST_ENTRY // 256, True: _LARGEST_ENTRY // 1024}

SOFTMAX = Strategy(
    "softmax",
    "Maxima of halves and of rotated lanes, a table of exponentials, a sum and a product with its reciprocal.",
    Proof.COMBINED,
    "Each step has published board results. The vendor's softmax differs in how it finds the maximum.",
)


@dataclass(frozen=True)
class Softmax(Operator):
    beta: float

    def lower(self, builder: Builder, node: Node) -> None:
        x, places = builder.in_rows(node.source, node.source.shape[-1])
        with builder.using(SOFTMAX):
            ways = (partial(self._of_rows, builder, node, x, rows) for rows in row_arrangements(builder, x))
            builder.assign_rows(node.output, builder.cheapest(*ways), places)

    def _of_rows(self, builder: Builder, node: Node, x: View, rows: Rows) -> View:
        is_float, result = node.source.element.is_float, node.output.quant
        squares = node.source.shape[-1] > _LONGEST_PLAIN_ROW[is_float]
        if is_float:
            x = x if x.surface == surface_pixels(x.pixels) or x.atoms == 1 else copied(builder, x)
            largest = rows.maxima(x)
        else:
            largest, x = float16.widened(builder, rows.maxima(x)), float16.widened(builder, x)
        x = rows.spread(largest, -1, Combine.ADD, x)
        gain = self.beta * node.source.quant.scale / (2 if squares else 1)
        x = looked_up(builder, x, np.exp, _LOWEST_EXPONENT, 0, 1 / _LARGEST_ENTRY, gain)
        x = float16.combined(builder, x, Combine.MULTIPLY, x, 1 / _LARGEST_ENTRY) if squares else x
        total = rows.sums(x, linear(1 / _LARGEST_ENTRY))
        # A table would hide an overflow before it. Zero times the maximum carries that on to the result.
        one = float16.mapped(builder, largest._replace(channels=total.channels), linear(0, after=1.0))
        reciprocal = float16.divided(builder, one, SecondInput(total, Combine.DIVIDE))
        x = rows.spread(reciprocal, 1, Combine.MULTIPLY, x, 1 / _LARGEST_ENTRY)
        return x if is_float else float16.narrowed(builder, x, 1 / result.scale, result.zero)


@rule(advice=OnlyInTheMiddle("Use shorter rows, and a positive beta."))
def softmax_is_plain(op: Operation) -> str | None:
    """A softmax has a positive beta, and rows of at most 32768 values."""
    beta, shape = op.attributes["beta"], op.output.shape
    return None if beta > 0 and shape and shape[-1] <= MAX_ROW else f"beta is {beta:g}, and the shape {list(shape)}"


SUPPORTS = (
    Support(
        ("SOFTMAX",),
        lambda op: Softmax(op.attributes["beta"]),
        2,
        "About twenty tasks in half precision, for all rows together.",
        (SOFTMAX,),
        (softmax_is_plain,),
    ),
)
