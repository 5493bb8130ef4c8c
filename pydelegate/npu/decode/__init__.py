"""Decodes command words into descriptions of tasks. Whatever is not modelled is an error, never a guess."""

from collections.abc import Sequence

from pydelegate.errors import StreamError
from pydelegate.npu.chip import RK3576
from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import CoreState, TaskRegisters, load_job
from pydelegate.npu.decode import rk3576
from pydelegate.npu.decode.dpu import decode_dpu
from pydelegate.npu.decode.pooling import decode_pool
from pydelegate.npu.description import Description, ReadMemory
from pydelegate.npu.hazards import find_hazards

__all__ = ["CoreState", "TaskRegisters", "decode_job", "decode_task", "load_job"]


def decode_task(task: TaskRegisters, read: ReadMemory | None = None) -> Description:
    """Describe one task, without looking for hazards.

    The RK3576 keeps some of a task's numbers in memory. Without `read` they are taken to be zero, which leaves the
    task's shape, addresses and cost as they are.
    """
    task.check_modelled()
    if task.chip.registers is RK3576.registers:
        return rk3576.decode(task, read or (lambda address, size: bytes(size)))
    return decode_pool(task) if task.enable == Enable.POOLING else decode_dpu(task)


def decode_job(
    streams: Sequence[Sequence[int]], core: CoreState | None = None, read: ReadMemory | None = None
) -> list[Description]:
    """Describe each task of a job, given its command words. A hazard is an error."""
    descriptions = []
    for index, task in enumerate(load_job(streams, core)):
        try:
            for hazard in find_hazards(task):
                raise StreamError(str(hazard))
            descriptions.append(decode_task(task, read))
        except StreamError as error:
            raise StreamError(f"task {index}: {error}") from None
    return descriptions
