"""policy:fast. Of all that the NPU can run, it claims what makes the whole inference quickest, by the estimates."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pydelegate.compiler.cost import program_estimate, stage_ms
from pydelegate.compiler.ir.network import Node
from pydelegate.compiler.ops.attention import AttentionBlock
from pydelegate.compiler.plan import Partition, Plan
from pydelegate.compiler.plan.grouping import group_nodes
from pydelegate.compiler.plan.mincut import cheapest_side
from pydelegate.compiler.plan.processor import crossing_ms, host_ms, node_ms, run_ms
from pydelegate.compiler.refusals import Refusal, Rule
from pydelegate.compiler.rewrites.siblings import MERGED_SIBLINGS
from pydelegate.graph import Operation

_ANYWAY = "For speed under this kernel driver, leave it there. To free the CPU for other work, pass policy:all."
QUICKER_ON_THE_CPU = Rule(
    "With the option policy:fast, a node stays on the CPU where that makes the whole inference quicker.", _ANYWAY
)
WORTH_THE_TRIP = Rule(
    "With the option policy:fast, a partition, with the handing over of its tensors, is quicker than the CPU.", _ANYWAY
)

# Of the whole time. A cut that saves less is not worth compiling for, and `program_estimate` may be wrong by as much.
_LEAST_GAIN = 0.01
# The same, for a cut that gives back layers with weights. It rests on the estimates of both sides, each of which is
# good only to about this, and it takes a core from the user's other work.
_LEAST_GAIN_FROM_LAYERS = 0.1
_FEWEST_WEIGHTS = 1024  # of such a layer. With fewer it is a mere weighted sum, as in a detector's head
# A cut cannot see how many partitions it leaves. So each tensor that crosses is charged these shares of one in turn.
_SHARES_OF_A_PARTITION = (0, 0.25, 0.5, 1)

Replan = Callable[[Mapping[int, Refusal]], Plan]  # with these nodes on the CPU too


def quickest_plan(everything: Plan, replan: Replan) -> Plan:
    costs = _Costs(everything)
    uncut = _without_losers(everything, {}, replan, costs)
    plans = (_without_losers(replan(cut), cut, replan, costs) for cut in _best_cuts(everything, costs))
    best = min(plans, key=costs.total_ms, default=uncut)
    if best is not uncut:
        # A cut can make a node dearer, where it parts it from a task that it shared or from rows that were dropped.
        again = ({**best.refusals, **cut} for cut in _best_cuts(best, _Costs(best)))
        best = min([best, *(_without_losers(replan(cut), cut, replan, costs) for cut in again)], key=costs.total_ms)
    return best if costs.total_ms(best) < costs.total_ms(uncut) * (1 - _LEAST_GAIN) else uncut


class _Costs:
    def __init__(self, plan: Plan) -> None:
        self._target = plan.settings.target
        self.cpu_ms = {op.index: node_ms(op, self._target) for op in plan.graph.operations}
        self.npu_ms: dict[int, float] = defaultdict(float)  # as that plan runs each node
        self._partitions: dict[int, tuple[Partition, float]] = {}
        kinds = {op.index: op.op for op in plan.graph.operations}
        for part in plan.partitions:
            estimate = program_estimate(part.program, self._target)
            for task, cost in zip(part.program.tasks, estimate.tasks, strict=True):
                payers = task.nodes[:1]
                if MERGED_SIBLINGS.name in task.strategies:
                    payers = tuple(index for index in task.nodes if kinds[index] == kinds[task.nodes[0]])
                for index in payers:
                    self.npu_ms[index] += cost.ms / len(payers)
            self._partitions[id(part)] = part, estimate.ms + host_ms(part.program, self._target)

    def partition_ms(self, part: Partition) -> float:
        if id(part) not in self._partitions:
            npu_ms = program_estimate(part.program, self._target).ms
            self._partitions[id(part)] = part, npu_ms + host_ms(part.program, self._target)
        return self._partitions[id(part)][1]

    def total_ms(self, plan: Plan) -> float:
        return sum(map(self.partition_ms, plan.partitions)) + sum(self.cpu_ms[index] for index in plan.refusals)


def _without_losers(plan: Plan, declined: Mapping[int, Refusal], replan: Replan, costs: _Costs) -> Plan:
    """Give partitions back until each that is left beats the CPU. The plan as a whole then does too."""
    while True:
        losers: dict[int, Refusal] = {}
        for part in plan.partitions:
            ours, theirs = costs.partition_ms(part), sum(costs.cpu_ms[op.index] for op in part.operations)
            if ours >= theirs:
                value = f"its partition would take {_time(ours)}, and the CPU takes {_time(theirs)}"
                losers |= dict.fromkeys((op.index for op in part.operations), WORTH_THE_TRIP.refusal(value))
        if not losers:
            return plan
        plan = replan(declined := {**declined, **losers})


def _best_cuts(plan: Plan, costs: _Costs) -> list[dict[int, Refusal]]:
    """Return the sets of nodes that promise a gain if they are given back, by what each node costs in `plan`."""
    nodes = [node for part in plan.partitions for node in part.rewritten.nodes]
    found = [_cuts(plan, costs.cpu_ms, costs.npu_ms, _units(nodes))]
    # Attention falls apart without its softmax, and its products may then stay on the NPU.
    blocks = {node: node.op.apart_ms for node in nodes if isinstance(node.op, AttentionBlock)}
    if blocks := {node: ms for node, ms in blocks.items() if _may_gain_apart(ms, plan, costs)}:
        apart = {index: ms for times in blocks.values() for index, ms in times.items()}
        parts = [replace(block, origins=(index,)) for block in blocks for index in block.origins]
        units = _units([*(node for node in nodes if node not in blocks), *parts])
        found.append(_cuts(plan, costs.cpu_ms, defaultdict(float, costs.npu_ms | apart), units))
    best = min(found, key=lambda cuts: cuts.ms)
    return list(best.given_back) if best.ms <= (1 - _LEAST_GAIN) * found[0].uncut_ms else []


def _may_gain_apart(apart_ms: Mapping[int, float], plan: Plan, costs: _Costs) -> bool:
    """Tell whether a block's nodes, each on its quicker side, would take less than the block does."""
    quickest = sum(min(ms, costs.cpu_ms[index]) for index, ms in apart_ms.items())
    as_one = sum(costs.npu_ms[index] for index in apart_ms)
    return math.isfinite(sum(apart_ms.values())) and quickest + run_ms(plan.settings.target) < as_one


