"""What the compiler compiles for. Every pass gets this one value, and imports no limit or time of its own."""

from dataclasses import dataclass

from pydelegate.compiler.evidence import evidence_on
from pydelegate.compiler.refusals import HAS_EVIDENCE, STRATEGY_IS_ON
from pydelegate.compiler.strategy import Strategy
from pydelegate.npu.chip import RK3588, Chip
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.timing import Timing, stock_timing

__all__ = ["Chip", "Target"]  # passes may name the type, but not a chip


@dataclass(frozen=True)
class Target:
    chip: Chip
    kernel: KernelDriver
    timing: Timing
    turned_off: frozenset[str] = frozenset()  # strategies, by name

    @classmethod
    def of(cls, kernel: KernelDriver, turned_off: frozenset[str] = frozenset(), chip: Chip = RK3588) -> "Target":
        """Return a chip under this kernel driver, with the published times."""
        return cls(chip, kernel, stock_timing(kernel, chip), turned_off)

    def __str__(self) -> str:
        return str(self.kernel)

    def has_evidence(self, strategy: Strategy) -> bool:
        return evidence_on(self.chip, strategy) is not None

    def allows(self, strategy: Strategy) -> bool:
        return strategy.name not in self.turned_off and self.has_evidence(strategy)

    def require(self, strategy: Strategy) -> None:
        """Refuse the node at hand if the strategy is turned off, or has no evidence on this chip."""
        if not self.has_evidence(strategy):
            raise HAS_EVIDENCE.error(f"the strategy {strategy.name} has no evidence on the {self.chip}")
        if not self.allows(strategy):
            raise STRATEGY_IS_ON.error(f"the strategy {strategy.name} is turned off")
