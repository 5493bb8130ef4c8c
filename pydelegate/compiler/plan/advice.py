"""Fits the advice for a node on the CPU to the node's place in the model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pydelegate.compiler.plan import Plan
from pydelegate.compiler.refusals import OnlyInTheMiddle, Refusal
from pydelegate.graph import Operation, Tensor

AT_THE_START = "Nothing: it is at the start of the model, where it splits no partition."
AT_THE_END = "Nothing: it is at the end of the model, where it splits no partition."
APART = "Nothing: no work for the NPU comes before or after it."


def with_placed_advice(plan: Plan) -> Plan:
    """Settle each piece of advice that depends on where its node is.

    Work for the NPU is what it has claimed, and any layer that multiplies: a split may be why such a layer is declined.
    """
    operations = plan.graph.operations
    work = {op.index for op in operations if op.macs or op.index not in plan.refusals}
    work -= _constant_nodes(operations)
    after_work = _reached(operations, work, lambda op: op.inputs, lambda op: op.outputs)
    before_work = _reached(reversed(operations), work, lambda op: op.outputs, lambda op: op.inputs)

    def placed(index: int, refusal: Refusal) -> Refusal:
        if not isinstance(refusal.advice, OnlyInTheMiddle):
            return refusal
        if index in work:
            return replace(refusal, advice=f"It holds some of the model's multiplications. {refusal.advice}")
        if index in after_work and index in before_work:
            return replace(refusal, advice=f"It splits the NPU's work. {refusal.advice}")
        if index in after_work:
            return replace(refusal, advice=AT_THE_END)
        return replace(refusal, advice=AT_THE_START if index in before_work else APART)

    return replace(plan, refusals={index: placed(index, refusal) for index, refusal in plan.refusals.items()})


def _constant_nodes(operations: Iterable[Operation]) -> set[int]:
    return {op.index for op in operations if all(tensor is None or tensor.data is not None for tensor in op.inputs)}


_Ends = Callable[[Operation], Sequence[Tensor | None]]


def _reached(operations: Iterable[Operation], starts: set[int], entries: _Ends, exits: _Ends) -> set[int]:
    """Follow tensors from some nodes, in the order given, and return the nodes that they lead to."""
    tensors: set[Tensor | None] = set()
    reached = set()
    for op in operations:
        if not tensors.isdisjoint(entries(op)):
            reached.add(op.index)
        if op.index in starts or op.index in reached:
            tensors.update(filter(None, exits(op)))
    return reached
