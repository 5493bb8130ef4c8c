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
    places = {index: f"CPU: {refusal}" for index, refusal in plan.refusals.items()}
    for number, partition in enumerate(plan.partitions):
        places |= {operation.index: f"NPU, partition {number}" for operation in partition.operations}
    claimed = len(places) - len(plan.refusals)
    notify(
        *(f"node {node.index} {node.op}: {places[node.index]}" for node in plan.graph.operations),
        *(f"turned off: {what}, since {why}" for what, why in turned_off.items()),
        f"{claimed} of {len(places)} nodes in {len(plan.partitions)} partition(s) for {plan.settings.target}",
    )
