"""What a partition report leads with: whether the delegate pays, where the time goes, and what to change."""

from collections.abc import Iterator

from pydelegate.compiler.plan.policy import QUICKER_ON_THE_CPU, WORTH_THE_TRIP
from pydelegate.compiler.refusals import NoChangeNeeded
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.timing import stock_timing
from pydelegate.tools import units, wording
from pydelegate.tools.partition import NodeReport, PartitionReport

_LISTED_NODES = 3
_WORTH_A_WORD = 0.1  # of the whole time
_SHORTEST_SHARED_MS = 1  # below this, the barriers between cores take most of what they save
_LEVEL = 1.05  # the estimates cannot tell apart times that are nearer than this


def verdict(report: PartitionReport) -> str:
    ours, alone = report.estimated_total_ms, report.estimated_cpu_only_ms
    if not report.partitions:
        return f"The CPU runs it all: about {_ms(alone)} on one Cortex-A76 core."
    if max(ours, alone) < _LEVEL * min(ours, alone):
        outcome = "no quicker"
    else:
        outcome = f"{alone / ours:.1f} times as fast" if ours < alone else f"{ours / max(alone, 1e-3):.1f} times SLOWER"
    return f"About {_ms(ours)} an inference, against {_ms(alone)} on one Cortex-A76 core alone: {outcome}."


def shares(report: PartitionReport) -> list[tuple[str, str, str]]:
    """Give a label, a time and a note for each part of an inference."""
    on_npu = [(node.estimated_ms or 0, node) for node in report.nodes if node.delegated]
    on_cpu = [(node.estimated_cpu_ms, node) for node in report.nodes if not node.delegated]
    rows = [
        ("NPU", _ms(report.estimated_ms), _costliest(on_npu)),
        ("Host", _ms(report.estimated_host_ms), f"handing over {units.size(report.boundary_bytes)}"),
        ("CPU nodes", _ms(report.estimated_cpu_nodes_ms), _costliest(on_cpu)),
    ]
    if report.partitions:
        return rows
    return rows[2:] if on_cpu else []


def changes(report: PartitionReport) -> list[str]:
    """List what the user could change, the most rewarding first."""
    found = sorted(_changes(report), key=lambda change: -change[0])
    return list(dict.fromkeys(text for ms, text in found if ms >= _WORTH_A_WORD * report.estimated_total_ms))


def _changes(report: PartitionReport) -> Iterator[tuple[float, str]]:
    """Yield each possible change, with the time that it bears on."""
    total, by_policy = report.estimated_total_ms, 0.0
    if total > report.estimated_cpu_only_ms:
        yield total, "Use policy:fast, which leaves on the CPU what is quicker there."
    for reason in report.reasons:
        if reason.rule in (QUICKER_ON_THE_CPU.text, WORTH_THE_TRIP.text):
            by_policy += reason.estimated_ms
        elif advice := [line for line in reason.advice if reason.cuts or not isinstance(line, NoChangeNeeded)]:
            yield reason.estimated_ms, f"{wording.tally(reason.ops)} on the CPU: {' '.join(advice)}"
    if report.target == KernelDriver.ROCKET:
        rocket, rknpu = stock_timing(KernelDriver.ROCKET), stock_timing(KernelDriver.RKNPU)
        yield (
            report.estimated_ms + by_policy,
            f"Rockchip's kernel runs the NPU at {rknpu.clock_mhz:g} MHz, and saves rocket's {1000 * rocket.task_ms:g} "
            "us for each task. To see what that gives, pass -o target:rknpu.",
        )
    elif report.cores == 1 and report.estimated_ms >= _SHORTEST_SHARED_MS:
        yield report.estimated_ms, "Three cores can share the NPU's work. To see what that gives, add cores:0,1,2."
    if floats := _floats_crossing(report):
        host_ms = report.estimated_host_ms * floats / report.boundary_bytes
        yield host_ms, f"The host converts {units.size(floats)} of floats. 8-bit inputs and outputs are less to copy."


def _floats_crossing(report: PartitionReport) -> int:
    """Count the bytes of floats that the host converts to or from 8 bits."""
    converters = [node for node in report.nodes if node.delegated and node.op in ("QUANTIZE", "DEQUANTIZE")]
    made = {(node.subgraph, tensor.index) for node in report.nodes for tensor in node.outputs}
    given = [tensor for node in converters for tensor in node.inputs if (node.subgraph, tensor.index) not in made]
    results = [tensor for node in converters if node.is_output for tensor in node.outputs]
    return sum(tensor.bytes for tensor in given + results if tensor.dtype == "float32")


def _costliest(nodes: list[tuple[float, NodeReport]]) -> str:
    listed = [
        f"{wording.node_number(node.subgraph, node.index)} {node.op} {_ms(ms)}"
        for ms, node in sorted(nodes, key=lambda pair: -pair[0])[:_LISTED_NODES]
        if ms
    ]
    return f"costliest: {', '.join(listed)}" if listed else ""


def _ms(ms: float) -> str:
    return f"{ms:.1f} ms" if ms >= 10 else f"{ms:.2f} ms" if ms >= 0.01 or not ms else f"{ms:.3f} ms"
