"""Reads the NPU's clock, governor and load where the kernel offers them, and chooses what to time jobs by."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from pydelegate.driver.device import Device
from pydelegate.npu import abi

Stopwatch = Callable[[], float]  # in seconds

# Usually for root alone. Rockchip's kernel also has a `load` in devfreq, which reads 100 whatever the NPU does.
_LOAD_PATHS = ("/sys/kernel/debug/rknpu/load", "/proc/rknpu/load")
_FIXED_GOVERNORS = ("userspace", "powersave")  # no work raises their clock


@dataclass(frozen=True)
class NpuStatus:
    clock_mhz: float | None = None
    highest_clock_mhz: float | None = None  # that the governor may choose
    governor: str | None = None
    load_percent: tuple[int, ...] = ()  # of each core, in the last second

    @property
    def could_be_quicker(self) -> bool:
        return bool(self.clock_mhz and self.highest_clock_mhz and self.clock_mhz < self.highest_clock_mhz)


def read_status(device: Device) -> NpuStatus:
    loads = (re.findall(r"(\d+)%", _read(device, path)) for path in _LOAD_PATHS)
    load = tuple(map(int, next(filter(None, loads), ())))
    for name, folder in _bound_devices(device).items():
        now, highest, governor = (_read(device, f"{folder}/devfreq/{name}/{file}") for file in abi.DEVFREQ_FILES)
        if now.isdecimal() and highest.isdecimal():
            highest = now if governor in _FIXED_GOVERNORS else highest
            return NpuStatus(int(now) / 1e6, int(highest) / 1e6, governor or None, load)
    return NpuStatus(load_percent=load)


def stopwatch(device: Device) -> Stopwatch | None:
    """Return what times this NPU's jobs. The simulator's own speed must never count, so it may have nothing."""
    if not device.simulated:
        return device.clock
    path = _virtual_file(device, abi.VIRTUAL_SECONDS_FILE)
    return (lambda: float(device.system.read(path))) if path else None


def given_cpu_speed(device: Device) -> float | None:
    """Return the CPU's speed on a virtual board that has been given times of its own, and None on any other board."""
    path = _virtual_file(device, abi.VIRTUAL_CPU_SPEED_FILE)
    return float(device.system.read(path)) if path else None


def _virtual_file(device: Device, name: str) -> str:
    paths = (f"{folder}/{name}" for folder in _bound_devices(device).values())
    return next((path for path in paths if _read(device, path)), "")


def _bound_devices(device: Device) -> dict[str, str]:
    """Return the sysfs folder of each device that the driver has taken, by its name."""
    folder = abi.DRIVER_FOLDERS[device.target]
    with suppress(OSError):
        return {name: f"{folder}/{name}" for name in device.system.entries(folder) if name.endswith(".npu")}
    return {}


def _read(device: Device, path: str) -> str:
    try:
        return device.system.read(path).decode(errors="replace").strip()
    except OSError:
        return ""
