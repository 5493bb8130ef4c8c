"""Finds the NPU's node, and says exactly what is wrong when there is none to use."""

import ctypes
from dataclasses import dataclass, replace

from pydelegate.driver.base import Driver, call
from pydelegate.driver.chip import linux_release, listed_driver, npu_names, read_compatible
from pydelegate.driver.rknpu import RknpuDriver, RknpuHeapDriver
from pydelegate.driver.rocket import RocketDriver
from pydelegate.driver.system import DeviceFile, System
from pydelegate.errors import DeviceError
from pydelegate.npu import abi
from pydelegate.npu.chip import CHIPS, Chip, chip_among
from pydelegate.npu.commands import KernelDriver

_TARGETS = {target.value: target for target in KernelDriver}
_NAME_BYTES = 64


class NoNpuError(DeviceError):
    """The machine has no Rockchip NPU at all, as opposed to one that cannot be used."""


@dataclass(frozen=True)
class DeviceNode:
    path: str
    driver: str  # empty where it cannot be told
    version: str = ""
    problem: str = ""  # why it cannot be used
    denied: bool = False


@dataclass(frozen=True)
class Npu:
    node: DeviceNode
    target: KernelDriver
    driver: Driver
    simulated: bool
    chip: Chip
    compatible: tuple[str, ...]  # the device tree's names for the NPU, or else for the board


def list_nodes(system: System) -> list[DeviceNode]:
    nodes = []
    for path in system.nodes():
        node, file = _probe(system, path)
        if file is not None:
            _put_back(node, file)
        nodes.append(node)
    return nodes


def find_npu(system: System) -> Npu:
    """Open the NPU. No ioctl but VERSION reaches a node until its driver and the chip are known."""
    compatible, passed_over = read_compatible(system), []
    for path in system.nodes():
        node, file = _probe(system, path)
        if file is None or node.driver not in _TARGETS:
            passed_over.append(node)
            if file is not None:
                file.close()
            continue
        try:
            target = _TARGETS[node.driver]
            names = npu_names(system, target, path)
            chip = _identify_chip(node, compatible, names)
            simulated = abi.VIRTUAL_BOARD in (compatible or names)
            driver = _driver(system, node, file, chip, simulated)
            node = replace(node, version=driver.version or node.version)
            return Npu(node, target, driver, simulated, chip, tuple(names or compatible))
        except BaseException:
            _put_back(node, file)
            raise
    raise _why_none(system, passed_over, compatible)


def _put_back(node: DeviceNode, file: DeviceFile) -> None:
    if node.driver == KernelDriver.ROCKET:
        file.retire()  # it may be one that ran jobs before
    else:
        file.close()


def _driver(system: System, node: DeviceNode, file: DeviceFile, chip: Chip, simulated: bool) -> Driver:
    if node.driver == KernelDriver.ROCKET:
        return RocketDriver(
            file, chip, guards_kills=not simulated and linux_release(system) < abi.ROCKET_SAFE_CLOSE_SINCE
        )
    return RknpuHeapDriver(file, chip) if node.path == abi.RKNPU_HEAP_NODE else RknpuDriver(file, chip)


def _probe(system: System, path: str) -> tuple[DeviceNode, DeviceFile | None]:
    try:
        file = system.open(path)
    except OSError as error:
        denied = isinstance(error, PermissionError)
        return DeviceNode(path, listed_driver(system, path), problem=str(error.strerror), denied=denied), None
    if path == abi.RKNPU_HEAP_NODE:  # not a DRM node, so it has no VERSION call
        return DeviceNode(path, KernelDriver.RKNPU.value), file
    name = ctypes.create_string_buffer(_NAME_BYTES)
    version = abi.Version(name_len=_NAME_BYTES - 1, name=ctypes.addressof(name))
    try:
        call(file, abi.Drm.VERSION, version)
    except DeviceError as error:
        file.close()
        return DeviceNode(path, listed_driver(system, path), problem=str(error)), None
    number = f"{version.version_major}.{version.version_minor}.{version.version_patchlevel}"
    return DeviceNode(path, name.value.decode(errors="replace"), number), file


def _identify_chip(node: DeviceNode, compatible: list[str], names: list[str]) -> Chip:
    """Tell the chip by its name. Either the board's names or the NPU's own will do, but neither may differ."""
    if not compatible and not names:
        raise DeviceError(
            f"{node.path} is a Rockchip NPU, but neither sysfs nor {abi.COMPATIBLE_PATH} says which chip it is; "
            "give a Docker container --security-opt systempaths=unconfined"
        )
    chips = []
    for found in filter(None, (compatible, names)):
        if (chip := chip_among(found)) is None:
            known = " and the ".join(map(str, CHIPS.values()))
            raise DeviceError(
                f"{node.path} is the NPU of a {found[-1]}, whose registers differ; only the {known} are supported"
            )
        chips.append(chip)
    if chips[0] is not chips[-1]:
        raise DeviceError(f"{node.path} is the NPU of an {chips[-1]}, but the board is named as an {chips[0]}")
    return chips[0]


def _why_none(system: System, nodes: list[DeviceNode], compatible: list[str]) -> DeviceError:
    bound = [target for target in KernelDriver if chip_among(npu_names(system, target))]
    chip = chip_among(npu_names(system, bound[0]) if bound else compatible)
    suspects = [node for node in nodes if node.driver in _TARGETS]
    suspects += [node for node in nodes if node.problem and not node.driver and (chip or "accel" in node.path)]
    if suspects and suspects[0].denied:
        return DeviceError(
            f"no permission to open {suspects[0].path}; join the group that owns it (usually: sudo usermod -aG render "
            "$USER) and log in again, or pass it to the container with --device"
        )
    if suspects:
        return DeviceError(f"cannot open {suspects[0].path}: {suspects[0].problem}")
    others = ", ".join(f"{node.path} belongs to {node.driver or 'an unknown driver'}" for node in nodes)
    found = (
        f"no node has the rocket or rknpu driver: {others}" if nodes else "there is no node in /dev/accel or /dev/dri"
    )
    if bound:
        folder = "/dev/accel" if bound[0] == KernelDriver.ROCKET else "/dev/dri"
        return DeviceError(
            f"the {bound[0]} driver has this {chip}'s NPU, but {found}; give a container --device {folder}"
        )
    if chip:
        return DeviceError(
            f"this {chip}'s NPU has no driver: {found}; it needs {chip.rocket_kernels} with the rocket module, which "
            "Debian's own kernels lack, or Rockchip's kernel. Many mainline device trees leave the NPU off, and then "
            "an overlay has to enable it"
        )
    return NoNpuError(f"no RK3588 NPU found: {found}")
