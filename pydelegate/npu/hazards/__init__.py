"""Finds the register settings that are reported to hang or corrupt real silicon. `table.py` lists the reports."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pydelegate.npu.chip import RK3576, RK3588
from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.fields import Register
from pydelegate.npu.hazards import convolution, dpu, pooling, rk3576
from pydelegate.npu.hazards.table import Match, Standing

__all__ = ["Hazard", "Standing", "find_hazards"]

_CHECKS: list[tuple[Enable, Callable[[TaskRegisters], Iterator[Match]]]] = [
    (Enable(0), convolution.kernel_owned),
    (Enable.CNA, convolution.input_buffer),
    (Enable.CNA, convolution.large_kernels),
    (Enable.CNA, convolution.weight_buffer),
    (Enable.CNA, convolution.reuse),
    (Enable.CNA, convolution.spreading),
    (Enable.CNA, convolution.convolution_output),
    (Enable.CONVOLUTION, convolution.convolution_operands),
    (Enable.DPU, dpu.dpu),
    (Enable.DPU, dpu.table_spike),
    (Enable.DPU_ALONE, dpu.dpu_operands),
    (Enable.PPU, pooling.pool),
]
_CHECKS_BY_CHIP = {RK3588.name: _CHECKS, RK3576.name: rk3576.CHECKS}


@dataclass(frozen=True)
class Hazard:
    number: int
    register: Register
    value: int | None  # None for a register of a block that the task does not run
    effect: str

    def __str__(self) -> str:
        setting = self.register.name if self.value is None else f"{self.register} = {self.value:#x}"
        return f"{setting}: hazard {self.number}: {self.effect}"


def find_hazards(task: TaskRegisters, down_to: Standing = Standing.REFUSED) -> Iterator[Hazard]:
    """Yield the task's hazards, by default only those that the simulator refuses. Ours have none down to TOLERATED."""
    for blocks, check in _CHECKS_BY_CHIP[task.chip.name]:
        if task.has(blocks):
            for number, register, effect, standing in check(task):
                if standing >= down_to:
                    yield Hazard(number, register, task.values.get(register), effect)
