"""Boots the guest once, with the simulated NPU attached."""

import json
import os
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from interop.real_kernel.build import Guest
from interop.real_kernel.guest.controls import HOLD
from interop.real_kernel.iommu import GuestMemory
from interop.real_kernel.npu import WINDOW_ADDRESS, NpuRegisters, device_tree_changes
from interop.real_kernel.vfio import VfioDevice
from pydelegate.host.mapping import memory_file

_RAM_BYTES = 1 << 30
_MACHINE = "virt,highmem=off,gic-version=3,msi=off"
_PROCESSOR = ["-cpu", "cortex-a76", "-smp", "1", "-m", f"{_RAM_BYTES >> 20}", "-accel", "tcg"]
_NOTHING_ELSE = ["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]
# The guest's clock counts instructions, so it stands still while the simulator works, and no job times out for that.
_CLOCK = ["-icount", "shift=0,sleep=on"]
_KERNEL_OPTIONS = "console=ttyAMA0 panic=-1 oops=panic cryptomgr.notests mitigations=off"
_SLOT_1 = 0x3F00_8000  # its PCI configuration space
_START_SECONDS, _RUN_SECONDS = 60, 900


def boot(guest: Guest, driver: Path, folder: Path, scenario: str, kernel_options: str = "") -> None:
    """Run a scenario to its end. The guest shares `folder`, and the kernel's log is left there as `console`."""
    with ExitStack() as stack:
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pydelegate-")))
        ram = memory_file(b"guest-ram")
        stack.callback(os.close, ram)
        os.ftruncate(ram, _RAM_BYTES)
        listeners = {name: stack.enter_context(_listen(private / name)) for name in ("vfio", "qtest", "qmp")}
        command = _command(guest, driver, private, folder, ram)
        command += ["-append", f"{_KERNEL_OPTIONS} {kernel_options} -- {scenario}"]
        # QEMU takes no interrupt from a thread for which one of its register accesses is waiting.
        device_thread, interrupt_thread = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))
        stack.callback((folder / HOLD).unlink, missing_ok=True)
        log = stack.enter_context((folder / "qemu").open("w"))
        qemu = stack.enter_context(subprocess.Popen(command, env=guest.tools.environment(), pass_fds=[ram], stderr=log))
        stack.callback(qemu.kill)

        def interrupt(line: int) -> None:
            while (folder / HOLD).exists():
                time.sleep(0.005)
            monitor.pulse(line)

        registers = NpuRegisters(GuestMemory(ram), folder, lambda line: interrupt_thread.submit(interrupt, line))
        try:
            connection = stack.enter_context(listeners["vfio"].accept()[0])
        except TimeoutError:
            raise SystemExit(f"QEMU did not start: {(folder / 'qemu').read_text()}") from None
        serving = device_thread.submit(VfioDevice(registers).serve, connection)
        monitor = _Monitor(*(stack.enter_context(_lines(listeners[name])) for name in ("qtest", "qmp")))
        monitor.start_guest()
        serving.result(_RUN_SECONDS)


def _listen(path: Path) -> socket.socket:
    listener = socket.create_server(str(path), family=socket.AF_UNIX)
    listener.settimeout(_START_SECONDS)
    return listener


def _lines(listener: socket.socket) -> IO[str]:
    with listener.accept()[0] as connection:
        return connection.makefile("rw")


def _command(guest: Guest, driver: Path, private: Path, shared: Path, ram: int) -> list[str | Path]:
    qemu = guest.tools.path("qemu-system-aarch64")
    guest.tools.run(qemu, "-M", f"{_MACHINE},dumpdtb={private / 'virt.dtb'}", *_PROCESSOR, *_NOTHING_ELSE)
    source = guest.tools.run("dtc", "-I", "dtb", "-O", "dts", private / "virt.dtb") + device_tree_changes().encode()
    guest.tools.run("dtc", "-I", "dts", "-O", "dtb", "-o", private / "board.dtb", feed=source)
    device = {"driver": "vfio-user-pci", "addr": "1", "socket": {"type": "unix", "path": str(private / "vfio")}}
    device |= {"x-no-posted-writes": True, "x-msg-timeout": 300_000}
    command = [qemu, "-M", f"{_MACHINE},memory-backend=ram", *_PROCESSOR, *_NOTHING_ELSE, *_CLOCK, "-S"]
    command += ["-object", f"memory-backend-file,id=ram,size={_RAM_BYTES},share=on,mem-path=/proc/self/fd/{ram}"]
    command += ["-device", json.dumps(device), "-serial", f"file:{shared / 'console'}"]
    command += ["-qtest", f"unix:{private / 'qtest'}", "-qtest-log", "none", "-qmp", f"unix:{private / 'qmp'}"]
    for tag, path in (("root", guest.root), ("app", guest.app), ("shared", shared)):
        command += ["-fsdev", f"local,id={tag},security_model=none,path={str(path).replace(',', ',,')}"]
        command += ["-device", f"virtio-9p-device,fsdev={tag},mount_tag={tag}"]
    initramfs = guest.write_initramfs(driver, private)
    return [*command, "-kernel", guest.kernel, "-initrd", initramfs, "-dtb", private / "board.dtb"]


class _Monitor:
    """Reaches into the machine through QEMU's qtest and QMP sockets."""

    def __init__(self, qtest: IO[str], qmp: IO[str]) -> None:
        self._qtest, self._qmp = qtest, qmp
        self._execute("qmp_capabilities")
        children = self._execute("qom-list", path="/machine/unattached")
        name = next(child["name"] for child in children if "arm-gicv3" in child["type"])
        self._interrupt_controller = f"/machine/unattached/{name}"

    def start_guest(self) -> None:
        """Place the device's window and turn it on, as firmware would, and let the processor go."""
        self._test(f"writel {_SLOT_1 + 0x10:#x} {WINDOW_ADDRESS:#x}")
        self._test(f"writew {_SLOT_1 + 0x4:#x} 6")
        self._execute("cont")

    def pulse(self, line: int) -> None:
        for level in (1, 0):
            self._test(f"set_irq_in {self._interrupt_controller} unnamed-gpio-in {line} {level}")

    def _test(self, command: str) -> None:
        print(command, file=self._qtest, flush=True)
        if not (answer := self._qtest.readline()).startswith("OK"):
            raise RuntimeError(f"QEMU answered {command!r} with {answer!r}")

    def _execute(self, command: str, **arguments: str) -> Any:
        print(json.dumps({"execute": command, "arguments": arguments}), file=self._qmp, flush=True)
        return next(answer for answer in map(json.loads, self._qmp) if {"return", "error"} & answer.keys())["return"]
