"""Run any dynamically linked Linux program against a virtual NPU, and exit with the program's status."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydelegate.cli import add_command_argument, command_of, notice
from pydelegate.errors import InputError
from pydelegate.npu.chip import Chip
from pydelegate.options import parse_options, resolve_options
from pydelegate.simulator.board import Board
from pydelegate.simulator.clock import VirtualClock
from pydelegate.simulator.emulate.launch import emulate
from pydelegate.simulator.faults import Faults, parse_settings, parse_task_fault
from pydelegate.simulator.kernel.base import Environment
from pydelegate.simulator.machine import Machine
from pydelegate.simulator.recorder import Recorder
from pydelegate.streams.capture import CaptureFolder

OPTIONS = ("target", "chip", "engine", "threads", "opencl_device", "verbose", "dump", "strict", "board", "clock")
FAULTS: dict[str, dict[str, Any]] = {
    "hang": {"hangs": 1},
    "silent": {"silences": math.inf},
    "enomem": {"allocations_left": 0},
    "eintr": {"interruptions": 3},
    "ties": {"odd_ties": True},
    "two-cores": {"two_cores": True},
    "noise": {"noisy": True},
    "busy": {"busy": True},
    "governor": {"sleeping_governor": True},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--options", action="append", default=[], help=f'"key:value;key:value", of {", ".join(OPTIONS)}'
    )
    parser.add_argument(
        "--fault",
        action="append",
        default=[],
        help="wrong:FIELD=VALUE or hang:FIELD=VALUE: a task with that setting, such as CNA.CONV_CON3.conv_x_stride=2, "
        "writes wrong values or hangs; hang: the first job hangs; silent: no job writes anything; "
        "enomem: no buffer can be allocated; "
        "eintr: the first three ioctls are interrupted; ties: every tie rounds the other way; "
        "dead:CORE: that core finishes no job; broken-cores: cores 1 and 2 are dead; "
        "two-cores: the chip lacks core 2; "
        "lag:FIELD=VALUE: such a task is slow; noise: times vary; busy: jobs wait for another program's; "
        "governor: the clock is low at first. It may be repeated",
    )
    parser.add_argument(
        "--arm64",
        action="store_true",
        help="also reach programs under qemu-user; implied if COMMAND names qemu-aarch64",
    )
    add_command_argument(parser)


def run(args: argparse.Namespace) -> int:
    command = command_of(args, example="pydelegate emulate -- pydelegate doctor")
    given = parse_options(*args.options)
    if stray := [key for key in given if key not in OPTIONS]:
        raise InputError(f"emulate has no option {stray[0]!r}; choose from {', '.join(OPTIONS)}")
    options = resolve_options(given)
    faults = _faults(args.fault, options.chip)
    Machine(options.engine_choice).close()  # an engine that cannot start is reported before the command runs

    environment = Environment(
        options.engine_choice,
        faults,
        shared_memory=True,
        log=_warner(),
        strict=options.strict,
        timed_hangs=True,
        chip=options.chip,
    )
    if options.dump:
        folder = CaptureFolder(options.dump, "submit")
        environment.watch = Recorder(folder, f"{Path(command[0]).name}, under pydelegate emulate", options.target).watch
    arm64 = args.arm64 or any("qemu-aarch64" in word for word in command)
    is_given = bool(options.times or options.clock or faults.noisy or faults.busy or faults.sleeping_governor)
    clock = VirtualClock(options.target_under(options.target).timing, faults, is_given)
    return emulate(command, Board(options.target, environment, clock=clock), arm64, notice if options.verbose else None)


def _warner() -> Callable[[str], None]:
    """Return a log that gives each warning once, however many jobs or buffers it is true of."""
    given: set[str] = set()

    def warn(line: str) -> None:
        kind = re.sub(r"\b(handle|job) \d+", r"\1", line)
        if kind not in given:
            given.add(kind)
            notice(f"virtual NPU: {line}")

    return warn


def _faults(names: Sequence[str], chip: Chip) -> Faults:
    faults = Faults()
    for name in names:
        kind, colon, detail = name.partition(":")
        if kind == "dead":
            faults.dead_cores = tuple(sorted({*faults.dead_cores, _parse_core(detail, chip)}))
        elif name == "broken-cores":
            faults.dead_cores = tuple(sorted({*faults.dead_cores, 1, 2}))
        elif kind == "lag":
            faults.slow_tasks.append(parse_settings(detail, chip))
        elif colon:
            faults.tasks.append(parse_task_fault(name, chip))
        elif name in FAULTS:
            faults = replace(faults, **FAULTS[name])
        else:
            choices = [
                *FAULTS,
                "broken-cores",
                "dead:CORE",
                "wrong:FIELD=VALUE",
                "hang:FIELD=VALUE",
                "lag:FIELD=VALUE",
            ]
            raise InputError(f"unknown fault {name!r}; choose from {', '.join(choices)}")
    return faults


def _parse_core(text: str, chip: Chip) -> int:
    cores = [str(core) for core in range(chip.cores)]
    if text not in cores:
        raise InputError(f"--fault dead:CORE takes one of the cores {', '.join(cores)}, and was given {text!r}")
    return int(text)
