"""Jobs that start together on several cores, and how long they take. docs/internals/cost.md gives the fit.

A list of jobs says which start together by a core number for each. A job on core 0 opens a submit, and those after it
on cores 1 and 2 join it. The end of the submit is the only barrier.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydelegate.npu.latency import DRAM_BYTES_PER_MS, Estimate, JobEstimate
from pydelegate.npu.platforms import PLATFORMS, Platform

# Fitted to the three published times of Rockchip's programs on three cores. They only bound the rate from below, so
# this is about the lowest that fits.
SHARED_BYTES_PER_MS = 26e6
FURTHER_CORE_MS = 0.01  # what each core after the first adds to a submit


def submits(cores: Sequence[int]) -> list[range]:
    """The indices of the jobs in each submit, given each job's core."""
    starts = [index for index, core in enumerate(cores) if not core]
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, len(cores)])]


def barrier_ms(platform: Platform, cores: int) -> float:
    """What a submit for so many cores costs beyond its tasks."""
    return platform.submit_ms + (cores - 1) * FURTHER_CORE_MS


def bytes_per_ms(cores: int) -> float:
    """What each of so many cores gets from the memory, if they share it equally."""
    return min(DRAM_BYTES_PER_MS, SHARED_BYTES_PER_MS / cores)


def sharing_ms(alone_ms: float, traffic_bytes: float, cores: int) -> float:
    """A task's time while so many cores run."""
    return max(alone_ms, traffic_bytes / bytes_per_ms(cores))


@dataclass(frozen=True)
class SharedEstimate(Estimate):
    cores: tuple[int, ...]  # for each job

    @property
    def ms(self) -> float:
        return sum(max(self.jobs[index].ms for index in submit) for submit in submits(self.cores))


def on_cores(alone: Estimate, cores: Sequence[int]) -> Estimate:
    """From the estimate of the same jobs, each in a submit of its own."""
    if not any(cores):
        return alone
    jobs = []
    for submit in submits(cores):
        submit_ms = barrier_ms(PLATFORMS[alone.target], len(submit))
        for job in alone.jobs[submit.start : submit.stop]:
            tasks = tuple(replace(task, ms=sharing_ms(task.ms, task.traffic_bytes, len(submit))) for task in job.tasks)
            jobs.append(JobEstimate(tasks, submit_ms + sum(task.ms for task in tasks)))
    return SharedEstimate(alone.target, alone.clock_mhz, tuple(jobs), tuple(cores))
