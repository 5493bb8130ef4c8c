"""Chooses how each function of an 8-bit value is computed, since uploading a table takes as long as a small layer.

A function may run in the task of the convolution before it, or in a task of its own. It may use a table of its own, or
one that it shares with its neighbours, which is then uploaded once. Those choices hang together: a fused function
cannot always clamp its input from below, and at fine scales it can then share a table only if it runs apart.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from pydelegate.compiler import cost
from pydelegate.compiler.ir.layout import Order
from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.values import Value
from pydelegate.compiler.ir.views import new_view
from pydelegate.compiler.ops.activations import SLOPES, STEEPEST_SLOPE, Leaky
from pydelegate.compiler.ops.attention import PAIRED_TABLES, AttentionBlock
from pydelegate.compiler.ops.elementwise import Binary
from pydelegate.compiler.ops.softmax import Softmax
from pydelegate.compiler.ops.tables import TABLE, Lookup
from pydelegate.compiler.ops.weighted import Weighted
from pydelegate.compiler.quantize.epilogue import Epilogue, table_then_add, then_table
from pydelegate.compiler.quantize.tables import Curve, Function, SharedTable, TableUse
from pydelegate.compiler.refusals import CompileError
from pydelegate.compiler.rewrites.fusion import can_add, with_epilogue
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Target

# Spans are powers of two, so that a function's corners at whole numbers fall on entries. Calibrated networks stay
# within 512. Most activations are flat below -12, so those ranges spend their entries above it.
_RANGES = (
    *((-(4.0**power), 4.0**power) for power in range(-8, 4)),
    *((-12, span - 12) for span in (32, 64, 128, 256, 512, 16)),
    (-2, 2),
    (-8, 8),
)

FUSED_TABLE = Strategy(
    "fused-table",
    "A convolution's task looks its result up in a table.",
    Proof.VENDOR,
    "The vendor's streams, after a dense convolution but not after a depthwise one.",
    "A task for each node",
)
SHARED_TABLE = Strategy(
    "shared-table",
    "Layers with one function look up in one table, which is loaded once, each with its own scales.",
    Proof.COMBINED,
    "The vendor's attention loads one table for all its heads. It clamps with BS and BN, but not before a table.",
    otherwise="A table for each layer",
)
TABLE_THEN_ADD = Strategy(
    "table-then-add",
    "A convolution's task looks its result up in a table, and then adds a second tensor.",
    Proof.COMBINED,
    "The vendor's streams have each after a convolution. Board results show a maximum after a table, but no addition.",
    otherwise="A task for the addition",
)
STRATEGIES = (FUSED_TABLE, SHARED_TABLE, TABLE_THEN_ADD)

_BY_TIME = attrgetter("ms")
_LOSES_A_TIE_MS = 1e-6  # for a choice that rounds the convolution less exactly


class _Site(NamedTuple):
    """A node that computes a function."""

    node: Node
    curve: Curve
    layer: Node | None  # the one with weights before it, if nothing else reads that
    epilogue: Epilogue | None  # with which that layer can compute the function too
    follows_another_table: bool  # a softmax or a float's function has uploaded its own since the last site
    addition: Node | None  # that alone reads the function, and that the layer could compute too


class _Option(NamedTuple):
    is_fused: bool
    use: TableUse | None  # None for a leaky ReLU in a task of its own, which needs no table
    with_addition: Epilogue | None = None


class _Selection(NamedTuple):
    """The quickest choices for the sites so far that leave some table in the NPU."""

    ms: float  # of uploads, and of the tasks that fusing would save
    last: _Option | None = None
    earlier: "_Selection | None" = None


def choose_tables(network: Network, target: Target) -> Network:
    """Make the quickest choices for all the functions together, by dynamic programming over the table left loaded."""
    sites, upload_ms = list(_sites(network, target)), cost.upload_ms(target)
    shared_tables = cache(lambda function: [SharedTable(function, *ends) for ends in _RANGES])
    users = Counter(site.curve.function for site in sites)
    by_table: dict[SharedTable | None, _Selection] = {None: _Selection(0)}  # None stands for any that is not shared
    for site in sites:
        may_share = target.allows(SHARED_TABLE) and users[site.curve.function] > 1
        tables = shared_tables(site.curve.function) if may_share else []
        quickest, extended = min(by_table.values(), key=_BY_TIME), defaultdict(list)
        if site.follows_another_table:
            by_table = {None: quickest}
        for choice, ms in _with_additions(site, _choices_at(site, tables, target), target):
            if choice.use is None:
                for table, choices in by_table.items():
                    extended[table].append(_Selection(choices.ms + ms, choice, choices))
                continue
            table = choice.use.shared
            extended[table].append(_Selection(quickest.ms + upload_ms + ms, choice, quickest))
            if table and table in by_table:
                extended[table].append(_Selection(by_table[table].ms + ms, choice, by_table[table]))
        by_table = {table: min(found, key=_BY_TIME) for table, found in extended.items()}

    changes: dict[Node, list[Node]] = {}
    choices = min(by_table.values(), key=_BY_TIME)
    for site in reversed(sites):
        assert choices.last and choices.earlier
        changes[site.node] = _nodes(site, choices.last)
        if site.layer:
            changes[site.layer] = []
        if site.addition and choices.last.with_addition:
            changes[site.addition] = []
        choices = choices.earlier
    return network.replaced(changes)


def _sites(network: Network, target: Target) -> Iterator[_Site]:
    follows_another, pending = False, set(network.producers)
    for node in network.nodes:
        pending.difference_update(node.outputs)
        if not (curve := _curve(node)):
            is_unpaired = isinstance(node.op, AttentionBlock) and not target.allows(PAIRED_TABLES)
            follows_another |= is_unpaired or isinstance(node.op, Softmax | Lookup)
            continue
        layer, epilogue = network.producers.get(node.source), None
        is_alone = layer and len(layer.inputs) == 1 and network.only_readers(node.source) == [node]
        if layer and is_alone and isinstance(layer.op, Weighted) and target.allows(FUSED_TABLE):
            with suppress(CompileError):  # the scales would make the fused result too inexact
                sums = layer.op.filter.sums(layer.source.quant, layer.output.quant)
                epilogue = then_table(sums, layer.op.activation, curve)
        else:
            layer = None
        if epilogue or isinstance(node.op, Lookup):
            addition = _addition(network, layer, node, pending) if layer and target.allows(TABLE_THEN_ADD) else None
            yield _Site(node, curve, layer, epilogue, follows_another, addition)
            follows_another = False


def _addition(network: Network, layer: Node, function: Node, pending: Set[Value]) -> Node | None:
    """Return the addition that alone reads a function, unless its other operand is among the values yet to be made."""
    readers = network.only_readers(function.output)
    is_ready = len(readers) == 1 and pending.isdisjoint(readers[0].inputs)
    return readers[0] if is_ready and can_add(layer, readers[0]) else None


def _curve(node: Node) -> Curve | None:
    if isinstance(node.op, Leaky) and len(node.op.slopes) == 1 and not node.source.element.is_float:
        return Curve.of(_leaky(float(node.op.slopes[0])), node.source.quant, node.output.quant)
    return node.op.curve if isinstance(node.op, Lookup) else None


@lru_cache(maxsize=16)  # layers share a table only if their function is the same object
def _leaky(slope: float) -> Function:
    return lambda x: np.where(x < 0, x * slope, x)


def _choices_at(site: _Site, tables: list[SharedTable], target: Target) -> Iterator[tuple[_Option, float]]:
    """Yield the ways to compute one function, each with its time apart from uploads."""
    op = site.node.op
    fused = site.epilogue.table if site.epilogue else None
    apart = op.use if isinstance(op, Lookup) else None
    apart_ms = 0.0
    if fused:
        apart_ms = _pass_ms(site.node.output, target)
        # At most, running apart saves the upload of its own table, and that of the shared one after it.
        apart = apart if target.allows(TABLE) and apart_ms < 2 * cost.upload_ms(target) else None
    yield _Option(fused is not None, fused or apart), 0  # its own table is the more exact, so it wins a tie
    if isinstance(op, Leaky) and target.allows(SLOPES) and abs(op.slopes[0]) <= STEEPEST_SLOPE:
        yield _Option(False, None), apart_ms
    clamped = fused.clamped_below() if fused and tables else None
    for table in tables:
        if fused and fused.can_share(table):
            yield _Option(True, replace(fused, shared=table)), 0
        elif clamped and clamped.can_share(table):
            yield _Option(True, replace(clamped, shared=table)), _LOSES_A_TIE_MS
        elif apart and apart.can_share(table):
            yield _Option(False, replace(apart, shared=table)), apart_ms


def _with_additions(
    site: _Site, options: Iterator[tuple[_Option, float]], target: Target
) -> Iterator[tuple[_Option, float]]:
    """Let each fused function take the addition after it too, where it can. That saves a pass over its result."""
    for option, ms in options:
        added = None
        if (add := site.addition) and site.epilogue and option.is_fused and isinstance(add.op, Binary):
            (second,) = (value for value in add.inputs if value is not site.node.output)
            epilogue = replace(site.epilogue, table=option.use)
            added = table_then_add(epilogue, second.quant, add.output.quant, add.op.activation)
        yield (option._replace(with_addition=added), ms - _pass_ms(site.node.output, target)) if added else (option, ms)


def _pass_ms(value: Value, target: Target) -> float:
    return cost.pass_ms(new_view(*Order.plain(len(value.shape)).grid(value.shape), value.element), target)


def _nodes(site: _Site, choice: _Option) -> list[Node]:
    """Return the site's nodes. Fused or not, its layer runs just before it, so that no result is kept waiting."""
    node, layer, epilogue = site.node, site.layer, site.epilogue
    if choice.is_fused:
        assert layer and isinstance(layer.op, Weighted) and epilogue and choice.use
        op = replace(layer.op, epilogue=replace(epilogue, post=choice.use.post, table=choice.use))
        node, layer = with_epilogue(layer, node, op, FUSED_TABLE), None
        if site.addition and choice.with_addition:
            node = with_epilogue(node, site.addition, replace(op, epilogue=choice.with_addition), TABLE_THEN_ADD)
    elif isinstance(node.op, Lookup):
        node = replace(node, op=replace(node.op, use=choice.use))
    if choice.use and choice.use.shared:
        node = replace(node, strategies=(*node.strategies, SHARED_TABLE))
    return [layer, node] if layer else [node]