class _Cuts(NamedTuple):
    given_back: Iterator[dict[int, Refusal]]
    ms: float  # of the whole inference, as foreseen for the first
    uncut_ms: float


def _cuts(plan: Plan, cpu_ms: Mapping[int, float], npu_ms: Mapping[int, float], units: list[list[int]]) -> _Cuts:
    """Find the units that are best given back, at these times for each node.

    A cut cannot see what a head costs once its operands come from the CPU. So one set leaves every head to the CPU.
    """
    graph = plan.graph
    place = {index: number for number, unit in enumerate(units) for index in unit}
    gains = [sum(npu_ms[index] - cpu_ms[index] for index in unit) for unit in units]
    ties = list(_ties(plan, place, cpu := len(units)))
    partition_ms = run_ms(plan.settings.target) + stage_ms(plan.settings.target, 1)
    nodes_ms = sum(npu_ms.values()) + sum(cpu_ms[index] for index in plan.refusals)

    def foreseen_ms(side: Collection[int]) -> float:
        given_back = {index for number in side if number != cpu for index in units[number]}
        groups = group_nodes(graph, given_back | plan.refusals.keys())
        crossing = sum(ms for items, ms in ties if 0 < sum(item in side for item in items) < len(items))
        runs = sum(any(index in place for index in group) for group in groups)
        return nodes_ms + runs * partition_ms + crossing - sum(gains[number] for number in side if number != cpu)

    def best_side(wanted: Sequence[float]) -> frozenset[int]:
        tolls = (share * partition_ms for share in _SHARES_OF_A_PARTITION)
        sides = (cheapest_side([*wanted, math.inf], [(items, ms + toll) for items, ms in ties]) for toll in tolls)
        return min(dict.fromkeys(map(frozenset, sides)), key=foreseen_ms)

    layers = {place[op.index] for op in graph.operations if op.index in place and _is_layer(op)}
    heads = {place[index] for part in plan.partitions if part.program.head for index in part.program.head.nodes}

    def side_with(on_cpu: Collection[int]) -> frozenset[int]:
        wanted = [math.inf if number in on_cpu else gain for number, gain in enumerate(gains)]
        side = best_side([-math.inf if number in layers else gain for number, gain in enumerate(wanted)])
        bolder = best_side(wanted)
        return bolder if foreseen_ms(bolder) < (1 - _LEAST_GAIN_FROM_LAYERS) * foreseen_ms(side) else side

    def given_back(best: frozenset[int]) -> Iterator[dict[int, Refusal]]:
        for side in [best] if heads <= best else [best, side_with(heads)]:
            yield {i: _why(units[number], cpu_ms, npu_ms) for number in sorted(side - {cpu}) for i in units[number]}

    first = side_with(())
    return _Cuts(given_back(first), foreseen_ms(first), foreseen_ms({cpu}))


