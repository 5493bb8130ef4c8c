"""The layers so far, each marked with the nodes and strategies that it comes from."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from pydelegate.compiler import cost
from pydelegate.compiler.ir.layers import Conv, Elementwise, Layer, ScheduledTask
from pydelegate.compiler.refusals import CompileError, check_task_count, without_half_precision
from pydelegate.compiler.strategy import Strategy, joined
from pydelegate.compiler.target import Target
from pydelegate.npu.elements import BFLOAT16, FLOAT16, INT8, INT16, INT32

_Result = TypeVar("_Result")

# The input, working and output types that captures show together.
_PROVEN_TYPES = {
    *((INT8, INT8, output) for output in (INT8, INT32, FLOAT16)),
    (INT16, INT16, INT16),
    *((FLOAT16, FLOAT16, output) for output in (INT8, FLOAT16, BFLOAT16)),
    *((BFLOAT16, BFLOAT16, output) for output in (FLOAT16, BFLOAT16)),
}


class LayerList:
    def __init__(self, target: Target) -> None:
        self.target, self.chip = target, target.chip
        self.entries: list[ScheduledTask] = []
        self.nodes: tuple[int, ...] = ()
        self._strategies: frozenset[Strategy] = frozenset()
        self._first_of_node = 0

    def begin(self, nodes: tuple[int, ...], strategies: frozenset[Strategy] = frozenset()) -> None:
        """Attribute the layers that follow to these nodes and strategies."""
        for strategy in strategies:
            self.target.require(strategy)
        self.nodes, self._strategies, self._first_of_node = nodes, strategies, len(self.entries)

    def allows(self, strategy: Strategy) -> bool:
        return self.target.allows(strategy)

    @contextmanager
    def using(self, strategy: Strategy) -> Iterator[None]:
        """Mark the layers added meanwhile with a strategy. If it is turned off, the node stays on the CPU."""
        self.target.require(strategy)
        outer, self._strategies = self._strategies, joined(self._strategies, strategy)
        try:
            yield
        finally:
            self._strategies = outer

    @contextmanager
    def mainly_for(self, nodes: tuple[int, ...]) -> Iterator[None]:
        """Name these of the present nodes first in the layers added meanwhile, which are then charged to them."""
        outer, self.nodes = self.nodes, tuple(dict.fromkeys(nodes + self.nodes))
        try:
            yield
        finally:
            self.nodes = outer

    def cheapest(self, *ways: Callable[[], _Result]) -> _Result:
        """Add some layers in the quickest of these ways, or the first in a tie, and return its result."""
        return (min(ways, key=self.trial_ms) if len(ways) > 1 else ways[0])()

    def trial_ms(self, way: Callable[[], object]) -> float:
        """Return the time of the layers that `way` adds, or infinity if it is refused, and take them back."""
        start = len(self.entries)
        try:
            way()
            return float(sum(cost.layer_ms(each.layer, self.target) for each in self.entries[start:]))
        except CompileError:
            return math.inf
        finally:
            del self.entries[start:]

    def expect(self, layers: int) -> None:
        """Refuse a node that is about to add too many layers, before the time goes into making them."""
        check_task_count(len(self.entries) - self._first_of_node + layers, of_one_node=True)
        check_task_count(len(self.entries) + layers, of_one_node=False)

    def add(self, layer: Layer, *strategies: Strategy) -> None:
        if self.chip.half_precision_risk and not layer.source.element is layer.output.element is INT8:
            raise CompileError(without_half_precision(self.chip))
        if isinstance(layer, Conv | Elementwise):
            types = (layer.source.element, layer.post.working, layer.output.element)
            assert types in _PROVEN_TYPES, f"no capture has the input, working and output types {types}"
        for strategy in strategies:
            self.target.require(strategy)
        self.expect(1)
        self.entries.append(ScheduledTask(layer, self.nodes, joined(self._strategies, *strategies)))
