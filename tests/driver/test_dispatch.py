"""How jobs are handed to rknpu: the ping-pong flag, the core, and what follows a signal."""

import errno
import math
import signal
from contextlib import closing

import numpy as np
import pytest

from pydelegate.delegate.devices import open_system
from pydelegate.driver import rknpu
from pydelegate.driver.base import RefusedJobError, UnfinishedJobError
from pydelegate.driver.device import Device
from pydelegate.errors import DeviceError, InputError
from pydelegate.npu import abi
from pydelegate.npu.commands import KernelDriver
from pydelegate.options import resolve_options
from pydelegate.simulator.kernel.base import fail
from tests.support.boards import WatchedBoard, program_for, program_of_several_jobs, run, run_without_driver

PLAIN, PING_PONG = 0x1, 0x5
TABLES = ["logistic", "SiLU", "convolution with fused hard-swish"]


def submits(program, board=None, **how):
    """What the kernel is given in a run, which must be right."""
    board = board or WatchedBoard(KernelDriver.RKNPU)
    with closing(Device(board)) as device:
        np.testing.assert_array_equal(run(device.load(program, **how), program), run_without_driver(program))
    assert board.log == []
    return board.submits


@pytest.mark.parametrize("case", TABLES)
def test_a_job_with_a_table_goes_without_ping_pong_and_would_fail_with_it(case, monkeypatch):
    program = program_for(KernelDriver.RKNPU, case)
    assert [submit.flags for submit in submits(program)] == [PLAIN]
    monkeypatch.setattr(rknpu, "may_ping_pong", lambda job: True)
    with pytest.raises(UnfinishedJobError, match="lookup table in a job with the ping-pong flag"):
        submits(program)
    assert [submit.flags for submit in submits(program, plain=True)] == [PLAIN]


def test_each_job_gets_its_own_flag():
    program = program_of_several_jobs(KernelDriver.RKNPU)
    flags = [PLAIN if any(task.table for task in job.tasks) else PING_PONG for job in program.jobs]
    assert [submit.flags for submit in submits(program)] == flags and sorted(flags) == [PLAIN] + [PING_PONG] * 3
    assert [submit.flags for submit in submits(program, plain=True)] == [PLAIN] * 4


@pytest.mark.parametrize(("cores", "mask"), [("auto", 0), ("0", 1), ("1", 2), ("2", 4)])
@pytest.mark.parametrize("dump", [False, True])
def test_the_option_names_the_core(cores, mask, dump, tmp_path):
    board, program = WatchedBoard(KernelDriver.RKNPU), program_for(KernelDriver.RKNPU)
    device = open_system(resolve_options({"cores": cores} | ({"dump": tmp_path} if dump else {})), board)
    np.testing.assert_array_equal(run(device.load(program), program), run_without_driver(program))
    assert [submit.core_mask for submit in board.submits] == [mask]


def test_a_broken_core_is_named_and_the_others_work():
    program = program_for(KernelDriver.RKNPU)
    assert submits(program, WatchedBoard(KernelDriver.RKNPU, dead_cores=(1, 2)), cores=(0,))
    with pytest.raises(UnfinishedJobError, match="a job on core 1: it timed out"):
        submits(program, WatchedBoard(KernelDriver.RKNPU, dead_cores=(1, 2)), cores=(1,))


def test_a_chip_with_two_cores_is_suspected_when_core_2_is_refused():
    program = program_for(KernelDriver.RKNPU)
    assert submits(program, WatchedBoard(KernelDriver.RKNPU, two_cores=True), cores=(1,))
    with pytest.raises(RefusedJobError, match="on core 2.*the chip has only cores 0 and 1"):
        submits(program, WatchedBoard(KernelDriver.RKNPU, two_cores=True), cores=(2,))


def test_rocket_takes_no_core_and_its_file_is_given_back():
    board = WatchedBoard(KernelDriver.ROCKET)
    with pytest.raises(InputError, match="option cores needs the rknpu driver.*one interpreter for each core"):
        open_system(resolve_options({"cores": "0", "target": "rknpu"}), board)
    assert [file.closed for file in board.opened] == [True]


@pytest.mark.parametrize("interrupted", range(4))
def test_after_a_signal_the_run_starts_again_from_its_first_job(interrupted):
    """The interrupted job runs all the same, and may overwrite its own input."""
    board, program = WatchedBoard(KernelDriver.RKNPU, release=(0, 8, 2)), program_of_several_jobs(KernelDriver.RKNPU)

    def interrupt(request, proceed):
        board.faults.interruptions = request == abi.Rknpu.SUBMIT and len(board.submits) == interrupted + 1
        proceed()

    board.intercept = interrupt
    starts = [submit.task_start for submit in submits(program, board)]
    assert starts == starts[-4:][: interrupted + 1] + sorted(set(starts))


def test_an_older_driver_gets_no_signal_since_the_kernel_itself_would_repeat_the_job():
    board = WatchedBoard(KernelDriver.RKNPU, release=(0, 8, 2))

    def blocked():
        return signal.SIGALRM in signal.pthread_sigmask(signal.SIG_BLOCK, ())

    board.intercept = lambda request, proceed: (
        fail(errno.EINTR) if request == abi.Rknpu.SUBMIT and not blocked() else proceed()
    )
    assert len(submits(program_for(KernelDriver.RKNPU), board)) == 1
    assert not blocked()


def test_a_submit_that_is_always_interrupted_ends_in_an_error():
    board = WatchedBoard(KernelDriver.RKNPU, release=(0, 8, 2))

    def interrupt(request, proceed):
        board.faults.interruptions = math.inf if request == abi.Rknpu.SUBMIT else 0
        proceed()

    board.intercept = interrupt
    with pytest.raises(DeviceError, match="SUBMIT call was interrupted 50 times"):
        submits(program_for(KernelDriver.RKNPU, "ReLU"), board)
