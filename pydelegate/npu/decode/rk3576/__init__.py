"""Decodes the RK3576's registers into the same descriptions as the RK3588's. Only 8-bit tasks are modelled."""

from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.decode.rk3576.dpu import decode_dpu
from pydelegate.npu.decode.rk3576.pooling import decode_pool
from pydelegate.npu.description import Description, ReadMemory


def decode(task: TaskRegisters, read: ReadMemory) -> Description:
    return decode_pool(task) if task.enable == Enable.POOLING else decode_dpu(task, read)
