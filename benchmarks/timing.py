"""Times interpreters in turns, so that all meet the same noise."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import pydelegate
from pydelegate.delegate import DelegateState, state_of
from pydelegate.host.model import open_model
from pydelegate.simulator.engines.native import instruction_sets
from pydelegate.simulator.engines.native.instruction_sets import InstructionSet
from pydelegate.tools.feeds import noise_feeds

# A turn's first run refills the caches and wakes the threads, and is not counted.
RUNS_IN_A_TURN = 4


@dataclass(frozen=True)
class Times:
    """Medians, in milliseconds."""

    invoke: float  # the whole inference, with the operators that stay on the CPU
    device: float


class OnCpu:
    """One thread of the runtime's own kernels: XNNPACK, unless the arguments say otherwise."""

    def __init__(self, model: Path, **arguments: Any) -> None:
        self.interpreter = open_model(model, num_threads=1, **arguments)
        self.feed = next(noise_feeds(self.interpreter, 1, seed=0))
        self.run()

    def run(self) -> tuple[float, float]:
        """Run one inference, and return the fields of `Times` for it."""
        for index, values in self.feed.items():
            self.interpreter.set_tensor(index, values)
        before = self._clocks()
        self.interpreter.invoke()
        total, device = (1000 * (now - then) for now, then in zip(self._clocks(), before, strict=True))
        return total, device

    def _clocks(self) -> tuple[float, float]:
        return time.perf_counter(), 0


class Simulated(OnCpu):
    def __init__(self, model: Path, instruction_set: InstructionSet | None = None, **options: Any) -> None:
        available = [instruction_set] if instruction_set else instruction_sets.supported()
        with mock.patch.object(instruction_sets, "supported", lambda: available):
            delegate = pydelegate.load(**{"device": "sim", "engine": "native", "threads": 1, **options})
            self.state: DelegateState = state_of(delegate)
            super().__init__(model, delegates=[delegate])

    def _clocks(self) -> tuple[float, float]:
        return time.perf_counter(), self.state.device_seconds


@contextmanager
def in_cpu_time() -> Iterator[None]:
    """Meanwhile every clock counts this process's CPU time, so that a busy machine does not favour short runs."""
    with ExitStack() as patches:
        for module in ("time", "pydelegate.delegate.callbacks", "pydelegate.delegate.kernel"):
            patches.enter_context(mock.patch(f"{module}.perf_counter", time.process_time))
        yield


def time_in_turns(contenders: Sequence[OnCpu], rounds: int) -> list[Times]:
    samples = [[[each.run() for _ in range(1 + RUNS_IN_A_TURN)][1:] for each in contenders] for _ in range(rounds)]
    return [Times(*medians) for medians in np.median(samples, axis=(0, 2)).tolist()]
