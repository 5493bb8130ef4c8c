"""What the CPU still does in a delegated inference: the host's work and its own nodes, against all of XNNPACK's."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import SHARED, Model, shared_model
from benchmarks.timing import RUNS_IN_A_TURN, OnCpu, Simulated, in_cpu_time, time_in_turns
from pydelegate.simulator.kernel.base import DrmFile

_BOTH, _RKNPU = ("rocket", "rknpu"), ("rknpu",)
_RECENT_LIMITS = {
    "yolov8n_640_int8": 0.06,
    "yolo11n_640_int8": 0.06,
    "yolov8n_320_fp16": 0.1,
    "palm_detection_lite": 0.07,
}


class Share(NamedTuple):
    """CPU time in one inference, in milliseconds. Both leave out all that the simulator does."""

    whole: float
    own: float  # less TFLite and the nodes that stay on the CPU


def share_of_one_run(delegated: Simulated) -> Share:
    """Call it inside `in_cpu_time`. The simulated NPU and kernel both work only inside ioctls."""
    ioctl, in_ioctls = DrmFile.ioctl, []

    def timed(*arguments: Any) -> None:
        started = time.process_time()
        ioctl(*arguments)
        in_ioctls.append(time.process_time() - started)

    before = delegated.state.invoke_seconds
    with mock.patch.object(DrmFile, "ioctl", timed):
        total_ms, _ = delegated.run()
    assert in_ioctls, "nothing was delegated"
    simulator_ms, delegate_ms = 1000 * sum(in_ioctls), 1000 * (delegated.state.invoke_seconds - before)
    return Share(total_ms - simulator_ms, delegate_ms - simulator_ms)


def _rows(
    model: Model, targets: tuple[str, ...], rounds: int, limit: float, goal: float | None = None, own_limit: float = 0
) -> Iterator[Row]:
    """With `own_limit`, the delegate's own part gets a row too, since the CPU's nodes would hide its growth."""
    cpu = OnCpu(model.path)
    for target in targets:
        delegated, peers, shares = Simulated(model.path, target=target, fp16=1), [], []
        with in_cpu_time():
            for _ in range(rounds):
                peers.append(time_in_turns([cpu], 1)[0].invoke)
                delegated.run()
                shares += [share_of_one_run(delegated) for _ in range(RUNS_IN_A_TURN)]
        share, peer = Share(*np.median(shares, axis=0).tolist()), float(np.median(peers))
        yield Row(f"{model.name} on {target}", share.whole, "XNNPACK", peer, "ms", limit, goal)
        if own_limit:
            yield Row("… less TFLite and its nodes", share.own, "XNNPACK", peer, "ms", own_limit)


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    models = setup.models
    yield from _rows(models.v1, _BOTH, setup.rounds, limit=0.025)
    yield from _rows(models.v2_int8, _BOTH, setup.rounds, limit=0.06)
    yield from _rows(models.mobiledet, _BOTH, setup.rounds, limit=0.05, goal=0.03, own_limit=0.015)
    if not (SHARED.is_dir() and models.efficientdet):
        yield Unmeasured("the host's share in EfficientDet-Lite0, the YOLOs and the palm detector")
        return
    rounds = max(setup.rounds // 3, 1)
    yield from _rows(models.efficientdet, _RKNPU, rounds, limit=0.7, goal=0.25, own_limit=0.2)
    for name, limit in _RECENT_LIMITS.items():
        yield from _rows(Model(name, shared_model(name)), _RKNPU, rounds, limit)
