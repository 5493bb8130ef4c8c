"""Functions of one 8-bit value as lookup tables.

A layer's own table spans its input's whole 8-bit range, and every stored value falls on an entry. So it is as exact as
its function, and after a convolution it saturates just where the convolution's own output would have.

A shared table holds the function of real numbers. Each layer's scales lead into it and out again, which saves an
upload. Whether that is exact enough is worked out for each layer, value by value.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Affine, PostOps
from pydelegate.compiler.ir.values import FULL_RANGE, INT8_MAX, INT8_MIN, Floats, Quant
from pydelegate.compiler.quantize.scales import MAX_MULTIPLIER, scale_pair
from pydelegate.npu.description import TABLE_ENTRIES, TABLE_LIMIT, TABLE_STEP_BITS
from pydelegate.npu.elements import INT8

# In steps from TFLite's result. Anything less than 2.5 rounds to at most 2.
_BUDGET = 2.45
_TIE = 0.02  # steps from a half, within which TFLite's fixed-point kernels may round either way
_INDEX_PER_STEP = 64  # 255 steps either side of the zero point fit the tables' reach
_ENTRY_PER_STEP = 128  # and likewise an entry's 16 bits
_STORED_VALUES = np.arange(INT8_MIN, INT8_MAX + 1, dtype=np.float64)
_INDICES = np.arange(-TABLE_LIMIT, TABLE_LIMIT + 1, 1 << TABLE_STEP_BITS)
_COARSEST_SHARED = 0.125  # in steps from the function: few results then round otherwise than by a table of their own
_COARSEST_SUM = 1 / 16  # in steps; rounding a bound to such units moves few results
_LARGEST_ADDEND = 2**30  # leaves room for the sum

Function = Callable[[Floats], Floats]


@dataclass(frozen=True, eq=False)
class Curve:
    function: Function  # of real numbers; `steps` follow it, but for what TFLite rounds on the way
    source: Quant
    result: Quant
    steps: Floats  # for each stored input: the result, less its zero point and not yet rounded
    kernel_error: float = 0.0  # in steps, of TFLite's own kernel

    @classmethod
    def of(cls, function: Function, source: Quant, result: Quant, kernel_error: float = 0.0) -> "Curve":
        return cls(function, source, result, _in_steps(function(_real_values(source)), result), kernel_error)

    def keeps_bound(self, results: Floats, inputs: slice = slice(None)) -> bool:
        """Tell whether results in steps, one row of them or several, round to within 2 of TFLite's for those inputs."""
        doubt = self.kernel_error + _TIE
        lowest, highest = (np.floor(self.steps[inputs] + 0.5 + error) for error in (-doubt, doubt))
        return bool(np.all((highest - _BUDGET <= results) & (results <= lowest + _BUDGET)))

    def times_input(self, product: Function, result: Quant) -> "Curve":
        """Return the curve of the input times this one, which is first rounded as TFLite stores it."""
        steps = _in_steps(_real_values(self.source) * np.floor(self.steps + 0.5) * self.result.scale, result)
        return Curve(product, self.source, result, steps)


def _real_values(quant: Quant) -> Floats:
    return (_STORED_VALUES - quant.zero) * quant.scale


def _in_steps(real: Floats, quant: Quant) -> Floats:
    return np.clip(real / quant.scale, INT8_MIN - quant.zero, INT8_MAX - quant.zero)


@dataclass(frozen=True, eq=False)
class SharedTable:
    """A table for several layers. It uses only the upper half, where BN, which clamps from zero, can clamp indices."""

    function: Function
    low: float
    high: float

    @cached_property
    def inputs(self) -> Floats:
        return np.linspace(self.low, self.high, TABLE_ENTRIES)

    @property
    def per_index(self) -> float:
        return (self.high - self.low) / TABLE_LIMIT

    @cached_property
    def unit(self) -> float:
        """What one count of an entry is worth."""
        return float(np.abs(self.function(self.inputs)).max()) / MAX_MULTIPLIER

    @cached_property
    def entries(self) -> NDArray[np.int16]:
        return np.pad(np.rint(self.function(self.inputs) / self.unit).astype(np.int16), (TABLE_ENTRIES - 1, 0), "edge")

    def at(self, inputs: Floats) -> Floats:
        return np.interp(inputs, self.inputs, self.entries[-TABLE_ENTRIES:]) * self.unit


