"""The phrases that the partition report's terminal form and its page share."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from pydelegate.compiler.plan import Plan
from pydelegate.npu.chip import CHIPS
from pydelegate.tools import units
from pydelegate.tools.advice import with_sound_advice
from pydelegate.tools.partition import NodeReport, PartitionDetails, PartitionReport, report_plans
from pydelegate.tools.reasons import Reason
from pydelegate.tools.stages import CoreShare

_WIDEST_NODES = 40  # characters; the table of nodes has them all
PARTITION_HEADINGS = ("Partition", "Nodes", "MACs", "In", "Out", "Memory", "Tasks", "Est. ms", "Ended by")
PARTITION_NUMBERS = range(2, 8)  # the columns that hold figures
REASONS_TITLE = "Why nodes stay on the CPU, the costliest reason first"
STAGES_TITLE = "What each core does; a barrier ends each stage"
STAGE_HEADINGS = ("Partition", "Stage", "Shared by")


def setting(report: PartitionReport) -> str:
    chip, npu = CHIPS[report.chip], f"{_cores(report)} at {report.clock_mhz:g} MHz"
    if report.measured_times:
        npu += ", by the board's own times"
    target = f"{report.target} on the {chip} (experimental)" if chip.is_experimental else report.target
    return f"Compiled for {target} with policy {report.policy}, on {npu}. Times are estimates, not measurements."


def turned_off(reasons: Mapping[str, str]) -> list[str]:
    return [f"Turned off: {what}, since {why}." for what, why in reasons.items()]


def headlines(report: PartitionReport) -> list[tuple[str, str, str]]:
    """Give a label, a figure and a note for each line of the summary."""
    parts = report.partition_details
    jobs, tasks = sum(part.jobs for part in parts), sum(part.tasks for part in parts)
    operations, macs = (report.ops_delegated, report.ops_total), (report.macs_delegated, report.macs_total)
    return [
        ("NPU partitions", str(report.partitions), f"{units.counted(jobs, 'job')}, {units.counted(tasks, 'task')}"),
        ("Operations on the NPU", units.share(*operations), " of ".join(map(str, operations))),
        ("MACs on the NPU", units.share(*macs), " of ".join(map(units.macs, macs))),
        ("NPU memory", units.size(report.npu_memory_bytes), "weights and activations"),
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
    report = report_plans("", list(map(with_sound_advice, plans)))
    cause = nothing_delegated(report)
    return f"{cause}. Rule: {report.reasons[0].rule}" if report.reasons else cause


def nothing_delegated(report: PartitionReport) -> str:
    """Name the main cause. Its rule is the first reason's."""
    if not report.reasons:
        return "nothing delegated: the model has no operations"
    return f"nothing delegated: {next(iter(report.reasons[0].values))}"


def reason_numbers(report: PartitionReport) -> dict[tuple[int, int], int]:
    """Give the number of each CPU node's reason, by the node's subgraph and index."""
    return {node: number for number, reason in enumerate(report.reasons, 1) for node in reason.nodes}


def reason_costs(reason: Reason) -> str:
    costs = [units.counted(len(reason.nodes), "node")]
    if reason.macs:
        costs.append(f"{units.macs(reason.macs)} MACs")
    if reason.boundary_bytes:
        costs.append(f"{units.size(reason.boundary_bytes)} crossing")
    if reason.cuts:
        costs.append(units.counted(reason.cuts, "cut"))
    total = f"; {units.ms(reason.estimated_ms)} in all" if reason.estimated_ms else ""
    return ", ".join(costs) + total


def explanation(reason: Reason) -> list[tuple[str, str]]:
    """Explain a reason in labelled lines."""
    found = tally(reason.values, "; ", longest=2)
    return [("Rule", reason.rule), ("Found", found), *(("Change", line) for line in reason.advice)]


def tally(counts: Mapping[str, int], separator: str = ", ", longest: int = 4) -> str:
    """Spell counted names, such as "ADD (x3), MUL"."""
    items = [name if count == 1 else f"{name} (x{count})" for name, count in counts.items()]
    if len(items) > longest + 1:
        items[longest:] = [f"and {len(items) - longest} more"]
    return separator.join(items)


def result_shapes(node: NodeReport) -> str:
    return tally(Counter(units.shape(tensor.shape) for tensor in node.outputs), longest=1)


def place(partition: int | None) -> str:
    return "CPU" if partition is None else f"NPU {partition}"


def node_number(subgraph: int, index: int) -> str:
    return f"{subgraph}:{index}" if subgraph else str(index)


def why_no_time(node: NodeReport) -> str:
    """Say why a node takes no time of its own."""
    if node.on_host:
        return "computed by the host"
    if node.fused_into is not None:
        return f"fused into node {node.fused_into}"
    return "needs no task"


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
