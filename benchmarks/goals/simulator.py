"""The simulator's speed and memory against TFLite's own kernels."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.memory import peak_megabytes
from benchmarks.networks import Model
from benchmarks.speeds import TARGET
from benchmarks.timing import Simulated, time_in_turns

_NO_LOSS = 1.15  # two hyperthreads of one core gain nothing, so only a loss is a fault on every machine


def _against_two_interpreters(model: Model, rounds: int) -> Row:
    """Compare two threads with what this machine's two cores can give: half of an inference beside another."""
    shared = Simulated(model.path, threads=2, target=TARGET)
    apart, samples = [Simulated(model.path, target=TARGET) for _ in range(2)], []
    with ThreadPoolExecutor(2) as pool:
        for _ in range(rounds):
            (ours,) = time_in_turns([shared], 1)
            (first,), (second,) = pool.map(lambda each: time_in_turns([each], 1), apart)
            samples.append((ours.device, (first.device + second.device) / 4))
    ours_ms, peer_ms = np.median(samples, axis=0).tolist()
    return Row(f"{model.name}: in the engine, 2 threads", ours_ms, "2 interpreters", peer_ms, "ms", 1.75, goal=1.25)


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
    yield _against_two_interpreters(models.mobiledet, setup.rounds)
    extra = peak_megabytes(models.mobiledet.path, "--simulate") - peak_megabytes(models.mobiledet.path)
    yield Row(f"{name}: peak memory above the CPU's", extra, "allowed", 60, "MB", 1)
