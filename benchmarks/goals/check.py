"""What the check on a board costs, on a virtual one. Each start is a process of its own, under `emulate`."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.goals import Row, Setup
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.timing import stock_timing
from pydelegate.simulator.board import Board
from pydelegate.simulator.clock import VirtualClock
from pydelegate.simulator.emulate.launch import emulate
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.kernel.base import Environment

MOST_STARTS = 7
INVOKES = 60
_NOISE = 1.25  # for two figures that should be level, on a machine that others share

_HOST = """
import json, pathlib, statistics, sys, time, timeit
import pydelegate
from pydelegate.host.runtime import Interpreter

def start(verify):
    interpreter = Interpreter(model, experimental_delegates=[pydelegate.load(device="npu", cache=cache, verify=verify)])
    interpreter.allocate_tensors()
    interpreter.invoke()
    return interpreter

model, cache, result = sys.argv[1:]
{}
pathlib.Path(result).write_text(json.dumps(seconds))
"""
_IN_TURNS = f"""
both = start(0), start(1)
turns = [[timeit.timeit(each.invoke, timer=time.thread_time, number=1) for each in both] for _ in range({INVOKES})]
seconds = [statistics.median(times) for times in zip(*turns)]
"""


def _run(source: str, model: Path, target: KernelDriver, cache: Path, is_timed: bool = False) -> list[float]:
    """Only a board that `is_timed` is measured. It has the published times, so its plan is the same."""
    environment = Environment(EngineChoice(), shared_memory=True)
    clock = VirtualClock(stock_timing(target), environment.faults) if is_timed else None
    board, result = Board(target, environment, clock=clock), cache.with_suffix(".json")
    if emulate([sys.executable, "-W", "ignore", "-c", _HOST.format(source), *map(str, (model, cache, result))], board):
        raise SystemExit(f"{model.name} did not run under emulate")
    return [1000 * seconds for seconds in json.loads(result.read_text())]


def _start_ms(
    model: Path, target: KernelDriver, cache: Path, verify: int, is_timed: bool = False
) -> tuple[float, float]:
    """From starting the process to its first result: by the clock, and in that process's CPU time."""
    started = 1000 * time.monotonic()
    source = f"kept = start({verify})\nseconds = [time.monotonic(), time.process_time()]"
    now, cpu = _run(source, model, target, cache, is_timed)
    return now - started, cpu


def measure(setup: Setup) -> Iterator[Row]:
    model = setup.models.mobiledet
    for target in KernelDriver:
        name = f"{model.name} on {target}"
        caches = [setup.folder / f"verdicts-{target}-{turn}" for turn in range(min(setup.rounds, MOST_STARTS))]
        turns = [[_start_ms(model.path, target, cache, verify) for verify in (0, 1, 1)] for cache in caches]
        (unchecked, unchecked_cpu), (first, _), (_, later) = np.median(turns, axis=0).tolist()
        yield Row(f"{name}: first start", first, "verify:0", unchecked, "ms", 4)
        # From here on the board does the same work either way, and the clock's noise would exceed the limits.
        yield Row(f"{name}: later start, host's CPU", later, "verify:0", unchecked_cpu, "ms", _NOISE, goal=1.1)
        _start_ms(model.path, target, caches[0], 1, is_timed=True)
        turns = [[_start_ms(model.path, target, caches[0], 1, is_timed) for is_timed in (False, True)] for _ in caches]
        (_, unmeasured), (_, measured) = np.median(turns, axis=0).tolist()
        yield Row(f"{name}: later start, once measured", measured, "never measured", unmeasured, "ms", _NOISE, goal=1.1)
        unchecked, checked = _run(_IN_TURNS, model.path, target, setup.folder / f"verdicts-{target}")
        yield Row(f"{name}: invoke, host's CPU", checked, "verify:0", unchecked, "ms", _NOISE, goal=1.05)
