"""One inference on three cores against one, by the cost model."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import SHARED, Model, shared_model
from pydelegate.compiler import plan_graph
from pydelegate.compiler.plan import Plan
from pydelegate.npu.abi import RKNPU_CORES
from pydelegate.tools.jobs import estimate_program
from pydelegate.tools.session import plan_model

ESTIMATES = True

_YOLO_MS = 4.8


def _plans(path: Path, **options: str) -> list[Plan]:
    return list(plan_model(path, {"device": "sim", "target": "rknpu", **options}))


def _on_all_cores(plan: Plan) -> Plan:
    return plan_graph(plan.graph, replace(plan.settings, cores=RKNPU_CORES))


def _ms(plan: Plan) -> float:
    return sum(estimate_program(partition.program).ms for partition in plan.partitions)


def _gain(model: Model, limit: float, **options: str) -> Row:
    (plan,) = _plans(model.path, **options)
    return Row(f"{model.name} on three cores", _ms(_on_all_cores(plan)), "one core", _ms(plan), "ms", limit)


def _least_gain() -> Row:
    """Find the corpus model that gains least, of those that use several cores. The others keep their program."""
    rows = []
    for path in sorted(SHARED.glob("corpus/*/*.tflite")):
        for plan in _plans(path, fp16="1"):
            shared = _on_all_cores(plan)
            if any(any(partition.program.job_cores) for partition in shared.partitions):
                rows.append(Row(f"The least gain: {path.stem}", _ms(shared), "one core", _ms(plan), "ms", 1))
    return max(rows, key=lambda row: row.ratio)


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    yield replace(_gain(setup.models.v1, 0.72), goal=1 / 1.5)
    yield _gain(setup.models.mobiledet, 0.6)
    if not SHARED.is_dir():
        yield Unmeasured("YOLOv8n, DeiT and the corpus on three cores")
        return
    yield (yolo := _gain(Model("YOLOv8n", shared_model("yolov8n_640_int8")), 1 / 1.7))
    yield Row(yolo.what, yolo.ours, "the goal", _YOLO_MS, "ms", 1)
    yield _gain(Model("DeiT-tiny", shared_model("deit_tiny_int8")), 0.76, fp16="1", policy="all")
    yield _least_gain()
