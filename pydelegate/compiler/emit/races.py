"""Checks a finished program for races between cores, from its commands alone.

It decodes the commands as the simulator does, so it shares no assumption with the passes that made them.
"""

import itertools

from pydelegate.compiler.refusals import NO_FAULT, PartitionError
from pydelegate.npu.access import find_conflict
from pydelegate.npu.alignment import round_up
from pydelegate.npu.commands import WORD_BYTES
from pydelegate.npu.decode import CoreState, decode_task, load_job
from pydelegate.npu.description import Description
from pydelegate.program import Job, Program, Region

_REGION_ALIGNMENT = 4096


def check_races(program: Program) -> None:
    """Raise PartitionError if one core writes a byte that another touches in the same submit."""
    sizes = [round_up(program.sizes[region], _REGION_ALIGNMENT) for region in Region]
    addresses = dict(zip(Region, itertools.accumulate(sizes, initial=_REGION_ALIGNMENT), strict=False))
    commands = program.linked_commands(addresses)

    def decoded(job: Job) -> list[Description]:
        streams = [commands[task.offset // WORD_BYTES :][: task.words].tolist() for task in job.tasks]
        return [decode_task(registers) for registers in load_job(streams, CoreState(chip=program.chip))]

    for jobs in program.submits:
        if len(jobs) == 1:
            continue
        for (one, left), (other, right) in itertools.combinations([(job, decoded(job)) for job in jobs], 2):
            if found := find_conflict(left, right):
                race = f"task {found.left} of core {one.core} races with task {found.right} of core {other.core}"
                raise PartitionError(NO_FAULT.refusal(race))
