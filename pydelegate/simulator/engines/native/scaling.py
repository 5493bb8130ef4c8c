"""Finds the tasks whose post-processing float32 gets exactly right, and the constants for it.

Each step of the DPU is R(x·m / 2^n): an integer x times a 16-bit m, rounded to nearest, ties to even. s = m / 2^n is
exact in float32, and c/finish.h computes the step as fma(x, s, ROUNDER) − ROUNDER. That is right for these reasons:

1. x converts to float32 exactly while |x| ≤ 2^24 (FLOAT_INTEGERS).
2. A fused multiply-add rounds once, ties to even. Between 2^23 and 2^24 float32 holds only whole numbers, and ROUNDER
   lies in the middle, so for |x·s| ≤ 2^22 (ROUNDER_SPAN) the sum is ROUNDER + R(x·s). ROUNDER is even, so ties go the
   same way. Where every s is whole nothing is rounded, the rounder is 0, and the product may reach 2^24.
3. Past either bound the result is inexact, but still monotonic in x. Call `live` the size of a step's result beyond
   which the output byte no longer changes, because of a clamp, the end of a table, or saturation at 8 bits. If both
   bounds lie beyond `live`, every inexact value gives the same byte as the exact one would.
4. x is a channel's sum plus its bias, and `sum_bound` bounds the sum by 128·Σ|w|. So each channel must either stay
   within 1 and 2, or saturate as in 3. A channel with a tiny scale can fail both through its huge bias b. Then a
   multiple k of 2^(n+1) is taken out of b and k·s is added after the rounding: k·s is an even integer, so R(x·s) + k·s
   is R((x + k)·s), ties included.
5. In the last step the sum's bits are read as an integer, and those of ROUNDER are subtracted. Positive floats are
   ordered as their bits are, so this is exact within 2, and saturates correctly while the sum stays positive.
6. Addends that another task computes have no bound. But where every channel saturates as in 3, an addend past
   sum_bound + 2^24 gives the same bytes as one of that size, so c/repack.h clamps them to that.

BS, BN and ReLU are all monotonic, so their clamps are moved to wherever they cost least. `live` is worked out from the
output backwards, through whichever ending the task has: a plain scale, an operand, or a table. Any task that fails a
condition runs in float64 instead (stepwise.py).
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.description import (
    TABLE_LIMIT,
    AffineOp,
    Combine,
    Convolution,
    Cube,
    DpuTask,
    ElementwiseOp,
    PerChannel,
    Table,
)
from pydelegate.npu.elements import INT8, INT32
from pydelegate.simulator.constants import read_operand
from pydelegate.simulator.engines.native._kernels import lib
from pydelegate.simulator.engines.native.fields import StructFields, aligned
from pydelegate.simulator.engines.native.stepwise import INT32_MAX, INT32_MIN, clamps
from pydelegate.simulator.engines.native.tables import (
    INTERVAL_PEAK,
    TABLE_LEAD,
    live_intervals,
    looked_up_values,
    wide_table,
)
from pydelegate.simulator.engines.reference.numbers import round_shift
from pydelegate.simulator.memory import Memory

ROUNDER = 1.5 * 2**23
ROUNDER_SPAN = 2**22  # the rounder plus or minus this has no fraction bits
FLOAT_INTEGERS = 2**24  # float32 holds every integer up to here
# Where BS only adds, BN's addend can join it: a sum that saturated between the two is far past FLOAT_INTEGERS anyway.
_HARMLESS_ADDEND = 2**30
_MOST_ENTRIES = 1 << 16  # of a table before an operand

_NO_STAGE = AffineOp(None, None, 0, 0, prelu=False, relu=False, limit=None)


class _Inexact(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Inexact


class _Line(NamedTuple):
    """BN's multiplier and addend, with its shift applied."""

    slope: float
    intercept: float


@dataclass(frozen=True)
class OutputScaling:
    fields: StructFields
    addends: NDArray[np.int64]  # what each channel's sum starts from


def find_scaling(
    memory: Memory, task: DpuTask, sum_bound: NDArray[np.int64], interpolates: bool
) -> OutputScaling | None:
    """Find constants for the fast requantisation, or None if it would not be exact.

    `sum_bound` bounds each channel's sum, and `interpolates` is the instruction set's.
    """
    try:
        return _find_scaling(memory, task, sum_bound, interpolates)
    except _Inexact:
        return None


