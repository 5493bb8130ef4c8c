"""Builds a virtual RK3588 board: its device tree, its sysfs entries, and the nodes of one kernel."""

import errno
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pydelegate.npu import abi
from pydelegate.npu.commands import KernelDriver
from pydelegate.simulator.clock import VirtualClock
from pydelegate.simulator.faults import Faults
from pydelegate.simulator.kernel.base import DrmFile, Environment, fail
from pydelegate.simulator.kernel.rknpu import CURRENT_RELEASE, RknpuBuild, RknpuFile, RknpuKernel
from pydelegate.simulator.kernel.rocket import RocketFile
from pydelegate.simulator.kernel.scheduler import CoreScheduler

# rocket has one for each core, and rknpu only the first.
_NPU_DEVICES = {"rk3588": ["fdab0000.npu", "fdac0000.npu", "fdad0000.npu"], "rk3576": ["27700000.npu", "27708000.npu"]}


def _uevent(driver: str, *names: str) -> bytes:
    lines = [f"DRIVER={driver}", *(f"OF_COMPATIBLE_{index}={name}" for index, name in enumerate(names))]
    return "\n".join([*lines, f"OF_COMPATIBLE_N={len(names)}", ""]).encode()


def _board_names(faults: Faults, clock: VirtualClock | None) -> list[str]:
    """Name the board after its faults and times, so that what the delegate learns of one does not hold for the next."""
    lasting = replace(faults, busy=False)  # other programs come and go
    parts = [] if lasting == Faults() else [f"with-faults-{zlib.crc32(repr(lasting).encode()):08x}"]
    if clock and clock.is_given:
        parts.append(f"with-times-{zlib.crc32(repr(clock.timing).encode()):08x}")
    return ["-".join([abi.VIRTUAL_BOARD, *parts]), abi.VIRTUAL_BOARD] if parts else [abi.VIRTUAL_BOARD]


class Board:
    def __init__(
        self,
        target: KernelDriver,
        environment: Environment,
        rknpu_release: abi.Release = CURRENT_RELEASE,
        clock: VirtualClock | None = None,
    ) -> None:
        """Without `clock`, nothing can time its jobs."""
        self.environment, self.clock = environment, clock
        self.on_change: Callable[[str, bytes], None] = lambda path, content: None  # of one of `files`
        names, chip = _board_names(environment.faults, clock), environment.chip
        self.files = {abi.COMPATIBLE_PATH: "\0".join([*names, chip.compatible, ""]).encode()}
        self.openers: dict[str, Callable[[], DrmFile]] = {}
        self._release = rknpu_release
        self._rknpu: RknpuKernel | None = None
        if target == KernelDriver.ROCKET:
            cores = environment.core_count
            npu, devices = _uevent("rocket", f"{chip.compatible}-rknn-core", *names), _NPU_DEVICES[chip.name][:cores]
            opener = partial(RocketFile, environment, CoreScheduler(cores))
            self._add_node("/dev/accel/accel0", opener, b"MODALIAS=platform:rknn\n")
        else:
            npu, devices = _uevent("RKNPU", f"{chip.compatible}-rknpu", *names), _NPU_DEVICES[chip.name][:1]
            # As on most vendor images, the display driver has taken the first numbers.
            display = partial(DrmFile, environment, "rockchip", (3, 0, 0))
            for first, second in (("renderD128", "renderD129"), ("card0", "card1")):
                self._add_node(f"/dev/dri/{first}", display, _uevent("rockchip-drm", "rockchip,display-subsystem"))
                self._add_node(f"/dev/dri/{second}", self.open_rknpu, npu)
        self.files |= {f"{abi.DRIVER_FOLDERS[target]}/{device}/uevent": npu for device in devices}
        if clock:
            self._show_clock(clock, target)
            environment.watch = clock.watching(environment.watch, partial(self._show_clock, clock, target))

    def _show_clock(self, clock: VirtualClock, target: KernelDriver) -> None:
        device = _NPU_DEVICES[self.environment.chip.name][0]
        for name, content in clock.files(device, has_devfreq=clock.is_given or target == KernelDriver.RKNPU).items():
            if self.files.get(path := f"{abi.DRIVER_FOLDERS[target]}/{device}/{name}") != content:
                self.files[path] = content
                self.on_change(path, content)

    def _add_node(self, path: str, opener: Callable[[], DrmFile], uevent: bytes) -> None:
        self.openers[path], self.files[abi.uevent_path(path)] = opener, uevent

    def open_rknpu(self, build: RknpuBuild = RknpuBuild.DRM) -> DrmFile:
        if self._rknpu is None or not self._rknpu.files:
            self._rknpu = RknpuKernel(self.environment, self._release)
        return RknpuFile(self.environment, self._rknpu, build)

    def nodes(self) -> list[str]:
        return list(self.openers)

    def read(self, path: str) -> bytes:
        return self.files[path] if path in self.files else fail(errno.ENOENT)

    def entries(self, folder: str) -> list[str]:
        inside = [path.removeprefix(f"{folder}/") for path in self.files if path.startswith(f"{folder}/")]
        return sorted({path.partition("/")[0] for path in inside}) or fail(errno.ENOENT)

    def open(self, path: str) -> DrmFile:
        return self.openers[path]() if path in self.openers else fail(errno.ENOENT)
