"""Expands the constants that a model stores in less than one array element for each value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class CompressedLevel(NamedTuple):
    """A level of a sparse tensor. Entry `i` of the level above has the children `segments[i]` to `segments[i+1]`."""

    segments: Sequence[int]
    indices: Sequence[int]


def unpack_int4(stored: NDArray[Any]) -> NDArray[np.int8]:
    """Give each 4-bit value a byte. Of the two in a stored byte, the low nibble comes first."""
    pairs = stored.view(np.int8)
    return np.stack([pairs << 4, pairs], axis=-1).reshape(-1) >> 4


def densify(
    values: NDArray[Any],
    shape: tuple[int, ...],
    levels: Sequence[int | CompressedLevel],
    order: Sequence[int],
    blocked: Sequence[int],
) -> NDArray[Any] | None:
    """Return a sparse tensor's values in full, or None if its description contradicts itself.

    The values are the leaves of a tree. Each level is dense, and then given by its size, or compressed. `order` names
    the axis of each level: one of `shape`, or past those the inside of a block along one of the `blocked` axes.
    """
    if sorted(order) != list(range(len(shape) + len(blocked))):
        return None
    try:
        places = dict(zip(order, _coordinates(levels), strict=True))
        for inner, axis in enumerate(blocked, len(shape)):
            places[axis] = places[axis] * levels[order.index(inner)] + places[inner]
        flat = np.ravel_multi_index([places[axis] for axis in range(len(shape))], shape)
        dense = np.zeros(shape, values.dtype)
        dense.reshape(-1)[flat] = values[: flat.size].reshape(flat.shape)
    except (KeyError, ValueError):
        return None
    return dense


def _coordinates(levels: Sequence[int | CompressedLevel]) -> list[NDArray[np.intp]]:
    """Return, for each level, where every leaf lies on it."""
    found: list[NDArray[np.intp]] = []
    for level in levels:
        parents = found[-1].size if found else 1
        if isinstance(level, int):
            children, own = np.full(parents, level), np.tile(np.arange(level), parents)
        else:
            children, own = np.diff(level.segments), np.array(level.indices, np.intp)
        found = [*(np.repeat(above, children) for above in found), own]
    return found
