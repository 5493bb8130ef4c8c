"""Decodes a detector's outputs into boxes, with a class for each kind of head."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.vision.outputs import StoredOutput
from pydelegate.vision.preprocessing import ImageShape

BOX_VALUES = 4
_LARGEST_FRACTION = 2  # a box's centre past this is in pixels
_LARGEST_SCORE = 1.05  # with room for rounding
_ROUNDING = 1e-3
LIKELY_SCORE = 0.25  # a score that means something
_MOST_LIKELY_CLASSES = 5  # for one box; a pose has dozens of keypoint values that are as high


class UnknownHeadError(Exception):
    """The outputs cannot be decoded with certainty. The message is the cause."""


class ScoredBoxes(NamedTuple):
    corners: NDArray[Any]  # rows of left, top, right and bottom, in the input's pixels
    scores: NDArray[Any]
    classes: NDArray[Any]

    def pick(self, rows: NDArray[Any] | slice) -> "ScoredBoxes":
        return ScoredBoxes(*(field[rows] for field in self))


class BoxFormat(enum.Enum):
    CENTRE_AND_SIZE = enum.auto()
    CORNERS = enum.auto()
    CELL_OFFSETS = enum.auto()  # YOLOX's raw form: an offset from the cell's corner and the log of the size, in cells


@dataclass(frozen=True, kw_only=True)
class Head:
    classes: int | None  # a few heads do not tell
    score_step: float  # the difference between neighbouring scores in a quantised model, or 0
    certain: bool  # if not, each result is checked against what the head should give

    def decode(self, outputs: Sequence[StoredOutput], image: ImageShape, threshold: float) -> ScoredBoxes:
        """Return the boxes that score at least `threshold`, or raise UnknownHeadError if the values do not fit."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class PostProcessHead(Head):
    """TFLite's detection post-processing, which has suppressed overlaps already."""

    order: tuple[int, ...]  # where the boxes, classes, scores and count are among the outputs

    def decode(self, outputs: Sequence[StoredOutput], image: ImageShape, threshold: float) -> ScoredBoxes:
        boxes, classes, scores, count = (outputs[position].real() for position in self.order)
        found = ScoredBoxes(boxes[:, [1, 0, 3, 2]], scores, classes).pick(np.arange(len(scores)) < np.rint(count))
        if not self.certain:
            _check_final_boxes(found, self.score_step)
            if are_in_pixels(_centres(found.corners)):
                raise UnknownHeadError("its boxes are not in fractions of the input, as TFLite's are")
        return found._replace(corners=_from_fractions(found.corners, image)).pick(found.scores >= threshold)


@dataclass(frozen=True, kw_only=True)
class RankedHead(Head):
    """The best boxes as corners, a score and a class: YOLOv10, YOLO26, or any YOLO exported with `nms=True`."""

    boxes_last: bool

    def decode(self, outputs: Sequence[StoredOutput], image: ImageShape, threshold: float) -> ScoredBoxes:
        rows = outputs[0].real().T if self.boxes_last else outputs[0].real()
        found = ScoredBoxes(rows[:, :BOX_VALUES], rows[:, BOX_VALUES], rows[:, BOX_VALUES + 1])
        if not self.certain:
            _check_final_boxes(found.pick(found.scores != 0), self.score_step)
        found = found.pick(found.scores >= threshold)
        return found._replace(corners=_in_pixels(found.corners, image))


