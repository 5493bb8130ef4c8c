"""By the estimates, the default plan of no model is slower than that of policy:all, or than the CPU alone."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import SHARED
from pydelegate.compiler import plan_graph
from pydelegate.compiler.target import Target
from pydelegate.npu.commands import KernelDriver
from pydelegate.tools.partition import PartitionReport, report_plans
from pydelegate.tools.session import plan_model

ESTIMATES = True


def _reports() -> Iterator[tuple[PartitionReport, PartitionReport]]:
    """With fp16:1, and also without it where the model has floats."""
    for path in sorted(SHARED.glob("corpus/*/*.tflite")):
        read = plan_model(path, {"device": "sim", "policy": "all"})
        has_floats = any(t.dtype == "float32" for plan in read for op in plan.graph.operations for t in op.outputs)
        for target in KernelDriver:
            for fp16 in {False, has_floats}:
                settings = replace(read[0].settings, target=Target.of(target), fp16=fp16)
                fast, everything = (
                    report_plans(path.stem, [plan_graph(plan.graph, replace(settings, policy=policy)) for plan in read])
                    for policy in ("fast", "all")
                )
                yield fast, everything


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    if not SHARED.is_dir():
        yield Unmeasured("the default plans of the corpus")
        return
    pairs = [(fast, everything) for fast, everything in _reports() if everything.partitions]
    for target in KernelDriver:
        own = [pair for pair in pairs if pair[0].target == target]
        # A plan that is the same as its peer is level with it, and says nothing.
        against = {
            "policy:all": [(a, b.estimated_total_ms) for a, b in own if a.ops_delegated < b.ops_delegated],
            "CPU alone": [(a, a.estimated_cpu_only_ms) for a, _ in own if a.partitions],
        }
        for peer, rows in against.items():
            worst, peer_ms = max(rows, key=lambda row: row[0].estimated_total_ms / row[1])
            what = f"{target}, the worst of {len(rows)}: {worst.model}"
            yield Row(what, worst.estimated_total_ms, peer, peer_ms, "ms", 1)
