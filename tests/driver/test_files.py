"""How a program for several cores runs on rocket, and that each of its files is guarded as a lone one is."""

import re
from contextlib import closing
from functools import cache

import numpy as np
import pytest

from pydelegate.compiler import host_cost
from pydelegate.driver import device as device_module
from pydelegate.driver.base import UnfinishedJobError, UnservedJobError
from pydelegate.driver.device import Device
from pydelegate.errors import DeviceError, InputError
from pydelegate.npu import abi
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.kernel.base import DrmFile
from pydelegate.simulator.playback import replay
from pydelegate.streams.capture import load_capture
from tests.support.boards import run
from tests.support.checked import board_with
from tests.support.cores import on, output_bytes
from tests.support.files import STAGED, staged_program


@cache
def expected(seed):
    with closing(Device(board_with("rocket"))) as device:
        return run(device.load(staged_program("auto")), staged_program("auto"), seed)


def check_a_run(loaded, seed=0):
    np.testing.assert_array_equal(run(loaded, staged_program(), seed), expected(seed))


def test_each_stage_keeps_three_cores_busy_and_everything_is_given_back():
    board, program = board_with("rocket"), staged_program()
    assert len(program.submits) > 2 and program.job_cores == (0, 1, 2) * len(program.submits)
    with closing(Device(board)) as device:
        loaded = device.load(program)
        for seed in range(2):
            check_a_run(loaded, seed)
        loaded.close()
        assert (len(board.opened), board.buffers) == (3, 0)
    assert board.environment.jobs_by_core == dict.fromkeys(range(3), 2 * len(program.submits))
    assert all(file.closed for file in board.opened) and board.log == []


def test_the_cost_model_counts_every_ioctl_and_every_byte_that_is_synced(monkeypatch):
    board, program, synced = board_with("rocket"), staged_program(), []
    loaded = Device(board).load(program)
    for file in board.opened:

        def watched(request, argument, file=file, ioctl=file.ioctl):
            synced.append(0 if request == abi.Rocket.SUBMIT else file.objects[argument.handle].size)
            ioctl(request, argument)

        file.ioctl = watched
    check_a_run(loaded)
    charged = host_cost.exchange_bytes(program)
    monkeypatch.setattr(host_cost, "_FOR_EACH_IOCTL", host_cost._FOR_EACH_IOCTL + 1)
    assert host_cost.exchange_bytes(program) - charged == pytest.approx(len(synced))
    assert charged > sum(synced) + len(synced) * (host_cost._FOR_EACH_IOCTL - 2 * abi.PAGE_BYTES)  # with the slack


@pytest.mark.parametrize("core", range(3))
def test_a_dead_core_hangs_once_in_a_run(core):
    board = board_with("rocket", dead_cores=(core,))
    loaded = Device(board).load(staged_program())
    with pytest.raises(UnfinishedJobError, match=f"did not finish job {core + 1} of .*core {core} is dead"):
        check_a_run(loaded)
    assert len(board.log) == 1
    board.faults.dead_cores = ()
    check_a_run(loaded, 1)


def test_a_job_that_waits_too_long_for_a_core_is_waited_for_before_the_next_run():
    board = board_with("rocket", stalls=1)
    loaded = Device(board).load(staged_program())
    with pytest.raises(UnservedJobError):
        check_a_run(loaded)
    check_a_run(loaded, 1)


def test_a_run_that_is_cut_short_at_any_call_leaves_the_next_one_right():
    board = board_with("rocket")
    loaded, before = Device(board).load(staged_program()), len(board.requests)
    check_a_run(loaded)
    for call in range(1, len(board.requests) - before, 7):
        at = len(board.requests) + call

        def interrupt(request, proceed, at=at):
            if len(board.requests) == at:
                raise KeyboardInterrupt
            proceed()

        board.intercept = interrupt
        with pytest.raises(KeyboardInterrupt):
            check_a_run(loaded, 1)
        check_a_run(loaded)
    assert board.log == []


@pytest.mark.parametrize("buffers", [3, 12, 20])
def test_a_load_that_fails_in_any_file_frees_all_their_buffers(buffers):
    board = board_with("rocket", allocations_left=buffers)
    with pytest.raises(DeviceError, match="cannot get .* bytes of NPU memory"):
        Device(board).load(staged_program())
    assert board.buffers == 0


def test_the_memory_check_counts_every_file(monkeypatch):
    board, program = board_with("rocket"), staged_program()
    Device(board).load(program)
    buffers = [buffer for file in board.opened for buffer in file.objects.values()]
    held = sum(buffer.size - 2 * abi.PAGE_BYTES for buffer in buffers)
    monkeypatch.setattr(device_module, "available_bytes", lambda: 2 * held)  # the simulator has each buffer twice
    Device(board).load(program.in_one_file)
    with pytest.raises(DeviceError, match="MB is free"):
        Device(board).load(program)


def test_each_file_gets_a_keeper(monkeypatch):
    board, kept = board_with("rocket"), []
    board.files[abi.COMPATIBLE_PATH] = b"radxa,rock-5b\0rockchip,rk3588\0"
    monkeypatch.setattr(DrmFile, "outlive_process", lambda file, seconds: kept.append(file))
    Device(board).load(staged_program())
    assert kept == board.opened and len(kept) == 3


def test_a_chip_with_two_cores_takes_two_files_and_refuses_three():
    board, program = board_with("rocket", two_cores=True), staged_program("0,1")
    with pytest.raises(InputError, match=re.escape("names 3 cores, and on this board rocket has 2")):
        Device(board, cores=(0, 1, 2))
    np.testing.assert_array_equal(run(Device(board, cores=(0, 1)).load(program), program), expected(0))


def test_a_dump_replays_in_one_memory(tmp_path):
    output_bytes(on("0,1,2", STAGED, target="rocket", dump=tmp_path)[0])
    (capture,) = map(load_capture, tmp_path.iterdir())
    results = replay(capture, EngineChoice("native"))
    assert capture.job_cores == staged_program().job_cores and results and all(result.passed for result in results)