def _is_layer(op: Operation) -> bool:
    weights = op.optional_input(1) if op.macs else None
    return weights is not None and weights.data is not None and weights.size >= _FEWEST_WEIGHTS


def _units(nodes: Iterable[Node]) -> list[list[int]]:
    """Group the claimed nodes that are computed as one. Those that give constants follow their readers."""
    unit_of: dict[int, list[int]] = {}
    for node in nodes:
        for origins in (set(node.origins).difference(node.detachable), node.detachable):
            unit = sorted({other for index in origins for other in unit_of.get(index, [index])})
            unit_of.update(dict.fromkeys(unit, unit))
    return [unit for index, unit in unit_of.items() if index == unit[0]]


def _ties(plan: Plan, place: Mapping[int, int], cpu: int) -> Iterator[tuple[set[int], float]]:
    """Yield for each tensor the units that make and read it, and what it costs to hand over."""
    graph = plan.graph
    for tensor in dict.fromkeys((*graph.consumers, *graph.outputs)):
        producer = graph.producers.get(tensor)
        if tensor.data is None and not (producer and producer.precomputed):
            items = {place.get(op.index, cpu) for op in graph.consumers.get(tensor, ()) if not op.precomputed}
            items.add(place.get(producer.index, cpu) if producer else cpu)
            if len(items := items | {cpu} if tensor in graph.results else items) > 1:
                quantized = any(op.op == "QUANTIZE" for op in graph.consumers.get(tensor, ()))
                is_converted = quantized or bool(producer and producer.op == "DEQUANTIZE")
                yield items, crossing_ms(tensor, plan.settings.target, is_converted)


def _why(unit: list[int], cpu_ms: Mapping[int, float], npu_ms: Mapping[int, float]) -> Refusal:
    ours, theirs = (sum(side[index] for index in unit) for side in (npu_ms, cpu_ms))
    if ours > theirs:
        return QUICKER_ON_THE_CPU.refusal(f"the NPU would take {_time(ours)}, and the CPU takes {_time(theirs)}")
    return QUICKER_ON_THE_CPU.refusal("its neighbours run on the CPU, and a trip would not pay")


def _time(ms: float) -> str:
    return f"{ms:.1f} ms" if ms >= 1 else f"{1000 * ms:.0f} us"
