"""Refuses jobs that could race. The simulator runs one core after another, which would hide that."""

import itertools
from collections.abc import Mapping, Sequence

from pydelegate.errors import StreamError
from pydelegate.npu.access import ByteSet, bytes_written, find_conflict
from pydelegate.npu.commands import WORD_BYTES
from pydelegate.npu.description import Cube
from pydelegate.simulator.jobs import DecodedJob


def check_races(work: Mapping[int, Sequence[DecodedJob]]) -> None:
    """Refuse a race in `work`, which has each core's jobs of one submit.

    Jobs that passed together are not compared again.
    """
    for (one, jobs), (other, others) in itertools.combinations(work.items(), 2):
        if all(second in first.races_with_none for first in jobs for second in others):
            continue
        _check_data(one, jobs, other, others)
        _check_commands(one, jobs, other, others)
        _check_commands(other, others, one, jobs)
        for job in jobs:
            job.races_with_none.update(others)


def _check_data(one: int, jobs: Sequence[DecodedJob], other: int, others: Sequence[DecodedJob]) -> None:
    left, right = ([task for job in own for task in job.tasks] for own in (jobs, others))
    if found := find_conflict(left, right):
        first, second = ("writes" if writes else "reads" for writes in (found.left_writes, found.right_writes))
        raise _race(
            f"task {found.left} of core {one} {first}", found.address, f"task {found.right} of core {other} {second}"
        )


def _check_commands(one: int, jobs: Sequence[DecodedJob], other: int, others: Sequence[DecodedJob]) -> None:
    tasks = [task for job in jobs for task in job.tasks]
    commands = [Cube.of_bytes(stream.address, stream.words * WORD_BYTES) for job in others for stream in job.streams]
    fetched = ByteSet.of(commands)
    shared = (written.first_shared(fetched) for job in jobs for written in job.written.values())
    if (address := next((address for address in shared if address is not None), None)) is not None:
        byte = ByteSet.of([Cube.of_bytes(address, 1)])
        writer = next(index for index, task in enumerate(tasks) if bytes_written([task]).meets(byte))
        reader = next(index for index, cube in enumerate(commands) if cube.start <= address < cube.stop)
        raise _race(f"task {writer} of core {one} writes", address, f"task {reader} of core {other} has a command in")


def _race(first: str, address: int, second: str) -> StreamError:
    return StreamError(f"a race: {first} the byte at {address:#x}, which {second}, with no barrier between them")
