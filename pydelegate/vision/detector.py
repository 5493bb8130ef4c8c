"""Runs an object detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import InputError
from pydelegate.vision.heads import GridHead, ScoredBoxes, UnknownHeadError
from pydelegate.vision.labels import label_of, packed_labels, read_labels
from pydelegate.vision.model import ImageModel
from pydelegate.vision.outputs import StoredOutput
from pydelegate.vision.preprocessing import Placement
from pydelegate.vision.runners import Runner

# The intersection over union past which each project suppresses a box.
_ULTRALYTICS_IOU, _YOLOX_IOU = 0.7, 0.45
# Steps between neighbouring scores. At the first, a score is off by up to 0.025; at the second, 0.25 rounds to 0.
_COARSE_STEP, _USELESS_STEP = 0.05, 0.5


@dataclass(frozen=True)
class Detection:
    index: int
    label: str  # the index, where the class has no name
    score: float
    box: tuple[float, ...]  # left, top, right and bottom, in the photo's pixels


@dataclass(frozen=True)
class Detections:
    detections: tuple[Detection, ...]  # best first
    time_ms: float  # the invoke alone


class Detector:
    """Finds the objects in a picture. It keeps no state between pictures, so threads may share it."""

    def __init__(
        self, model: ImageModel, labels: Path | None, top: int, threshold: float, iou: float | None = None
    ) -> None:
        """Without `iou`, boxes are suppressed as in the model's own framework, unless the model has done so."""
        if isinstance(model.head, UnknownHeadError):
            raise _unknown_head(model, model.head)
        self.warning = _check_score_step(model, model.head.score_step)
        self.model, self.head, self._top, self._threshold, self._iou = model, model.head, top, threshold, iou
        if iou is None and isinstance(model.head, GridHead):
            self._iou = _YOLOX_IOU if model.head.is_yolox else _ULTRALYTICS_IOU
        classes = model.head.classes
        self.labels = read_labels(labels, classes) if labels else packed_labels(model.metadata, classes)

    def __call__(self, runner: Runner, tensor: NDArray[Any], placement: Placement) -> Detections:
        try:
            return Detections(*runner.run(tensor, partial(self.decode, placement=placement)))
        except UnknownHeadError as cause:
            raise _unknown_head(self.model, cause) from None

    def decode(self, outputs: Sequence[StoredOutput], placement: Placement) -> tuple[Detection, ...]:
        with np.errstate(invalid="ignore", over="ignore"):  # what is not finite is dropped below
            boxes = self.head.decode(outputs, self.model.input.shape, self._threshold)
        boxes = boxes.pick(np.isfinite(np.column_stack(boxes)).all(axis=1))
        # A box that lies wholly in the padding shows nothing of the photo.
        boxes = boxes.pick(areas(placement.in_photo(boxes.corners)) > 0)
        boxes = boxes.pick(np.argsort(-boxes.scores, kind="stable"))
        boxes = boxes.pick(np.s_[: self._top] if self._iou is None else suppress(boxes, self._iou, self._top))
        found = zip(boxes.classes.tolist(), boxes.scores.tolist(), placement.in_photo(boxes.corners), strict=True)
        return tuple(
            Detection(round(kind), label_of(self.labels, round(kind)), score, tuple(box.round(1).tolist()))
            for kind, score, box in found
        )


def _unknown_head(model: ImageModel, cause: UnknownHeadError) -> InputError:
    shapes = ", ".join(map(str, model.output_shapes))
    return InputError(f"{model.path} gives {shapes}, which is no head that `detect` knows; {cause}")


def _check_score_step(model: ImageModel, step: float) -> str | None:
    """Refuse a model that is quantised too coarsely to hold a score. Returns a warning if its scores are just rough."""
    advice = "boxes or class numbers share their scale, so export the model in float, or with its boxes in fractions"
    if step >= _USELESS_STEP:
        raise InputError(
            f"{model.path} has an output with a step of {step:.3g}, too coarse to hold a score of 0 to 1; {advice}"
        )
    return f"the model's scores are coarse, with a step of {step:.3g}; {advice}" if step > _COARSE_STEP else None


def areas(corners: NDArray[Any]) -> NDArray[Any]:
    result: NDArray[Any] = np.maximum(corners[..., 2:] - corners[..., :2], 0).prod(axis=-1)
    return result


def overlaps(box: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    """Return the intersection over union of one box with each of the others. None may be empty."""
    shared = areas(np.hstack([np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:])]))
    result: NDArray[Any] = shared / (areas(box) + areas(others) - shared)
    return result


def suppress(boxes: ScoredBoxes, iou: float, most: int) -> NDArray[np.intp]:
    """Return the rows that non-maximum suppression keeps within each class. The boxes come sorted, best first."""
    kept: list[int] = []
    left = np.arange(len(boxes.scores))
    while left.size and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        overlapping = overlaps(boxes.corners[best], boxes.corners[left]) > iou
        left = left[~(overlapping & (boxes.classes[left] == boxes.classes[best]))]
    return np.array(kept, np.intp)
