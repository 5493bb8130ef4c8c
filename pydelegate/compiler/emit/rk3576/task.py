"""The order of the RK3576's commands. Every task writes every register, as the programs that pass on boards do."""

from pydelegate.compiler.emit.task import CommandOrder
from pydelegate.npu.commands import Enable
from pydelegate.npu.rk3576.registers import CNA, CORE, DPU, DPU_RDMA, PPU, PPU_RDMA

_DPU_POINTERS = [DPU.S_POINTER, DPU_RDMA.S_POINTER]
_DPU_SETTINGS = [*DPU.registers[1:], *DPU_RDMA.registers[1:]]

CONVOLUTION_TASK = CommandOrder(
    Enable.CONVOLUTION,
    [CNA.S_POINTER, CORE.S_POINTER, CNA.CBUF_WEIGHTS, *_DPU_POINTERS, *CNA.registers[1:], *CORE.registers[1:]]
    + _DPU_SETTINGS,
)
DPU_TASK = CommandOrder(Enable.DPU_ALONE, _DPU_POINTERS + _DPU_SETTINGS)
POOLING_TASK = CommandOrder(Enable.POOLING, [*PPU.registers, *PPU_RDMA.registers])
