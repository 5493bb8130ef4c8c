"""Keeps the tensors of a loop's or a branch's body, which an Interpreter gives no way to read."""

from collections.abc import Callable, Sequence
from functools import partial

from pydelegate.compiler.plan import Plan
from pydelegate.delegate.cpu.interception import Interceptor, Wrapper
from pydelegate.graph import Operation
from pydelegate.tools.layers.arithmetic import Array


class Recording(dict[int, Array]):
    """What the NPU's nodes of one subgraph read and gave when it last ran, by tensor. It reads like an Interpreter."""

    def get_tensor(self, index: int) -> Array:
        if index not in self:
            raise ValueError(f"tensor {index} was not recorded")
        return self[index]


def record_inner_subgraphs(plans: Sequence[Plan]) -> tuple[Interceptor, dict[int, Recording]]:
    """Return a delegate for an interpreter on the CPU, and the recordings that it fills, by subgraph."""
    recordings = {number: Recording() for number, plan in enumerate(plans) if number and plan.partitions}

    def choose(subgraph: int, op: Operation) -> Wrapper | None:
        is_delegated = subgraph in recordings and op.index not in plans[subgraph].refusals
        return partial(_record, recordings[subgraph], op) if is_delegated else None

    return Interceptor(choose), recordings


def _record(
    recording: Recording, op: Operation, inputs: list[Array | None], outputs: list[Array], kernel: Callable[[], None]
) -> None:
    for tensor, values in zip(op.inputs, inputs, strict=True):  # first, since a kernel may write over them
        if tensor is not None and tensor.data is None and values is not None:
            recording[tensor.index] = values.copy()
    kernel()
    recording.update({tensor.index: values.copy() for tensor, values in zip(op.outputs, outputs, strict=True)})
