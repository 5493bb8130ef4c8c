"""Virtual boards that can be watched and made to fail, and small programs for them."""

from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from pydelegate.compiler import compile_nodes
from pydelegate.compiler.plan import Settings
from pydelegate.compiler.target import Target
from pydelegate.npu import abi
from pydelegate.npu.chip import RK3588
from pydelegate.npu.commands import Command, KernelDriver, Stream, write
from pydelegate.program import Region
from pydelegate.simulator.board import Board
from pydelegate.simulator.clock import VirtualClock
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.faults import Faults
from pydelegate.simulator.kernel.base import Environment
from pydelegate.simulator.kernel.rknpu import RknpuBuild
from pydelegate.simulator.machine import Machine
from pydelegate.verify.cases import CASES
from pydelegate.verify.cases.builder import GraphBuilder, random_values
from tests.support.targets import changed

both_targets = pytest.mark.parametrize("target", list(KernelDriver), ids=str)
ADDRESSES = {region: index << 24 for index, region in enumerate(Region, 1)}


class WatchedBoard(Board):
    """`intercept(request, proceed)` stands between the driver and each ioctl. Only with `timing` can it be timed."""

    def __init__(self, target, release=(0, 9, 8), build=RknpuBuild.DRM, timing=None, seed=0, chip=RK3588, **faults):
        self.log, self.opened, self.requests, self.faults = [], [], [], Faults(**faults)
        self.submits = []  # rknpu's arguments, as they were passed
        self.intercept = lambda request, proceed: proceed()
        environment = Environment(EngineChoice("reference"), self.faults, log=self.log.append, chip=chip)
        super().__init__(target, environment, release, timing and VirtualClock(timing, self.faults, seed=seed))
        if build != RknpuBuild.DRM:
            self.openers = {abi.RKNPU_HEAP_NODE: lambda: self.open_rknpu(build)}

    def open(self, path):
        file = super().open(path)
        original = file.ioctl

        def ioctl(request, argument):
            self.requests.append((file.name, request))
            if isinstance(argument, abi.RknpuSubmit):
                self.submits.append(abi.RknpuSubmit.from_buffer_copy(argument))
            self.intercept(request, lambda: original(request, argument))

        file.ioctl = ioctl
        self.opened.append(file)
        return file

    @property
    def buffers(self):
        """Without the one that keeps a rocket file's address 0 taken."""
        return sum(buffer.npu.address != 0 for file in self.opened for buffer in file.objects.values())


def open_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


@cache
def program_for(target, case="convolution 3x3, odd channels", cores=1, chip=RK3588):
    """One of the doctor's cases."""
    graph = CASES[case].graph()
    return compile_nodes(
        graph,
        range(len(graph.operations)),
        Settings(Target.of(target, CASES[case].without, chip), "all", fp16=True, cores=cores),
    )


@cache
def program_of_several_jobs(target):
    """Four jobs, of which one has a table, and a later one writes over its own input."""
    builder = GraphBuilder()
    value = builder.value()
    for layer in range(8):
        if layer == 2:
            value = builder.node("TANH", [value], builder.value(scale=1 / 128, zero=0))
        else:
            value = builder.convolve(value, 32, 1)
    graph = builder.graph(value)
    return compile_nodes(graph, range(len(graph.operations)), Settings(changed(Target.of(target), max_job_tasks=5)))


def arrays_for(bindings, seed):
    random = np.random.default_rng(seed)
    return [random_values(random, b.shape, b.dtype) for b in bindings]


def run(loaded, program, seed=0):
    outputs = arrays_for(program.outputs, 99)
    loaded.run(arrays_for(program.inputs, seed), outputs)
    return outputs[0]


def run_without_driver(program, seed=0):
    """An 8-bit program's first output, with no kernel model and no cache, and the layout spelled out by index."""

    def addresses(binding):
        (place,) = binding.features
        y, x, c = np.indices((place.rows, place.columns, place.channels)).reshape(3, *binding.shape)
        if place.packed:
            return place.offset + y * place.row_stride + x * place.channels + c
        if place.blocks:
            block = y // 2 * (place.columns // 2) + x // 2
            return place.offset + block * 16 + y % 2 * 8 + x % 2 * place.channels + c
        return place.offset + c // 16 * place.surface_stride + (y * place.columns + x) * 16 + c % 16

    def flip(binding):
        return 0x80 if binding.dtype == "uint8" else 0

    with closing(Machine(EngineChoice("reference"))) as machine:
        memory = {region: machine.allocate(ADDRESSES[region], program.sizes[region]).data for region in Region}
        memory[Region.COMMANDS][: program.commands.nbytes] = program.linked_commands(ADDRESSES).view(np.uint8)
        memory[Region.CONSTANTS][: program.constants.size] = program.constants
        memory[Region.INPUT][:] = program.inputs[0].features[0].fill % 256
        for binding, values in zip(program.inputs, arrays_for(program.inputs, seed), strict=True):
            memory[Region.INPUT][addresses(binding)] = values.view(np.uint8) ^ flip(binding)
        for job in program.jobs:
            machine.run([Stream(ADDRESSES[Region.COMMANDS] + task.offset, task.words) for task in job.tasks])
        binding = program.outputs[0]
        return (memory[Region.OUTPUT][addresses(binding)] ^ flip(binding)).view(binding.dtype)


def task_words(program):
    linked = program.linked_commands(ADDRESSES)
    return [linked[task.offset // 8 :][: task.words].tolist() for task in program.tasks]


def with_fields(words, register, **fields):
    """The task with these fields changed. A register that it does not write is put in front."""
    mask = sum(register.fields[name].mask << register.fields[name].low for name in fields)
    changed = list(words)
    places = [i for i, word in enumerate(words) if Command.decode(word)[:2] == (register.target, register.address)]
    for place in places:
        changed[place] = write(register, Command.decode(words[place]).value & ~mask | register.pack(**fields))
    return changed if places else [write(register, register.pack(**fields)), *changed]


def with_first_task_changed(program, register, **fields):
    commands, task = program.commands.copy(), program.tasks[0]
    words = commands[task.offset // 8 :][: task.words]
    words[:] = with_fields(words.tolist(), register, **fields)
    return replace(program, commands=commands)
