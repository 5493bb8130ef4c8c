"""Models what rknpu does between a job's hang and the reset that ends it, including the bug that can crash it."""

import errno
import threading
from collections.abc import Callable, Collection

from pydelegate.simulator.kernel.base import fail

_ABORT_SECONDS = 0.1  # from a job's timeout to the start of the reset
_RESET_SECONDS = 0.1


class HungCores:
    """Tracks the cores that hung jobs occupy. A sound job takes no time here, so only a hang makes another job wait.

    Every method is called with the kernel's lock held, and releases it while it waits.
    """

    def __init__(self, lock: "threading.RLock", log: Callable[[str], None]) -> None:
        self._changed, self._log = threading.Condition(lock), log
        self._hung: set[int] = set()
        self._resetting = False
        self._resets = 0
        self._dangling: int | None = None  # a core whose queue holds a freed job

    def least_busy(self, cores: int) -> int:
        """Choose the core for a job that names none: the first that is idle, or else the last."""
        return next((core for core in range(cores) if core not in self._hung), cores - 1)

    def start(self, cores: Collection[int]) -> None:
        """Return if a job can start on these cores. Otherwise it is queued, and the next reset ends it with EINVAL."""
        self._check_queues()
        if not self._resetting and self._hung.isdisjoint(cores):
            return
        if not self._resetting:
            self._wait_for_reset(None)
        # The kernel frees the job, and takes it off the queues of as many cores as it uses, counted from core 0.
        if max(cores) >= len(cores):
            self._dangling = max(cores)
            self._check_queues()
        fail(errno.EINVAL)

    def hang(self, cores: Collection[int], timeout_seconds: float) -> None:
        """Occupy the cores until the timeout, and then reset the NPU. Another job's reset ends this one with EINVAL."""
        self._hung.update(cores)
        if self._wait_for_reset(timeout_seconds + _ABORT_SECONDS):
            fail(errno.EINVAL)
        if self._resetting:
            return
        self._resetting = True
        self._wait_for_reset(_RESET_SECONDS)
        self._resetting = False
        self._resets += 1
        self._hung.clear()
        self._changed.notify_all()

    def _wait_for_reset(self, seconds: float | None) -> bool:
        before = self._resets
        return self._changed.wait_for(lambda: self._resets != before, seconds)

    def _check_queues(self) -> None:
        if self._dangling is not None:
            self._log(
                f"a job that waited for core {self._dangling} during a reset was freed but left in that core's queue, "
                "which would crash a real kernel"
            )
            fail(errno.EFAULT)
