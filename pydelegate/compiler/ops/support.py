"""What a family tells the rest of the compiler about its operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydelegate.compiler.ir.network import Operator
from pydelegate.compiler.refusals import Rule
from pydelegate.compiler.strategy import Strategy
from pydelegate.graph import Operation, Tensor

Operands = Callable[[Operation], Sequence[Tensor]]


def at(*positions: int) -> Operands:
    return lambda op: [op.input(position) for position in positions]


def every_input(op: Operation) -> list[Tensor]:
    return [op.input(position) for position in range(len(op.inputs))]


@dataclass(frozen=True)
class Support:
    """Operations that share their rules and their bound."""

    ops: tuple[str, ...]  # as TFLite names them
    read: Callable[[Operation], Operator]  # of a node that keeps every rule
    bound: int  # quantisation steps from TFLite's reference kernel, on the same inputs
    lowering: str
    strategies: tuple[Strategy, ...] = ()  # its own; it may also use those that all share
    rules: tuple[Rule, ...] = ()  # checked in this order, after the common ones
    operands: Operands = at(0)  # the inputs that flow through the NPU; all others must be constants
    converts: bool = False  # its result's type may differ from its operands'
    first_rules: tuple[Rule, ...] = ()  # checked before the common ones, whose advice would mislead
