"""Every strategy that the compiler has."""

from pydelegate.compiler import modes
from pydelegate.compiler.lower import basics, float16, functions, moves, rows
from pydelegate.compiler.ops import SUPPORTS, attention, batch_norm, sums
from pydelegate.compiler.passes import allocate, legalise, reuse, row_bands, row_pairs, schedule, tile
from pydelegate.compiler.rewrites import decompositions, fusion, host_nodes, pads, siblings, tables

_SHARED = (
    modes,
    tile,
    reuse,
    basics,
    moves,
    float16,
    rows,
    functions,
    attention,
    decompositions,
    fusion,
    batch_norm,
    pads,
    siblings,
    tables,
    host_nodes,
    legalise,
    schedule,
    row_pairs,
    row_bands,
    allocate,
    sums,
)
_ALL = [strategy for module in _SHARED for strategy in module.STRATEGIES]
_ALL += [strategy for support in SUPPORTS for strategy in support.strategies]

# The best proven first, which is the order in which a board should meet them.
STRATEGIES = {strategy.name: strategy for strategy in sorted(_ALL, key=lambda strategy: strategy.proof)}
