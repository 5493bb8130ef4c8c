"""Fits a layer's real scales to the DPU's 16-bit multipliers.

Let r[k] be kernel k's ratio, input scale · weight scale / output scale, and S its sum without the bias b. The exact
result, in output steps, is r·(S + b). BS gives (S + a)·m / 2^shift, with a 32-bit addend a and a 16-bit multiplier m
for each kernel but one shift for all, and the output converter multiplies that by one `unit`.

So a count of m is worth step = unit / 2^shift, and kernel k wants e = r / step. With m = round(e), the error is
step·((m - e)·S + m·a - e·b). That is linear in S, and only the sums whose result escapes the clamp matter: an interval
with a centre c and a half-width h. The addend a = ((c + b)·e - c·m) / m makes the error zero at c, which leaves at most
step·|m - e|·h. As h is about 128 / r, that is 128·|m - e| / e steps: harmless from e = 512 on.

A fainter kernel can instead take m = ceil(e), and weights round(w·e / m). Each weight is then off by a residue, in
units of step, and an input lies at most 127.5 from its middle, so the error is at most step·127.5·Σ|residue|.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Affine, Scale
from pydelegate.compiler.ir.values import INT8_MAX, INT8_MIN, Floats, Quant
from pydelegate.compiler.refusals import FIELDS_FIT

MAX_MULTIPLIER = 32767
MAX_SHIFT = 40  # a 32-bit sum times a multiplier has 47 bits, so past this nothing is left of it
# In output steps. TFLite's own double rounding adds up to 0.25, and the sum must stay below 1.
ERROR_BUDGET = 0.6

_VENDOR_SHIFT = 14  # of BS, in every per-channel capture
_COARSEST_UNIT = 2.0**-4  # in steps; rounding to it is harmless
_COARSE_MULTIPLIER = 512  # below it, rounding a multiplier can cost over an eighth of a step
_HALF_RANGE = (INT8_MAX - INT8_MIN) / 2
_OTHER_TOPS = np.arange(MAX_MULTIPLIER, MAX_MULTIPLIER // 2, -127)  # a sample of the largest kernel's choices


def scale_pair(value: float) -> Scale:
    """Return the nearest multiplier and shift, with as many significant bits as the field holds."""
    shift = min(15 - math.frexp(value)[1], MAX_SHIFT)
    multiplier = round(math.ldexp(value, shift))
    if abs(multiplier) > MAX_MULTIPLIER:
        multiplier, shift = multiplier // 2, shift - 1
    if shift < 0:
        raise FIELDS_FIT.error(f"a scale of {value:g} needs more than 16 bits")
    return Scale(multiplier, shift)


def changes_no_byte(before: Quant, after: Quant) -> bool:
    """Tell whether requantising leaves every stored value as it is."""
    ends = ((value - before.zero) * before.scale / after.scale + after.zero - value for value in (INT8_MIN, INT8_MAX))
    return all(abs(error) < 0.25 for error in ends)  # well clear of the half step at which rounding would move it


@dataclass(frozen=True)
class Sums:
    """A layer's exact result in output steps is ratios·(Σ (x - input_zero)·(w - weight_zero) + bias)."""

    weights: NDArray[np.int8]  # [kernel, ...]
    weight_zero: int
    bias: NDArray[Any]
    ratios: Floats  # one, or one for each kernel
    input_zero: int


@dataclass(frozen=True)
class Fit:
    """Weights and a BS post-op whose result, times `unit`, is the exact result less the origin."""

    weights: NDArray[np.int8]
    affine: Affine
    unit: float
    errors: Floats  # for each kernel, a bound in steps over all inputs, while the result is inside the window


def fit(sums: Sums, window: tuple[int, int], origin: float = 0.0) -> Fit:
    """Fit a layer's scales to BS. Outside `window`, which is in steps, the output is clamped anyway."""
    if len(sums.ratios) == 1:
        unit = float(sums.ratios[0])
        addends = _with_input_zero(sums, sums.weights, sums.bias - origin / unit)
        return Fit(sums.weights, Affine(addends), unit, np.zeros(len(addends)))

    channels = _Channels(sums, window)
    result = channels.fit(channels.largest / MAX_MULTIPLIER, origin)
    if result.errors.max() > ERROR_BUDGET / 2:
        result = min(result, channels.fit(channels.best_step(), origin), key=lambda one: one.errors.max())
    return result


def fit_whole_steps(sums: Sums, window: tuple[int, int]) -> Fit:
    """Fit with one step as the unit, so that BS rounds as the layer's own output would."""
    largest = scale_pair(float(sums.ratios.max()))
    if len(sums.ratios) == 1:
        addends = _with_input_zero(sums, sums.weights, sums.bias)
        return Fit(sums.weights, Affine(addends, *largest), 1.0, np.zeros(len(addends)))
    shift = largest.shift - (largest.multiplier == MAX_MULTIPLIER)  # leaves room to round a multiplier up
    return _Channels(sums, window).fit(2.0**-shift, 0.0, shift)


