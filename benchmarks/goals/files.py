"""A whole inference on three of rocket's cores against one, by the cost model, with every copy and sync."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import SHARED, shared_model
from pydelegate.compiler import plan_graph
from pydelegate.npu.abi import RKNPU_CORES
from pydelegate.tools.partition import report_plans
from pydelegate.tools.session import plan_model

ESTIMATES = True


def _row(what: str, path: Path, limit: float, **options: str) -> Row:
    alone = list(plan_model(path, {"device": "sim", "target": "rocket", **options}))
    shared = [plan_graph(plan.graph, replace(plan.settings, cores=RKNPU_CORES)) for plan in alone]
    three_ms, one_ms = (report_plans(what, plans).estimated_total_ms for plans in (shared, alone))
    return Row(what, three_ms, "one core", one_ms, "ms", limit)


def _least_gain() -> Row:
    """Find the corpus model that gains least, of those whose plan changes."""
    paths = sorted(SHARED.glob("corpus/*/*.tflite"))
    rows = (_row(f"The least gain: {path.stem}", path, 1, fp16="1") for path in paths)
    return max((row for row in rows if row.ours != row.peer), key=lambda row: row.ratio)


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    yield _row("MobileNetV1 on three cores of rocket", setup.models.v1.path, 1 / 1.3)
    yield _row("MobileDet on three cores of rocket", setup.models.mobiledet.path, 1 / 1.5)
    if not SHARED.is_dir():
        yield Unmeasured("YOLOv8n and the corpus on three cores of rocket")
        return
    yield _row("YOLOv8n on three cores of rocket", shared_model("yolov8n_640_int8"), 1 / 1.5)
    yield _least_gain()
