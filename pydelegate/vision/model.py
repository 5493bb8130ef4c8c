"""A model that takes one image: what its file says, and running it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import InputError
from pydelegate.host.model import check_model, invoke, open_model, read_model
from pydelegate.vision.heads import GridHead, Head, RankedHead, UnknownHeadError
from pydelegate.vision.metadata import Metadata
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
            return _real_values(interpreter, outputs[0], shape.whole[0])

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
        return Training(stated or _YOLOX, letterbox=True, bgr=True)
    if metadata.ultralytics or is_yolo:
        return Training(stated or _ULTRALYTICS, letterbox=True)
    return Training(stated)


class Runner:
    """The model on a delegate, or with None on the CPU."""

    def __init__(self, model: ImageModel, delegate: Any = None, threads: int | None = None) -> None:
        self._model = model
        self._interpreter = open_model(model.path, [delegate] if delegate else [], num_threads=threads)
        self._outputs = self._interpreter.get_output_details()

    def run(self, tensor: NDArray[Any]) -> tuple[list[NDArray[np.float64]], float]:
        """Each output's real values for the batch's first photo, and the milliseconds of the invoke alone."""
        time_ms = invoke(self._model.path, self._interpreter, {self._model.input.index: tensor})
        return [_real_values(self._interpreter, output, len(tensor)) for output in self._outputs], time_ms


def _real_values(interpreter: Any, output: dict[str, Any], batch: int) -> NDArray[np.float64]:
    """Return an output's dequantised values for the batch's first photo."""
    stored = interpreter.get_tensor(output["index"])
    with np.errstate(invalid="ignore"):  # the rows that detection post-processing does not fill hold any bits
        values = (stored[0] if stored.shape[:1] == (batch,) else stored.reshape(batch, -1)[0]).astype(np.float64)
    scale, zero_point = output["quantization"]
    real: NDArray[np.float64] = (values - zero_point) * scale if scale else values
    return real
