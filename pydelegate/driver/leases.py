"""Keeps the users of rknpu, in any thread or process, from crashing the kernel when one of them hangs.

After a timeout rknpu resets every core, and frees the jobs that have not started. It forgets to take a job for core 1
or core 2 off that core's queue, and a later submit follows the dangling entry. Two rules keep every job out of the
queues:

1. A job is submitted only to cores that its file has leased, so it starts at once.
2. Nothing is submitted while another lease is old enough that its job may soon time out.

A lease is an open file description lock on the device node, so whoever may use the NPU can take one, and the kernel
drops it when its process dies. Each core has a range of offsets that stand for the milliseconds of CLOCK_MONOTONIC,
and a lease locks those from now until its job must be over. So it shows its age, and it lapses by itself if its
process is stopped.
"""

import fcntl
import struct
import time

from pydelegate.driver.base import UnservedJobError
from pydelegate.errors import DeviceError
from pydelegate.npu.abi import RKNPU_CORES

TIMEOUT_MS = 2000  # for each submit
WHOLE_NPU = (0,)  # where only one job may run at a time, the lease of core 0 stands for all cores, on both kernels
_RENEWAL_MS = 250  # how long a lease, or a look at the others' leases, serves for further submits
_SUSPECT_MS = TIMEOUT_MS - 500 - _RENEWAL_MS  # so no submit starts in the last half second before a timeout
_LEASE_MS = 3 * TIMEOUT_MS + 1000  # the kernel waits for up to three timeouts, and then resets
_PATIENCE_MS = 60_000
_RETRY_SECONDS = 0.0002

_TIME_ZERO = [(core + 1) << 48 for core in range(RKNPU_CORES)]  # offsets
_GET_LOCK, _SET_LOCK = 36, 37  # F_OFD_GETLK and F_OFD_SETLK, which a Python built for an old glibc does not name
_FLOCK = struct.Struct("hh4xqq8x")  # type, whence, start, length
_UNLOCK_ALL = _FLOCK.pack(fcntl.F_UNLCK, 0, 0, 0)


def _now_ms() -> int:
    return time.monotonic_ns() // 1_000_000


class CoreLeases:
    """The leases of one open file, which has one submit under way at a time."""

    def __init__(self, descriptor: int) -> None:
        self.choices = list(range(RKNPU_CORES))  # for a job that names no core, in order of preference
        self._descriptor = descriptor
        self._safe_until = 0  # no other job can be near its timeout before this time

    @property
    def need_renewal(self) -> bool:
        return _now_ms() >= self._safe_until

    def take(self, cores: tuple[int, ...]) -> int:
        """Wait until it is safe to submit to all these cores, or to any one if none is given. Returns the first."""
        now, first = _now_ms(), (cores or self.choices)[0]
        if now < self._safe_until and len(cores) < 2 and self._lock(first, now):  # as for nearly every invoke
            return first
        return self._wait_and_take(cores)

    def release(self) -> None:
        fcntl.fcntl(self._descriptor, _SET_LOCK, _UNLOCK_ALL)

    def _wait_and_take(self, cores: tuple[int, ...]) -> int:
        now = started = _now_ms()
        while now - started < _PATIENCE_MS:
            core = self._lease(cores, now)
            if core is not None:
                if self._is_safe():
                    return core
                self.release()  # or this lease would grow old too, and others would wait for it in turn
            time.sleep(_RETRY_SECONDS + (now - started) / 200_000)  # a long wait is for a hang, and needs few looks
            now = _now_ms()
        raise UnservedJobError(f"other interpreters have kept the NPU's cores busy for {_PATIENCE_MS // 1000} s")

    def _lease(self, cores: tuple[int, ...], now: int) -> int | None:
        if cores:
            # Those that it gets are kept for the next try. Everyone takes them in order, so none waits in a circle.
            return cores[0] if all(self._lock(core, now) for core in cores) else None
        for core in self.choices:
            if self._lock(core, now):
                return core
        return None

    def _lock(self, core: int, now: int) -> bool:
        try:
            fcntl.fcntl(self._descriptor, _SET_LOCK, _FLOCK.pack(fcntl.F_WRLCK, 0, _TIME_ZERO[core] + now, _LEASE_MS))
        except BlockingIOError:
            return False
        except OSError as error:
            raise DeviceError(f"cannot lock the NPU's device node: {error.strerror}") from None
        return True

    def _is_safe(self) -> bool:
        """Whether no other file holds a lease so old that its job may have hung."""
        now = _now_ms()
        if now < self._safe_until:
            return True
        for zero in _TIME_ZERO:
            question = _FLOCK.pack(fcntl.F_WRLCK, 0, zero + now - _SUSPECT_MS, 1)
            answer = fcntl.fcntl(self._descriptor, _GET_LOCK, question)
            if _FLOCK.unpack(answer)[0] != fcntl.F_UNLCK:
                return False
        self._safe_until = now + _RENEWAL_MS
        return True