@dataclass(frozen=True, eq=False)
class TableUse:
    """How one task looks its values up: in a table of its own, or in a shared one."""

    curve: Curve
    # After a convolution, the post-op that rounds the sums to whole steps. Those lack the zero point, and are not yet
    # clamped. Without it the task reads stored values.
    rounding: Affine | None = None
    bounds: tuple[int, int] = FULL_RANGE  # that TFLite clamps the input to
    shared: SharedTable | None = None

    @property
    def post(self) -> PostOps:
        curve = self.curve
        if self.shared:
            bn, entries, per_entry = self._into(self.shared), self.shared.entries, self.shared.unit / curve.result.scale
        else:
            inputs = np.clip(_INDICES / _INDEX_PER_STEP + curve.source.zero, *self.bounds)
            entries = np.rint(np.interp(inputs, _STORED_VALUES, curve.steps) * _ENTRY_PER_STEP).astype(np.int16)
            index, per_entry = scale_pair(_INDEX_PER_STEP), 1 / _ENTRY_PER_STEP
            bn = Affine(-self._zero * index.multiplier, index.multiplier, index.shift)
        return PostOps(INT8, self.rounding, bn, entries, scale=scale_pair(per_entry), offset=curve.result.zero)

    @property
    def post_before_addition(self) -> PostOps:
        """The post-ops where no output converter rounds the result. The task's own table then holds whole steps."""
        post = self.post
        if self.shared or post.table is None:
            return post
        return replace(post, table=(np.rint(post.table / _ENTRY_PER_STEP) * _ENTRY_PER_STEP).astype(np.int16))

    def error_before_addition(self) -> float:
        """Return how many steps those results may lie from TFLite's. A shared table neither rounds nor clamps them."""
        curve, kept = self.curve, slice(self.bounds[0] - INT8_MIN, self.bounds[1] - INT8_MIN + 1)
        if not (table := self.shared):
            return 1.0  # a tie may round the other way
        inputs, stored = _real_values(curve.source)[kept], np.floor(curve.steps[kept] + 0.5)
        below = self._below(table, inputs[0])
        errors = [table.at(real) / curve.result.scale - steps for real, steps in ((inputs, stored), (below, stored[0]))]
        # The index and the interpolation are rounded too.
        return float(np.abs(np.concatenate(errors)).max()) + curve.kernel_error + 2 * _COARSEST_SHARED

    @property
    def _zero(self) -> int:
        if not self.rounding:
            return self.curve.source.zero
        return self.curve.source.zero - self.bounds[0] if self.rounding.relu else 0

    def clamped_below(self) -> "TableUse | None":
        """Return this use with the steps counted from their lower bound, so that BS can clamp them there.

        The bound moves into the whole-number addends. Returns None if those are too coarse for it, or too short.
        """
        if not (rounding := self.rounding) or not isinstance(rounding.addend, np.ndarray):
            return None
        steps = np.ldexp(np.asarray(rounding.multiplier, np.float64), -rounding.shift)  # for one unit of a sum
        addends = rounding.addend + np.rint((self.curve.source.zero - self.bounds[0]) / steps)
        if steps.max() > _COARSEST_SUM or np.abs(addends).max() >= _LARGEST_ADDEND:
            return None
        return replace(self, rounding=replace(rounding, addend=addends.astype(np.int32), relu=True))

    def _into(self, table: SharedTable) -> Affine:
        """Return the BN post-op that turns steps into the table's indices, and clamps them if need be."""
        source, origin = self.curve.source, -table.low / table.per_index
        gain = source.scale / table.per_index
        # BN adds before it shifts, so the shift is no more than leaves its addend 31 bits.
        shift = min(scale_pair(gain).shift, 30 - math.ceil(math.log2(origin)))
        multiplier = round(math.ldexp(gain, shift))
        addend = round(math.ldexp(origin, shift)) - self._zero * multiplier
        if not self.rounding:
            return Affine(addend, multiplier, shift)
        limit = min(round(origin + (self.bounds[1] - source.zero) * gain), TABLE_LIMIT)
        return Affine(addend, multiplier, shift, relu=True, limit=limit)

    def _below(self, table: SharedTable, lowest: float) -> Floats:
        """Return what a shared table is asked for in place of the lowest input.

        BN clamps only at the table's start, so a sum below TFLite's lower bound may read the entries before that bound.
        """
        is_open = self.rounding and not self.rounding.relu
        return table.inputs[table.inputs < lowest] if is_open else np.array([lowest])

    def can_share(self, table: SharedTable) -> bool:
        """Tell whether the shared table gives nearly what the task's own would, for every input."""
        curve, kept = self.curve, slice(self.bounds[0] - INT8_MIN, self.bounds[1] - INT8_MIN + 1)
        scale = curve.source.scale
        if table.function is not curve.function or not table.per_index < scale < table.high:
            return False
        count = table.unit / curve.result.scale  # interpolation rounds down, by up to a count
        if count > _COARSEST_SHARED:
            return False
        inputs = _real_values(curve.source)[kept]

        def results(real: Floats) -> Floats:
            return _in_steps(table.at(real), curve.result)

        error = np.abs(results(inputs) - _in_steps(curve.function(inputs), curve.result)).max()
        if error > _COARSEST_SHARED:
            return False
        # The multiplier, the index and its limit are each rounded.
        index = math.ldexp(scale / table.per_index, self._into(table).shift)
        blur = np.abs(inputs) * abs(round(index) / index - 1) + table.per_index / 2
        near = results(np.stack([inputs - blur, inputs, inputs + blur]))
        below = results(self._below(table, inputs[0]))[:, None]
        first = slice(kept.start, kept.start + 1)
        return all(
            curve.keeps_bound(near - less, kept) and curve.keeps_bound(below - less, first) for less in (0, count)
        )