def _find_scaling(memory: Memory, task: DpuTask, sum_bound: NDArray[np.int64], interpolates: bool) -> OutputScaling:
    bs, bn = task.bs or _NO_STAGE, task.bn or _NO_STAGE
    _require(task.types.output is INT8)
    _require(not (isinstance(task.source, Convolution) and task.source.truncate))
    _require(not any(stage.prelu or stage.shift != stage.negative_shift for stage in (bs, bn)))
    if isinstance(bn.addend, PerChannel) or isinstance(bn.multiplier, PerChannel):
        raise _Inexact
    unknown = task.computed_constants and isinstance(bs.addend, PerChannel)
    addends = read_operand(memory, 0 if unknown else bs.addend or 0, task.channels).astype(np.int64)
    if replace(bs, addend=None) == _NO_STAGE and bn.multiplier is None and abs(bn.addend or 0) < _HARMLESS_ADDEND:
        addends, bn = addends + (bn.addend or 0), replace(bn, addend=None)
    addend_limit = int((sum_bound + abs(addends)).max()) + FLOAT_INTEGERS if unknown else 0
    sum_bound = sum_bound + addend_limit
    scales = read_operand(memory, 1 if bs.multiplier is None else bs.multiplier, task.channels) / 2**bs.shift
    line = _Line((1 if bn.multiplier is None else bn.multiplier) / 2**bn.shift, (bn.addend or 0) / 2**bn.shift)
    _require(line.slope)
    peak = ((sum_bound + abs(addends)) * abs(scales)).max() + 1
    if task.table and task.elementwise and isinstance(task.elementwise.operand, Cube):
        fields, live = _ending_in_table_and_operand(task, task.table, task.elementwise, line)
    elif task.table:
        fields, live = _ending_in_table(task, bs, bn, line, interpolates)
    elif task.elementwise:
        fields, live = _ending_in_operand(task, task.elementwise, bs, bn, line, peak)
    else:
        _require(line == (1, 0))
        scaling, live = _output(task, peak, _bounds(bs, line, bn))
        fields = {"finish": lib.SCALE_ONCE if (scales == 1).all() else lib.SCALE_TWICE, "scaling": scaling}

    rounder, span = _rounder(scales)
    size, step = sum_bound + abs(addends), abs(scales)
    saturates = (size <= INT32_MAX) & (np.minimum(FLOAT_INTEGERS * step, span - step) > live + 1)
    exact = saturates | ((size <= FLOAT_INTEGERS) & (size * step <= span))
    carried = np.zeros(task.channels)
    if not exact.all():
        _require(not unknown)
        # A channel with a tiny scale has a huge bias. Whole even steps of it can be added after the rounding.
        unit = 2 << bs.shift
        moved = np.where(exact, 0, (addends + unit // 2) // unit * unit)
        addends, carried = addends - moved, moved * scales
        size = sum_bound + abs(addends)
        _require((exact | ((size <= FLOAT_INTEGERS) & (size * step <= span) & (abs(carried) <= ROUNDER_SPAN))).all())
        _require(rounder)
    fields["scaling"] |= {
        "scales": aligned(scales, np.float32),
        "biases": aligned(rounder - carried, np.float32),
        "rounder": rounder,
    }
    return OutputScaling(fields | {"addend_limit": addend_limit}, addends)


def _rounder(scales: NDArray[np.float64] | float) -> tuple[float, int]:
    """Return the addend that rounds products of these scales, and the largest product that comes out exact."""
    return (ROUNDER, ROUNDER_SPAN) if np.mod(scales, 1).any() else (0.0, FLOAT_INTEGERS)


def _bounds(bs: AffineOp, line: _Line, bn: AffineOp) -> list[int]:
    """Return the least and the most that come out of BN.

    Both stages are monotonic, so one clamp stands for all theirs.
    """
    ends = np.array([INT32_MIN, INT32_MAX]).clip(*clamps(bs)) * line.slope + line.intercept
    return sorted(ends.clip(*clamps(bn)).astype(np.int64).tolist())


def _float_clamps(low: int, high: int) -> StructFields:
    # A bound that float32 rounds lies past every value that matters, unless it is on the far side of them.
    _require(low <= FLOAT_INTEGERS and high >= -FLOAT_INTEGERS)
    return {"low": low, "high": high}


def _ending_in_table(
    task: DpuTask, bs: AffineOp, bn: AffineOp, line: _Line, interpolates: bool
) -> tuple[StructFields, float]:
    """Describe an ending in a table. Returns its fields, and the size of y past which the output no longer changes."""
    # A whole intercept joins the rounder, so that the sum is still rounded once.
    _require(not line.intercept % 1 and abs(line.intercept) < ROUNDER_SPAN // 2)
    from_index = replace(task, bs=None, bn=replace(_NO_STAGE, relu=bn.relu, limit=bn.limit))
    table = wide_table(from_index)
    if table is None:
        raise _Inexact
    first, entries = table
    last = first + len(entries) - 1 - TABLE_LEAD
    live = (max(-first, last) + 1 + abs(line.intercept)) / abs(line.slope)
    scaling = {"bn_multiplier": line.slope, "bn_addend": line.intercept}
    if interpolates and not bs.relu and bs.limit is None and (found := live_intervals(from_index)):
        with suppress(_Inexact):
            scaling |= _output(task, INTERVAL_PEAK, [INT32_MIN, INT32_MAX])[0]
            scaling |= {"first_index": found.first, "last_index": found.last}
            scaling["out_scale"] /= 1 << 16  # c/intervals.h gives its values in the high half of a word
            return {"finish": lib.SCALE_AND_INTERPOLATE, "table": found.chunks, "scaling": scaling}, live
    scaling |= {"first_index": first, "last_index": last, **_float_clamps(*clamps(bs))}
    return {"finish": lib.SCALE_AND_LOOK_UP, "table": entries, "scaling": scaling}, live


def _ending_in_operand(
    task: DpuTask, step: ElementwiseOp, bs: AffineOp, bn: AffineOp, line: _Line, peak: float
) -> tuple[StructFields, float]:
    """Describe an ending in an element-wise operand, as `_ending_in_table` does. `peak` bounds y."""
    _require(not np.mod(line, 1).any() and abs(line.intercept) <= FLOAT_INTEGERS)
    scale, size = step.scale / 2**step.shift, 128 + abs(step.offset)
    rounder, span = _rounder(scale)
    _require(isinstance(step.operand, Cube) and size <= FLOAT_INTEGERS and size * abs(scale) <= span)
    operand_peak = size * abs(scale) + 1

    low, high = _bounds(bs, line, bn)
    peak = max(abs(np.clip(sign * (peak * abs(line.slope) + abs(line.intercept)), low, high)) for sign in (-1, 1))
    combined_peak = peak * operand_peak if step.combine == Combine.MULTIPLY else peak + operand_peak
    scaling, combined_live = _output(task, combined_peak, [INT32_MIN, INT32_MAX])
    live = combined_live + operand_peak if step.combine in (Combine.ADD, Combine.SUBTRACT) else math.inf
    live = min(live, max(-low, high))
    _require(max(min(live, peak), min(combined_live, combined_peak)) < FLOAT_INTEGERS)
    scaling |= {"bn_multiplier": line.slope, "bn_addend": line.intercept, **_float_clamps(low, high)}
    scaling |= {"operand_offset": step.offset, "operand_scale": scale, "operand_rounder": rounder}
    return {"finish": lib.SCALE_AND_COMBINE, "scaling": scaling}, (live + abs(line.intercept)) / abs(line.slope)


def _ending_in_table_and_operand(
    task: DpuTask, table: Table, step: ElementwiseOp, line: _Line
) -> tuple[StructFields, float]:
    """Describe an ending in a table and then an operand. BN and the table become one table, which y indexes."""
    _require(line.slope > 0 and not (table.span or table.slope_below[0] or table.slope_above[0]))
    first, last = (math.floor((end - line.intercept) / line.slope) for end in (-TABLE_LIMIT, TABLE_LIMIT))
    scaled, live = range(first, last + 2), max(-first, last) + 2
    _require(len(scaled) <= _MOST_ENTRIES and live * INT32.bytes < ROUNDER_SPAN)
    fields, _ = _ending_in_operand(task, step, _NO_STAGE, _NO_STAGE, _Line(1, 0), INTERVAL_PEAK)
    offsets = {"bn_multiplier": INT32.bytes, "bn_addend": -first * INT32.bytes}
    fields["scaling"] |= offsets | _float_clamps(0, (len(scaled) - 1) * INT32.bytes)
    return fields | {"table": looked_up_values(task, scaled)}, live


def _output(task: DpuTask, peak: float, bounds: list[int]) -> tuple[StructFields, float]:
    """Return the last scale, for unclamped values of up to `peak`, and the size past which they saturate."""
    scale = task.out_scale / 2**task.out_shift
    _require(scale and abs(task.out_offset) < ROUNDER_SPAN // 2)
    # Further below zero than this, the sum with the rounder would change sign, and its bits would not be in order.
    _require(peak * abs(scale) < 2 * ROUNDER_SPAN)
    # Clamping is cheapest once the values are bytes.
    ends = np.maximum(np.array(bounds, np.int64), 0 if task.relu else INT32_MIN)
    low, high = sorted((round_shift(ends * task.out_scale, task.out_shift) + task.out_offset).clip(-128, 127).tolist())
    fields = {"out_scale": scale, "out_offset": task.out_offset, "out_low": low, "out_high": high}
    return fields, (129 + abs(task.out_offset)) / abs(scale)
