"""Turns the options `device`, `target`, `cores` and `dump` into an open device."""

import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

from pydelegate.delegate.notices import notify
from pydelegate.driver.device import Device
from pydelegate.driver.discovery import NoNpuError
from pydelegate.driver.dump import DumpingDevice
from pydelegate.driver.system import Linux, System
from pydelegate.errors import InputError
from pydelegate.npu.chip import Chip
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
    _announce_simulator(device.chip)
    return device


def open_simulator(options: Options) -> Device:
    environment = Environment(options.engine_choice, chip=options.chip)
    device = open_system(options, Board(options.target, environment), lambda: environment.busy_seconds)
    device.in_process = True
    return device


def open_system(options: Options, system: System, clock: Callable[[], float] = time.perf_counter) -> Device:
    if options.dump:
        return DumpingDevice(CaptureFolder(options.dump, "partition"), system, clock, options.cores)
    return Device(system, clock, options.cores)


def check_board_file(options: Options, device: Device) -> None:
    """Refuse a file from another chip or kernel than a real device's, and say so if a file has no times."""
    if options.board and options.times:
        if options.times.kernel != device.target and not device.in_process:
            raise InputError(
                f"option board is from a board with {options.times.kernel}, and this one has {device.target}; "
                "leave it out, or add device:sim to plan for that board"
            )
        if options.times.chip is not device.chip and not device.in_process:
            raise InputError(
                f"option board is from an {options.times.chip}, and this is an {device.chip}; "
                "leave it out, or add device:sim to plan for that board"
            )
        if not options.times.measurements:
            _announce_no_times(options.board)


@cache  # once in a process
def _announce_no_times(path: Path) -> None:
    notify(f"{path} holds no times from a board, so the published ones stand in for them")


@cache  # once in a process
def _announce_simulator(chip: Chip) -> None:
    print(f"pydelegate: this machine has no {chip} NPU, so the simulator stands in for it", file=sys.stderr)
