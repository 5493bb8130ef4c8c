"""What each core does in a program, from barrier to barrier."""

from collections import defaultdict
from dataclasses import dataclass

from pydelegate.npu.abi import RKNPU_CORES
from pydelegate.npu.cores import submits
from pydelegate.npu.timing import Estimate
from pydelegate.program import Program


@dataclass(frozen=True)
class CoreShare:
    core: int
    nodes: tuple[int, ...]  # that it computes, wholly or in part
    tasks: int
    estimated_ms: float  # with the barrier


@dataclass(frozen=True)
class StageReport:
    """One stage of a program: the jobs that one submit starts together."""

    shared_by: str | None  # "rows", "channels" or "branches"; None on one core
    estimated_ms: float
    cores: tuple[CoreShare, ...]


def stage_reports(program: Program, cost: Estimate) -> tuple[StageReport, ...]:
    stages = []
    for submit in submits(program.job_cores):
        cores = []
        for index in submit:
            job = program.jobs[index]
            nodes = sorted({node for task in job.tasks for node in task.nodes})
            cores.append(CoreShare(job.core, tuple(nodes), len(job.tasks), cost.jobs[index].ms))
        shared_by = program.jobs[submit.start].shared_by if len(cores) > 1 else None
        stages.append(StageReport(shared_by, max(share.estimated_ms for share in cores), tuple(cores)))
    return tuple(stages)


def node_times(program: Program, cost: Estimate) -> dict[int, float]:
    """Estimate each main node's time. Where cores share a node, the core that spends the longest on it counts."""
    times: dict[int, float] = defaultdict(float)
    for submit in submits(program.job_cores):
        by_core: dict[int, list[float]] = defaultdict(lambda: [0.0] * RKNPU_CORES)
        for index in submit:
            job = program.jobs[index]
            for task, task_cost in zip(job.tasks, cost.jobs[index].tasks, strict=True):
                if task.nodes:
                    by_core[task.nodes[0]][job.core] += task_cost.ms
        for node, own in by_core.items():
            times[node] += max(own)
    return times
