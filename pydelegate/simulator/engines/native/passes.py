"""Turns a float task's post-processing into the passes of c/float_finish.h."""

import math

import numpy as np

from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.description import OPERAND_BLOCK, AffineOp, DpuTask, Operand, PerChannel, PoolTask, Table
from pydelegate.npu.elements import BFLOAT16, FLOAT16, FLOAT32, Element
from pydelegate.simulator.engines.native._kernels import lib
from pydelegate.simulator.engines.native.fields import ELEMENTS, Declined, StructFields
from pydelegate.simulator.engines.native.stepwise import INT32_MIN
from pydelegate.simulator.engines.native.tables import interval_ends
from pydelegate.simulator.engines.reference.numbers import widen
from pydelegate.simulator.memory import Memory

_ONE, _ZERO = {"value": 1.0}, {"value": 0.0}
_NOTHING = {"value": -0.0}  # the only addend that leaves the sign of a zero
_EXACT_OFFSET = 1 << 23  # with a table's entry, float32 still holds it


def plain_ending(addend: float = -0.0) -> StructFields:
    return {"last": {"addend": {"value": addend}, "low": -math.inf, "high": math.inf}}


def average_passes(task: PoolTask) -> StructFields:
    product = float(np.array(task.reciprocals, np.uint16).view(np.float16).prod(dtype=np.float32))
    return _with_ending([_scale({"value": factor}, _NOTHING) for factor in (product, 2.0**-32)])


def dpu_passes(memory: Memory, task: DpuTask) -> StructFields:
    passes = _stage(memory, task, task.bs, adds_first=True) + _stage(memory, task, task.bn, adds_first=False)
    if table := task.table:
        plain = not (table.slope_below[0] or table.slope_above[0]) and abs(task.out_offset) < _EXACT_OFFSET
        passes.append({"kind": lib.INTERPOLATE if plain else lib.EXTRAPOLATE})
        return _with_ending(passes) | {"table": _table(task, table), "minus_exp": task.minus_exp}
    if task.elementwise:
        passes.append({"kind": lib.COMBINE})
    return _with_ending([*passes, _clamp(0, math.inf)] if task.relu else passes)


def _with_ending(passes: list[StructFields]) -> StructFields:
    """Move a last clamp, and an addition before it, out of the passes and into the store."""
    last = plain_ending()["last"]
    if passes and passes[-1]["kind"] == lib.CLAMP:
        last |= passes.pop()
    if passes and passes[-1]["kind"] == lib.SCALE and passes[-1]["multiplier"] == _ONE:
        last["addend"] = passes.pop()["addend"]
    return {"passes": passes, "pass_count": len(passes), "last": last}


def _scale(multiplier: StructFields, addend: StructFields) -> StructFields:
    return {"kind": lib.SCALE, "multiplier": multiplier, "addend": addend}


def _clamp(low: float, high: float) -> StructFields:
    return {"kind": lib.CLAMP, "low": low, "high": high}


def _stage(memory: Memory, task: DpuTask, stage: AffineOp | None, adds_first: bool) -> list[StructFields]:
    if not stage:
        return []
    narrow = BFLOAT16 if task.types.working is BFLOAT16 else FLOAT16
    multiplier = _ONE if stage.multiplier is None else _operand(memory, task, stage.multiplier, narrow)
    addend = _ZERO if stage.addend is None else _operand(memory, task, stage.addend, FLOAT32)
    if stage.prelu:
        passes = [{"kind": lib.PRELU, "multiplier": multiplier}]
    elif stage.multiplier is None and stage.addend is None:
        passes = []
    elif adds_first and stage.multiplier is not None and stage.addend is not None:
        passes = [_scale(_ONE, addend), _scale(multiplier, _NOTHING)]
    else:
        passes = [_scale(multiplier, addend)]
    high = math.inf if stage.limit is None else _value(stage.limit, FLOAT32)
    if math.isnan(high):
        raise Declined
    return [*passes, _clamp(0 if stage.relu else -math.inf, high)] if stage.relu or high < math.inf else passes


def _value(bits: int, element: Element) -> float:
    return float(widen(np.array([bits]).astype(f"i{element.bytes}").view(element.dtype), element)[0])


def _operand(memory: Memory, task: DpuTask, operand: Operand, element: Element) -> StructFields:
    if not isinstance(operand, PerChannel):
        return {"value": _value(operand, element)}
    blocks = ceil_div(task.channels, OPERAND_BLOCK)
    base = memory.view(operand.address, (blocks - 1) * operand.block_stride + OPERAND_BLOCK * element.bytes)
    return {"base": base, "block_stride": operand.block_stride, "blocks": blocks, "element": ELEMENTS[element]}


def _table(task: DpuTask, table: Table) -> StructFields:
    return {
        "pairs": interval_ends(table),
        "slope_below": table.slope_below[0] / 2 ** table.slope_below[1],
        "slope_above": table.slope_above[0] / 2 ** table.slope_above[1],
        "low": 0 if task.relu or task.elementwise else INT32_MIN,  # after a table, that step is a maximum with zero
        "offset": task.out_offset,
    }
