"""What a partition report leads with: whether the delegate pays, where the time goes, and what would be quicker."""

import shlex

from pydelegate.tools import units, wording
from pydelegate.tools.partition import Alternative, NodeReport, PartitionReport

ALTERNATIVE_HEADINGS = ("Quicker with", "Inference", "Gain", "Partitions", "Options")
ALTERNATIVE_NUMBERS = (1, 2, 3)  # the columns that hold figures
NO_ALTERNATIVE = "Neither the other kernel, nor half precision, nor more NPU cores would make it quicker."
_LISTED_NODES = 3
_WORTH_A_WORD = 0.1  # of the whole time
_LEVEL = 1.05  # the estimates cannot tell apart times that are nearer than this


def verdict(report: PartitionReport) -> str:
    ours, alone = report.estimated_total_ms, report.estimated_cpu_only_ms
    if not report.partitions:
        return f"The CPU runs it all: about {units.ms(alone)} on one core."
    return f"About {units.ms(ours)} an inference, against {units.ms(alone)} on one CPU core: {_outcome(ours, alone)}."


def on_four_cores(report: PartitionReport) -> str:
    """Give the verdict again for a program that lets TFLite use four threads."""
    ours, alone = report.estimated_total_four_threads_ms, report.estimated_cpu_only_four_threads_ms
    if not report.partitions:
        return f"On four cores, with four threads, about {units.ms(alone)}."
    against = f"{units.ms(alone)} on four CPU cores: {_outcome(ours, alone)}."
    if units.ms(ours) == units.ms(report.estimated_total_ms):
        return f"Against {against}"
    return f"With four threads for TFLite, {units.ms(ours)}, against {against}"


def _outcome(ours: float, alone: float) -> str:
    if max(ours, alone) < _LEVEL * min(ours, alone):
        return "no quicker"
    return f"{alone / ours:.1f} times as fast" if ours < alone else f"{ours / max(alone, 1e-3):.1f} times SLOWER"


def shares(report: PartitionReport) -> list[tuple[str, str, str]]:
    """Give a label, a time and a note for each part of an inference that there is."""
    on_npu = [node for node in report.nodes if node.delegated]
    on_cpu = [node for node in report.nodes if not node.delegated]
    rows = []
    if on_npu:
        rows.append(("NPU", units.ms(report.estimated_ms), _costliest(on_npu)))
        rows.append(("Host", units.ms(report.estimated_host_ms), _handing_over(report)))
    if on_cpu:
        rows.append(("CPU nodes", units.ms(report.estimated_cpu_nodes_ms), _costliest(on_cpu)))
    return rows


def alternative_cells(report: PartitionReport, alternative: Alternative) -> list[str]:
    """Give an alternative's row, under ALTERNATIVE_HEADINGS."""
    first, *others = alternative.choices  # a kernel comes first
    if alternative.clock_mhz != report.clock_mhz:
        first += f" at {alternative.clock_mhz:g} MHz"
    gain = report.estimated_total_ms / alternative.estimated_total_ms
    return [
        ", ".join([first, *others]),
        units.ms(alternative.estimated_total_ms),
        f"{gain:.1f}x" if gain >= _LEVEL else f"{gain:.2f}x",
        str(alternative.partitions),
        f"-o {shlex.quote(alternative.options)}",
    ]


def _handing_over(report: PartitionReport) -> str:
    parts = report.partition_details
    bytes_in, bytes_out = sum(part.bytes_in for part in parts), sum(part.bytes_out for part in parts)
    note = f"handing {units.size(bytes_in)} to the NPU, and {units.size(bytes_out)} back"
    floats = _floats_crossing(report)
    converting_ms = report.estimated_host_ms * floats / max(report.boundary_bytes, 1)
    if converting_ms >= _WORTH_A_WORD * report.estimated_total_ms:
        note += f"; that converts {units.size(floats)} of floats, so export it with 8-bit inputs and outputs"
    return note


def _floats_crossing(report: PartitionReport) -> int:
    """Count the bytes of the model's own float inputs and outputs that the host converts to or from 8 bits."""
    converters = [node for node in report.nodes if node.delegated and node.op in ("QUANTIZE", "DEQUANTIZE")]
    made = {(node.subgraph, tensor.index) for node in report.nodes for tensor in node.outputs}
    given = [tensor for node in converters for tensor in node.inputs if (node.subgraph, tensor.index) not in made]
    results = [tensor for node in converters if node.is_output for tensor in node.outputs]
    return sum(tensor.bytes for tensor in given + results if tensor.dtype == "float32")


def _costliest(nodes: list[NodeReport]) -> str:
    if len(nodes) == 1:
        return _name(nodes[0])
    costliest = sorted(nodes, key=lambda node: -node.time_ms)[:_LISTED_NODES]
    listed = [f"{_name(node)} {units.ms(node.time_ms)}" for node in costliest if node.time_ms]
    return f"costliest: {', '.join(listed)}" if listed else ""


def _name(node: NodeReport) -> str:
    return f"{node.op} (node {wording.node_number(node.subgraph, node.index)})"
