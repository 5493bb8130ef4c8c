"""Runs a capture on the simulator and compares its outputs with the expected ones."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import StreamError
from pydelegate.npu.cores import submits
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.machine import Machine
from pydelegate.simulator.races import check_races
from pydelegate.streams.capture import Capture, ExpectedOutput
from pydelegate.tensor_error import error_in_steps

Warn = Callable[[str], None] | None  # as `Machine` takes it


@dataclass(frozen=True)
class OutputResult:
    name: str
    max_error: float
    mean_error: float
    passed: bool
    values: NDArray[Any] = field(repr=False)


def load_machine(
    capture: Capture, engine: EngineChoice, spoils_unused_lanes: bool = True, warn: Warn = None
) -> Machine:
    """Create a machine that holds the capture's memory."""
    machine = Machine(engine, spoils_unused_lanes, warn, capture.chip)
    for buffer in capture.buffers:
        machine.write(machine.allocate(buffer.address, buffer.data.size), 0, buffer.data)
    return machine


def replay(capture: Capture, engine: EngineChoice, warn: Warn = None) -> list[OutputResult]:
    """Run a capture, and compare its outputs.

    Nobody knows what silicon leaves in a convolution's unused lanes, so a capture may expect either reading.

    The simulator spoils them. Recordings by version 0.1 hold whole atoms, with what was computed for those lanes.
    """
    results = run_capture(capture, engine, spoils_unused_lanes=True, warn=warn)
    if all(result.passed for result in results):
        return results
    return run_capture(capture, engine, spoils_unused_lanes=False, warn=warn)


def run_capture(
    capture: Capture, engine: EngineChoice, spoils_unused_lanes: bool, warn: Warn = None
) -> list[OutputResult]:
    with closing(load_machine(capture, engine, spoils_unused_lanes, warn)) as machine:
        for submit in submits(capture.job_cores):
            _run_submit(machine, capture, submit)
        return [_check(machine, output) for output in capture.outputs]


def _run_submit(machine: Machine, capture: Capture, submit: range) -> None:
    work = {}
    for core, index in enumerate(submit):
        try:
            machine.use_core(core)
            work[core] = [machine.job(capture.jobs[index])]
            check_races(work)
            machine.run(capture.jobs[index])
        except StreamError as error:
            raise StreamError(f"job {index}, {error}") from None


def _check(machine: Machine, output: ExpectedOutput) -> OutputResult:
    height, width, channels = output.values.shape
    size = height * width * output.atom * output.values.itemsize
    surfaces = [
        machine.read(*machine.memory.locate(output.address + index * output.surface_stride, size), size)
        .view(output.values.dtype)
        .reshape(height, width, output.atom)
        for index in range(-(-channels // output.atom))
    ]
    values = np.concatenate(surfaces, axis=2)[:, :, :channels]
    error = error_in_steps(values, output.values, steps=1)  # a capture's tolerances are in its values' own units
    passed = error.max <= output.tolerance and error.mean <= output.mean_tolerance
    return OutputResult(output.name, error.max, error.mean, passed, values)
