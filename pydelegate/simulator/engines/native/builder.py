"""Provides what the lowering of every kind of task needs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydelegate.npu.description import Cube
from pydelegate.npu.elements import INT8, Element
from pydelegate.simulator.engines.native.fields import StructFields, cube_fields
from pydelegate.simulator.engines.native.instruction_sets import InstructionSet
from pydelegate.simulator.engines.native.tiling import PixelCost, Tiling, choose_tiling
from pydelegate.simulator.memory import Memory

T = TypeVar("T")

# A layer's tiles follow one another, so a few would do. Without a bound, those of declined tasks would pile up.
MAX_REMEMBERED = 64


@dataclass
class OperationBuilder:
    """Serves one job, whose tasks share what they can of their repacked weights."""

    memory: Memory
    isa: InstructionSet
    threads: int
    _remembered: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._remembered:
            if len(self._remembered) == MAX_REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            self._remembered[key] = make()
        made: T = self._remembered[key]
        return made

    def cube(self, cube: Cube, element: Element = INT8) -> StructFields:
        return cube_fields(self.memory, cube, element)

    def tiling(self, output: Cube, surfaces: int, cost: PixelCost | None = None) -> Tiling:
        """Cut a task's output into tiles. `surfaces` is as the kernel counts them."""
        return choose_tiling(output.height, output.width, surfaces, cost or PixelCost(), self.threads)

    def bytewise(self, kind: int, features: Cube | None, output: Cube) -> StructFields:
        """Build an operation that takes each surface as it lies in memory."""
        fields = {"kind": kind, "output": self.cube(output), **self.tiling(output, len(output.surfaces)).fields}
        return fields | {"input": self.cube(features)} if features else fields
