"""Writes the delegate's notices and its log to the host's stderr."""

import sys
from collections.abc import Mapping
from contextlib import suppress

from pydelegate.compiler.plan import Plan


def notify(*lines: str) -> None:
    with suppress(AttributeError, OSError, ValueError):  # a host without a stderr must not lose its model for that
        sys.stderr.write("".join(f"pydelegate: {line}\n" for line in lines))
        sys.stderr.flush()


def log_decisions(plan: Plan, turned_off: Mapping[str, str]) -> None:
    """Log where each node runs. A rule is spelt out only at the first node that breaks it."""
    places: dict[int, str] = {}
    first_to_break: dict[str, int] = {}
    for index, refusal in sorted(plan.refusals.items()):
        first = first_to_break.setdefault(refusal.rule, index)
        places[index] = f"CPU: {refusal}" if first == index else f"CPU: {refusal.value}. Rule: as for node {first}."
    for number, partition in enumerate(plan.partitions):
        places |= {operation.index: f"NPU, partition {number}" for operation in partition.operations}
    claimed = len(places) - len(plan.refusals)
    notify(
        *(f"node {node.index} {node.op}: {places[node.index]}" for node in plan.graph.operations),
        *(f"turned off: {what}, since {why}" for what, why in turned_off.items()),
        f"{claimed} of {len(places)} nodes in {len(plan.partitions)} partition(s) for {plan.settings.target}",
    )
