"""The simulator against XNNPACK on float models and on the 640-pixel YOLOs, all on one thread."""

from collections.abc import Iterator
from typing import Any

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import SHARED
from benchmarks.timing import OnCpu, Simulated, Times, time_in_turns

FLOATS = ("hand_landmark_lite", "mobilenet_v1_0.25_224_float")
YOLOS = ("yolov8n_640_int8", "yolo11n_640_int8")


def _times(name: str, rounds: int, **options: Any) -> list[Times]:
    path = SHARED / "corpus" / "recent" / f"{name}.tflite"
    ours, theirs = time_in_turns([Simulated(path, **options), OnCpu(path)], rounds)
    assert ours.device, f"nothing of {name} was delegated"
    return [ours, theirs]


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    if not SHARED.is_dir():
        yield Unmeasured("simulating float models and YOLOs")
        return
    for name in FLOATS:
        ours, theirs = _times(name, setup.rounds, fp16=1, policy="all")
        yield Row(f"{name}: in the engine", ours.device, "XNNPACK", theirs.invoke, "ms", 1.75, goal=1.5)
    for name in YOLOS:
        ours, theirs = _times(name, setup.rounds)
        yield Row(f"{name}: simulated", ours.invoke, "XNNPACK", theirs.invoke, "ms", 1.75, goal=1)
