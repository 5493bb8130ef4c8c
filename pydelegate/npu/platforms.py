"""What the chip and each kernel driver offer. docs/internals/cost.md gives the sources of the times."""

from dataclasses import dataclass

from pydelegate.npu.commands import Target


@dataclass(frozen=True)
class Platform:
    target: Target
    clock_mhz: float
    job_ms: float  # from submitting a job of one tiny task to waking
    task_ms: float  # to start a task
    chains_tasks: bool  # the NPU follows links from task to task; otherwise the kernel starts each
    runs_pools: bool  # the kernel hears that the pooling unit has finished (hazard 29)
    queues_jobs: bool  # one submit takes all of a run's jobs

    @property
    def submit_ms(self) -> float:
        """What a submit costs beyond the start of its tasks."""
        return self.job_ms - self.task_ms


PLATFORMS = {
    Target.ROCKET: Platform(
        Target.ROCKET, 200, job_ms=0.054, task_ms=0.05, chains_tasks=False, runs_pools=False, queues_jobs=True
    ),
    Target.RKNPU: Platform(
        Target.RKNPU, 1000, job_ms=0.054, task_ms=0.002, chains_tasks=True, runs_pools=True, queues_jobs=False
    ),
}
