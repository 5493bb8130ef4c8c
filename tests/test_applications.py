"""Models as applications bring them are one partition, and give the CPU's results on photos."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.pair import BUILT_IN
from tests.support.running import delegated, interpreter_for, invoke
from tests.support.shared import SHARED, needs_shared

PHOTOS = sorted((Path(__file__).parents[1] / "images").glob("*.png"))


def as_input(photo, details):
    shape, (scale, zero) = details["shape"], details["quantization"]
    is_planar = shape[1] == 3
    pixels = np.asarray(Image.open(photo).convert("RGB").resize(shape[2:][::-1] if is_planar else shape[2:0:-1])) / 255
    values = (pixels.transpose(2, 0, 1) if is_planar else pixels)[None]
    if scale:
        values = np.rint(values / scale + zero).clip(np.iinfo(details["dtype"]).min, np.iinfo(details["dtype"]).max)
    return values.astype(details["dtype"])


def real(values, details):
    scale, zero = details["quantization"]
    return (values.ravel().astype(np.float64) - zero) * (scale or 1)


@needs_shared
@pytest.mark.parametrize(
    "name", ["mobilenet_v3_from_onnx", "fastestdet_int8", "super_resolution_w8a16", "yolov8n_seg_w8a16"]
)
def test_a_model_is_one_partition_and_agrees_with_the_cpu(name):
    path = SHARED / "applications" / f"{name}.tflite"
    (ours, plan), cpu = (
        delegated(path, BUILT_IN, target="rknpu", fp16=1, policy="all"),
        interpreter_for(path, None, BUILT_IN),
    )
    (partition,) = plan.partitions
    assert sum(op.macs for op in partition.operations) >= 0.99 * sum(op.macs for op in plan.graph.operations)
    for photo in PHOTOS:
        inputs = [as_input(photo, details) for details in cpu.get_input_details()]
        for *results, details in zip(invoke(ours, inputs), invoke(cpu, inputs), cpu.get_output_details(), strict=True):
            found, expected = (real(values, details) for values in results)
            cosine = found @ expected / np.linalg.norm(found) / np.linalg.norm(expected)
            assert cosine >= (0.99 if name.endswith("int8") else 0.999)
