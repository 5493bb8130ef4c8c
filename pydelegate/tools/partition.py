"""Reports what runs where, and why. The decisions are the delegate's own; this only adds them up."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydelegate.compiler.plan import Partition, Plan, processor
from pydelegate.delegate import DelegateState
from pydelegate.graph import Operation, Tensor
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.timing import Estimate
from pydelegate.tools.advice import with_sound_advice
from pydelegate.tools.jobs import DelegateOptions, estimate_program, with_clock
from pydelegate.tools.reasons import Reason, computed_inputs, rank_reasons
from pydelegate.tools.session import planned, plans_of
from pydelegate.tools.stages import StageReport, node_times, stage_reports


@dataclass(frozen=True)
class TensorInfo:
    index: int
    name: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int


@dataclass(frozen=True)
class NodeReport:
    subgraph: int
    index: int
    op: str
    detail: str  # kernel, stride and fused activation
    delegated: bool
    partition: int | None
    macs: int
    estimated_ms: float | None  # NPU nodes only
    fused_into: int | None  # the node whose task also computes this one, and holds its time
    on_host: bool  # it is part of a head, which the delegate computes while it unpacks; its time is in the host's
    reason: str | None  # CPU nodes only, as are the three below: `value` and `rule` in one line
    rule: str | None
    value: str | None
    advice: str | None
    inputs: tuple[TensorInfo, ...]  # without constants
    outputs: tuple[TensorInfo, ...]
    is_output: bool  # one of its results leaves the subgraph
    estimated_cpu_ms: float  # on one large core, wherever it runs

    @property
    def time_ms(self) -> float:
        """The estimate for the side that runs it."""
        return (self.estimated_ms or 0) if self.delegated else self.estimated_cpu_ms


@dataclass(frozen=True)
class PartitionDetails:
    index: int
    subgraph: int
    nodes: tuple[int, ...]
    macs: int
    bytes_in: int
    bytes_out: int
    npu_memory_bytes: int
    jobs: int
    tasks: int
    estimated_cycles: int
    estimated_traffic_bytes: int
    estimated_ms: float
    ended_by: tuple[int, ...]  # the CPU nodes that read its results
    stages: tuple[StageReport, ...]
    estimated_host_ms: float


@dataclass(frozen=True)
class Alternative:
    """The plan that some other options give."""

    choices: tuple[str, ...]  # in words
    options: str  # for -o: the user's own, with the changes
    clock_mhz: float
    partitions: int
    estimated_total_ms: float


@dataclass(frozen=True)
class PartitionReport:
    model: str
    chip: str
    target: KernelDriver
    policy: str
    clock_mhz: float
    partitions: int
    ops_total: int
    ops_delegated: int
    macs_total: int
    macs_delegated: int
    boundary_bytes: int
    npu_memory_bytes: int
    estimated_ms: float  # the NPU's part alone
    partition_details: tuple[PartitionDetails, ...]
    reasons: tuple[Reason, ...]  # the costliest first
    nodes: tuple[NodeReport, ...]
    cores: int  # that it was compiled for
    estimated_host_ms: float  # handing tensors to the NPU and back, with any head, on one large core
    estimated_cpu_nodes_ms: float
    estimated_total_ms: float  # those two and the NPU's part
    estimated_cpu_only_ms: float  # the same core, with no delegate
    estimated_total_four_threads_ms: float  # the last two again, where TFLite has four threads
    estimated_cpu_only_four_threads_ms: float
    turned_off: dict[str, str] = field(default_factory=dict)  # what failed the check on this board, and how
    measured_times: bool = False  # the estimates rest on a board's own times, and not on the published ones
    alternatives: tuple[Alternative, ...] | None = None  # the slowest first; None if none were planned

    @property
    def macs_percent(self) -> float:
        """The NPU's share of the MACs. A model without MACs counts its operations instead."""
        if self.macs_total:
            return 100 * self.macs_delegated / self.macs_total
        return 100 * self.ops_delegated / max(self.ops_total, 1)


def partition(model: Path, options: DelegateOptions | None = None, clock_mhz: float | None = None) -> PartitionReport:
    """Let the delegate partition and compile a model, and report what it did."""
    return report_state(model, planned(model, with_clock(options, clock_mhz)))


def report_state(model: Path, state: DelegateState) -> PartitionReport:
    """Report what a delegate has planned, with advice that fits each node."""
    # Where an input's size is open, the nodes are first claimed under policy:all, whatever the user's policy.
    plans = [replace(plan, settings=replace(plan.settings, policy=state.options.policy)) for plan in plans_of(state)]
    report = report_plans(Path(model).name, list(map(with_sound_advice, plans)))
    return replace(report, turned_off=state.turned_off)


