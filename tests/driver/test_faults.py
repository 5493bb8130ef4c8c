import errno
import math
import os
from contextlib import closing

import numpy as np
import pytest

from pydelegate.driver.device import Device
from pydelegate.errors import DeviceError
from pydelegate.npu import abi
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.registers import CNA
from pydelegate.program import Region
from tests.support.boards import (
    WatchedBoard,
    arrays_for,
    both_targets,
    program_for,
    run,
    run_without_driver,
    with_first_task_changed,
)
from tests.support.targets import retarget


@pytest.mark.parametrize(
    ("target", "fault", "message"),
    [
        (KernelDriver.ROCKET, "hangs", "did not finish job 1 of 1, though the kernel reported success.*hung"),
        (KernelDriver.RKNPU, "hangs", "timed out after 1 of 2 tasks.*hung"),
        (KernelDriver.ROCKET, "silences", "did not finish job 1 of 1"),
        (KernelDriver.RKNPU, "silences", "did not finish job 1 of 1"),
        (KernelDriver.ROCKET, "stalls", "still busy after 4.5 s"),
    ],
)
@pytest.mark.parametrize("good_runs", [0, 1])
def test_a_failed_job_is_an_error_and_the_next_run_works(target, fault, message, good_runs):
    """After a good run on the same input, the stale output is even right: only the receipt can tell."""
    board, program = WatchedBoard(target), program_for(target)
    with closing(Device(board)) as device, closing(device.load(program)) as loaded:
        for _ in range(good_runs):
            run(loaded, program)
        setattr(board.faults, fault, 1)
        outputs = arrays_for(program.outputs, 7)
        with pytest.raises(DeviceError, match=message):
            loaded.run(arrays_for(program.inputs, 0), outputs)
        np.testing.assert_array_equal(outputs[0], arrays_for(program.outputs, 7)[0])
        np.testing.assert_array_equal(run(loaded, program, 1), run_without_driver(program, 1))
        loaded.close()
        assert board.buffers == 0
    assert all(file.closed for file in board.opened)


@both_targets
def test_a_hang_in_the_first_of_several_jobs_is_noticed(target, monkeypatch):
    retarget(monkeypatch, longest_job_ms=1e-9)
    board, program = WatchedBoard(target, hangs=1), program_for.__wrapped__(target, "convolution split by rows")
    loaded = Device(board).load(program)
    assert len(program.jobs) > 1
    with pytest.raises(DeviceError, match="did not finish (job 1 of|a job)"):
        run(loaded, program)
    np.testing.assert_array_equal(run(loaded, program), run_without_driver(program))


def test_a_device_that_never_answers_can_still_be_closed():
    board, program = WatchedBoard(KernelDriver.ROCKET, stalls=math.inf), program_for(KernelDriver.ROCKET)
    loaded = Device(board).load(program)
    for _ in range(2):
        with pytest.raises(DeviceError, match="still busy"):
            run(loaded, program)
    loaded.close()
    assert board.buffers == 0


@both_targets
def test_the_simulators_reason_reaches_the_caller(target):
    program = with_first_task_changed(program_for(target), CNA.CBUF_CON0, fc_data_bank=1)
    with pytest.raises(DeviceError, match="task 0: CNA.CBUF_CON0 = 0x[0-9a-f]+: hazard 12"):
        run(Device(WatchedBoard(target)).load(program), program)


@both_targets
def test_running_out_of_memory_at_any_buffer_leaks_none(target):
    program, buffers = program_for(target), len(Region) + 1  # with rocket's for address 0, or rknpu's for the tasks
    for allowed in range(buffers):
        board = WatchedBoard(target, allocations_left=allowed)
        device = Device(board)
        with pytest.raises(DeviceError, match="Cannot allocate memory"):
            device.load(program)
        assert board.buffers == 0
        board.faults.allocations_left = buffers
        np.testing.assert_array_equal(run(device.load(program), program), run_without_driver(program))


@both_targets
def test_an_error_from_any_ioctl_of_a_load_leaks_nothing(target):
    board, program = WatchedBoard(target), program_for(target)
    device = Device(board)
    device.load(program).close()  # a file's first load makes a call more
    board.requests.clear()
    loaded, calls = device.load(program), len(board.requests)
    loaded.close()
    for position in range(1, calls + 1):
        board.requests.clear()

        def fail(request, proceed, position=position):
            if len(board.requests) == position:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            proceed()

        board.intercept = fail
        with pytest.raises(DeviceError, match="call failed: Input/output error"):
            device.load(program)
        assert board.buffers == 0


@both_targets
def test_every_interrupted_ioctl_is_tried_again(target):
    board, program = WatchedBoard(target), program_for(target)

    def interrupt_every_other(request, proceed):
        board.faults.interruptions = len(board.requests) % 2
        proceed()

    board.intercept = interrupt_every_other
    with closing(Device(board).load(program)) as loaded:
        np.testing.assert_array_equal(run(loaded, program), run_without_driver(program))
    assert board.buffers == 0


@both_targets
def test_endless_interruptions_end_in_an_error(target):
    board, program = WatchedBoard(target), program_for(target)
    loaded = Device(board).load(program)
    board.faults.interruptions = math.inf
    with pytest.raises(DeviceError, match="interrupted 20000 times"):
        run(loaded, program)
    board.faults.interruptions = 0
    np.testing.assert_array_equal(run(loaded, program), run_without_driver(program))


def test_a_reset_for_another_jobs_hang_is_explained():
    board, program = WatchedBoard(KernelDriver.RKNPU), program_for(KernelDriver.RKNPU)
    loaded = Device(board).load(program)

    def refuse(request, proceed):
        if request == abi.Rknpu.SUBMIT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        proceed()

    board.intercept = refuse
    with pytest.raises(DeviceError, match="another job's hang"):
        run(loaded, program)
