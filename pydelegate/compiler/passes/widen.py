"""Fills the MAC array where a layer would leave half of it idle."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pydelegate.compiler import cost
from pydelegate.compiler.ir.layers import Affine, Conv, ScheduledTask, Weights
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.strategy import Proof, Strategy, joined
from pydelegate.compiler.target import Target
from pydelegate.npu.elements import ATOM_BYTES

TWO_HALVES = Strategy(
    "two-halves",
    "A 1x1 convolution with up to 16 kernels takes the two halves of its image as two sets of channels.",
    Proof.COMBINED,
    "The task is an ordinary convolution.",
    otherwise="convolution",
)
STRATEGIES = (TWO_HALVES,)


def widen(layers: Sequence[ScheduledTask], target: Target) -> list[ScheduledTask]:
    widened = list(layers)
    for index, each in enumerate(layers):
        if isinstance(each.layer, Conv) and target.allows(TWO_HALVES) and _can_halve(each.layer):
            layer = _widened(each.layer)
            if cost.is_worth_a_strategy(cost.layer_ms(each.layer, target) - cost.layer_ms(layer, target), target):
                widened[index] = each._replace(layer=layer, strategies=joined(each.strategies, TWO_HALVES))
    return widened


def _widened(layer: Conv) -> Conv:
    """Treat the two halves of the image as two sets of channels, each with its own copy of the kernels.

    A 1x1 convolution with up to 16 kernels takes as long as one with 32.
    """
    kernels, atoms, channels = layer.weights.shape[0], layer.source.atoms, layer.source.channels
    own = np.full((ATOM_BYTES, atoms * ATOM_BYTES), layer.weights.zero, np.int8)
    own[:kernels, :channels] = layer.weights.values[:, 0, 0]
    weights = np.full((2, ATOM_BYTES, atoms, 2, ATOM_BYTES), layer.weights.zero, np.int8)
    for half in (0, 1):
        weights[half, :, :, half] = own.reshape(ATOM_BYTES, atoms, ATOM_BYTES)
    return replace(
        layer,
        source=_halves(layer.source),
        output=_halves(layer.output),
        weights=Weights.of(weights.reshape(2 * ATOM_BYTES, 1, 1, -1), layer.weights.zero),
        post=replace(layer.post, bs=_twice(layer.post.bs), bn=_twice(layer.post.bn)),
    )


def _can_halve(conv: Conv) -> bool:
    source, output = conv.source, conv.output
    pixels = output.height * output.width
    pointwise = (
        conv.is_pointwise and not isinstance(conv.weights.source, View) and conv.weights.shape[0] == output.channels
    )
    plain = not (conv.depthwise or source.element.is_float or source.packed or conv.post.second)
    # Each half must start half a surface on, so surfaces can have no padding.
    whole = all(
        (view.height, view.width) == (output.height, output.width)
        and view.line == view.width
        and view.surface == pixels
        for view in (source, output)
    )
    return pointwise and plain and whole and output.atoms == 1 and output.height % 2 == 0 and pixels % 8 == 0


def _halves(view: View) -> View:
    return view._replace(height=view.height // 2, surface=view.surface // 2, channels=2 * view.atoms * ATOM_BYTES)


def _twice(affine: Affine | None) -> Affine | None:
    def values(operand: Any) -> Any:
        return (
            np.tile(np.pad(operand, (0, ATOM_BYTES - len(operand))), 2) if isinstance(operand, np.ndarray) else operand
        )

    return affine and replace(affine, addend=values(affine.addend), multiplier=values(affine.multiplier))
