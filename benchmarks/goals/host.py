"""What the CPU still does in a delegated inference: the host's work and its own nodes, against all of XNNPACK's."""

import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import SHARED, Model, shared_model
from benchmarks.timing import RUNS_IN_A_TURN, OnCpu, Simulated, in_cpu_time, time_in_turns
from pydelegate.simulator.kernel.base import DrmFile

_BOTH, _RKNPU = ("rocket", "rknpu"), ("rknpu",)
_RECENT_LIMITS = {
    "yolov8n_640_int8": 0.1,
    "yolo11n_640_int8": 0.1,
    "yolov8n_320_fp16": 0.1,
    "palm_detection_lite": 0.07,
}


def share_of_one_run(delegated: Simulated) -> float:
    """Return an inference's CPU time in milliseconds, less the simulator's, which works only inside ioctls.

    Call it inside `in_cpu_time`.
    """
    ioctl, in_ioctls = DrmFile.ioctl, []

    def timed(*arguments: Any) -> None:
        started = time.process_time()
        ioctl(*arguments)
        in_ioctls.append(time.process_time() - started)

    with mock.patch.object(DrmFile, "ioctl", timed):
        total_ms, _ = delegated.run()
    assert in_ioctls, "nothing was delegated"
    return total_ms - 1000 * sum(in_ioctls)


def _rows(model: Model, targets: tuple[str, ...], rounds: int, limit: float) -> Iterator[Row]:
    cpu = OnCpu(model.path)
    for target in targets:
        delegated, peers, shares = Simulated(model.path, target=target, fp16=1), [], []
        with in_cpu_time():
            for _ in range(rounds):
                peers.append(time_in_turns([cpu], 1)[0].invoke)
                delegated.run()
                shares += [share_of_one_run(delegated) for _ in range(RUNS_IN_A_TURN)]
        share, peer = float(np.median(shares)), float(np.median(peers))
        yield Row(f"{model.name} on {target}", share, "XNNPACK", peer, "ms", limit)


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    models = setup.models
    yield from _rows(models.v1, _BOTH, setup.rounds, limit=0.025)
    yield from _rows(models.v2_int8, _BOTH, setup.rounds, limit=0.06)
    yield from _rows(models.mobiledet, _BOTH, setup.rounds, limit=0.02)
    if not (SHARED.is_dir() and models.efficientdet):
        yield Unmeasured("the host's share in EfficientDet-Lite0, the YOLOs and the palm detector")
        return
    rounds = max(setup.rounds // 3, 1)
    yield from _rows(models.efficientdet, _RKNPU, rounds, limit=0.06)
    for name, limit in _RECENT_LIMITS.items():
        yield from _rows(Model(name, shared_model(name)), _RKNPU, rounds, limit)
