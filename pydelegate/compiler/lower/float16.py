"""The steps that recipes in half precision are made of.

Lanes past a float16 view's last channel always hold finite numbers, so that a zero weight cancels them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Affine, Conv, Elementwise, PostOps, SecondInput, Weights
from pydelegate.compiler.ir.values import Quant
from pydelegate.compiler.ir.views import View, like, new_view
from pydelegate.compiler.lower.basics import FEWEST_COMBINED_PIXELS, fill_spare_lanes
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.quantize.floats import linear
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.npu.description import Combine
from pydelegate.npu.elements import BFLOAT16, FLOAT16, INT8, INT16, Element

# A float's bits are nearly its logarithm, so a constant less half of them is nearly its inverse square root. With this
# constant and these two in place of Newton's 3 and 1/2, one step is within 0.07% (Jan Kadlec, 2010).
_ROOT_BITS = 0x5F20
_FIRST_STEP = (2.38924456, 0.703952253)
_NEWTON_STEP = (3.0, 0.5)
TINY = 2.0**-28  # the least whose inverse root half precision can work with


WIDENING = Strategy(
    "widening",
    "The DPU alone turns 8-bit integers into float16.",
    Proof.VENDOR,
    "The vendor's streams.",
)
NARROWING = Strategy(
    "narrowing",
    "The DPU alone rounds float16 to 8-bit integers.",
    Proof.VENDOR,
    "The vendor's streams.",
)
FLOAT16_ARITHMETIC = Strategy(
    "float16-arithmetic",
    "The DPU alone scales and shifts float16 values, and combines them with a second tensor.",
    Proof.BOARD,
    "Published board results for each operation; the vendor's streams for the scaling before it.",
)
DIVISION = Strategy(
    "division",
    "The DPU alone divides float16 values.",
    Proof.BOARD,
    "A published board test, within 0.1, and the vendor's softmax.",
)
MIX = Strategy(
    "mix",
    "A 1x1 convolution sums, spreads or rotates each pixel's channels, and may combine that with a second tensor.",
    Proof.BOARD,
    "Published board results in float16, and the vendor's softmax and layer norm.",
)
INVERSE_ROOT = Strategy(
    "inverse-root",
    "A first guess from the bits of a bfloat16, taken for an integer, and then Newton's steps.",
    Proof.VENDOR,
    "The vendor's layer norm.",
)
STRATEGIES = (WIDENING, NARROWING, FLOAT16_ARITHMETIC, DIVISION, MIX, INVERSE_ROOT)


def mapped(layers: LayerList, source: View, post: PostOps, element: Element = FLOAT16) -> View:
    output = new_view(source.height, source.width, source.channels, element)
    layers.add(Elementwise(source, output, post), FLOAT16_ARITHMETIC)
    return output


def combined(
    layers: LayerList, first: View, how: Combine, second: View, scale: float = 1.0, before: float | None = None
) -> View:
    """Combine (first + before)·scale with the second."""
    return mapped(layers, first, linear(scale, before, second=SecondInput(second, how)))


def betraying_overflow(layers: LayerList, result: View, source: View, scale: float = 1.0) -> View:
    """Compute result·scale, or NaN where the source is not finite, since a table or a quotient hides overflows."""
    return mapped(layers, source, linear(0, after=scale, second=SecondInput(result, Combine.MULTIPLY)))


def divided(layers: LayerList, numerator: View, divisor: SecondInput) -> View:
    """Divide in float16. The divider takes its values as they are, so no other post-op can share its task."""
    output = like(numerator)
    layers.add(Elementwise(numerator, output, PostOps(FLOAT16, second=divisor)), DIVISION)
    fill_spare_lanes(layers, output)
    return output


def widened(layers: LayerList, source: View) -> View:
    """Turn 8-bit integers into the same numbers in float16."""
    output = new_view(source.height, source.width, source.atoms * source.lanes, FLOAT16)
    layers.add(Elementwise(source.as_type(INT8), output, PostOps(INT8)), WIDENING)
    return output._replace(channels=source.channels)


def dequantized(layers: LayerList, source: View, quant: Quant) -> View:
    return mapped(layers, widened(layers, source), linear(quant.scale, -quant.zero))


def narrowed(layers: LayerList, source: View, scale: float, after: float | NDArray[np.float32]) -> View:
    """Round x·scale + after to the nearest 8-bit integer."""
    output = new_view(source.height, source.width, source.channels, INT8)
    narrow_into(layers, source, output, scale, after)
    return output


def narrow_into(
    layers: LayerList, source: View, output: View, scale: float, after: float | NDArray[np.float32]
) -> None:
    whole = output.as_type(INT8)
    layers.add(Elementwise(source._replace(channels=whole.channels), whole, linear(scale, after=after)), NARROWING)


def mixed(layers: LayerList, source: View, matrix: NDArray[Any], post: PostOps) -> View:
    """Multiply each pixel's channels by the rows of the matrix, and then apply `post`."""
    output = new_view(source.height, source.width, len(matrix), source.element)
    weights = Weights.of(source.element.encode(matrix)[:, None, None, :])
    if post.second and source.pixels < FEWEST_COMBINED_PIXELS:
        layers.add(Conv(source, products := like(output), weights, PostOps(post.working)), MIX)
        layers.add(Elementwise(products, output, post), MIX)  # scaled here, where half precision cannot underflow
    else:
        layers.add(Conv(source, output, weights, post), MIX)
    return output


def row_sums(layers: LayerList, source: View, post: PostOps) -> View:
    """Sum each pixel's channels, into every lane of one atom."""
    return mixed(layers, source, np.ones((source.lanes, source.channels)), post)


def spread(layers: LayerList, atom: View, gains: NDArray[Any], how: Combine, second: View, scale: float = 1.0) -> View:
    """Multiply each pixel's first lane by a gain for each channel, and combine that with the second."""
    return mixed(layers, atom._replace(channels=1), gains[:, None], linear(scale, second=SecondInput(second, how)))


def guess_inverse_root(layers: LayerList, source: View) -> View:
    """Guess 1/√x of positive bfloat16 values, for the first call of `refine_inverse_root`."""
    guess = like(source)
    post = PostOps(INT16, Affine(multiplier=-1, shift=1), Affine(_ROOT_BITS))
    layers.add(Elementwise(source.as_type(INT16), guess.as_type(INT16), post), INVERSE_ROOT)
    return guess


def refine_inverse_root(layers: LayerList, root: View, guess: View, first: bool) -> View:
    """Refine a guess by Newton's method. `root` is x times the guess, which unlike its square cannot overflow."""
    addend, factor = _FIRST_STEP if first else _NEWTON_STEP
    with layers.using(INVERSE_ROOT):
        return combined(
            layers, combined(layers, root, Combine.MULTIPLY, guess, -1), Combine.MULTIPLY, guess, factor, addend
        )


def inverse_root(layers: LayerList, source: View) -> View:
    """Compute 1/√x. The first guess overflows for zero and for negative numbers, so the CPU takes over."""
    coarse = mapped(layers, source, PostOps(FLOAT16, Affine(relu=True), Affine(TINY**2)), BFLOAT16)
    guess = mapped(layers, guess_inverse_root(layers, coarse), PostOps(BFLOAT16))
    for first in (True, False):
        guess = refine_inverse_root(layers, combined(layers, source, Combine.MULTIPLY, guess), guess, first)
    fill_spare_lanes(layers, guess)
    return guess
