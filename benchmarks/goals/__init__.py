"""Each module here is one table, whose rows its `measure(setup)` yields. A new module is found by itself.

A module that times nothing says `ESTIMATES = True`. Its figures are the same on any machine, under any load.
"""

import importlib
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks import networks, speeds

Bound = float | tuple[float, float]  # the highest ratio, or the lowest and the highest


@dataclass(frozen=True)
class Row:
    """A figure of ours against a peer's. The limit and the goal are on their ratio."""

    what: str
    ours: float
    peer_name: str
    peer: float
    unit: str
    limit: Bound  # guards against going back, on any x86 machine; a row outside it fails the run
    goal: Bound | None = None  # what we aim for, if that is more than the limit asks

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def holds(self) -> bool:
        lowest, highest = self.limit if isinstance(self.limit, tuple) else (0, self.limit)
        return lowest <= self.ratio <= highest


@dataclass(frozen=True)
class Unmeasured:
    """Rows that need files from ../shared, where that is absent."""

    what: str


@dataclass
class Setup:
    """What the modules share in one run."""

    rounds: int
    folder: Path  # for generated models

    def saved(self, name: str, content: bytes) -> Path:
        path = self.folder / f"{name}.tflite"
        path.write_bytes(content)
        return path

    @cached_property
    def models(self) -> networks.Models:
        return networks.find_models(self.saved)

    @cached_property
    def speeds(self) -> dict[networks.Model, speeds.Speed]:
        return speeds.measure_speeds([model for model in self.models if model], self.rounds)


def module_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def is_timed(name: str) -> bool:
    return not getattr(importlib.import_module(f"{__name__}.{name}"), "ESTIMATES", False)


def measure(name: str, setup: Setup) -> Iterator[Row | Unmeasured]:
    yield from importlib.import_module(f"{__name__}.{name}").measure(setup)
