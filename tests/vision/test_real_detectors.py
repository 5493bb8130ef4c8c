"""Detectors with real weights, on the simulator against the CPU."""

import numpy as np
import pytest

from pydelegate.delegate import state_of
from pydelegate.vision.detector import Detector, overlaps
from pydelegate.vision.model import ImageModel
from pydelegate.vision.preprocessing import Preprocessing
from pydelegate.vision.runners import Runner
from tests.support.running import simulator
from tests.support.shared import ROOT, SHARED, needs_shared

pytestmark = needs_shared

CORPUS = SHARED / "corpus"
DOGS = np.array([[104, 17, 259, 297], [346, 165, 496, 367]])  # in pets.jpg; model-labelled, and checked in the drawing
SSDS = ["models/ssdlite_mobiledet_coco_qat_postprocess", "models/efficientdet_tflite_lite0_int8_v1"]
INT8_YOLOS = ["recent/yolov8n_640_int8", "recent/yolo11n_640_int8"]
FLOAT_YOLOS = ["recent/yolov8n_224_hybrid", "recent/yolov5n_640_fp16"]


def everyday_photos():
    return [*(CORPUS / "images").glob("*.jpg"), CORPUS / "images/grace_hopper.bmp"]


def detections(name, photos):
    """For each photo: the delegate's, and the CPU's."""
    model = ImageModel.inspect(CORPUS / f"{name}.tflite", Preprocessing())
    detector = Detector(model, None if model.metadata.ultralytics else ROOT / "models/coco_labels.txt", 300, 0.25)
    delegate = simulator(fp16=1, target="rknpu")
    runners = Runner(model, delegate), Runner(model)
    assert len(state_of(delegate).plans[0].partitions) == 1
    for photo in photos:
        prepared = model.input.prepare_photo(photo)
        yield [detector(runner, *prepared).detections for runner in runners]


def best_overlap(box, label, among):
    boxes = [each.box for each in among if each.label == label]
    return overlaps(np.array(box), np.array(boxes)).max() if boxes else 0


def overlaps_with_the_cpus(ours, cpu):
    return [best_overlap(each.box, each.label, ours) for each in cpu if each.score >= 0.5]


@pytest.mark.parametrize("name", SSDS + INT8_YOLOS + FLOAT_YOLOS)
def test_the_two_dogs_are_found(name):
    ours, cpu = next(detections(name, [CORPUS / "images/pets.jpg"]))
    for found in (ours, cpu):
        assert sum(each.label == "dog" for each in found) == len(DOGS)
        assert min(best_overlap(dog, "dog", found) for dog in DOGS) >= 0.8
    assert min(overlaps_with_the_cpus(ours, cpu)) >= 0.9


@pytest.mark.parametrize("name", FLOAT_YOLOS)
def test_half_precision_finds_each_box_that_the_cpu_is_sure_of(name):
    photos = everyday_photos()
    found = [overlap for pair in detections(name, photos) for overlap in overlaps_with_the_cpus(*pair)]
    assert len(found) >= len(photos) and min(found) >= 0.9
