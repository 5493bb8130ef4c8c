"""Every line of the driver that leads to a cache sync is needed: without it, the session below goes wrong."""

import linecache
import sys
from pathlib import Path

import numpy as np

from pydelegate.driver.base import UnfinishedJobError
from pydelegate.driver.device import Device
from pydelegate.errors import DeviceError
from pydelegate.npu import abi
from pydelegate.npu.commands import KernelDriver
from tests.support.boards import WatchedBoard, both_targets, program_for, run, run_without_driver

SYNCS = (abi.Rocket.PREP_BO, abi.Rocket.FINI_BO, abi.Rknpu.MEM_SYNC)


def driver_lines():
    frame, lines = sys._getframe(), set()
    while frame := frame.f_back:
        path, number = frame.f_code.co_filename, frame.f_lineno
        # A call to allocate leads to a sync too, but cannot be removed.
        if "/pydelegate/driver/" in path and "allocate(" not in linecache.getline(path, number):
            lines.add((Path(path).name, number))
    return lines


def session(target, removed=None):
    """Whether a series of runs ends as it should, and the lines that led to syncs."""
    board, program, seen = WatchedBoard(target), program_for(target, "packed RGB input, odd width"), set()
    fates = iter(["runs", "abandoned", "runs", "abandoned", "dropped", "runs"])

    def intercept(request, proceed):
        lines = driver_lines() if request in SYNCS else set()
        seen.update(lines)
        fate = next(fates) if request.name == "SUBMIT" else "runs"
        if removed not in lines and fate != "dropped":
            proceed()
        if fate == "abandoned":
            raise KeyboardInterrupt

    def outcome(seed):
        try:
            return np.array_equal(run(loaded, program, seed), run_without_driver(program, seed))
        except (KeyboardInterrupt, DeviceError) as error:
            return type(error)

    board.intercept = intercept
    loaded = Device(board).load(program)
    expected = [True, KeyboardInterrupt, True, KeyboardInterrupt, UnfinishedJobError, True]
    return [outcome(seed) for seed in range(6)] == expected and not board.log, seen


@both_targets
def test_the_driver_keeps_the_caches_rules(target):
    assert session(target)[0]


def test_removing_any_one_sync_is_noticed():
    lines = set().union(*(session(target)[1] for target in KernelDriver))
    assert {name for name, _ in lines} == {"base.py", "device.py", "rocket.py", "rknpu.py"}
    assert [line for line in lines if all(session(target, line)[0] for target in KernelDriver)] == []
