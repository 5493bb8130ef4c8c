"""Estimates how long register streams take on one core. Nothing here was measured by us on a board.

docs/internals/cost.md gives the published figures behind the constants, and the error against them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pydelegate.errors import InputError
from pydelegate.npu.commands import WORD_BYTES, Command, Target
from pydelegate.npu.decode import decode_task, load_job
from pydelegate.npu.description import TABLE_ENTRIES, Description
from pydelegate.npu.platforms import PLATFORMS
from pydelegate.npu.registers import DPU
from pydelegate.npu.workload import Workload, compute_cycles, traffic_bytes

BUS_BYTES_PER_CYCLE = 23.6
DRAM_BYTES_PER_MS = 10e6  # what one core gets, however fast its clock
TABLE_UPLOAD_MS = 0.046  # fitted to the board times of four YOLOs, which ask for 0.033 to 0.058


@dataclass(frozen=True)
class TaskEstimate:
    compute_cycles: int
    traffic_bytes: int
    cycles: int  # the larger of computing and moving data, which is how Rockchip's compiler counts
    ms: float  # with the cost of starting the task


@dataclass(frozen=True)
class JobEstimate:
    tasks: tuple[TaskEstimate, ...]
    ms: float  # with the cost of a submit, if it needs one of its own


@dataclass(frozen=True)
class Estimate:
    target: Target
    clock_mhz: float
    jobs: tuple[JobEstimate, ...]

    @property
    def tasks(self) -> list[TaskEstimate]:
        return [task for job in self.jobs for task in job.tasks]

    @property
    def cycles(self) -> int:
        return sum(task.cycles for task in self.tasks)

    @property
    def traffic_bytes(self) -> int:
        return sum(task.traffic_bytes for task in self.tasks)

    @property
    def ms(self) -> float:
        return sum(job.ms for job in self.jobs)


def estimate(jobs: Sequence[Sequence[Sequence[int]]], target: Target, clock_mhz: float | None = None) -> Estimate:
    """Estimate one run's jobs, each a list of its tasks' command words. An undecodable task is a StreamError."""
    workloads = (map(_workload, map(decode_task, load_job(job)), job) for job in jobs)
    return estimate_workloads(workloads, target, clock_mhz)


def estimate_workloads(jobs: Iterable[Iterable[Workload]], target: Target, clock_mhz: float | None = None) -> Estimate:
    clock_mhz = resolve_clock(target, clock_mhz)
    platform = PLATFORMS[target]
    estimates: list[JobEstimate] = []
    for job in jobs:
        tasks = tuple(_timed(workload, target, clock_mhz) for workload in job)
        submit_ms = 0 if estimates and platform.queues_jobs else platform.submit_ms
        estimates.append(JobEstimate(tasks, submit_ms + sum(task.ms for task in tasks)))
    return Estimate(target, clock_mhz, tuple(estimates))


def resolve_clock(target: Target, clock_mhz: float | None) -> float:
    if clock_mhz is None:
        return PLATFORMS[target].clock_mhz
    if not 1 <= clock_mhz < math.inf:
        raise InputError(f"the clock must be at least 1 MHz, not {clock_mhz:g}")
    return clock_mhz


def estimate_task(task: Description, words: Sequence[int], target: Target, clock_mhz: float) -> TaskEstimate:
    return _timed(_workload(task, words), target, clock_mhz)


def _workload(task: Description, words: Sequence[int]) -> Workload:
    return Workload(compute_cycles(task), traffic_bytes(task) + len(words) * WORD_BYTES, uploads_table(words))


def _timed(workload: Workload, target: Target, clock_mhz: float) -> TaskEstimate:
    compute, traffic, uploads = workload
    transfer = round(traffic / BUS_BYTES_PER_CYCLE)
    # Published times fit the sum of the two, not the larger: boards overlap them little.
    busy_ms = max((compute + transfer) / (clock_mhz * 1000), traffic / DRAM_BYTES_PER_MS)
    busy_ms += TABLE_UPLOAD_MS * uploads
    return TaskEstimate(compute, traffic, max(compute, transfer), busy_ms + PLATFORMS[target].task_ms)


def uploads_table(words: Sequence[int]) -> bool:
    if len(words) < TABLE_ENTRIES:
        return False
    return sum(Command.decode(word).address == DPU.LUT_ACCESS_DATA.address for word in words) >= TABLE_ENTRIES
