"""`detect` decodes the heads that it is sure of, and refuses the others with the cause."""

from functools import partial

import numpy as np
import pytest

from pydelegate.vision.heads import GridHead, RankedHead, UnknownHeadError
from pydelegate.vision.model import ImageModel
from pydelegate.vision.preprocessing import Preprocessing
from tests.support import yolo_heads as heads
from tests.support.image_models import BLUE_BOX, RED_BOXES, YoloBuilder, save, scene, ultralytics_record
from tests.support.shared import SHARED, needs_shared
from tests.support.tools import command

CELLS = 126  # of the models' three grids
COCO = {"names": dict.fromkeys(range(80), "name")}


@pytest.fixture
def detect(capsys, tmp_path):
    scene().save(tmp_path / "scene.png")

    def detect(content):
        model = save(tmp_path / "model.tflite", content)
        return command(capsys, "detect", "-m", model, "-i", tmp_path / "scene.png", "--delegate", "cpu", "--json")

    return detect


def found(ran):
    assert ran.status == 0, ran.err
    return sorted((each["index"], [*map(round, each["box"])]) for each in ran.json["images"][0]["detections"])


def is_the_scene(boxes):
    return boxes[-1] == (1, BLUE_BOX) and len(boxes) > 1 and all(n == 0 and box in RED_BOXES for n, box in boxes[:-1])


@pytest.mark.parametrize("strides", [(8, 16, 32), (32, 8)], ids=["usual grids", "other grids"])
@pytest.mark.parametrize("anchors_last", [False, True])
@pytest.mark.parametrize("decoded", [False, True], ids=["raw", "decoded"])
def test_yolox(detect, decoded, anchors_last, strides):
    ran = detect(heads.yolox(decoded, anchors_last, strides))
    assert is_the_scene(found(ran)) and len(found(ran)) == 2  # as YOLOX does, it keeps one of the red boxes
    assert ran.json["images"][0]["detections"][0]["score"] == pytest.approx(0.98, abs=0.02)
    assert "96x64 BGR, letterboxed; mean 0 and std 1 (YOLOX's own)" in ran.err


@pytest.mark.parametrize("decoded", [False, True], ids=["raw", "decoded"])
def test_yolox_with_one_class_has_six_columns_that_are_not_ranked_boxes(detect, decoded):
    assert found(detect(heads.yolox(decoded, classes=[heads.BLUE]))) == [(0, BLUE_BOX)]


@pytest.mark.parametrize("form", [{}, {"corners": True}, {"ones": True}], ids=["v8", "corners", "v6"])
def test_other_heads_with_one_row_for_each_cell(detect, form):
    ran = detect(heads.anchor_free(**form))
    assert is_the_scene(found(ran)) and "RGB" in ran.err


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"more": heads.keypoints}, "the last 51 values of each box are not all scores"),
        ({"more": partial(heads.keypoints, count=1, with_visibility=False)}, "a pose's keypoints"),
        ({"more": heads.mask_coefficients}, "the last 32 values"),
        ({"more": heads.angle}, "the angle of a rotated box"),
        ({"placed": False}, "not placed on their anchors"),
        ({"y_first": True}, "y before x"),
    ],
    ids=["pose", "one keypoint", "masks", "rotated", "no anchors", "y first"],
)
def test_a_head_of_a_detectors_shape_and_another_meaning_is_refused(detect, form, cause):
    assert detect(heads.anchor_free(**form)).is_mistake(cause)


def test_logits_are_not_taken_for_scores(detect):
    ran = detect(heads.anchor_free(activation=None))
    assert (ran.status, ran.out) == (2, "") and "may be logits" in ran.err


def rows_with_one_box(columns):
    model = heads.HeadBuilder()
    rows = np.zeros((CELLS, columns), np.float32)
    rows[:, :2], rows[:, 2:4] = (model.grid[0] + 0.5) * model.cell_size[0], 8
    return rows


