"""What a cycle, a byte, a task and a submit cost, as data, and the time of tasks and jobs that follows from it.

The constants are for a board that is not at hand, and none was measured by us. docs/internals/cost.md gives the
published figures behind them. `measurements.py` replaces them with a board's own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pydelegate.npu.alignment import Amount, larger
from pydelegate.npu.chip import RK3576, RK3588, Chip
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.cores import submits


class Workload(NamedTuple):
    """What one task asks of the NPU, whatever its speed."""

    compute_cycles: Amount = 0
    traffic_bytes: Amount = 0  # with the commands
    uploads_table: bool = False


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
    jobs: tuple[JobEstimate, ...]
    ms: float  # of the jobs that start together, only the slowest counts

    @property
    def tasks(self) -> list[TaskEstimate]:
        return [task for job in self.jobs for task in job.tasks]

    @property
    def cycles(self) -> int:
        return sum(task.cycles for task in self.tasks)

    @property
    def traffic_bytes(self) -> int:
        return sum(task.traffic_bytes for task in self.tasks)


@dataclass(frozen=True)
class Timing:
    """The speed of one board: its NPU, its memory, its kernel driver and its CPU."""

    clock_mhz: float
    task_ms: float  # to start a task
    queues_jobs: bool  # one submit takes all of a run's jobs
    job_ms: float = 0.054  # from submitting a job of one tiny task to waking
    further_core_ms: float = 0.01  # what each core after the first adds to a submit
    table_upload_ms: float = 0.046  # fitted to the board times of four YOLOs, which ask for 0.033 to 0.058
    bus_bytes_per_cycle: float = 23.6
    dram_bytes_per_ms: float = 10e6  # what one core gets, however fast its clock
    # What all cores get together. The three published times of Rockchip's programs on three cores only bound it from
    # below, so this is about the lowest that fits.
    shared_bytes_per_ms: float = 26e6
    longest_job_ms: float = 200  # that a job may take on the slowest board; rocket gives up after 500 ms
    cpu_speed: float = 1.0  # of one core, as a multiple of the Cortex-A76 that `compiler/plan/processor.py` models
    cpu_has_dot_products: bool = True  # without them, int8 layers are as slow as uint8 ones
    is_measured: bool = False  # the NPU's times come from a board, and not from published figures

    @property
    def submit_ms(self) -> float:
        """What a submit costs beyond the start of its tasks."""
        return self.job_ms - self.task_ms

    def at_clock(self, clock_mhz: float | None) -> "Timing":
        """Return the same board with another clock. None keeps its own."""
        return self if clock_mhz is None else replace(self, clock_mhz=clock_mhz)

    def barrier_ms(self, cores: int) -> float:
        """Return what a submit for so many cores costs beyond its tasks."""
        return self.submit_ms + (cores - 1) * self.further_core_ms

    def time_ms(self, workload: Workload, cores: Amount = 1) -> Amount:
        """Return the time of one task, with its start, while so many cores are running."""
        compute, traffic, uploads = workload
        # Published times fit the sum of computing and moving data, not the larger: boards overlap them little.
        clocked_ms = (compute + traffic / self.bus_bytes_per_cycle) / (self.clock_mhz * 1000)
        alone_ms = larger(clocked_ms, traffic / self.dram_bytes_per_ms) + (
            self.table_upload_ms * uploads + self.task_ms
        )
        return larger(alone_ms, traffic * cores / self.shared_bytes_per_ms)

    def estimate_task(self, workload: Workload, cores: int = 1) -> TaskEstimate:
        compute, traffic, _ = workload
        cycles = max(compute, round(traffic / self.bus_bytes_per_cycle))
        return TaskEstimate(compute, traffic, cycles, self.time_ms(workload, cores))

    def estimate_jobs(self, jobs: Iterable[Iterable[Workload]], cores: Sequence[int] = ()) -> Estimate:
        """Estimate one run. `cores` has each job's core; without it, the jobs run one after another."""
        jobs, estimates, total_ms = list(jobs), list[JobEstimate](), 0.0
        for submit in submits(cores or [0] * len(jobs)):
            is_queued = self.queues_jobs and estimates and not any(cores)
            submit_ms = 0 if is_queued else self.barrier_ms(len(submit))
            for index in submit:
                tasks = tuple(self.estimate_task(workload, len(submit)) for workload in jobs[index])
                estimates.append(JobEstimate(tasks, submit_ms + sum(task.ms for task in tasks)))
            total_ms += max(estimates[index].ms for index in submit)
        return Estimate(tuple(estimates), total_ms)


_STOCK = {
    KernelDriver.ROCKET: Timing(clock_mhz=200, task_ms=0.05, queues_jobs=True),
    KernelDriver.RKNPU: Timing(clock_mhz=1000, task_ms=0.002, queues_jobs=False),
}
_RK3576 = replace(_STOCK[KernelDriver.RKNPU], table_upload_ms=0.001, cpu_speed=0.75, cpu_has_dot_products=False)
_STOCK_BY_CHIP = {
    RK3588.name: _STOCK,
    RK3576.name: {KernelDriver.ROCKET: replace(_RK3576, clock_mhz=594, task_ms=0.017), KernelDriver.RKNPU: _RK3576},
}
# Rocket's clock, with memory and task starts at the bad end of the published figures.
SLOWEST = replace(_STOCK[KernelDriver.ROCKET], bus_bytes_per_cycle=7.5)


def stock_timing(kernel: KernelDriver, chip: Chip = RK3588) -> Timing:
    """Return the published times of a chip under this kernel driver."""
    return _STOCK_BY_CHIP[chip.name][kernel]
