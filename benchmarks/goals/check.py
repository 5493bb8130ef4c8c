"""What the check on a board costs, on a virtual one. Each start is a process of its own, under `emulate`."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import SHARED, shared_model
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
# Whisper's first start in version 0.1, on a machine where today's `verify:0` took 0.8 s, and 1.75 s with the board's.
_RELEASED_HOST_SECONDS, _RELEASED_SECONDS, _RELEASED_MB = 19.7, 29.0, 1350
_WITH_PEAK = """
kept = start({})
status = pathlib.Path("/proc/self/status").read_text()
seconds = [time.process_time(), int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9]
"""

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


def _whisper(setup: Setup) -> Iterator[Row]:
    """Measure the largest model's first start. The goals are a quarter of version 0.1's time, and half its memory."""
    model, starts = shared_model("whisper_tiny_encoder_int8"), []
    for verify in (0, 1):
        began = time.process_time()
        host_ms, megabytes = _run(_WITH_PEAK.format(verify), model, KernelDriver.RKNPU, setup.folder / "whisper")
        starts.append((host_ms, host_ms + 1000 * (time.process_time() - began)))
    (host_unchecked, both_unchecked), (host, both) = starts
    name = "Whisper on rknpu: first start"
    yield Row(f"{name}, host's CPU", host, "verify:0", host_unchecked, "ms", 8, goal=_RELEASED_HOST_SECONDS / 4 / 0.8)
    yield Row(f"{name}, with the board's CPU", both, "verify:0", both_unchecked, "ms", 6, _RELEASED_SECONDS / 4 / 1.75)
    yield Row(f"{name}, host's memory", megabytes, "version 0.1", _RELEASED_MB, "MB", 0.5)


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    yield from _whisper(setup) if SHARED.is_dir() else [Unmeasured("Whisper's first start")]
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
