"""A virtual board's clock. It moves only while jobs run, by the time that the board's Timing gives them.

So a program that measures a virtual board finds the times that the board was given, whatever the simulator's speed.
"""

import random
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from pydelegate.errors import StreamError
from pydelegate.npu import abi
from pydelegate.npu.latency import decoded_workload
from pydelegate.npu.timing import Timing, Workload
from pydelegate.simulator.faults import Faults, registers_of
from pydelegate.simulator.jobs import DecodedJob
from pydelegate.simulator.kernel.base import Streams, Watch
from pydelegate.simulator.machine import Machine

SLOW_TASK_FACTOR = 50
_NOISE = 0.2  # of a submit's time, either way
_SPIKE_CHANCE, _SPIKE_MS = 0.05, 3  # the waiting thread is not scheduled at once
_LONGEST_WAIT_MS = 10  # behind another program's job
_ASLEEP_MHZ, _WAKING_SECONDS = 200, 0.25  # of work, until a sleeping governor raises the clock


class VirtualClock:
    """`is_given` is false where the times are just the published ones, so that measuring them would tell nothing."""

    def __init__(self, timing: Timing, faults: Faults, is_given: bool = True, seed: int | None = None) -> None:
        self.timing, self.is_given, self.seconds = timing, is_given, 0.0
        self._faults, self._random, self._lock = faults, random.Random(seed), threading.Lock()
        self._workloads: weakref.WeakKeyDictionary[DecodedJob, list[Workload]] = weakref.WeakKeyDictionary()

    @property
    def clock_mhz(self) -> float:
        is_asleep = self._faults.sleeping_governor and self.seconds < _WAKING_SECONDS
        return min(self.timing.clock_mhz, _ASLEEP_MHZ) if is_asleep else self.timing.clock_mhz

    def files(self, device: str, has_devfreq: bool) -> dict[str, bytes]:
        """Return its files in the NPU's sysfs folder. None changes its length, so each can be overwritten in place."""
        files = {abi.VIRTUAL_SECONDS_FILE: f"{self.seconds:24.12f}"}
        if self.is_given:
            files[abi.VIRTUAL_CPU_SPEED_FILE] = str(self.timing.cpu_speed)
        if has_devfreq:
            now, highest = (f"{1e6 * mhz:<16.0f}" for mhz in (self.clock_mhz, self.timing.clock_mhz))
            governor = "simple_ondemand" if self._faults.sleeping_governor else "performance"
            for name, text in zip(abi.DEVFREQ_FILES, (now, highest, governor), strict=True):
                files[f"devfreq/{device}/{name}"] = text
        return {name: f"{text}\n".encode() for name, text in files.items()}

    def watching(self, inner: Watch, moved: Callable[[], None]) -> Watch:
        """Return a watch that does what `inner` does, then moves the clock on by the submit, and calls `moved`."""

        @contextmanager
        def watch(machine: Machine, jobs: Sequence[Streams], cores: Sequence[int]) -> Iterator[None]:
            with inner(machine, jobs, cores):
                yield
            with self._lock, suppress(StreamError):  # the kernel's model has reported it
                workloads = [self._workloads_of(machine, streams) for streams in jobs]
                ms = self.timing.at_clock(self.clock_mhz).estimate_jobs(workloads, cores).ms
                self.seconds += self._disturbed(ms) / 1000
                moved()

        return watch

    def _workloads_of(self, machine: Machine, streams: Streams) -> list[Workload]:
        job = machine.job(streams)
        if job not in self._workloads:
            workloads = list(map(decoded_workload, job.tasks, map(machine.words, streams)))
            for index, task in enumerate(registers_of(machine, job) if self._faults.slow_tasks else ()):
                if any(all(setting.is_in(task) for setting in settings) for settings in self._faults.slow_tasks):
                    cycles, traffic, uploads = workloads[index]
                    workloads[index] = Workload(SLOW_TASK_FACTOR * cycles, SLOW_TASK_FACTOR * traffic, uploads)
            self._workloads[job] = workloads
        return self._workloads[job]

    def _disturbed(self, ms: float) -> float:
        if self._faults.noisy:
            ms *= self._random.uniform(1 - _NOISE, 1 + _NOISE)
            ms += _SPIKE_MS if self._random.random() < _SPIKE_CHANCE else 0
        return ms + self._random.uniform(0, _LONGEST_WAIT_MS) if self._faults.busy else ms
