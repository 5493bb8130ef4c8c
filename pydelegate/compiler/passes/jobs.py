"""Cuts the tasks into jobs that no kernel times out on."""

import itertools
from collections.abc import Sequence

from pydelegate.compiler.cost import share_of_job
from pydelegate.compiler.ir.layers import ScheduledTask
from pydelegate.compiler.target import Target


def cut_into_jobs(tasks: Sequence[ScheduledTask], target: Target) -> list[list[ScheduledTask]]:
    """Cut each core's tasks of a stage into jobs. A long stage thus becomes several, which are numbered afresh.

    The cores of each are numbered afresh too, since a kernel starts no group of cores that has a gap.
    """
    submits = []
    for _, stage in itertools.groupby(tasks, lambda task: task.slot.stage):
        by_core = [_cut(list(own), target) for _, own in itertools.groupby(stage, lambda task: task.slot.core)]
        submits += [[job for job in together if job] for together in itertools.zip_longest(*by_core)]
    jobs = []
    for number, together in enumerate(submits):
        for core, job in enumerate(together):
            slot = job[0].slot._replace(stage=number, core=core)
            jobs.append(job if job[0].slot == slot else [task._replace(slot=slot) for task in job])
    return jobs or [[]]


def _cut(tasks: Sequence[ScheduledTask], target: Target) -> list[list[ScheduledTask]]:
    jobs: list[list[ScheduledTask]] = [[]]
    most_tasks = (target.chip.max_job_tasks - 1) // 2  # each may need a table loaded first, and a receipt follows
    filled = 0.0
    for task in tasks:
        share = share_of_job(task.layer, target)
        if jobs[-1] and (filled + share > 1 or len(jobs[-1]) == most_tasks):
            jobs.append([])
            filled = 0.0
        jobs[-1].append(task)
        filled += share
    return jobs
