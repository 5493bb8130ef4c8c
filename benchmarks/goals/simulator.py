"""The simulator's speed and memory against TFLite's own kernels."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import ROOT, Model

_NO_LOSS = 1.15  # two hyperthreads of one core gain nothing, so only a loss is a fault on every machine


def _peak_megabytes(model: Model, *options: str) -> float:
    command = [sys.executable, "-m", "benchmarks.memory", model.path, *options]
    return int(subprocess.check_output(command, cwd=ROOT, stderr=subprocess.DEVNULL)) / 1e6


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    models, speeds = setup.models, setup.speeds
    for model, speed in speeds.items():
        limit = 1.75 if model in (models.v2_int8, models.efficientdet) else 1  # XNNPACK is far quicker in int8
        yield Row(f"{model.name}: simulated", speed.best.invoke, "XNNPACK", speed.xnnpack.invoke, "ms", limit)
    if not models.efficientdet:
        yield Unmeasured("EfficientDet-Lite0")
    for model in (models.v1, models.v2):
        speed = speeds[model]
        yield Row(f"{model.name}: simulated", speed.best.invoke, "built-in", speed.built_in.invoke, "ms", 1)
    name, one, two = models.mobiledet.name, speeds[models.mobiledet].best, speeds[models.mobiledet].two_threads
    yield Row(f"{name}: simulated, 2 threads", two.invoke, "1 thread", one.invoke, "ms", _NO_LOSS, goal=1 / 1.6)
    yield Row(f"{name}: in the engine, 2 threads", two.device, "1 thread", one.device, "ms", _NO_LOSS, goal=1 / 1.6)
    extra = _peak_megabytes(models.mobiledet, "--simulate") - _peak_megabytes(models.mobiledet)
    yield Row(f"{name}: peak memory above the CPU's", extra, "allowed", 60, "MB", 1)
