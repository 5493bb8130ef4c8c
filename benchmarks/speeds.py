"""Times whole models on the CPU and on the simulator, for the tables that share those figures."""

import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.networks import Model
from benchmarks.timing import OnCpu, Simulated, Times, time_in_turns
from pydelegate.host.model import Kernels
from pydelegate.simulator.engines.native import instruction_sets
from pydelegate.simulator.engines.native.instruction_sets import AMX, AVX2, AVX512, PORTABLE, InstructionSet

TARGET = "rknpu"  # on rocket, the default policy leaves many of a detector's small layers to the CPU


@dataclass(frozen=True)
class Speed:
    """One model, on one thread unless it says otherwise."""

    xnnpack: Times
    built_in: Times
    two_threads: Times
    simulated: dict[InstructionSet, Times]  # the fastest first
    multiplications: int  # of the model's delegated layers, without what the NPU's layouts add

    @property
    def best(self) -> Times:
        return next(iter(self.simulated.values()))


def timed_instruction_sets() -> list[InstructionSet]:
    best, *others = instruction_sets.supported()
    return [best, *(each for each in others if each in (AVX512, AVX2))]


def _contenders(model: Path) -> list[Any]:
    built_in = OnCpu(model, kernels=Kernels.BUILT_IN)
    simulated = [Simulated(model, each, target=TARGET) for each in timed_instruction_sets()]
    return [OnCpu(model), built_in, Simulated(model, threads=2, target=TARGET), *simulated]


def measure_speeds(models: Sequence[Model], rounds: int) -> dict[Model, Speed]:
    """Every round runs every model, so that a few noisy seconds spoil no figure."""
    contenders = {model: _contenders(model.path) for model in models}
    times = iter(time_in_turns([each for group in contenders.values() for each in group], rounds))
    speeds = {}
    for model, group in contenders.items():
        xnnpack, built_in, two_threads, *simulated = islice(times, len(group))
        by_set = dict(zip(timed_instruction_sets(), simulated, strict=True))
        speeds[model] = Speed(xnnpack, built_in, two_threads, by_set, _multiplications(group[-1]))
    return speeds


def _multiplications(simulated: Simulated) -> int:
    (plan,) = simulated.state.plans
    return sum(operation.macs for partition in plan.partitions for operation in partition.operations)


def peak_rate(instruction_set: InstructionSet) -> float | None:
    """Multiplications a second."""
    if instruction_set in (AMX, PORTABLE):
        return None
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder) / "peak", Path(__file__).with_name("peak.c")
        subprocess.run(["cc", "-O2", "-Wall", "-Wextra", "-Werror", source, "-o", program], check=True)
        return float(subprocess.check_output([program, instruction_set.name]))
