"""Starts a host on a virtual board in this process, where the delegate checks its programs as on a real one."""

from collections import Counter
from dataclasses import dataclass
from typing import Any
from unittest import mock

import pydelegate
from pydelegate.delegate import state_of
from pydelegate.npu.chip import RK3588
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.registers import PC
from pydelegate.simulator import faults
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.faults import Setting, TaskFault, parse_task_fault
from synthetic.nets import Net
from tests.support.boards import WatchedBoard
from tests.support.running import interpreter_for, invoke, largest_difference, noise

STRIDE_2 = "CNA.CONV_CON3.conv_x_stride=2"


def board_with(target, *tasks, chip=RK3588, **others):
    """`tasks` are faults, as objects or as `emulate` takes them. The board's `log` gets a line for each hang."""
    tasks = [parse_task_fault(each, chip) if isinstance(each, str) else each for each in tasks]
    board = WatchedBoard(KernelDriver(target), tasks=tasks, chip=chip, **others)
    board.environment.engine = EngineChoice("native")
    return board


def fault_on(registers, hangs):
    """For the tasks that are just like this one, wherever their data lie."""
    settings = [
        Setting(register, name, field.read(value))
        for register, value in registers.values.items()
        for name, field in register.fields.items()
        if register.target != PC.target and "addr" not in name
    ]
    return TaskFault(hangs, tuple(settings))


def wrong_only_on(core, board, monkeypatch):
    """Confines the board's wrong values to one core."""
    jobs, seen, spoil = board.environment.jobs_by_core, Counter(), faults._spoil

    def intercept(request, proceed):
        seen[core] = jobs[core]
        proceed()

    board.intercept = intercept
    monkeypatch.setattr(faults, "_spoil", lambda *arguments: jobs[core] > seen[core] and spoil(*arguments))


def submits(board):
    return sum(getattr(request, "name", "") == "SUBMIT" for _, request in board.requests)


@dataclass
class Started:
    interpreter: Any
    state: Any
    error: float  # of one invoke, against TFLite's reference kernels
    submits: int  # before that invoke

    @property
    def plan(self):
        return self.state.plans[0]

    @property
    def on_cpu(self):
        return sorted(self.plan.refusals)


def on(board):
    return mock.patch("pydelegate.delegate.devices.Linux", lambda: board)


def start(board, model, cache, **options):
    reference, before = interpreter_for(model), submits(board)
    with on(board):
        delegate = pydelegate.load(**{"device": "npu", "policy": "all", "threads": 1, "cache": cache, **options})
        interpreter, inputs = interpreter_for(model, delegate), noise(reference)
        checking = submits(board) - before
        error = largest_difference(invoke(interpreter, inputs), invoke(reference, inputs))
    return Started(interpreter, state_of(delegate), error, checking)


def strided_model(strides=(1, 2, 1, 2, 1), seed=0):
    """A convolution for each stride. Their gains are under 1, so rounding errors fade along the chain."""
    net = Net(seed, "int8")
    value = net.input((1, 32, 32, 16), zero=0)
    for stride in strides:
        value = net.conv(value, 16, stride=(stride, stride), zero=0, spread=0)
    return net.build(value)


def table_model():
    net = Net(0, "int8")
    value = net.silu(net.conv(net.input((1, 8, 8, 16), zero=0), 16, zero=0, spread=0))
    return net.build(net.conv(value, 16, zero=0, spread=0))
