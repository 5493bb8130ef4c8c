"""Saves lookup tables, since a board takes as long to load one as to run a small layer."""

from dataclasses import replace
from functools import cache
from operator import itemgetter

from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ops.tables import Lookup
from pydelegate.compiler.ops.weighted import Weighted
from pydelegate.compiler.quantize.tables import SharedTable, TableUse
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Target

# Spans are powers of two, so that a function's corners at whole numbers fall on entries. Calibrated networks stay
# within 512. Most activations are flat below -12, so those ranges spend their entries above it.
_RANGES = (
    *((-(4.0**power), 4.0**power) for power in range(-8, 4)),
    *((-12, span - 12) for span in (32, 64, 128, 256, 512)),
)


SHARED_TABLE = Strategy(
    "shared-table",
    "Layers with one function look up in one table, which is loaded once, each with its own scales.",
    Proof.COMBINED,
    "The vendor's attention loads one table for all its heads. Its streams clamp with BN, but not before a table.",
    otherwise="A table for each layer",
)
STRATEGIES = (SHARED_TABLE,)


def share_tables(network: Network, target: Target) -> Network:
    """From each layer on, the table that serves the most layers in a row."""
    users = [(node, use) for node in network.nodes if (use := _use_of(node))] if target.allows(SHARED_TABLE) else []
    table_for = cache(SharedTable)
    changes: dict[Node, list[Node]] = {}

    def run_length(table: SharedTable, first: int) -> int:
        last = first
        while last < len(users) and users[last][1].can_share(table):
            last += 1
        return last - first

    first = 0
    while first < len(users) - 1:
        function = users[first][1].curve.function
        tables = [table_for(function, *ends) for ends in _RANGES if users[first + 1][1].curve.function is function]
        count, table = max(((run_length(each, first), each) for each in tables), key=itemgetter(0), default=(0, None))
        if count > 1:
            changes |= {node: [_with_use(node, replace(use, shared=table))] for node, use in users[first:][:count]}
        first += max(count, 1)
    return network.replaced(changes)


def _use_of(node: Node) -> TableUse | None:
    if isinstance(node.op, Weighted):
        return node.op.epilogue.table if node.op.epilogue else None
    return node.op.use if isinstance(node.op, Lookup) else None


def _with_use(node: Node, use: TableUse) -> Node:
    op = node.op
    if isinstance(op, Weighted) and op.epilogue:
        op = replace(op, epilogue=replace(op.epilogue, post=use.post, table=use))
    else:
        assert isinstance(op, Lookup)
        op = replace(op, use=use)
    return replace(node, op=op, strategies=(*node.strategies, SHARED_TABLE))
