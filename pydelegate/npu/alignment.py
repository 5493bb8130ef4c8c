"""Counting in whole groups: atoms, banks, pages."""

from typing import Any

import numpy as np

Amount = Any  # a number, or a NumPy array of them


def larger(one: Amount, other: Amount) -> Amount:
    """Return the maximum. On plain numbers NumPy's would be ten times slower, and would return its own types."""
    return np.maximum(one, other) if isinstance(one, np.ndarray) or isinstance(other, np.ndarray) else max(one, other)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
