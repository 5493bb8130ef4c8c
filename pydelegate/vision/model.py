"""Inspects a model that takes one image: its input, its head, and how its photos were prepared in training."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import InputError
from pydelegate.host.model import check_model, invoke, read_model
from pydelegate.vision.heads import GridHead, Head, RankedHead, UnknownHeadError
from pydelegate.vision.metadata import Metadata
from pydelegate.vision.outputs import StoredOutput
from pydelegate.vision.preprocessing import ImageInput, ImageShape, Preprocessing, Training
from pydelegate.vision.recognition import has_a_row_for_each_anchor, recognise
from pydelegate.vision.scaling import Normalization
from pydelegate.vision.tracing import Tracer

_ULTRALYTICS = Normalization((0.0,), (255.0,), "Ultralytics' own")
_YOLOX = Normalization((0.0,), (1.0,), "YOLOX's own")


@dataclass(frozen=True)
class ImageModel:
    """A model that has been checked, so that its faults come out before a device is opened."""

    path: Path
    input: ImageInput
    output_shapes: list[list[int]]
    head: Head | UnknownHeadError  # of a detector that we know, or why it is none
    metadata: Metadata

    @classmethod
    def inspect(cls, path: str | os.PathLike[str], asked: Preprocessing) -> "ImageModel":
        interpreter = check_model(path)
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        if len(inputs) != 1:
            raise InputError(f"{path} takes {len(inputs)} inputs, not one image")
        metadata, shape = Metadata.read(path), ImageShape.of(inputs[0])
        output_shapes = [output["shape"].tolist() for output in outputs]

        def run_on_zeros() -> NDArray[np.float64]:
            invoke(path, interpreter, {inputs[0]["index"]: np.zeros(shape.whole, inputs[0]["dtype"])})
            return StoredOutput.of(interpreter, outputs[0], shape.whole[0]).real()

        head: Head | UnknownHeadError
        try:
            tracer = Tracer(read_model(path), interpreter)
            head = recognise(tracer, [output["index"] for output in outputs], shape, metadata, run_on_zeros)
        except UnknownHeadError as error:
            head = error.with_traceback(None)  # whose frames would keep the interpreter alive
        is_yolo = isinstance(head, GridHead | RankedHead) or has_a_row_for_each_anchor(output_shapes, shape)
        image = ImageInput.from_details(inputs[0], asked, _training(metadata, head, is_yolo))
        return cls(Path(path), image, output_shapes, head, metadata)


def _training(metadata: Metadata, head: Head | UnknownHeadError, is_yolo: bool) -> Training:
    stated = Normalization(*metadata.normalization, "from the model's metadata") if metadata.normalization else None
    if metadata.ultralytics.get("task") == "classify":
        return Training(stated or _ULTRALYTICS, crop=1.0)
    if isinstance(head, GridHead) and head.is_yolox:
        return Training(stated or _YOLOX, letterbox=True, is_yolox=True)
    if metadata.ultralytics or is_yolo:
        return Training(stated or _ULTRALYTICS, letterbox=True)
    return Training(stated)
