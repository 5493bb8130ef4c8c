"""What the compiler is asked for."""

from dataclasses import dataclass

from pydelegate.compiler.refusals import Refusal
from pydelegate.compiler.target import Target

POLICIES = ("fast", "all")


@dataclass(frozen=True)
class Settings:
    target: Target
    policy: str = "fast"
    fp16: bool = False
    cores: int = 1  # that may share one inference
    kept_on_cpu: tuple[tuple[int, Refusal], ...] = ()  # nodes, each with the reason

    def __post_init__(self) -> None:
        if self.target.chip.half_precision_risk:
            object.__setattr__(self, "fp16", False)
