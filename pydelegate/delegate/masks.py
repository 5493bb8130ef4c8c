"""Attention masks that the CPU computes for the NPU, and whose closed value half precision cannot work with."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.frontend.constants import MASKED, is_mask
from pydelegate.graph import Graph, Tensor

_CLOSED = -1e9  # from here down, float32 too loses a score that is added to it
OPEN = MASKED / 2  # to a softmax, scores above this hide the masked ones wholly


def find_masks(graph: Graph) -> frozenset[int]:
    """The tensors that reach only a softmax, by index. Scores are among them, and only values tell them apart.

    One may be an output itself, since the NPU gets a copy.
    """
    closed_off = replace(graph, outputs=())
    floats = (t for t in graph.consumers if t.dtype == "float32" and t.data is None and is_mask(closed_off, t))
    return frozenset(t.index for t in floats if is_mask(_without_output(graph, t), t))


def _without_output(graph: Graph, tensor: Tensor) -> Graph:
    return replace(graph, outputs=tuple(graph.results - {tensor})) if tensor in graph.results else graph


def softened(values: NDArray[Any]) -> NDArray[Any]:
    """With MASKED for the one closed value. Any other array stays as it is, and may then count as an overflow."""
    if (closed := values.min()) <= _CLOSED and ((values == closed) | (values > OPEN)).all():
        return values.clip(np.float32(MASKED))
    return values
