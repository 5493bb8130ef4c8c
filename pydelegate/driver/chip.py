"""Tells which chip and kernel this is, and which driver a node has, without opening anything."""

import re
from contextlib import suppress

from pydelegate.driver.system import System
from pydelegate.npu import abi
from pydelegate.npu.commands import KernelDriver


def read_compatible(system: System) -> list[str]:
    """Read the device tree's names for the board and, last, its chip. There are none where a container hides it."""
    try:
        return system.read(abi.COMPATIBLE_PATH).decode(errors="replace").rstrip("\0").split("\0")
    except OSError:
        return []


def linux_release(system: System) -> tuple[int, ...]:
    """Read the kernel's major and minor version. An unknown one is empty, and so older than any other."""
    try:
        return tuple(map(int, re.findall(rb"\d+", system.read(abi.KERNEL_RELEASE_PATH))[:2]))
    except OSError:
        return ()


def npu_names(system: System, target: KernelDriver, node: str = "") -> list[str]:
    """Read the device tree's names for the NPU that this driver has taken from sysfs, which containers can see."""
    folder = abi.DRIVER_FOLDERS[target]
    paths = [abi.uevent_path(node)] if node else []  # rocket's node hangs off a stand-in device, which has no name
    with suppress(OSError):
        paths += [f"{folder}/{device}/uevent" for device in system.entries(folder)]
    entries = [entry for path in paths for entry in _read_uevent(system, path).items()]
    return list(dict.fromkeys(name for key, name in entries if key.rstrip("0123456789") == "OF_COMPATIBLE_"))


def rocket_cores(system: System) -> int:
    """Count the cores that rocket has taken, or assume three where sysfs does not say."""
    with suppress(OSError):
        if count := sum(name.endswith(".npu") for name in system.entries(abi.DRIVER_FOLDERS[KernelDriver.ROCKET])):
            return count
    return abi.RKNPU_CORES


def listed_driver(system: System, node: str) -> str:
    """Return the driver that sysfs gives for a node that will not open."""
    if node == abi.RKNPU_HEAP_NODE:
        return KernelDriver.RKNPU.value
    return _read_uevent(system, abi.uevent_path(node)).get("DRIVER", "").lower()


def _read_uevent(system: System, path: str) -> dict[str, str]:
    try:
        lines = system.read(path).decode(errors="replace").splitlines()
    except OSError:
        return {}
    return dict(line.partition("=")[::2] for line in lines)
