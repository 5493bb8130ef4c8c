"""Tells a user that the NPU is mostly idle, and why."""

from collections import defaultdict
from collections.abc import Sequence

from pydelegate.compiler.plan import Plan, Refusal
from pydelegate.compiler.plan.advice import with_placed_advice
from pydelegate.compiler.plan.processor import node_ms
from pydelegate.graph import Operation
from pydelegate.verify.plans import PASSES_THE_CHECK

_CALLING_SUBGRAPHS = ("WHILE", "IF")


def idle_notice(plans: Sequence[Plan]) -> str | None:
    """Name the main cause, and what changes it, if most of a model's work stays on the CPU. Otherwise return None.

    Work is the time that a node takes on the CPU, since many costly nodes have no MACs. The check has its own notice.
    """
    by_rule: defaultdict[str, list[tuple[float, Operation, Refusal]]] = defaultdict(list)
    total = 0.0
    for plan in map(with_placed_advice, plans):
        for op in plan.graph.operations:
            # The work of a node that calls a subgraph is that of its bodies.
            ms = 0 if op.op in _CALLING_SUBGRAPHS else node_ms(op, plan.settings.target)
            total += ms
            if op.index in plan.refusals and plan.refusals[op.index].rule != PASSES_THE_CHECK.text:
                by_rule[plan.refusals[op.index].rule].append((ms, op, plan.refusals[op.index]))
    costs = {rule: sum(ms for ms, _, _ in nodes) for rule, nodes in by_rule.items()}
    if sum(costs.values()) <= total / 2:
        return None
    _, op, refusal = max(by_rule[max(costs, key=costs.__getitem__)], key=lambda node: node[0])
    amount = "most of this model" if any(plan.partitions for plan in plans) else "this whole model"
    return (
        f"{amount} runs on the CPU. The main cause, as at node {op.index} ({op.op}): {refusal.value}. "
        f"What to change: {refusal.advice} `pydelegate partition` has the details."
    )


def awaits_subgraphs(plans: Sequence[Plan]) -> bool:
    """Tell whether the model's layers must lie in the bodies of loops or branches, which TFLite delegates later."""
    operations = [op for plan in plans for op in plan.graph.operations]
    return any(op.op in _CALLING_SUBGRAPHS for op in operations) and not any(op.macs for op in operations)
