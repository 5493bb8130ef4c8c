"""The phrases that the partition report's terminal form and its page share."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from pydelegate.compiler.plan import Plan
from pydelegate.tools import units
from pydelegate.tools.advice import with_sound_advice
from pydelegate.tools.partition import NodeReport, PartitionDetails, PartitionReport, Reason, report_plans
from pydelegate.tools.stages import CoreShare

_WIDEST_NODES = 40  # characters; the table of nodes has them all
PARTITION_HEADINGS = ("Partition", "Nodes", "MACs", "In", "Out", "Memory", "Tasks", "Est. ms", "Ended by")
PARTITION_NUMBERS = range(2, 8)  # the columns that hold figures
STAGES_TITLE = "What each core does; a barrier ends each stage"
STAGE_HEADINGS = ("Partition", "Stage", "Shared by")
_LONGEST_TALLY = 4


def setting(report: PartitionReport) -> str:
    return f"Compiled for {report.target} with policy {report.policy}. Times are estimates, not measurements."


def turned_off(reasons: Mapping[str, str]) -> list[str]:
    return [f"Turned off: {what}, since {why}." for what, why in reasons.items()]


def headlines(report: PartitionReport) -> list[tuple[str, str, str]]:
    """Give a label, a figure and a note for each line of the summary."""
    parts = report.partition_details
    jobs, tasks = sum(part.jobs for part in parts), sum(part.tasks for part in parts)
    bytes_in, bytes_out = sum(part.bytes_in for part in parts), sum(part.bytes_out for part in parts)
    operations, macs = (report.ops_delegated, report.ops_total), (report.macs_delegated, report.macs_total)
    return [
        ("NPU partitions", str(report.partitions), f"{units.counted(jobs, 'job')}, {units.counted(tasks, 'task')}"),
        ("Operations on the NPU", units.share(*operations), " of ".join(map(str, operations))),
        ("MACs on the NPU", units.share(*macs), " of ".join(map(units.macs, macs))),
        (
            "Crossing boundaries",
            units.size(report.boundary_bytes),
            f"{units.size(bytes_in)} in, {units.size(bytes_out)} out",
        ),
        ("NPU memory", units.size(report.npu_memory_bytes), "weights and activations"),
        ("Estimated NPU time", f"{report.estimated_ms:.2f} ms", f"{_cores(report)} at {report.clock_mhz:g} MHz"),
    ]


def _cores(report: PartitionReport) -> str:
    """Name the number of cores that have work, which may be fewer than were offered."""
    used = max((len(stage.cores) for part in report.partition_details for stage in part.stages), default=1)
    return ("one core", "two cores", "three cores")[used - 1]


def stage_cells(part: PartitionDetails, number: int) -> list[str]:
    """Give a stage's cells, under STAGE_HEADINGS."""
    return [place(part.index), str(number), part.stages[number].shared_by or "not shared"]


def core_share(share: CoreShare) -> str:
    nodes = f"{'node' if len(share.nodes) == 1 else 'nodes'} {units.ranges(list(share.nodes))}"
    return f"{nodes}: {units.counted(share.tasks, 'task')}, {share.estimated_ms:.3f} ms"


def why_nothing_is_delegated(plans: Sequence[Plan]) -> str | None:
    """Give the costliest reason, as `partition` would. Returns None if a node is delegated."""
    if any(plan.partitions for plan in plans):
        return None
    return nothing_delegated(report_plans("", list(map(with_sound_advice, plans))))


def nothing_delegated(report: PartitionReport) -> str:
    if not report.reasons:
        return "nothing delegated: the model has no operations"
    reason = report.reasons[0]
    return f"nothing delegated: {next(iter(reason.values))}. Rule: {reason.rule}"


def explanation(reason: Reason) -> list[tuple[str, str]]:
    """Explain a reason in labelled lines."""
    return [("Rule", reason.rule), ("Found", tally(reason.values, "; ")), *(("Change", line) for line in reason.advice)]


def tally(counts: Mapping[str, int], separator: str = ", ") -> str:
    """Spell counted names, such as "ADD (x3), MUL"."""
    items = [name if count == 1 else f"{name} (x{count})" for name, count in counts.items()]
    if len(items) > _LONGEST_TALLY + 1:
        items[_LONGEST_TALLY:] = [f"and {len(items) - _LONGEST_TALLY} more"]
    return separator.join(items)


def place(partition: int | None) -> str:
    return "CPU" if partition is None else f"NPU {partition}"


def node_number(subgraph: int, index: int) -> str:
    return f"{subgraph}:{index}" if subgraph else str(index)


def node_time(node: NodeReport) -> str:
    if node.fused_into is not None:
        return f"fused into {node.fused_into}"
    return f"{node.estimated_ms:.3f} ms" if node.estimated_ms else "needs no task"


def partition_cells(report: PartitionReport, part: PartitionDetails) -> list[str]:
    """Give a partition's row, under PARTITION_HEADINGS."""
    enders = Counter(n.op for n in report.nodes if n.subgraph == part.subgraph and n.index in part.ended_by)
    nodes = textwrap.shorten(units.ranges(list(part.nodes)), _WIDEST_NODES, placeholder=" …")
    return [
        place(part.index),
        f"subgraph {part.subgraph}: {nodes}" if part.subgraph else nodes,
        units.macs(part.macs),
        *map(units.size, (part.bytes_in, part.bytes_out, part.npu_memory_bytes)),
        str(part.tasks),
        f"{part.estimated_ms:.2f}",
        tally(enders) or "the graph's end",
    ]
