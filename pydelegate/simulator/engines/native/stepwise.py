"""Computes the constants of c/stages.h, which runs any task's post-processing."""

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.description import AffineOp, Cube, DpuTask, Fetch, Operand, PoolTask
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.simulator.constants import read_operand
from pydelegate.simulator.engines.native._kernels import lib
from pydelegate.simulator.engines.native.fields import StructFields, aligned
from pydelegate.simulator.memory import Memory

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def clamps(stage: AffineOp) -> tuple[int, int]:
    """Return a stage's two bounds, in the order in which they apply."""
    return 0 if stage.relu else INT32_MIN, INT32_MAX if stage.limit is None else stage.limit


def channel_values(memory: Memory, operand: Operand, task: DpuTask) -> NDArray[np.int32]:
    """Read an operand for whole surfaces of the 8-bit kernels, which results wider than a byte need not fill."""
    values, missing = read_operand(memory, operand, task.channels), -task.channels % ATOM_BYTES
    return np.pad(values, (0, missing)) if missing else values


def dpu_stages(memory: Memory, task: DpuTask) -> StructFields:
    stages = [_stage(memory, task, stage, order) for stage, order in ((task.bs, "before"), (task.bn, "after")) if stage]
    fields: StructFields = {
        "truncation_unit": 1 if isinstance(task.source, Fetch) else 2.0**-task.source.truncate,
        "stage_count": len(stages),
        "stages": stages,
        "low": 0 if task.relu else INT32_MIN,
        "out_scale": task.out_scale / 2**task.out_shift,
        "out_offset": task.out_offset,
    }
    if table := task.table:
        fields["table"] = np.array(table.negative + table.positive, np.int32)
        fields["slope_below"] = table.slope_below[0] / 2 ** table.slope_below[1]
        fields["slope_above"] = table.slope_above[0] / 2 ** table.slope_above[1]
    if step := task.elementwise:
        fields["operand_offset"] = step.offset + (0 if isinstance(step.operand, Cube) else step.operand)
        fields["operand_scale"] = step.scale / 2**step.shift
    return {"finish": lib.RUN_STAGES, "stages": fields}


def average_stages(task: PoolTask) -> StructFields:
    out_scale = task.reciprocals[0] * task.reciprocals[1] / 2**32
    return {"finish": lib.RUN_STAGES, "stages": {"truncation_unit": 1, "low": INT32_MIN, "out_scale": out_scale}}


def _stage(memory: Memory, task: DpuTask, stage: AffineOp, addend_field: str) -> StructFields:
    def values(operand: Operand | None, absent: int) -> object:
        return aligned(channel_values(memory, absent if operand is None else operand, task), np.float64)

    low, high = clamps(stage)
    return dict.fromkeys(("before", "after"), values(None, 0)) | {
        addend_field: values(stage.addend, 0),
        "multipliers": values(stage.multiplier, 1),
        "unit": 2.0**-stage.shift,
        "negative_unit": 2.0**-stage.negative_shift,
        "low": low,
        "high": high,
        "prelu": stage.prelu,
    }
