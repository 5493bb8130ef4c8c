"""Runs a command with the interposer preloaded."""

import os
import platform
import resource
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from pydelegate.errors import InputError
from pydelegate.simulator.board import Board
from pydelegate.simulator.emulate.server import Server

CROSS_COMPILER = "aarch64-linux-gnu-gcc"
_HERE = Path(__file__).parent
_LONGEST_TEMPORARY_PATH = 50  # a socket's whole path has 107 bytes at most


def emulate(
    command: Sequence[str], board: Board, arm64: bool = False, trace: Callable[[str], None] | None = None
) -> int:
    """Run a command on a virtual board, and return its exit status as a shell would. `arm64` also serves qemu-user."""
    usual = tempfile.gettempdir()
    # LD_PRELOAD and QEMU_SET_ENV cannot quote a separator.
    fits = len(os.fsencode(usual)) <= _LONGEST_TEMPORARY_PATH and not set(usual) & set(" :,")
    with tempfile.TemporaryDirectory(prefix="pydelegate-", dir=usual if fits else "/tmp") as folder:
        root = Path(folder)
        environment = _environment(root, arm64)
        with closing(Server(board, root, trace)) as server:
            status = _run(command, environment)
    if not server.opened:
        board.environment.log("the command never opened the NPU; a statically linked program cannot be reached")
    return status


def _environment(root: Path, arm64: bool) -> dict[str, str]:
    built = _HERE / "libinterposer.so"
    if not built.exists():
        raise InputError(f"{built} has not been built; run make, or install pydelegate with pip")
    library = root / built.name
    library.symlink_to(built)
    environment = dict(os.environ, PYDELEGATE_EMULATE_ROOT=str(root))
    environment["LD_PRELOAD"] = f"{environment.get('LD_PRELOAD', '')} {library}".strip()
    if arm64 and platform.machine() != "aarch64":
        guest = f"LD_PRELOAD={_cross_compile(root / 'libinterposer-arm64.so')}"
        environment["QEMU_SET_ENV"] = f"{environment.get('QEMU_SET_ENV', '')},{guest}".lstrip(",")
    return environment


def _cross_compile(library: Path) -> Path:
    if not shutil.which(CROSS_COMPILER):
        raise InputError(f"an arm64 program needs {CROSS_COMPILER}; install gcc-aarch64-linux-gnu")
    flags = ["-shared", "-fPIC", "-O2", "-Wall", "-Wextra"]
    command = [CROSS_COMPILER, *flags, "-o", str(library), str(_HERE / "interposer.c"), "-ldl"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), "it gave no reason")
        raise InputError(f"{CROSS_COMPILER} failed, perhaps for want of libc6-dev-arm64-cross: {cause}")
    return library


def _run(command: Sequence[str], environment: dict[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []  # signals that came while the command was starting

    def forward(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        elif number != signal.SIGINT or not os.isatty(0):  # a terminal sends Ctrl-C to the command by itself
            child.send_signal(number)

    # One that is ignored, as under nohup, stays ignored in the command too.
    heeded = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, forward) for number in heeded}
    try:
        child = _start(command, environment)
        for pending in early:
            child.send_signal(pending)
        status = child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _start(command: Sequence[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
    # Each buffer takes a descriptor here, and Mesa makes hundreds.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return child
