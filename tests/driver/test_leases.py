"""The guard that keeps one interpreter's hang from crashing rknpu for all."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from pydelegate.driver import leases
from pydelegate.driver.base import UnservedJobError
from pydelegate.driver.device import Device
from pydelegate.driver.leases import CoreLeases
from pydelegate.npu import abi
from pydelegate.npu.commands import KernelDriver
from tests.support.boards import WatchedBoard, program_for, program_of_several_jobs, run, run_without_driver
from tests.support.shared_hang import CRASH, emulate_a_hang, only_the_hung_run_was_lost


class Clock:
    """Stands for the time module. Sleeping only moves it on."""

    def __init__(self):
        self.seconds = 1000.0

    def monotonic_ns(self):
        return int(self.seconds * 1e9)

    def sleep(self, seconds):
        self.seconds += seconds

    def time_of(self, function, *arguments):
        started = self.seconds
        function(*arguments)
        return self.seconds - started


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(leases, "time", Clock())
    return leases.time


@pytest.fixture
def node(tmp_path):
    (tmp_path / "node").touch()
    return tmp_path / "node"


@pytest.fixture
def files(node):
    descriptors = [os.open(node, os.O_RDWR) for _ in range(4)]
    yield [CoreLeases(descriptor) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)


def test_each_file_gets_the_first_core_that_is_free(files, clock):
    assert [file.take(()) for file in files[:3]] == [0, 1, 2]
    files[1].release()
    assert (files[3].take(()), clock.seconds) == (1, 1000)


@pytest.mark.parametrize(("held", "wanted"), [((1,), (1,)), ((2,), (0, 1, 2)), ((0, 1, 2), ())])
def test_a_stopped_process_holds_its_cores_until_its_job_must_be_over_and_no_longer(files, clock, held, wanted):
    files[0].take(held)
    assert 3 * leases.TIMEOUT_MS / 1000 + 0.2 < clock.time_of(files[1].take, wanted) < 9


@pytest.mark.parametrize("core", range(3))
def test_nothing_is_submitted_in_the_last_half_second_before_a_timeout(files, clock, core):
    files[0].take((core,))
    started, last_start = clock.seconds, None
    while clock.time_of(files[1].take, ()) == 0:
        files[1].release()
        last_start = clock.seconds - started
        clock.sleep(0.033)
    assert 1.2 < last_start <= leases.TIMEOUT_MS / 1000 - 0.5


def test_a_lock_that_never_lapses_ends_in_an_error(files, clock, node):
    with node.open("w") as foreign:
        os.lockf(foreign.fileno(), os.F_LOCK, 0)
        with pytest.raises(UnservedJobError, match="busy for 60 s"):
            files[0].take(())


def test_a_killed_process_frees_its_cores_at_once(files, node, monkeypatch):
    script = "import os, sys; from pydelegate.driver.leases import CoreLeases; "
    script += "print(CoreLeases(os.open(sys.argv[1], os.O_RDWR)).take((0, 1)), flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script, node], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert files[0].take(()) == 2
        holder.kill()
    monkeypatch.setattr(leases.time, "sleep", lambda seconds: pytest.fail("it waited"))
    assert files[1].take(()) == 0


def masks_beside(board, held, program):
    """The masks of a right run, made while another file holds these cores."""
    with closing(Device(board)) as other, closing(Device(board)) as device:
        other.driver.leases.take(held)
        np.testing.assert_array_equal(run(device.load(program), program), run_without_driver(program))
    return [submit.core_mask for submit in board.submits]


@pytest.mark.parametrize(("held", "mask"), [((1,), 0), ((0,), 2), ((0, 1), 4)])
def test_a_job_names_its_core_unless_core_0_is_free(held, mask):
    assert masks_beside(WatchedBoard(KernelDriver.RKNPU), held, program_for(KernelDriver.RKNPU)) == [mask]


def test_on_a_chip_with_two_cores_a_third_interpreter_waits_for_one_of_them(clock):
    assert masks_beside(WatchedBoard(KernelDriver.RKNPU, two_cores=True), (0, 1), program_for(KernelDriver.RKNPU)) == [
        4,
        0,
    ]


def test_a_long_run_does_not_look_like_a_hang(clock):
    board, program = WatchedBoard(KernelDriver.RKNPU), program_of_several_jobs(KernelDriver.RKNPU)
    other, waits = Device(board).driver.leases, []

    def take_a_second(request, proceed):
        if request == abi.Rknpu.SUBMIT:
            clock.sleep(1)
            waits.append(clock.time_of(other.take, ()))
            other.release()
        proceed()

    board.intercept = take_a_second
    run(Device(board).load(program), program)
    assert waits == [0] * 4


def test_threads_never_share_a_core():
    board, program = WatchedBoard(KernelDriver.RKNPU), program_for(KernelDriver.RKNPU, "ReLU")
    both_have_submitted = threading.Barrier(2, timeout=30)

    def meet(request, proceed):
        if request == abi.Rknpu.SUBMIT:
            both_have_submitted.wait()
        proceed()

    programs = [Device(board).load(program) for _ in range(2)]
    board.intercept = meet
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, programs, [program] * 2))
    assert board.environment.jobs_by_core == {0: 1, 1: 1}


def test_one_hang_among_four_processes_crashes_the_kernel_only_without_the_guard():
    """`python -m tests.support.shared_hang 100` tries more seeds."""
    with ThreadPoolExecutor(3) as pool:
        *guarded, unguarded = pool.map(emulate_a_hang, (0, 1, 0), (True, True, False))
    assert CRASH in unguarded.stderr
    for done in guarded:
        assert CRASH not in done.stderr and only_the_hung_run_was_lost(done), done.stdout + done.stderr