def report_plans(name: str, plans: Sequence[Plan]) -> PartitionReport:
    settings = plans[0].settings
    details: list[PartitionDetails] = []
    nodes: list[NodeReport] = []
    for subgraph, plan in enumerate(plans):
        placed: dict[int, _NodeOnNpu] = {}
        cpu_readers = _cpu_readers(plan)
        for part in plan.partitions:
            cost = estimate_program(part.program, settings.target.timing)
            placed.update(_place(len(details), part, cost))
            details.append(_details(len(details), subgraph, plan, part, cost, cpu_readers))
        leaving = {tensor.index for tensor in plan.graph.outputs}
        nodes += [_node(subgraph, plan, op, placed.get(op.index), leaving) for op in plan.graph.operations]
    npu_ms, host_ms = sum(part.estimated_ms for part in details), sum(part.estimated_host_ms for part in details)
    cpu_nodes_ms = math.fsum(node.estimated_cpu_ms for node in nodes if not node.delegated)
    four_threads_ms = [
        processor.node_ms(op, settings.target) / processor.four_core_gain(op)
        for plan in plans
        for op in plan.graph.operations
    ]
    cpu_nodes_four_ms = math.fsum(ms for ms, node in zip(four_threads_ms, nodes, strict=True) if not node.delegated)
    return PartitionReport(
        model=name,
        chip=settings.target.chip.name,
        target=settings.target.kernel,
        policy=settings.policy,
        clock_mhz=settings.target.timing.clock_mhz,
        measured_times=settings.target.timing.is_measured,
        partitions=len(details),
        ops_total=len(nodes),
        ops_delegated=sum(node.delegated for node in nodes),
        macs_total=sum(node.macs for node in nodes),
        macs_delegated=sum(part.macs for part in details),
        boundary_bytes=sum(part.bytes_in + part.bytes_out for part in details),
        npu_memory_bytes=sum(part.npu_memory_bytes for part in details),
        estimated_ms=npu_ms,
        partition_details=tuple(details),
        reasons=rank_reasons(plans),
        nodes=tuple(nodes),
        cores=settings.cores,
        estimated_host_ms=host_ms,
        estimated_cpu_nodes_ms=cpu_nodes_ms,
        estimated_total_ms=npu_ms + host_ms + cpu_nodes_ms,
        estimated_cpu_only_ms=math.fsum(node.estimated_cpu_ms for node in nodes),
        estimated_total_four_threads_ms=npu_ms + host_ms + cpu_nodes_four_ms,
        estimated_cpu_only_four_threads_ms=math.fsum(four_threads_ms),
    )


@dataclass
class _NodeOnNpu:
    partition: int
    ms: float = 0.0
    fused_into: int | None = None
    on_host: bool = False


def _place(number: int, part: Partition, cost: Estimate) -> dict[int, _NodeOnNpu]:
    placed = {operation.index: _NodeOnNpu(number) for operation in part.operations}
    for node, ms in node_times(part.program, cost).items():
        placed[node].ms = ms
    for main, *others in (node.origins for node in part.rewritten.nodes):
        for fused in others:
            placed[fused].fused_into = main
    for node in part.program.head.nodes if part.program.head else ():
        placed[node].on_host = True
    return placed


def _cpu_readers(plan: Plan) -> defaultdict[int, list[int]]:
    """List the CPU nodes that read each tensor, by its index."""
    readers = defaultdict(list)
    for operation in plan.graph.operations:
        for tensor in computed_inputs(operation) if operation.index in plan.refusals else ():
            readers[tensor.index].append(operation.index)
    return readers


def _details(
    number: int, subgraph: int, plan: Plan, part: Partition, cost: Estimate, cpu_readers: Mapping[int, list[int]]
) -> PartitionDetails:
    return PartitionDetails(
        index=number,
        subgraph=subgraph,
        nodes=tuple(operation.index for operation in part.operations),
        macs=sum(operation.macs for operation in part.operations),
        bytes_in=sum(tensor.bytes for tensor in _infos(part.inputs)),
        bytes_out=sum(tensor.bytes for tensor in _infos(part.outputs)),
        npu_memory_bytes=part.program.memory_bytes,
        jobs=len(cost.jobs),
        tasks=len(cost.tasks),
        estimated_cycles=cost.cycles,
        estimated_traffic_bytes=cost.traffic_bytes,
        estimated_ms=cost.ms,
        ended_by=tuple(sorted({node for tensor in part.outputs for node in cpu_readers[tensor.index]})),
        stages=stage_reports(part.program, cost),
        estimated_host_ms=processor.host_ms(part.program, plan.settings.target),
    )


def _node(subgraph: int, plan: Plan, operation: Operation, placed: _NodeOnNpu | None, leaving: Set[int]) -> NodeReport:
    refusal = plan.refusals.get(operation.index)
    return NodeReport(
        subgraph=subgraph,
        index=operation.index,
        op=operation.op,
        detail=_detail(operation),
        delegated=placed is not None,
        partition=placed.partition if placed else None,
        macs=operation.macs,
        estimated_ms=placed.ms if placed else None,
        fused_into=placed.fused_into if placed and not placed.ms else None,
        on_host=bool(placed and placed.on_host),
        reason=f"{refusal.value}. Rule: {refusal.rule}" if refusal else None,
        rule=refusal.rule if refusal else None,
        value=refusal.value if refusal else None,
        advice=refusal.advice if refusal else None,
        inputs=_infos(computed_inputs(operation)),
        outputs=_infos(operation.outputs),
        is_output=any(tensor.index in leaving for tensor in operation.outputs),
        estimated_cpu_ms=processor.node_ms(operation, plan.settings.target),
    )


def _infos(tensors: Iterable[Tensor]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(t.index, t.name, t.shape, t.dtype, processor.tensor_bytes(t)) for t in tensors)


def _detail(operation: Operation) -> str:
    weights, words = operation.optional_input(1), []
    if operation.macs and weights and len(weights.shape) == 4 and "stride_h" in operation.attributes:
        words.append("x".join(map(str, weights.shape[1:3])))
    elif "filter_height" in operation.attributes:
        words.append("x".join(map(str, operation.window)))
    for letter, (rows, columns) in (("s", operation.stride), ("d", operation.dilation)):
        if (rows, columns) != (1, 1):
            words.append(f"{letter}{rows}" if rows == columns else f"{letter}{rows}x{columns}")
    if operation.activation:
        words.append(operation.activation.name.lower())
    return " ".join(words)
