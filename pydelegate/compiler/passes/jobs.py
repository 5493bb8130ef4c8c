"""Cuts the tasks into jobs that no kernel times out on."""

import itertools
from collections.abc import Sequence

from pydelegate.compiler.cost import slowest_task_us
from pydelegate.compiler.ir.layers import ScheduledTask
from pydelegate.compiler.target import Target


def cut_into_jobs(tasks: Sequence[ScheduledTask], target: Target) -> list[list[ScheduledTask]]:
    """In the result, a slot is a submit and a job's place in it. A kernel starts no group of cores that has a gap."""
    jobs: list[list[ScheduledTask]] = []
    submits = (
        together
        for stage in _by_slots(tasks)
        for together in itertools.zip_longest(*(_cut(own, target) for own in stage))
    )
    for number, together in enumerate(submits):
        for core, job in enumerate(filter(None, together)):
            slot = job[0].slot._replace(stage=number, core=core)
            jobs.append(job if job[0].slot == slot else [task._replace(slot=slot) for task in job])
    return jobs or [[]]


def _by_slots(tasks: Sequence[ScheduledTask]) -> list[list[list[ScheduledTask]]]:
    """For each stage, the tasks of each core that has any."""
    stages = itertools.groupby(tasks, lambda task: task.slot.stage)
    return [[list(own) for _, own in itertools.groupby(stage, lambda task: task.slot.core)] for _, stage in stages]


def _cut(tasks: Sequence[ScheduledTask], target: Target) -> list[list[ScheduledTask]]:
    jobs: list[list[ScheduledTask]] = [[]]
    most_tasks = (target.chip.max_job_tasks - 1) // 2  # each may need a table loaded first, and a receipt follows
    elapsed = 0.0
    for task in tasks:
        time = slowest_task_us(task.layer)
        if jobs[-1] and (elapsed + time > 1000 * target.timing.longest_job_ms or len(jobs[-1]) == most_tasks):
            jobs.append([])
            elapsed = 0.0
        jobs[-1].append(task)
        elapsed += time
    return jobs
