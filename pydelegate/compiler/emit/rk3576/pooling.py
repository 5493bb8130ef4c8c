"""Emits a pooling task for the RK3576."""

from pydelegate.compiler.emit.pooling import emit_windows
from pydelegate.compiler.emit.rk3576.task import POOLING_TASK
from pydelegate.compiler.emit.task import TaskWriter
from pydelegate.compiler.ir.layers import MaxPool
from pydelegate.compiler.ir.values import INT8_MIN
from pydelegate.compiler.passes.allocate import MemoryMap
from pydelegate.npu.description import Pooling
from pydelegate.npu.rk3576.registers import PPU, PPU_RDMA


def emit_max_pool(pool: MaxPool, memory: MemoryMap) -> TaskWriter:
    task = TaskWriter(POOLING_TASK)
    emit_windows(task, pool, memory)
    task.write(PPU.OPERATION_MODE_CFG, pooling_method=Pooling.MAX.value, flying_mode=1)
    for pad in (PPU.PADDING_VALUE_1_CFG, PPU.PADDING_VALUE_2_CFG, PPU.PADDING_VALUE_3_CFG, PPU.PADDING_VALUE_4_CFG):
        task.write(pad, **dict.fromkeys(pad.fields, INT8_MIN))
    task.write(PPU_RDMA.DATA_FORMAT, unknown_6=1)
    return task
