"""Rectangles, many at once, so that the search can try about a hundred stages with each call to NumPy.

A *box* is a rectangle as four numbers along an array's first axis: its two starts, and then its two stops, negated.
With the stops negated, `np.minimum` of two boxes is the box around both, and `np.maximum` is what they have in common.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Boxes = NDArray[np.float64]  # whole numbers, as floats since NumPy multiplies matrices of those far faster
Flags = NDArray[np.bool_]

NOWHERE = float(1 << 40)  # each side of an empty box; past any index, and still exact


class Rectangle(NamedTuple):
    """A piece of a layer's grid, or a share of a storage. A storage's groups are surfaces, and its lines are pixels."""

    groups: range
    lines: range


def one_box(*sides: float) -> Boxes:
    return np.array(sides, np.float64)[:, None]


def sizes(boxes: Boxes) -> Boxes:
    return -(boxes[:2] + boxes[2:])


def is_empty(boxes: Boxes) -> Flags:
    groups, lines = sizes(boxes)
    empty: Flags = np.minimum(groups, lines) <= 0
    return empty


def cores_overlap(boxes: Boxes) -> Flags:
    """Tell for each candidate whether two of its cores' boxes meet. They come by side, core and candidate."""
    neighbours = boxes[:, range(-1, boxes.shape[1] - 1)]  # of up to three cores, these are all the pairs
    return np.asarray(~is_empty(np.maximum(boxes, neighbours)).all(axis=0))


def rectangles(boxes: NDArray[Any]) -> list[Rectangle]:
    sides = boxes.T.astype(np.int64).tolist()
    return [Rectangle(range(left, -right), range(top, -bottom)) for left, top, right, bottom in sides]
