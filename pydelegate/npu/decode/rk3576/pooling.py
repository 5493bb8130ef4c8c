"""Decodes a pooling task of the RK3576."""

from dataclasses import replace

from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.decode.pooling import decode_windows, is_padded
from pydelegate.npu.description import Pooling, PoolTask
from pydelegate.npu.elements import INT8
from pydelegate.npu.rk3576.registers import PPU, PPU_RDMA

_PAD_MULTIPLES = (PPU.PADDING_VALUE_1_CFG, PPU.PADDING_VALUE_2_CFG, PPU.PADDING_VALUE_3_CFG, PPU.PADDING_VALUE_4_CFG)


def decode_pool(task: TaskRegisters) -> PoolTask:
    task.require_fields(PPU.DATA_FORMAT, proc_precision=INT8.precision)
    task.require_fields(PPU_RDMA.DATA_FORMAT, in_precision=INT8.precision, unknown_6=1)
    pool = decode_windows(task, PPU.OPERATION_MODE_CFG, INT8)
    if not is_padded(task):
        return pool
    pads = [task.only_field(register) for register in _PAD_MULTIPLES]
    if pool.method != Pooling.AVERAGE:
        neutral = -128 if pool.method == Pooling.MAX else 127
        task.require(pads == [neutral] * len(pads), _PAD_MULTIPLES[0], f"all four pad values must be {neutral}")
        return pool
    if task[PPU.OPERATION_MODE_CFG].exclude_padding:
        return replace(pool, skips_padding=True)
    task.require(-128 <= pads[0] <= 127, _PAD_MULTIPLES[0], "the pad value is not an 8-bit number")
    for times, (register, value) in enumerate(zip(_PAD_MULTIPLES, pads, strict=True), 1):
        task.require(value == times * pads[0], register, f"this is not {times} times the pad value")
    return replace(pool, pad_value=pads[0])
