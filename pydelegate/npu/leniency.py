"""Says what to assume where a stream relies on state that its job has not set.

Programs that pass on boards give their results under these values. Nobody can tell whether they are reset values,
leftovers, or fields that do not matter, so by default such a stream is refused.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from pydelegate.npu.fields import Fields, Register
from pydelegate.npu.registers import DPU

Tables = tuple[tuple[int, ...] | None, ...]  # the two lookup tables, where each is known whole

_NOT_ZERO = {
    DPU.BS_CFG: DPU.BS_CFG.pack(bs_bypass=1, bs_alu_bypass=1, bs_mul_bypass=1, bs_relu_bypass=1),
    DPU.BN_CFG: DPU.BN_CFG.pack(bn_bypass=1, bn_alu_bypass=1, bn_mul_bypass=1, bn_relu_bypass=1),
    DPU.BS_OW_CFG: DPU.BS_OW_CFG.pack(od_bypass=1),
    DPU.EW_CVT_SCALE_VALUE: DPU.EW_CVT_SCALE_VALUE.pack(ew_op_cvt_scale=1),
    DPU.OUT_CVT_SCALE: DPU.OUT_CVT_SCALE.pack(out_cvt_scale=1),
}


@dataclass
class Leniency:
    """Warns once of each thing that it assumes."""

    warn: Callable[[str], None]
    tables: Tables = (None, None)  # as the last jobs left them
    loans: int = 0  # how often a task has been given those
    _warned: set[str] = field(default_factory=set)

    def assume(self, register: Register, read: Callable[[Register], Fields]) -> int:
        """Return the likely value of a register that is not set. `read` gives the task's other registers."""
        if register is DPU.WDMA_SIZE_0:
            value = register.pack(channel_wdma=read(DPU.DATA_CUBE_CHANNEL).channel)
        elif register is DPU.WDMA_SIZE_1:
            value = register.pack(
                height_wdma=read(DPU.DATA_CUBE_HEIGHT).height, width_wdma=read(DPU.DATA_CUBE_WIDTH).width
            )
        else:
            value = _NOT_ZERO.get(register, 0)
        taken = "the size of the DPU's cube" if register in (DPU.WDMA_SIZE_0, DPU.WDMA_SIZE_1) else f"{value:#x}"
        self._warn_once(f"{register} is never set, and is taken to hold {taken}")
        return value

    def lend_tables(self, loaded: Tables) -> Tables:
        """Fill in the tables that this job has not loaded with an earlier job's, which an idle board keeps."""
        tables = self.tables_after(loaded)
        if tables != loaded:
            self.loans += 1
            self._warn_once("a job uses a lookup table that an earlier job loaded, and another program could replace")
        return tables

    def tables_after(self, loaded: Tables) -> Tables:
        return tuple(new or old for new, old in zip(loaded, self.tables, strict=True))

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self.warn(warning)
