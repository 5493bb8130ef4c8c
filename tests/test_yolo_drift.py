"""8-bit YOLOs stay as near to XNNPACK as TFLite's own built-in kernels do."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from pydelegate.host.runtime import OpResolverType
from tests.support.running import interpreter_for, invoke, simulator
from tests.support.shared import SHARED, needs_shared

BOX_ROWS = 4  # of the output; the others hold scores


def letterboxed(path, details):
    (_, height, width, _), (scale, zero) = details["shape"], details["quantization"]
    photo = ImageOps.pad(Image.open(path).convert("RGB"), (width, height), Image.Resampling.BILINEAR, (114,) * 3)
    return np.clip(np.rint(np.asarray(photo)[None] / 255 / scale) + zero, -128, 127).astype(np.int8)


@needs_shared
@pytest.mark.parametrize("chip, every", [("rk3588", 1), ("rk3576", 16)])
@pytest.mark.parametrize("name", ["yolov8n_640_int8", "yolo11n_640_int8"])
def test_scores_drift_from_xnnpack_no_more_than_the_built_in_kernels_do(name, chip, every):
    model = SHARED / "corpus/recent" / f"{name}.tflite"
    xnnpack = interpreter_for(model, None, OpResolverType.AUTO)
    built_in = interpreter_for(model, None, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    ours = interpreter_for(model, simulator(target="rknpu", chip=chip), OpResolverType.AUTO)
    photos, drift = sorted((SHARED / "corpus/eval/imagenet").glob("*.jpg")), np.zeros(2)
    for path in photos[::every]:
        inputs = [letterboxed(path, ours.get_input_details()[0])]
        expected, *others = (invoke(each, inputs)[0][0, BOX_ROWS:].astype(int) for each in (xnnpack, built_in, ours))
        drift += [np.abs(scores - expected).mean() for scores in others]
    assert len(photos) == 125
    assert drift[1] <= 1.1 * drift[0]
