"""The host's work on a detector's head, against what the cost model charges for it in this machine's memcpy."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.goals import Row, Setup
from pydelegate.compiler.host_cost import task_bytes
from pydelegate.driver.packing.head import Unpacker
from pydelegate.head import Arithmetic, HostTask, PostProcessing, RowMaximum, SoftmaxSum
from pydelegate.program import Program, Region
from pydelegate.tools.session import plan_model
from synthetic import heads
from synthetic.nets import Net

_COPIED_BYTES = 1 << 26  # past any cache, as is the board's figure
_SIDES = (80, 40, 20)
_LIMIT = 1.5


def _yolov8(net: Net) -> list[Any]:
    return [heads.anchor_free(net, _SIDES)]


def _yolov10(net: Net) -> list[Any]:
    return list(heads.with_best_scores(net, *_yolov8(net)))


def _yolov5(net: Net) -> list[Any]:
    return [heads.anchor_based(net, _SIDES)]


def _efficientdet(net: Net) -> list[Any]:
    return list(heads.single_shot(net, (40, 20, 10, 5, 3), 9, 90, 0, max_detections=25))


# Each with the kinds of task that get a row of their own.
_HEADS: tuple[tuple[str, str, Callable[[Net], list[Any]], tuple[type, ...]], ...] = (
    ("YOLOv8", "int8", _yolov8, (SoftmaxSum, Arithmetic)),
    ("YOLOv8", "float32", _yolov8, (SoftmaxSum, Arithmetic)),
    ("YOLOv10", "int8", _yolov10, (RowMaximum,)),
    ("YOLOv10", "float32", _yolov10, (RowMaximum,)),
    ("YOLOv5", "int8", _yolov5, ()),
    ("YOLOv5", "float32", _yolov5, ()),
    ("EfficientDet", "int8", _efficientdet, (PostProcessing,)),
)


def _milliseconds(call: Callable[[], object]) -> float:
    started = time.thread_time()
    call()
    return 1000 * (time.thread_time() - started)


def _unpacker(program: Program, dtype: str) -> Unpacker:
    """Put logits in the NPU's place, of which few are high."""
    logits = np.random.default_rng(0).standard_normal(program.sizes[Region.OUTPUT], np.float32)
    stored = (logits[::2] * 3 - 6).astype(np.float16) if dtype == "float32" else (logits * 16 - 40).astype(np.int8)
    unpacker = Unpacker(program.outputs, program.head, stored.view(np.uint8))
    for port in unpacker.ports:
        port.attach(np.ones(port.binding.size, port.binding.dtype))
    return unpacker


def measure(setup: Setup) -> Iterator[Row]:
    copy = partial(np.copyto, *(np.ones(_COPIED_BYTES, np.uint8) for _ in range(2)))
    for name, dtype, build, kinds in _HEADS:
        net = Net(0, dtype)
        model = setup.saved("head", net.build(*build(net)))
        (plan,) = plan_model(model, {"device": "sim", "target": "rknpu", "policy": "all", "fp16": "1"})
        program = plan.partitions[0].program
        assert program.head, "the NPU has kept the head"
        calls = [copy, *_unpacker(program, dtype).calls]  # the copy empties the caches, as the kernel's sync does
        copy_ms, *times = np.median([list(map(_milliseconds, calls)) for _ in range(setup.rounds)], axis=0).tolist()
        ms_a_byte = copy_ms / _COPIED_BYTES
        handed = program.sizes[Region.OUTPUT] + sum(b.size * np.dtype(b.dtype).itemsize for b in program.outputs)
        charge = (handed + program.head.copied_bytes) * ms_a_byte
        yield Row(f"{name} {dtype}: all of unpacking", sum(times), "charged", charge, "ms", _LIMIT, 1)
        tasks = [(task, ms) for task, ms in zip(program.head.tasks, times, strict=False) if isinstance(task, HostTask)]
        for kind in kinds:
            own = [(task, ms) for task, ms in tasks if isinstance(task.kernel, kind)]
            charge = sum(task_bytes(task.kernel, task.is_float, task.size) for task, _ in own) * ms_a_byte
            yield Row(f"… {kind.__name__}", sum(ms for _, ms in own), "charged", charge, "ms", _LIMIT, 1)
