"""What a job meets on rknpu while another job hangs."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pydelegate.simulator.kernel.timeouts import HungCores
from tests.support.raw_ioctls import error_of


def errno_beside_a_hang(hung, cores, during_the_reset):
    """The errno of a job for these cores, or 0, and the state afterwards."""
    lock, has_begun = threading.RLock(), threading.Event()
    state = HungCores(lock, lambda line: None)
    wait = state._wait_for_reset

    def wait_for_the_other_job(seconds):
        """The hang goes on, at the chosen moment, once the other job has reached the kernel."""
        if seconds is not None and state._resetting == during_the_reset:
            has_begun.set()
            state._changed.wait_for(lambda: arrived, 30)
        return wait(seconds and 0)

    def hang():
        with lock:
            state.hang(hung, 2)

    state._wait_for_reset, arrived = wait_for_the_other_job, False
    with ThreadPoolExecutor(1) as pool:
        pool.submit(hang)
        has_begun.wait(30)
        with lock:
            arrived = True
            state._changed.notify_all()
            try:
                state.start(cores or [state.least_busy(3)])
            except OSError as error:
                return error.errno, state
    return 0, state


@pytest.mark.parametrize(
    ("hung", "cores", "during_the_reset", "error"),
    [
        ([0], [], False, 0),
        ([0], [2], False, 0),
        ([0], [0], False, errno.EINVAL),
        ([1], [0, 1, 2], False, errno.EINVAL),
        ([1], [1], False, errno.EFAULT),
        ([0], [0], True, errno.EINVAL),
        ([0], [0, 1], True, errno.EINVAL),
        ([0], [2], True, errno.EFAULT),
        ([0], [], True, errno.EFAULT),
    ],
)
def test_a_queued_job_is_lost_and_one_for_core_1_or_2_alone_crashes_the_kernel(hung, cores, during_the_reset, error):
    found, state = errno_beside_a_hang(hung, cores, during_the_reset)
    assert found == error
    if error == errno.EFAULT:
        assert error_of(state.start, [0]) == errno.EFAULT
    else:
        state.start([0, 1, 2])
