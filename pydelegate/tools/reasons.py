"""Groups the nodes that stay on the CPU by their reason, and ranks the groups by what they cost."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydelegate.compiler.plan import Plan, Refusal, Settings, processor
from pydelegate.graph import Operation, Tensor


@dataclass(frozen=True)
class Reason:
    """The CPU nodes that break one rule, and get the same advice."""

    rule: str
    advice: tuple[str, ...]  # one item; stored reports may have several
    values: dict[str, int]  # each offending value, and how many nodes have it
    ops: dict[str, int]
    nodes: tuple[tuple[int, int], ...]  # subgraph and index
    macs: int
    boundary_bytes: int  # handed between these nodes and the NPU
    cuts: int  # partitions that these nodes end, though more NPU work depends on them
    estimated_ms: float  # of the nodes themselves, the handing over and the cuts


def computed_inputs(operation: Operation) -> list[Tensor]:
    return [tensor for tensor in dict.fromkeys(operation.inputs) if tensor is not None and tensor.data is None]


@dataclass
class _ReasonCount:
    """Adds up what one reason costs. Each key is a subgraph with the index of a node, a tensor or a partition."""

    settings: Settings
    nodes: dict[tuple[int, int], tuple[Operation, Refusal]] = field(default_factory=dict)
    crossing: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    cut: set[tuple[int, int]] = field(default_factory=set)

    @property
    def cost(self) -> float:
        target = self.settings.target
        work = processor.nodes_ms((operation for operation, _ in self.nodes.values()), target)
        crossing = sum(processor.crossing_ms(tensor, target) for tensor in self.crossing.values())
        return work + crossing + len(self.cut) * processor.run_ms(target)

    def as_reason(self) -> Reason:
        operations, refusals = zip(*self.nodes.values(), strict=True)
        return Reason(
            rule=refusals[0].rule,
            advice=(refusals[0].advice,),
            values=dict(Counter(refusal.value for refusal in refusals).most_common()),
            ops=dict(Counter(operation.op for operation in operations).most_common()),
            nodes=tuple(self.nodes),
            macs=sum(operation.macs for operation in operations),
            boundary_bytes=sum(map(processor.tensor_bytes, self.crossing.values())),
            cuts=len(self.cut),
            estimated_ms=self.cost,
        )


def rank_reasons(plans: Sequence[Plan]) -> tuple[Reason, ...]:
    groups: dict[tuple[str, str], _ReasonCount] = {}
    for subgraph, plan in enumerate(plans):
        made_by = {tensor.index: number for number, part in enumerate(plan.partitions) for tensor in part.outputs}
        npu_reads = {tensor.index for part in plan.partitions for tensor in part.inputs}
        feeds_npu = set(npu_reads)
        for operation in reversed(plan.graph.operations):
            if any(tensor.index in feeds_npu for tensor in operation.outputs):
                feeds_npu.update(tensor.index for tensor in computed_inputs(operation))
        for operation in plan.graph.operations:
            if (refusal := plan.refusals.get(operation.index)) is None:
                continue
            group = groups.setdefault((refusal.rule, refusal.advice), _ReasonCount(plan.settings))
            group.nodes[subgraph, operation.index] = (operation, refusal)
            taken = [tensor for tensor in computed_inputs(operation) if tensor.index in made_by]
            given = [tensor for tensor in operation.outputs if tensor.index in npu_reads]
            group.crossing.update({(subgraph, tensor.index): tensor for tensor in taken + given})
            if any(tensor.index in feeds_npu for tensor in operation.outputs):
                group.cut.update((subgraph, made_by[tensor.index]) for tensor in taken)
    return tuple(group.as_reason() for group in sorted(groups.values(), key=lambda group: -group.cost))
