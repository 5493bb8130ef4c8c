"""What the compiler is asked for, and what it decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydelegate.compiler.frontend.masks import Mask
from pydelegate.compiler.ir.network import Network
from pydelegate.compiler.refusals import Refusal
from pydelegate.compiler.settings import Settings
from pydelegate.graph import Graph, Operation, Tensor
from pydelegate.program import Program

__all__ = ["Partition", "Plan", "Refusal", "Settings"]


@dataclass(frozen=True)
class Partition:
    operations: tuple[Operation, ...]
    inputs: tuple[Tensor, ...]  # computed elsewhere and handed over on each run
    outputs: tuple[Tensor, ...]  # read elsewhere
    program: Program
    network: Network  # as it was read: constants are folded, and each idiom is one node
    rewritten: Network  # as it was lowered: each node is computed as one
    masks: Mapping[int, Mask] = field(default_factory=dict)  # by tensor index: inputs that the host must prepare


@dataclass(frozen=True)
class Plan:
    graph: Graph
    settings: Settings
    partitions: tuple[Partition, ...]  # in execution order, grouped as TFLite groups them
    refusals: Mapping[int, Refusal]  # by node index, for every node that is in no partition
