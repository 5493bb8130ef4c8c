import errno
from functools import partial

import pytest

from pydelegate.delegate import devices
from pydelegate.driver.discovery import NoNpuError, find_npu
from pydelegate.driver.system import Linux
from pydelegate.errors import DeviceError
from pydelegate.npu import abi
from pydelegate.npu.commands import KernelDriver
from pydelegate.options import Options
from pydelegate.simulator.kernel.base import DrmFile, fail
from pydelegate.simulator.kernel.rknpu import RknpuBuild
from tests.support.boards import WatchedBoard, both_targets, open_descriptors

ACCEL, RENDER = "/dev/accel/accel0", "/dev/dri/renderD128"
RK3588, RK3576 = b"radxa,rock-5b\0rockchip,rk3588\0", b"armsom,sige5\0rockchip,rk3576\0"
RK3568 = b"radxa,rock3a\0rockchip,rk3568\0"
ROCKET_CORE = "/sys/bus/platform/drivers/rocket/fdab0000.npu/uevent"
RKNPU_DEVICE, RENDER_DEVICE = (
    "/sys/bus/platform/drivers/RKNPU/fdab0000.npu/uevent",
    "/sys/class/drm/renderD128/device/uevent",
)


def machine(compatible, nodes, listed=None, sysfs=None):
    """Each node is a driver's name, or the errno of opening it. `listed` is the driver that sysfs gives for accel0."""
    board = WatchedBoard(KernelDriver.ROCKET)
    board.files = {abi.COMPATIBLE_PATH: compatible} if compatible else {}
    board.files |= {
        path: f"OF_NAME=npu\nOF_COMPATIBLE_0={name}\nOF_COMPATIBLE_N=1\n".encode()
        for path, name in (sysfs or {}).items()
    }
    if listed:
        board.files["/sys/class/accel/accel0/device/uevent"] = f"DRIVER={listed}\nPCI_CLASS=120000\n".encode()
    board.openers = {
        path: partial(fail, what) if isinstance(what, int) else partial(DrmFile, board.environment, what, (1, 0, 0))
        for path, what in nodes.items()
    }
    return board


