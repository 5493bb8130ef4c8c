"""Runs an image classifier."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import InputError
from pydelegate.vision.heads import Head
from pydelegate.vision.labels import label_of, packed_labels, read_labels
from pydelegate.vision.model import ImageModel
from pydelegate.vision.preprocessing import Placement
from pydelegate.vision.runners import Runner


@dataclass(frozen=True)
class Guess:
    index: int
    label: str  # the index, where the class has no name
    score: float


@dataclass(frozen=True)
class Classification:
    top: tuple[Guess, ...]  # best first
    time_ms: float  # the invoke alone


class Classifier:
    """Ranks the classes for a picture. It keeps no state between pictures, so threads may share it."""

    def __init__(self, model: ImageModel, labels: Path | None, top: int) -> None:
        path, shapes = model.path, model.output_shapes
        if isinstance(model.head, Head):
            raise InputError(f"{path} gives boxes, as a detector does; use `pydelegate detect`")
        others = "`pydelegate detect` knows TFLite's detectors and YOLOs"
        if len(shapes) != 1:
            raise InputError(f"{path} has {len(shapes)} outputs, as a detector does, not one of scores; {others}")
        self.classes = math.prod(shapes[0]) // model.input.shape.whole[0]
        if sum(size != 1 for size in shapes[0][1:]) > 1 or not self.classes:
            raise InputError(
                f"{path} gives {shapes[0]}, as a detector or segmenter does, not a score for each class; {others}"
            )
        self.model, self._top = model, top
        self.labels = read_labels(labels, self.classes) if labels else packed_labels(model.metadata, self.classes)

    def __call__(self, runner: Runner, tensor: NDArray[Any], placement: Placement) -> Classification:
        scores, time_ms = runner.run(tensor, lambda outputs: outputs[0].real().ravel())
        best = np.argsort(-scores, kind="stable")[: self._top].tolist()
        return Classification(tuple(Guess(n, label_of(self.labels, n), float(scores[n])) for n in best), time_ms)