@dataclass(frozen=True, kw_only=True)
class GridHead(Head):
    """A YOLO's row for each anchor: a box, perhaps an objectness, and a score for each class."""

    anchors_last: bool
    objectness: bool
    box_format: BoxFormat
    is_yolox: bool  # which takes its photos in a way of its own
    levels: tuple[tuple[int, int], ...] = ()  # for CELL_OFFSETS: the height and width of each grid, in cells

    def decode(self, outputs: Sequence[StoredOutput], image: ImageShape, threshold: float) -> ScoredBoxes:
        output = outputs[0]
        stored = output.values.T if self.anchors_last else output.values
        if not self.certain:
            _check_class_scores(output.real(stored[:, BOX_VALUES:]))
        # Few anchors see anything, so those are found among the stored values, and only their rows are dequantised.
        if self.objectness:
            ceilings = output.real(stored[:, BOX_VALUES]) * (_LARGEST_SCORE + self.score_step)
        else:
            ceilings = output.real(stored[:, BOX_VALUES:].max(axis=1))
        anchors = np.flatnonzero(ceilings >= threshold)
        rows = output.real(stored[anchors])
        class_scores = rows[:, BOX_VALUES + self.objectness :]
        scores = class_scores.max(axis=1) * (rows[:, BOX_VALUES] if self.objectness else 1)
        kept = scores >= threshold
        boxes = rows[kept, :BOX_VALUES]
        if self.box_format is BoxFormat.CELL_OFFSETS:
            cells, strides = _locate_cells(anchors[kept], self.levels, image)
            corners = _corners((cells + boxes[:, :2]) * strides, np.exp(boxes[:, 2:]) * strides)
        elif self.box_format is BoxFormat.CENTRE_AND_SIZE:
            corners = _in_pixels(_corners(boxes[:, :2], boxes[:, 2:]), image)
        else:
            corners = _in_pixels(boxes, image)
        return ScoredBoxes(corners, scores[kept], class_scores[kept].argmax(axis=1))


def _locate_cells(
    anchors: NDArray[Any], levels: Sequence[tuple[int, int]], image: ImageShape
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each anchor's x and y in its grid, and a column with that grid's stride."""
    heights, widths = np.array(levels).T
    starts = np.cumsum([0, *(heights * widths)])
    level = np.searchsorted(starts, anchors, side="right") - 1
    y, x = np.divmod(anchors - starts[level], widths[level])
    # A stride is a power of two, and need not divide the input's size.
    strides = 2 ** np.rint(np.log2(image.width / widths[level]))
    return np.column_stack([x, y]), strides[:, None]


def _corners(centres: NDArray[Any], sizes: NDArray[Any]) -> NDArray[Any]:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def _centres(corners: NDArray[Any]) -> NDArray[Any]:
    centres: NDArray[Any] = (corners[:, :2] + corners[:, 2:]) / 2
    return centres


def are_in_pixels(centres: NDArray[Any]) -> bool:
    """Tell boxes in pixels from boxes in fractions of the input's size. Exports give either, and no file says which."""
    furthest = centres.max(axis=1)
    furthest = furthest[np.isfinite(furthest) & (furthest != 0)]  # unused rows are zeros
    return bool(furthest.size and np.median(furthest) > _LARGEST_FRACTION)


def _in_pixels(corners: NDArray[Any], image: ImageShape) -> NDArray[Any]:
    return corners if are_in_pixels(_centres(corners)) else _from_fractions(corners, image)


def _from_fractions(corners: NDArray[Any], image: ImageShape) -> NDArray[Any]:
    pixels: NDArray[Any] = corners * (image.width, image.height, image.width, image.height)
    return pixels


def _check_class_scores(scores: NDArray[Any]) -> None:
    if (np.abs(scores) > _LARGEST_SCORE).any():
        raise UnknownHeadError(
            f"the values after each box run from {np.nanmin(scores):.3g} to {np.nanmax(scores):.3g}, so they are not "
            "all scores; they may be logits, keypoints or mask coefficients"
        )
    likely = (scores >= LIKELY_SCORE).sum(axis=1).max()
    if likely > max(_MOST_LIKELY_CLASSES, scores.shape[1] / 2):
        raise UnknownHeadError(f"one box would be of {likely} classes at once, so those values may be keypoints")


def _check_final_boxes(boxes: ScoredBoxes, step: float) -> None:
    if (np.abs(boxes.scores) > _LARGEST_SCORE).any():
        raise UnknownHeadError("where the scores belong, it has values that are not from 0 to 1")
    if (np.abs(boxes.classes - np.rint(boxes.classes)) > step / 2 + _ROUNDING).any():
        raise UnknownHeadError("where the classes belong, it has values that are not whole numbers")
    # A head without a clamp gives a weak box a negative size now and then.
    if (boxes.corners[:, 2:] < boxes.corners[:, :2]).any(axis=1).sum() > len(boxes.corners) / 4:
        raise UnknownHeadError("its boxes are not pairs of corners")
