"""Checks a finished program for races between cores, from its commands alone."""

import itertools

from pydelegate.compiler.emit.decoding import DecodedProgram
from pydelegate.compiler.refusals import NO_FAULT, PartitionError
from pydelegate.npu.access import find_conflict
from pydelegate.program import Program


def check_races(program: Program) -> None:
    """Raise PartitionError if one core writes a byte that another touches in the same submit."""
    decoded = DecodedProgram(program)
    for jobs in program.submits:
        if len(jobs) == 1:
            continue
        for (one, left), (other, right) in itertools.combinations([(job, decoded.tasks(job)) for job in jobs], 2):
            if found := find_conflict(left, right):
                race = f"task {found.left} of core {one.core} races with task {found.right} of core {other.core}"
                raise PartitionError(NO_FAULT.refusal(race))
