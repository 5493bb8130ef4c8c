"""Lays a program's commands out again, so that each layer is a job of its own."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.alignment import round_up
from pydelegate.npu.commands import TASK_ALIGNMENT, TRAILER_WORDS, WORD_BYTES, Command, Stream, trailer
from pydelegate.npu.registers import BY_ADDRESS, PC
from pydelegate.program import Job, Program, Region, Task

_REGIONS = list(Region)
_NO_REGION = -1
# Wider fields hold sizes, scales and addresses, and so do those with these names. They choose no mode.
_WIDEST_MODE = 63
_PLAIN_NUMBERS = ("shift", "bank", "truncate")
_SIZES, _SIZE_MARK = ("width", "height", "channel", "kernels"), "size "


@dataclass(frozen=True, eq=False)
class LayerJob:
    number: int
    job: Job  # its table's upload if it needs one, its own tasks, and the copy of the token
    core: int  # that of the job which it came from
    words: NDArray[np.uint64] = field(repr=False)  # of its own tasks

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self.job.tasks[:-1]

    @property
    def nodes(self) -> tuple[int, ...]:
        return self.tasks[-1].nodes

    @property
    def strategies(self) -> frozenset[str]:
        own = [task for task in self.tasks if task.layer == self.tasks[-1].layer]
        return frozenset().union(*(task.strategies for task in own))

    @cached_property
    def features(self) -> frozenset[str]:
        """What might be to blame if it hangs: its strategies, and each field that chooses a mode or holds a size."""
        return self.strategies.union(*map(_settings, set(self.words.tolist())))


@lru_cache(maxsize=4096)
def _settings(word: int) -> tuple[str, ...]:
    command = Command.decode(word)
    register = BY_ADDRESS.get(command.address)
    if register is None or register.target != command.target or register.target == PC.target:
        return ()
    found = []
    for name, bits in register.fields.items():
        setting = f"{register}.{name}={bits.read(command.value)}"
        if bits.mask <= _WIDEST_MODE and not any(word in name for word in _PLAIN_NUMBERS):
            found.append(setting)
        elif any(word in name for word in _SIZES):
            found.append(_SIZE_MARK + setting)
    return tuple(found)


def without_sizes(features: frozenset[str]) -> frozenset[str]:
    return frozenset(feature for feature in features if not feature.startswith(_SIZE_MARK))


def in_layers(program: Program) -> tuple[Program, list[LayerJob]]:
    """A program with the same memory and bindings, whose own job only copies the token, and its layers' jobs."""
    writer, first = _Writer(program), program.jobs[0]
    idle = Job(writer.append(first.tasks[-1:]), first.receipt_offset)
    layers: list[LayerJob] = []
    for job in program.jobs:
        for borrowed, own in _layers_of(job):
            tasks = writer.append([*borrowed, *own, first.tasks[-1]])
            words = np.concatenate([_words(program.commands, task) for task in own])
            layers.append(LayerJob(len(layers), Job(tasks, first.receipt_offset), job.core, words))
    return replace(writer.program(), jobs=(idle,)), layers


def _layers_of(job: Job) -> Iterator[tuple[list[Task], list[Task]]]:
    """Each layer's tasks, and before them the upload of a table that an earlier layer left for it."""
    upload: list[Task] = []
    for _, group in itertools.groupby(job.tasks[:-1], attrgetter("layer")):
        tasks = list(group)
        first_use = next((task for task in tasks if task.table), None)
        yield upload if first_use and not first_use.loads_table else [], tasks
        upload = [*upload, *(task for task in tasks if task.loads_table)][-1:]


def _words(commands: NDArray[np.uint64], task: Task) -> NDArray[np.uint64]:
    return commands[task.offset // WORD_BYTES :][: task.words]


class _Writer:
    def __init__(self, source: Program) -> None:
        self._source = source
        self._source_regions = np.full(source.commands.size, _NO_REGION, np.int8)  # what each word's value points into
        for region, indices in source.relocations.items():
            self._source_regions[indices] = _REGIONS.index(region)
        self._commands: list[NDArray[np.uint64]] = []
        self._regions: list[NDArray[np.int8]] = []
        self._bytes = 0

    def append(self, tasks: Sequence[Task]) -> tuple[Task, ...]:
        """Copies of the tasks, linked as one job."""
        copies, chains = [], self._source.target.chains_tasks
        for task, following in itertools.zip_longest(tasks, tasks[1:]):
            copies.append(replace(task, offset=self._bytes))
            size, start = round_up(task.words, TASK_ALIGNMENT // WORD_BYTES), task.offset // WORD_BYTES
            self._bytes += size * WORD_BYTES
            link = Stream(self._bytes, following.words) if chains and following else None
            body = task.words - TRAILER_WORDS
            words, regions = np.zeros(size, np.uint64), np.full(size, _NO_REGION, np.int8)
            words[:body], regions[:body] = self._source.commands[start:][:body], self._source_regions[start:][:body]
            words[body : task.words] = trailer(task.enable, link)
            if link:
                regions[body] = _REGIONS.index(Region.COMMANDS)
            self._commands.append(words)
            self._regions.append(regions)
        return tuple(copies)

    def program(self) -> Program:
        regions = np.concatenate(self._regions)
        return replace(
            self._source,
            commands=np.concatenate(self._commands),
            relocations={region: np.flatnonzero(regions == index) for index, region in enumerate(_REGIONS)},
            sizes={**self._source.sizes, Region.COMMANDS: self._bytes},
        )
