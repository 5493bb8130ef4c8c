"""A strategy is one named way to lower something, with the evidence that silicon runs it."""

import enum
from dataclasses import dataclass, field
from functools import lru_cache


class Proof(enum.IntEnum):
    """The kinds of evidence that silicon runs a strategy, the strongest first."""

    BOARD = 0  # someone has published results from a board
    VENDOR = 1  # Rockchip's compiler emits it
    COMBINED = 2  # each of its modes is proven, but nobody has shown them together
    NONE = 3  # it sets a field to a value that no capture or board result shows


@dataclass(frozen=True, eq=False)
class Strategy:
    name: str
    what: str = field(repr=False)
    proof: Proof = field(repr=False)
    evidence: str = field(repr=False)
    otherwise: str = field(default="", repr=False)  # what serves when it is turned off, if not the CPU


@lru_cache(1024)  # thousands of tasks share a few sets, and a set for each keeps the garbage collector busy
def joined(strategies: frozenset[Strategy], *more: Strategy) -> frozenset[Strategy]:
    return strategies.union(more)
