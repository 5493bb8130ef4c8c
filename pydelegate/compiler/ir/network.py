"""The compiler's own graph. TFLite's masks and input positions have ended before it."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from pydelegate.compiler.ir.values import Value
from pydelegate.compiler.strategy import Strategy

if TYPE_CHECKING:
    from pydelegate.compiler.lower.builder import Builder


class Operator(abc.ABC):
    """What a node computes. Each kind is a frozen dataclass of its attributes."""

    @property
    def moves_only(self) -> bool:
        """Whether each value of its result is one of its inputs', or a constant."""
        return False

    @property
    def is_exact(self) -> bool:
        """Whether its bound is against exact arithmetic, since TFLite's kernels round far more than it does."""
        return False

    @abc.abstractmethod
    def lower(self, builder: Builder, node: Node) -> None:
        """Add the layers that compute the node, and tell the builder where its results are."""


class Movement(Operator):
    @property
    def moves_only(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Node:
    op: Operator
    inputs: tuple[Value, ...]  # without weights and attributes, which `op` holds
    outputs: tuple[Value, ...]
    origins: tuple[int, ...]  # the TFLite nodes that it computes, wholly or in part, the main one first
    bound: int  # quantisation steps by which they may together differ from TFLite's reference kernels
    strategies: tuple[Strategy, ...] = ()  # the rewrites that made it
    detachable: tuple[int, ...] = ()  # those of the origins that have tasks of their own, and could run elsewhere

    @property
    def source(self) -> Value:
        return self.inputs[0]

    @property
    def output(self) -> Value:
        return self.outputs[0]


@dataclass(frozen=True, eq=False)
class Network:
    nodes: tuple[Node, ...]  # in execution order
    outputs: tuple[Value, ...]

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def readers(self) -> dict[Value, list[Node]]:
        """Each listed once."""
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers.setdefault(value, []).append(node)
        return readers

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(value for value in self.readers if value not in self.producers and value.data is None)

    @cached_property
    def _outputs(self) -> frozenset[Value]:
        return frozenset(self.outputs)

    def replaced(self, changes: Mapping[Node, Sequence[Node]]) -> Network:
        return Network(tuple(new for node in self.nodes for new in changes.get(node, [node])), self.outputs)

    def only_readers(self, value: Value) -> list[Node]:
        """Return the nodes that read a value, or none if it also leaves the network."""
        return [] if value in self._outputs else self.readers.get(value, [])
