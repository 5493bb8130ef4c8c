"""What detectors take on one rknpu core, by the estimates, and what they gain from heads on the host."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import SHARED, shared_model
from pydelegate.compiler import plan_graph
from pydelegate.compiler.ops.detection import HOST_DETECTION
from pydelegate.compiler.plan import Plan
from pydelegate.compiler.rewrites.host_nodes import HOST_HEAD
from pydelegate.compiler.target import Target
from pydelegate.npu.commands import KernelDriver
from pydelegate.tools.partition import PartitionReport, report_plans
from pydelegate.tools.session import plan_model

ESTIMATES = True

_STRATEGIES = frozenset({HOST_HEAD.name, HOST_DETECTION.name})
_OPTIONS = {"device": "sim", "target": "rknpu", "fp16": "1"}


def _report(name: str) -> PartitionReport:
    return report_plans(name, plan_model(shared_model(name), _OPTIONS))


def _total_ms(plan: Plan, target: Target) -> float:
    return report_plans("", [plan_graph(plan.graph, replace(plan.settings, target=target))]).estimated_total_ms


def _worst_against_without() -> Iterator[Row]:
    paths = [path for path in sorted(SHARED.glob("corpus/*/*.tflite")) if "yolo" in path.name or "det" in path.name]
    plans = {path.stem: plan_model(path, _OPTIONS)[0] for path in paths}
    for kernel in KernelDriver:
        targets = Target.of(kernel), Target.of(kernel, _STRATEGIES)
        times = {name: [_total_ms(plan, target) for target in targets] for name, plan in plans.items()}
        times = {name: pair for name, pair in times.items() if pair[0] != pair[1]}
        name, (ours, without) = max(times.items(), key=lambda item: item[1][0] / item[1][1])
        yield Row(f"{kernel}, the worst of {len(times)}: {name}", ours, "without", without, "ms", 1)


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    if not SHARED.is_dir():
        yield Unmeasured("the detectors' estimates")
        return
    for title, name in (("YOLOv8n", "yolov8n_640_int8"), ("YOLO11n", "yolo11n_640_int8")):
        report = _report(name)
        beside_npu = report.estimated_host_ms + report.estimated_cpu_nodes_ms
        yield Row(f"{title}: the host and the CPU's nodes", beside_npu, "target", 1.9, "ms", 1)
    whole_ms = _report("efficientdet_tflite_lite0_int8_v1").estimated_total_ms
    yield Row("EfficientDet-Lite0: the whole inference", whole_ms, "target", 7.5, "ms", 1)
    yield from _worst_against_without()
