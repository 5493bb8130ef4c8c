"""Links a program's tasks so that each layer is a job of its own, and lists the features of each layer."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from operator import attrgetter

from pydelegate.linker import Linker
from pydelegate.npu.chip import Chip
from pydelegate.npu.commands import Command
from pydelegate.npu.registers import PC
from pydelegate.program import Job, Program, Region, Task

# Wider fields hold sizes, scales and addresses, and so do those with these names. They choose no mode.
_WIDEST_MODE = 63
_PLAIN_NUMBERS = ("shift", "bank", "truncate")
_SIZES, _SIZE_MARK = ("width", "height", "channel", "kernels"), "size "


@dataclass(frozen=True, eq=False)
class LayerJob:
    number: int
    job: Job  # its table's upload if it needs one, its own tasks, and the copy of the token
    core: int  # that of the job which it came from
    own_tasks: Sequence[Task] = field(repr=False)
    chip: Chip

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self.job.tasks[:-1]

    @property
    def nodes(self) -> tuple[int, ...]:
        return self.tasks[-1].nodes

    @property
    def strategies(self) -> frozenset[str]:
        return frozenset().union(*(task.strategies for task in self.own_tasks))

    @cached_property
    def features(self) -> frozenset[str]:
        """All that might be to blame if it hangs: its strategies, and each field with a mode or a size."""
        words = {word for task in self.own_tasks for word in task.body.words}
        return self.strategies.union(*(_settings(word, self.chip) for word in words))


@lru_cache(maxsize=4096)
def _settings(word: int, chip: Chip) -> tuple[str, ...]:
    command = Command.decode(word)
    register = chip.registers.by_address.get(command.address)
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
    """Return the jobs of the layers, and a program that holds their commands, and whose own job copies the token."""
    linker, first = Linker(program.target), program.jobs[0]

    def link(*tasks: Task) -> Job:
        tasks += first.tasks[-1:]
        streams = linker.add_job([task.body for task in tasks])
        placed = (replace(task, offset=stream.address) for task, stream in zip(tasks, streams, strict=True))
        return Job(tuple(placed), first.receipt_offset)

    token_job, layers = link(), list[LayerJob]()
    for job in program.jobs:
        for borrowed, own in _layers_of(job):
            layers.append(LayerJob(len(layers), link(*borrowed, *own), job.core, own, program.chip))
    commands, relocations = linker.finish()
    sizes = {**program.sizes, Region.COMMANDS: commands.nbytes}
    layered = replace(program.in_one_file, commands=commands, relocations=relocations, sizes=sizes, jobs=(token_job,))
    return layered, layers


def _layers_of(job: Job) -> Iterator[tuple[list[Task], list[Task]]]:
    """Yield, for each layer, the upload of any table that an earlier layer left for it, and then its own tasks.

    Siblings count as one layer, since each job costs a comparison of all the memory.
    """
    upload: list[Task] = []
    for _, group in itertools.groupby(job.tasks[:-1], attrgetter("first_sibling")):
        tasks = list(group)
        first_use = next((task for task in tasks if task.table), None)
        yield upload if first_use and not first_use.loads_table else [], tasks
        upload = [*upload, *(task for task in tasks if task.loads_table)][-1:]
