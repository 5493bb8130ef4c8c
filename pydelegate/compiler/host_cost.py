"""Prices the host's work on tensors, as the bytes that memcpy would copy in the same time.

`python -m benchmarks --only decoding` holds each kind of work to its charge, and docs/internals/cost.md has the method.
"""

from collections.abc import Iterable, Sequence

from pydelegate.compiler.ir.head import HostNode
from pydelegate.compiler.ir.spans import Part
from pydelegate.compiler.target import Target
from pydelegate.head import Arithmetic, HostKernel, PostProcessing, RowMaximum, SoftmaxSum
from pydelegate.program import Program, buffer_bytes

COPY_BYTES_PER_MS = 9.66e6  # memcpy on a ROCK 5B, by sbc-bench

# For each value that a task reads or, in arithmetic, makes. The first is for 8 bits, and the second for floats.
_FOR_EACH_VALUE = {Arithmetic: (10, 8), RowMaximum: (1.25, 10), SoftmaxSum: (12, 20), PostProcessing: (2.5, 0)}
_FOR_EACH_ROW = 16
_FOR_EACH_CALL = 20_000
_FOR_EACH_HALF_LOOKED_UP = 4  # more than widening it
_FOR_EACH_GATHERED_BYTE = 2
_FOR_EACH_RUN = 16  # of neighbouring values, in a gather
_FOR_EACH_PLACE = 96  # apart from the others, that such runs are written to

# Where each core has a file. These two are assumed.
_FOR_EACH_IOCTL = 0.02 * COPY_BYTES_PER_MS  # a fifth of what a partition costs, with its five
_FOR_EACH_COPY = 0.003 * COPY_BYTES_PER_MS  # a call to NumPy
_CACHE_LINE_BYTES = 64


def copying_ms(copied_bytes: float, target: Target) -> float:
    return copied_bytes / COPY_BYTES_PER_MS / target.timing.cpu_speed


def handing_bytes(host_bytes: int, stored_bytes: int, is_synced: bool = True) -> int:
    """Price handing tensors over. Packing is taken to be half as quick as memcpy, and the kernel syncs the buffer."""
    return host_bytes + (2 if is_synced else 1) * stored_bytes


def exchange_bytes(program: Program) -> float:
    """Price every copy, sync and submit of a run in several files."""
    if not (exchange := program.exchange):
        return 0
    copies = (copy for handover in exchange.handovers for copy in handover)
    synced = (buffer for handover in exchange.handovers for buffer in exchange.synced_for(handover))
    return (
        len(program.jobs) * _FOR_EACH_IOCTL
        + sum(_FOR_EACH_COPY + copy.runs * max(copy.size, _CACHE_LINE_BYTES) for copy in copies)
        + sum(syncs_bytes(buffer_bytes(buffer)) for buffer in synced)
    )


def job_bytes() -> float:
    """Price the least that one file's job takes: its submit, and fetching its receipt."""
    return _FOR_EACH_IOCTL + syncs_bytes(0) + _FOR_EACH_COPY


def syncs_bytes(size: int) -> float:
    """Price the syncs before and after the host touches a buffer. Each passes over all of it, as quickly as memcpy."""
    return 2 * (_FOR_EACH_IOCTL + size)


def task_bytes(kernel: HostKernel, is_float: bool, size: int) -> float:
    """Price one of a head's tasks. `size` counts rows, or in arithmetic values."""
    each = _FOR_EACH_VALUE[type(kernel)][is_float]
    return _FOR_EACH_CALL + size * (each if isinstance(kernel, Arithmetic) else each * kernel.depth + _FOR_EACH_ROW)


def head_bytes(nodes: Sequence[HostNode], outputs: Iterable[Part]) -> float:
    """Price all that a head adds to handing over the outputs, which are made of these parts."""
    computed = {value for each in nodes for value in each.node.outputs}
    operands = (operand for each in nodes for operand in each.operands)
    gathers = {each.value: each.parts for each in operands if each.parts and not each.is_in_place(computed)}
    gathered, outputs = [part for parts in gathers.values() for part in parts], list(outputs)
    never_unpacked = (each.node.source for each in nodes if isinstance(each.kernel, SoftmaxSum | PostProcessing))
    return (
        sum(task_bytes(each.kernel, each.node.source.element.is_float, each.size) for each in nodes)
        - sum(value.size * value.element.bytes for value in never_unpacked)
        + len(gathers) * _FOR_EACH_CALL
        + sum(map(_gathering_bytes, gathered + [part for part in outputs if part.source in computed]))
        + sum(part.span.size for part in gathered + outputs if part.conversion.half_table) * _FOR_EACH_HALF_LOOKED_UP
    )


def _gathering_bytes(part: Part) -> float:
    span, item, together = part.span, 4 if part.source.element.is_float else 1, 1
    for loop in reversed(span.loops):
        together *= loop.size if loop.destination == together else 1
    return span.size * (item * _FOR_EACH_GATHERED_BYTE + _FOR_EACH_RUN / span.run_length + _FOR_EACH_PLACE / together)