def test_values_decide_where_the_graph_tells_nothing(detect):
    rows = rows_with_one_box(85)
    rows[30, [4, 5 + 16]] = 0.9
    rows[31, [4, 5 + 3]] = 0.001, 0.7
    assert [index for index, _ in found(detect(heads.opaque(rows)))] == [16]

    pose = rows_with_one_box(56)
    pose[:, 5:] = 0.5
    ran = detect(heads.opaque(pose.T))
    assert (ran.status, ran.out) == (2, "") and "may be keypoints" in ran.err
    assert detect(heads.opaque(rows_with_one_box(9))).is_mistake("an objectness or a class's score")


@pytest.mark.parametrize("build", [heads.anchor_free, partial(heads.yolox, True)], ids=["v8", "yolox"])
def test_a_step_that_is_too_coarse_for_a_score(detect, build):
    assert detect(build(step=2.65)).is_mistake("a step of 2.65, too coarse to hold a score")
    rough = detect(build(step=0.4))
    assert found(rough) and "scores are coarse, with a step of 0.4" in rough.err


@pytest.mark.parametrize(
    ("side", "shape", "record", "expected"),
    [
        (640, (84, 8400), None, {"classes": 80, "anchors_last": True, "objectness": False}),
        (640, (8400, 84), None, {"classes": 80, "anchors_last": False, "objectness": False}),
        (640, (6, 8400), None, {"classes": 2, "anchors_last": True, "objectness": False}),
        (640, (5, 34000), None, {"classes": 1, "anchors_last": True, "objectness": False}),
        (64, (84, 84), COCO, {"classes": 80, "anchors_last": True, "objectness": False}),
        (640, (25200, 85), None, {"classes": 80, "anchors_last": False, "objectness": True}),
        (640, (25200, 6), None, {"classes": 1, "anchors_last": False, "objectness": True}),
        (320, (6375, 85), COCO, {"classes": 80, "anchors_last": False, "objectness": True}),
        (640, (300, 6), None, {"classes": None, "boxes_last": False}),
        (96, (189, 6), None, {"classes": None, "boxes_last": False}),
        (640, (300, 6), COCO | {"args": {"nms": False}}, {"classes": 80, "boxes_last": False}),
        (640, (300, 6), COCO | {"end2end": False, "args": {"nms": True}}, {"classes": 80, "boxes_last": False}),
        (640, (6, 300), COCO | {"end2end": True}, {"classes": 80, "boxes_last": True}),
        (640, (56, 8400), {"names": {0: "person"}, "task": "pose"}, None),
        (640, (300, 84), COCO | {"head": "RTDETRDecoder"}, None),
        (513, (513, 513), None, None),
    ],
)
def test_the_shape_and_the_record_name_a_head_whose_graph_cannot_be_followed(tmp_path, side, shape, record, expected):
    model = YoloBuilder()
    mean = model.floats("MEAN", [model.input((1, side, side, 3), "float32"), model.integers([1, 2, 3])], (1,))
    values = np.full((1, *shape), 0.1, np.float32)
    values[0, :2] = values[0, :, :2] = 0.5  # the boxes' centres, whichever axis holds them
    values[0, :2, 4:] *= shape[0] < shape[1]
    table = model.floats("ADD", [mean, model.constant(values)], values.shape)
    content = model.build([model.floats("ABS", [table], table.shape)])
    path = save(tmp_path / "model.tflite", content, record and ultralytics_record(**record))
    head = ImageModel.inspect(path, Preprocessing()).head
    assert isinstance(head, GridHead | RankedHead if expected else UnknownHeadError)
    assert vars(head).items() >= (expected or {}).items()


@needs_shared
def test_a_real_pose_without_a_record_is_refused(detect):
    assert detect((SHARED / "applications/yolov8n_192_pose_int8.tflite").read_bytes()).is_mistake("a pose's keypoints")
