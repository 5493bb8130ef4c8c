"""Measures how wrong a tensor is, for the check on a board and for `compare`, `bench` and `replay`.

An error is counted in steps. A step is one unit of an integer tensor. For floats, the caller says how large it is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

HALF_STEP = 2.0**-10  # half precision's last place, as a share of a value
_CHUNK = 1 << 16  # values at a time, since each takes 40 bytes while it is measured


@dataclass(frozen=True)
class TensorError:
    """The largest and the mean error of a tensor's values, in steps."""

    max: float
    mean: float


def absolute_errors(values: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.float64]:
    """Return each value's error. An infinity or NaN is right where it is expected, and infinitely wrong elsewhere."""
    with np.errstate(invalid="ignore"):
        errors = np.abs(np.asarray(values, np.float64) - expected)
    same = (values == expected) | (np.isnan(values) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))


def error_in_steps(
    values: NDArray[Any], expected: NDArray[Any], steps: NDArray[Any] | float | None = None
) -> TensorError:
    """Measure a tensor against the expected one. `steps` is one size, or a size for each value.

    By default, a float's step is half precision's last place at the largest expected value.
    """
    if values.size != expected.size:
        return TensorError(np.inf, np.inf)
    values, expected = values.reshape(-1), expected.reshape(-1)
    if np.array_equal(values, expected):
        return TensorError(0.0, 0.0)
    sizes = np.broadcast_to(np.ravel(_default_step(expected) if steps is None else steps), expected.shape)
    largest = total = 0.0
    for part in _chunks(expected):
        errors = absolute_errors(values[part], expected[part]) / sizes[part]
        largest, total = max(largest, float(errors.max())), total + float(errors.sum())
    return TensorError(largest, total / expected.size)


def merged(errors: Sequence[TensorError]) -> TensorError | None:
    """Combine the errors of several tensors or inputs. Returns None if there are none."""
    return TensorError(max(e.max for e in errors), sum(e.mean for e in errors) / len(errors)) if errors else None


def _default_step(expected: NDArray[Any]) -> float:
    if expected.dtype.kind != "f":
        return 1.0
    chunks = (expected[part] for part in _chunks(expected))
    return (max(float(np.abs(chunk).max(initial=0, where=np.isfinite(chunk))) for chunk in chunks) or 1) * HALF_STEP


def _chunks(values: NDArray[Any]) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, values.size, _CHUNK))
