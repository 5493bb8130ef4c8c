"""TFLite's reference kernels, with exact arithmetic in the two places where they fail."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from pydelegate.delegate.cpu.interception import Interceptor, Wrapper
from pydelegate.graph import DETECTION_POST_PROCESS, Operation
from pydelegate.tools.layers.arithmetic import (
    FUNCTIONS,
    PRODUCTS,
    Array,
    activated,
    centred,
    exponentials,
    parts,
    real,
    stored,
)

_BYTES = ("int8", "uint8")
_FLATTEST_SOFTMAX = 450  # the sum of exp(score - best); at 512 TFLite's 8-bit kernel aborts the process
_INT32_LIMIT = 2.0**31

TOO_FLAT = "hundreds of scores are alike, on which TFLite's reference kernel aborts, so exact arithmetic stands in"
WRAPS = "TFLite's 32-bit sums overflow and wrap, so exact arithmetic stands in for those values; the CPU's are wrong"


class CorrectedKernels(Interceptor):
    def __init__(self) -> None:
        self.notes: dict[int, str] = {}  # by node of the main subgraph, where a kernel has been overruled
        super().__init__(partial(_choose, self.notes))


def _choose(notes: dict[int, str], subgraph: int, op: Operation) -> Wrapper | None:
    if op.op == DETECTION_POST_PROCESS:
        return _from_zeros
    if not op.outputs or op.output.dtype not in _BYTES:
        return None
    note = partial((notes if subgraph == 0 else {}).__setitem__, op.index)
    if op.op == "SOFTMAX" and (op.output.dynamic or op.output.size >= _FLATTEST_SOFTMAX):
        return partial(_softmax, op, note)
    return partial(_without_wrapping, op, note) if op.op in PRODUCTS and _may_wrap(op) else None


def _from_zeros(inputs: list[Array | None], outputs: list[Array], kernel: Callable[[], None]) -> None:
    """Clear the results first, since the kernel leaves the places after its last detection as they were."""
    for values in outputs:
        values.fill(0)
    kernel()


def _softmax(
    op: Operation,
    note: Callable[[str], None],
    inputs: list[Array | None],
    outputs: list[Array],
    kernel: Callable[[], None],
) -> None:
    assert inputs[0] is not None
    scores = real(op.input(0), inputs[0], np.float32)
    if not scores.size or exponentials(op, scores).sum(axis=-1).max() < _FLATTEST_SOFTMAX:
        kernel()
    else:
        outputs[0][...] = stored(op.output, FUNCTIONS["SOFTMAX"](op, [scores]))
        note(TOO_FLAT)


def _units(op: Operation) -> Array:
    """Return what one count of each kernel's sum is worth."""
    source, weights, _ = parts(op, op.inputs)
    return np.asarray(source.scales[0] * weights.scales.astype(np.float64))


def _wrap_limit(op: Operation) -> Array:
    """Return the sum at which each kernel wraps. One that is scaled up is first shifted left, still in 32 bits."""
    return np.asarray(_INT32_LIMIT / 2.0 ** np.maximum(np.frexp(_units(op) / op.output.scales[0])[1], 0))


def _may_wrap(op: Operation) -> bool:
    source, weights, bias = parts(op, op.inputs)
    known = not op.output.dynamic and op.macs and (bias is None or bias.data is not None)
    if not (known and all(tensor.scales.size for tensor in (source, weights, op.output))):
        return False
    terms = weights.size // op.output.shape[-1] if op.op == "TRANSPOSE_CONV" else op.macs // op.output.size
    largest_bias = 0 if bias is None else np.abs(bias.data.astype(np.float64)).max()
    return bool(terms * 255 * 255 + largest_bias >= _wrap_limit(op).min(initial=math.inf))


def _without_wrapping(
    op: Operation,
    note: Callable[[str], None],
    inputs: list[Array | None],
    outputs: list[Array],
    kernel: Callable[[], None],
) -> None:
    kernel()
    given = [values if t is None or t.data is None else t.data for t, values in zip(op.inputs, inputs, strict=True)]
    (source, weights, _), (x, w, bias) = parts(op, op.inputs), parts(op, given)
    sums = PRODUCTS[op.op](op, centred(source, x, np.float64), centred(weights, w, np.float64))
    sums += 0 if bias is None else bias.ravel()
    exact = stored(op.output, activated(op, sums * _units(op)))
    wrong = ((sums >= _wrap_limit(op)) | (sums < -_wrap_limit(op))) & (exact != outputs[0])
    if wrong.any():
        outputs[0][wrong] = exact[wrong]
        note(WRAPS)