# The machine; the message; and whether it has no NPU at all, so that `auto` may simulate.
MACHINES = {
    "no node": (machine, None, {}, "no RK3588 NPU found: there is no node", True),
    "another driver": (machine, None, {ACCEL: "intel_vpu"}, "accel0 belongs to intel_vpu", True),
    "a locked GPU": (machine, None, {RENDER: errno.EACCES}, "no node has the rocket or rknpu driver", True),
    "another maker's locked NPU": (partial(machine, listed="amdxdna"), None, {ACCEL: errno.EACCES}, "amdxdna", True),
    "no permission": (machine, RK3588, {ACCEL: errno.EACCES}, "no permission to open /dev/accel/accel0.*render", False),
    "no permission on a vendor image": (machine, RK3588, {RENDER: errno.EACCES}, "no permission", False),
    "no permission in a container": (machine, None, {ACCEL: errno.EPERM}, "no permission", False),
    "a node that fails": (machine, RK3588, {ACCEL: errno.ENODEV}, "cannot open /dev/accel/accel0: No such dev", False),
    "no driver loaded": (machine, RK3588, {RENDER: "panthor"}, "RK3588's NPU has no driver.*panthor.*6.18", False),
    "another chip": (machine, RK3568, {ACCEL: "rocket"}, "NPU of a rockchip,rk3568", False),
    "another chip on a vendor image": (machine, RK3568, {RENDER: "rknpu"}, "NPU of a rockchip,rk3568", False),
    "an RK3576 without a driver": (machine, RK3576, {}, "RK3576's NPU has no driver.*patched kernel", False),
    "two chips' names": (
        partial(machine, sysfs={ROCKET_CORE: "rockchip,rk3576-rknn-core"}), RK3588, {ACCEL: "rocket"},
        "NPU of an RK3576, but the board is named as an RK3588", False,
    ),
    "an NPU that is off": (machine, RK3588, {}, "Many mainline device trees leave the NPU off", False),
    "neither a device tree nor sysfs": (machine, None, {ACCEL: "rocket"}, "neither sysfs nor.*systempaths", False),
    "another chip in a container": (
        partial(machine, sysfs={ROCKET_CORE: "rockchip,rk3568-rknn-core"}), None, {ACCEL: "rocket"},
        "NPU of a rockchip,rk3568", False,
    ),
    "another chip in a container on a vendor image": (
        partial(machine, sysfs={RENDER_DEVICE: "rockchip,rk3568-rknpu"}), None, {RENDER: "rknpu"},
        "NPU of a rockchip,rk3568", False,
    ),
    "a container without the node": (
        partial(machine, sysfs={ROCKET_CORE: "rockchip,rk3588-rknn-core"}), None, {},
        "rocket driver has.*--device /dev/accel", False,
    ),
    "a container without the node on a vendor image": (
        partial(machine, sysfs={RKNPU_DEVICE: "rockchip,rk3588-rknpu"}), None, {},
        "rknpu driver has.*--device /dev/dri", False,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", MACHINES)
def test_each_problem_has_its_own_message(name, monkeypatch):
    make, compatible, nodes, message, absent = MACHINES[name]
    board = make(compatible, nodes)
    monkeypatch.setattr(devices, "Linux", lambda: board)
    with pytest.raises(DeviceError, match=message) as raised:
        devices.open_device(Options(device="npu"))
    assert isinstance(raised.value, NoNpuError) == absent
    assert "\n" not in str(raised.value)
    assert all(request == abi.Drm.VERSION for _, request in board.requests)
    assert all(file.closed for file in board.opened)
    if absent:
        assert devices.open_device(Options(engine="reference")).simulated
    else:
        with pytest.raises(DeviceError, match=message):
            devices.open_device(Options())


def test_the_simulator_is_announced_once_and_only_when_it_was_not_asked_for(monkeypatch, capsys):
    monkeypatch.setattr(devices, "Linux", lambda: machine(None, {}))
    devices._announce_simulator.cache_clear()
    devices.open_device(Options(device="sim", engine="reference"))
    assert capsys.readouterr() == ("", "")
    for _ in range(2):
        devices.open_device(Options(engine="reference"))
    assert capsys.readouterr().err.count("simulator") == 1


@pytest.mark.parametrize("chip", [RK3588, b"xunlong,orangepi-5\0rockchip,rk3588s\0"])
def test_a_real_device_decides_the_target(chip, monkeypatch):
    board = WatchedBoard(KernelDriver.RKNPU)
    board.files[abi.COMPATIBLE_PATH] = chip
    monkeypatch.setattr(devices, "Linux", lambda: board)
    device = devices.open_device(Options(target=KernelDriver.ROCKET))
    assert (device.target, device.simulated, device.node.version) == (KernelDriver.RKNPU, False, "0.9.8")


@pytest.mark.parametrize(
    ("target", "build", "path", "name"),
    [
        (KernelDriver.ROCKET, RknpuBuild.DRM, ROCKET_CORE, "rockchip,rk3588-rknn-core"),
        (KernelDriver.RKNPU, RknpuBuild.DRM, "/sys/class/drm/renderD129/device/uevent", "rockchip,rk3588-rknpu"),
        (KernelDriver.RKNPU, RknpuBuild.HEAP, RKNPU_DEVICE, "rockchip,rk3588-rknpu"),
    ],
)
def test_a_container_needs_no_device_tree(target, build, path, name):
    board = WatchedBoard(target, build=build)
    board.files = {path: f"DRIVER=x\nOF_COMPATIBLE_0={name}\nOF_COMPATIBLE_N=1\n".encode()}
    board.files[f"{abi.DRIVER_FOLDERS[target]}/bind"] = b""
    npu = find_npu(board)
    assert (npu.target, npu.simulated) == (target, False)


@both_targets
def test_the_virtual_board_owns_up_in_sysfs_too(target):
    board = WatchedBoard(target)
    del board.files[abi.COMPATIBLE_PATH]
    assert find_npu(board).simulated


@pytest.mark.parametrize("build", list(RknpuBuild))
def test_rknpu_before_0_8_is_refused_by_name(build):
    board = WatchedBoard(KernelDriver.RKNPU, (0, 7, 2), build)
    with pytest.raises(DeviceError, match=r"rknpu driver is release 0\.7\.2.*rknpu 0\.8\.0 or later") as raised:
        find_npu(board)
    assert not isinstance(raised.value, NoNpuError) and all(file.closed for file in board.opened)
    assert find_npu(WatchedBoard(KernelDriver.RKNPU, (0, 8, 0), build)).node.version == "0.8.0"


def test_the_display_driver_is_asked_only_its_name():
    board = WatchedBoard(KernelDriver.RKNPU)
    assert find_npu(board).node.path == "/dev/dri/renderD129"
    assert board.requests[:2] == [("rockchip", abi.Drm.VERSION), ("rknpu", abi.Drm.VERSION)]
    assert [file.closed for file in board.opened] == [True, False]


def test_a_retired_file_stays_open_and_is_used_again(tmp_path):
    (node := tmp_path / "node").touch()
    before = open_descriptors()
    for _ in range(5):
        for file in [Linux().open(str(node)) for _ in range(2)]:
            file.retire()
    assert open_descriptors() == before + 2
