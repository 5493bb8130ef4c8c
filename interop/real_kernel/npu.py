"""Models the registers through which rocket drives the three cores, and describes them in a device tree."""

from collections.abc import Callable
from pathlib import Path

from interop.real_kernel.guest import controls
from interop.real_kernel.iommu import GuestMemory, IommuBank
from pydelegate.errors import StreamError
from pydelegate.npu.abi import Interrupt
from pydelegate.npu.commands import WORD_BYTES, write
from pydelegate.npu.decode import CoreState, decode_job
from pydelegate.npu.description import PoolTask
from pydelegate.npu.registers import CNA, CORE

WINDOW_ADDRESS = 0x1D00_0000
CORES, FIRST_INTERRUPT = 3, 110
_RESETS, _FIRST_CORE, _CORE_BYTES = 0, 0xAB_0000, 0x1_0000  # offsets in the window
_IOMMU_BANKS = (0x9000, 0xA000)  # only core 0 has the first

_VERSION, _START, _ADDRESS, _AMOUNT = 0x00, 0x08, 0x10, 0x14
_MASK, _CLEAR, _STATUS, _RAW_STATUS = 0x20, 0x24, 0x28, 0x2C
_POINTERS = {register.address: register for register in (CNA.S_POINTER, CORE.S_POINTER)}
_DPU_DONE, _PPU_DONE = Interrupt.DPU & 0x100, Interrupt.PPU & 0x400


class NpuCore:
    """A task runs when the driver first reads the status after its interrupt.

    That is as late as silicon could run it, and the guest's clock stands still during the read.
    """

    def __init__(self, index: int, memory: GuestMemory, shared: Path, interrupt: Callable[[int], None]) -> None:
        self._index, self._memory, self._shared, self._interrupt = index, memory, shared, interrupt
        self._banks = {offset: IommuBank() for offset in _IOMMU_BANKS}
        self.reset()

    def reset(self) -> None:
        self._state = CoreState()
        self._values = {_VERSION: int.from_bytes(b"FIRE", "big")}
        self._pending: Callable[[], None] | None = None

    def read(self, offset: int) -> int:
        if bank := self._banks.get(offset & ~0xFFF):
            return bank.read(offset & 0xFFF)
        if offset in (_STATUS, _RAW_STATUS) and self._pending:
            finish, self._pending = self._pending, None
            finish()
        if offset == _STATUS:
            return self._values.get(_RAW_STATUS, 0) & self._values.get(_MASK, 0)
        return self._values.get(offset, 0)

    def write(self, offset: int, value: int) -> None:
        if bank := self._banks.get(offset & ~0xFFF):
            bank.write(offset & 0xFFF, value)
            if not bank.directory:  # the job is over, and the next may be another process's
                self._state = CoreState()
        elif offset in _POINTERS:
            self._state.apply(write(_POINTERS[offset], value & 0xFFFF))  # the upper half names the core
        elif offset == _CLEAR:
            self._values[_RAW_STATUS] = self._values.get(_RAW_STATUS, 0) & ~value
        elif offset != _START:
            self._values[offset] = value
        elif value:
            self._start()

    def _start(self) -> None:
        controls.record(self._shared, "start", self._index)
        try:
            if controls.take_hang(self._shared, self._index):
                raise StreamError("injected")
            done = self._fetch_task()
        except StreamError as error:  # no interrupt comes, so the driver times out
            controls.record(self._shared, "hang", self._index, str(error))
            return
        if done & self._values.get(_MASK, 0):
            self._interrupt(FIRST_INTERRUPT + self._index)

    def _fetch_task(self) -> int:
        """Decode the task that the registers point to, and return the status bit that it will set."""
        space = self._memory.space(self._banks[_IOMMU_BANKS[-1]].directory)
        size = 2 * (self._values[_AMOUNT] + 1) * WORD_BYTES
        words = space.memory.view(self._values[_ADDRESS], size).view("<u8").tolist()
        (task,) = decode_job([words], self._state)
        done = _PPU_DONE if isinstance(task, PoolTask) else _DPU_DONE

        def finish() -> None:
            space.engine.prepare([task])()
            self._values[_RAW_STATUS] = done

        self._pending = finish
        return done


class NpuRegisters:
    """The whole window: a reset controller with two lines for each core, and the cores."""

    def __init__(self, memory: GuestMemory, shared: Path, interrupt: Callable[[int], None]) -> None:
        self._cores = [NpuCore(index, memory, shared, interrupt) for index in range(CORES)]
        self._resets = 0

    def read(self, offset: int) -> int:
        if offset == _RESETS:
            return self._resets
        index, offset = divmod(offset - _FIRST_CORE, _CORE_BYTES)
        return self._cores[index].read(offset)

    def write(self, offset: int, value: int) -> None:
        if offset == _RESETS:
            for index, core in enumerate(self._cores):
                if value & ~self._resets & 1 << 2 * index:
                    core.reset()
            self._resets = value
        else:
            index, offset = divmod(offset - _FIRST_CORE, _CORE_BYTES)
            self._cores[index].write(offset, value)


def device_tree_changes() -> str:
    """Return the source that turns QEMU's own tree into an RK3588 board's. Without PCI, Linux leaves the window be."""
    return f"""
/ {{
    compatible = "pydelegate,qemu", "rockchip,rk3588";
    /delete-node/ pcie@10000000;
    /delete-node/ flash@0;
    npu_clock: npu-clock {{
        compatible = "fixed-clock";
        clock-frequency = <200000000>;
        #clock-cells = <0>;
    }};
    npu_resets: reset@{WINDOW_ADDRESS + _RESETS:x} {{
        compatible = "snps,dw-high-reset";
        reg = <0 {WINDOW_ADDRESS + _RESETS} 0 4>;
        #reset-cells = <1>;
    }};
    {"".join(map(_core_nodes, range(CORES)))}
}};
"""


def _core_nodes(index: int) -> str:
    """The interrupt is an edge, where the chip's is a level: QEMU could not lower one while a write waits for us."""
    base = WINDOW_ADDRESS + _FIRST_CORE + index * _CORE_BYTES
    banks = [base + offset for offset in (_IOMMU_BANKS[1:] if index else _IOMMU_BANKS)]
    return f"""
    npu_iommu{index}: iommu@{banks[0]:x} {{
        compatible = "rockchip,rk3588-iommu", "rockchip,rk3568-iommu";
        reg = {", ".join(f"<0 {bank} 0 0x100>" for bank in banks)};
        interrupts = <0 {FIRST_INTERRUPT + index} 1>;
        clocks = <&npu_clock &npu_clock>;
        clock-names = "aclk", "iface";
        #iommu-cells = <0>;
    }};
    npu@{base:x} {{
        compatible = "rockchip,rk3588-rknn-core";
        reg = <0 {base} 0 0x1000>, <0 {base + 0x1000} 0 0x1000>, <0 {base + 0x3000} 0 0x1000>;
        reg-names = "pc", "cna", "core";
        interrupts = <0 {FIRST_INTERRUPT + index} 1>;
        clocks = <&npu_clock &npu_clock &npu_clock &npu_clock>;
        clock-names = "aclk", "hclk", "npu", "pclk";
        resets = <&npu_resets {2 * index} &npu_resets {2 * index + 1}>;
        reset-names = "srst_a", "srst_h";
        iommus = <&npu_iommu{index}>;
    }};"""
