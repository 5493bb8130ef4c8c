"""The programs that are timed. Each repeats one layer, so that its time stands clear of a submit's."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pydelegate.graph import Graph
from pydelegate.linker import Linker
from pydelegate.program import Program, Region
from pydelegate.verify.cases.builder import GraphBuilder

_PIXEL = (1, 1, 1, 16)
_TWO_MEBIBYTES = (1, 128, 128, 128)


class TimedLayer(NamedTuple):
    graph: Callable[[], Graph]
    repeats: int


def _sum(shape: tuple[int, ...]) -> Graph:
    builder = GraphBuilder()
    return builder.graph(builder.node("ADD", [builder.value(shape), builder.value(shape)], builder.value(shape, 0.08)))


def _table() -> Graph:
    builder = GraphBuilder()
    return builder.graph(builder.node("TANH", [builder.value(_PIXEL, 0.02)], builder.value(_PIXEL, 1 / 128, 0)))


def _convolution() -> Graph:
    builder = GraphBuilder()
    return builder.graph(builder.convolve(builder.value((1, 28, 28, 128)), 128, 3))


TINY_SUM = TimedLayer(lambda: _sum(_PIXEL), 48)
TINY_TABLE = TimedLayer(_table, 16)
LARGE_SUM = TimedLayer(lambda: _sum(_TWO_MEBIBYTES), 2)
LARGE_CONVOLUTION = TimedLayer(_convolution, 6)


def repeated(program: Program, times: int) -> Program:
    """Return a program in which each job runs its tasks so many times, and then copies the token."""
    linker, jobs = Linker(program.target), []
    for job in program.jobs:
        tasks = job.tasks[:-1] * times + job.tasks[-1:]
        streams = linker.add_job([task.body for task in tasks])
        placed = (replace(task, offset=stream.address) for task, stream in zip(tasks, streams, strict=True))
        jobs.append(replace(job, tasks=tuple(placed)))
    commands, relocations = linker.finish()
    sizes = {**program.sizes, Region.COMMANDS: commands.nbytes}
    return replace(program, commands=commands, relocations=relocations, sizes=sizes, jobs=tuple(jobs))