def _shift_for(step: float) -> int:
    shift = _VENDOR_SHIFT
    while shift and step * 2**shift > _COARSEST_UNIT:
        shift -= 1
    return shift


def _with_input_zero(sums: Sums, weights: NDArray[np.int8], addends: Floats) -> NDArray[np.int32]:
    flat = weights.reshape(len(weights), -1)
    totals = flat.sum(axis=1, dtype=np.int32) - sums.weight_zero * flat.shape[1]
    result = np.rint(addends) - float(sums.input_zero) * totals
    if not (peak := np.abs(result).max()) < 2**31:
        raise FIELDS_FIT.error(f"a bias of {peak:g} needs more than 32 bits")
    narrow: NDArray[np.int32] = result.astype(np.int32)
    return narrow


class _Channels:
    """Per-channel scales. The hardware has a 16-bit multiplier for each channel, but only one shift.

    A channel whose scale is far below the largest gets a small multiplier, which rounding changes a lot. Either its
    bias is set so that the error is zero in the middle of the sums that matter, or its weights are rescaled to the
    multiplier that it really got. Each channel takes whichever has the smaller worst case.
    """

    def __init__(self, sums: Sums, window: tuple[int, int]) -> None:
        self.sums = sums
        self.ratios = np.maximum(sums.ratios, 1e-30)
        self.largest = float(self.ratios.max())
        self.bias = sums.bias.astype(np.float64)
        low, high = (window[0] - 1) / self.ratios - self.bias, (window[1] + 1) / self.ratios - self.bias
        self.coarse = np.flatnonzero(self.ratios * MAX_MULTIPLIER < self.largest * _COARSE_MULTIPLIER)
        self.coarse_weights = sums.weights.reshape(len(low), -1)[self.coarse].astype(np.float32)
        # The weights of a faint channel often cannot carry its sum across the window.
        middle = self.coarse_weights.sum(axis=1) * self._middle_input
        reach = np.abs(self.coarse_weights).sum(axis=1) * _HALF_RANGE
        for bound in (low, high):
            bound[self.coarse] = np.clip(bound[self.coarse], middle - reach, middle + reach)
        self.centres, self.spreads = (low + high) / 2, (high - low) / 2

    @property
    def _middle_input(self) -> float:
        return (INT8_MIN + INT8_MAX) / 2 - self.sums.input_zero

    def best_step(self) -> float:
        """Return the worth of one count of a multiplier that suits the faint channels best."""
        ratios, spreads = self.ratios[self.coarse], self.spreads[self.coarse]
        steps = self.largest / _OTHER_TOPS[:, None]
        exact = ratios / steps
        by_rounding = np.abs(np.maximum(np.rint(exact), 1) - exact) * spreads
        # Rescaled weights are off by a quarter on average.
        by_rescaling = np.ceil(exact) * self.coarse_weights.shape[1] / 4 * _HALF_RANGE
        return float(steps[(np.minimum(by_rounding, by_rescaling) * steps).max(axis=1, initial=0).argmin(), 0])

    def fit(self, step: float, origin: float, shift: int | None = None) -> Fit:
        """Fit the channels, given what one count of a multiplier is worth in output steps."""
        shift = _shift_for(step) if shift is None else shift
        exact = self.ratios / step
        multipliers = np.maximum(np.rint(exact), 1)
        # In units of `step`: what the addend, times the multiplier, has to supply.
        supplied = (self.centres + self.bias) * exact - self.centres * multipliers
        errors = np.abs(multipliers - exact) * self.spreads
        weights = self.sums.weights

        if len(self.coarse):
            wanted, raised = exact[self.coarse, None], np.ceil(exact[self.coarse, None])
            rescaled = np.rint(self.coarse_weights * (wanted / raised))
            residue = rescaled * raised - self.coarse_weights * wanted
            rescaled_errors = np.abs(residue).sum(axis=1) * _HALF_RANGE
            better = rescaled_errors < errors[self.coarse]
            chosen = self.coarse[better]
            weights = weights.copy()
            weights.reshape(len(weights), -1)[chosen] = rescaled[better]
            multipliers[chosen], errors[chosen] = raised[better, 0], rescaled_errors[better]
            supplied[chosen] = self.bias[chosen] * exact[chosen] - residue[better].sum(axis=1) * self._middle_input

        addends = (supplied - origin / step) / multipliers
        errors += np.abs(np.rint(addends) - addends) * multipliers
        affine = Affine(_with_input_zero(self.sums, weights, addends), multipliers.astype(np.int16), shift)
        return Fit(weights, affine, step * 2**shift, errors * step)
