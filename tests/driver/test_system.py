"""The calls that reach Linux itself: ioctl on every Python, and the keeper of a killed process's file."""

import ctypes
import errno
import os
import select
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from pydelegate.driver.device import Device
from pydelegate.driver.system import LinuxFile
from pydelegate.npu import abi
from pydelegate.npu.commands import KernelDriver
from tests.support.boards import WatchedBoard, program_of_several_jobs
from tests.support.shared import ROOT


class Count(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_int)]


def test_an_ioctl_gives_its_results_or_its_errno(tmp_path):
    (tmp_path / "file").write_bytes(bytes(5))
    file, count = LinuxFile(str(tmp_path / "file")), Count()
    file.ioctl(termios.FIONREAD, count)
    with pytest.raises(OSError) as raised:
        file.ioctl(abi.Drm.VERSION, abi.Version())
    file.close()
    assert (count.bytes, raised.value.errno) == (5, errno.ENOTTY)


FAILING_CALLS = """
from pydelegate.driver.device import Device
from pydelegate.driver.system import Linux, LinuxFile
from pydelegate.npu import abi
from tests.support.boards import program_for, run

file = LinuxFile("/dev/dri/card1")
for _ in range(4):
    try:
        print(file.ioctl(abi.Drm.VERSION, abi.Version()))
    except InterruptedError:
        print("interrupted")
file.close()
device = Device(Linux())
program = program_for(device.target)
run(device.load(program), program)
"""


def test_an_interrupted_ioctl_is_not_repeated_and_a_failed_one_keeps_its_results():
    command = [
        sys.executable,
        "-m",
        "pydelegate",
        "emulate",
        "--fault",
        "eintr",
        "--fault",
        "hang",
        "-o",
        "target:rknpu",
    ]
    command += ["--", sys.executable, "-c", FAILING_CALLS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["interrupted"] * 3 + ["None"], done.stderr
    assert "timed out after 1 of 2 tasks" in done.stderr


KEPT = """
import sys
from pydelegate.driver.system import LinuxFile
LinuxFile(sys.argv[1]).outlive_process(2)
print(flush=True)
input()
"""


def holders_of(path):
    found = []
    for link in Path("/proc").glob("[0-9]*/fd/1"):
        if os.path.realpath(link) == str(path):
            found.append(int(link.parts[2]))
    return found


def test_a_file_outlives_its_killed_process_for_as_long_as_was_asked(tmp_path):
    """A FIFO stands for the node, since its reader hears when the last writer has closed it."""
    os.mkfifo(node := tmp_path / "node")
    reader = os.open(node, os.O_RDONLY | os.O_NONBLOCK)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", KEPT, node], start_new_session=True, **pipes) as process:
        process.stdout.readline()
        (keeper,) = holders_of(node)
        os.kill(keeper, signal.SIGTERM)  # as a service manager does
        os.killpg(process.pid, signal.SIGKILL)
        closed_early = select.select([reader], [], [], 1.2)[0]
        assert process.stdout.read() == b""  # the keeper holds no pipe of the host's
    closed = select.select([reader], [], [], 30)[0]
    os.close(reader)
    assert (closed_early, closed) == ([], [reader])


@pytest.mark.parametrize(
    ("release", "seconds"),
    [("6.18.4-edge-rockchip64", [5, 2]), ("7.2.13", [5, 2]), (None, [5, 2]), ("7.3.0-rc1", []), ("7.10.1", [])],
)
def test_only_a_kernel_before_7_3_gets_a_keeper_and_more_jobs_keep_the_file_longer(release, seconds):
    board, asked = WatchedBoard(KernelDriver.ROCKET), []
    board.files[abi.COMPATIBLE_PATH] = b"radxa,rock-5b\0rockchip,rk3588\0"
    if release:
        board.files[abi.KERNEL_RELEASE_PATH] = f"{release}\n".encode()
    device = Device(board)
    device.driver.file.outlive_process = asked.append
    for _ in range(2):
        device.load(program_of_several_jobs(KernelDriver.ROCKET))
    device.close()
    assert asked == seconds
