"""Turns the options `device`, `target`, `cores` and `dump` into an open device."""

import sys
import time
from collections.abc import Callable
from functools import cache

from pydelegate.driver.device import Device
from pydelegate.driver.discovery import NoNpuError
from pydelegate.driver.dump import DumpingDevice
from pydelegate.driver.system import Linux, System
from pydelegate.options import Options
from pydelegate.simulator.board import Board
from pydelegate.simulator.kernel.base import Environment
from pydelegate.streams.capture import CaptureFolder


def open_device(options: Options) -> Device:
    """Open a new file of the NPU or the simulator. On a board, each file keeps one of the three cores busy."""
    if options.device == "sim":
        return open_simulator(options)
    try:
        return open_system(options, Linux())
    except NoNpuError:
        if options.device == "npu":
            raise
    device = open_simulator(options)
    _announce_simulator()
    return device


def open_simulator(options: Options) -> Device:
    environment = Environment(options.engine_choice)
    device = open_system(options, Board(options.target, environment), lambda: environment.busy_seconds)
    device.in_process = True
    return device


def open_system(options: Options, system: System, clock: Callable[[], float] = time.perf_counter) -> Device:
    if options.dump:
        return DumpingDevice(CaptureFolder(options.dump, "partition"), system, clock, options.cores)
    return Device(system, clock, options.cores)


@cache  # once in a process
def _announce_simulator() -> None:
    print("pydelegate: this machine has no RK3588 NPU, so the simulator stands in for it", file=sys.stderr)
