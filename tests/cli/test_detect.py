import io
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from pydelegate.host import runtime
from tests.support import image_models as models
from tests.support.hosts import DEMO_MODEL, DEMO_PHOTO
from tests.support.image_models import NAMES, save, scene, ultralytics_record
from tests.support.shared import ROOT
from tests.support.tools import command

MOBILEDET = ["-m", ROOT / "models/ssdlite_mobiledet_coco_qat_postprocess.tflite", "-l", ROOT / "models/coco_labels.txt"]
(RED_LEFT, RED_RIGHT), BLUE = models.RED_BOXES, models.BLUE_BOX
TENSORFLOW_1, TENSORFLOW_2 = (0, 1, 2, 3), (2, 0, 3, 1)


@pytest.fixture
def photo(tmp_path):
    scene().save(tmp_path / "scene.png")
    return tmp_path / "scene.png"


@pytest.fixture
def detect(capsys, tmp_path, photo):
    def detect(content, *flags, packed=None, images=(photo,)):
        model = save(tmp_path / "model.tflite", content, packed)
        return command(capsys, "detect", "-m", model, "-i", *images, "--delegate", "sim", "--threshold", 0.6, *flags)

    return detect


def found(ran):
    assert ran.status == 0, ran.err
    return sorted((each["label"], [*map(round, each["box"])]) for each in ran.json["images"][0]["detections"])


@pytest.mark.parametrize("named", [False, True], ids=["bare", "with metadata"])
@pytest.mark.parametrize(
    "content",
    [
        pytest.param(models.yolov5(), id="v5"),
        pytest.param(models.yolov8(), id="v8"),
        pytest.param(models.yolov8(channels_first=True), id="v8, channels first"),
        pytest.param(models.yolov8(in_pixels=True), id="v8, in pixels"),
    ],
)
def test_a_grid_head_is_letterboxed_and_suppressed(detect, content, named):
    red, blue = NAMES if named else "01"
    packed = ultralytics_record() if named else None
    ran = detect(content, "--json", packed=packed)  # the two red boxes overlap by 0.5
    assert found(ran) == sorted([(red, RED_LEFT), (red, RED_RIGHT), (blue, BLUE)])
    stricter = found(detect(content, "--json", "--iou", 0.45, packed=packed))
    assert stricter in [sorted([(red, box), (blue, BLUE)]) for box in (RED_LEFT, RED_RIGHT)]
    assert "96x64 RGB" in ran.err and "letterboxed; mean 0 and std 255" in ran.err


@pytest.mark.parametrize("named", [False, True], ids=["bare", "with metadata"])
@pytest.mark.parametrize("litert", [False, True], ids=["onnx2tf: fractions", "LiteRT: channels first, pixels"])
def test_yolo26_is_not_suppressed(detect, litert, named):
    red, blue = NAMES if named else "01"
    content, packed = models.yolo26(litert, litert), ultralytics_record(end2end=True) if named else None
    ran = detect(content, "--json", "-o", "fp16:1;policy:all", packed=packed)
    assert found(ran) == sorted([(red, RED_LEFT), (red, RED_RIGHT), (blue, BLUE)])


def test_metadata_tells_two_classes_for_each_anchor_from_yolo26s_six_columns(detect):
    ran = detect(models.yolov8(anchors_last=False), "--json", packed=ultralytics_record(end2end=False))
    assert [label for label, _ in found(ran)] == ["blue", "red", "red"]


def test_yolov5s_score_includes_its_objectness(detect):
    v5, v8 = (detect(each, "--json").json["images"][0]["detections"] for each in (models.yolov5(), models.yolov8()))
    assert [each["score"] for each in v5] == pytest.approx([0.9 * each["score"] for each in v8], abs=1e-4)


@pytest.mark.parametrize("copied", [False, True], ids=["direct", "behind other nodes"])
@pytest.mark.parametrize("order", [TENSORFLOW_1, TENSORFLOW_2])
def test_tflites_post_processing_in_both_orders(detect, photo, order, copied):
    Image.new("RGB", (400, 80), (255, 0, 230)).save(photo)
    ran = detect(models.ssd(order, copied), packed={"labels.txt": "???\nred\nblue\n"})
    assert re.match(r"1\.000000: red \[50, 20, 150, 60]\n0\.80\d{4}: blue \[200, 10, 400, 30]\ntime: ", ran.out)


def test_boxes_of_a_crop_are_in_the_whole_photos_pixels(detect, photo):
    Image.new("RGB", (300, 100), "red").save(photo)
    assert found(detect(models.ssd(TENSORFLOW_1), "--json", "--crop", 0.8)) == [("0", [105, 30, 135, 70])]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [0x7F800001, 0x7F800000], ids=["signalling NaN", "infinity"])
def test_what_tflite_leaves_in_unfilled_rows_is_not_read(detect, monkeypatch, bits):
    expected, invoke = found(detect(models.ssd(TENSORFLOW_1), "--json")), runtime.Interpreter.invoke

    def with_leftovers(interpreter):
        invoke(interpreter)
        for output in interpreter.get_output_details()[:3]:  # two anchors cannot fill the third row
            interpreter.tensor(output["index"])().view(np.uint32)[0, 2] = bits

    monkeypatch.setattr(runtime.Interpreter, "invoke", with_leftovers)
    assert found(detect(models.ssd(TENSORFLOW_1), "--json")) == expected


def test_a_rotated_photo_gets_boxes_as_it_is_seen(detect, photo):
    upright, exif = found(detect(models.yolo26(), "--json")), Image.Exif()
    exif[0x0112] = 6
    scene().transpose(Image.Transpose.ROTATE_90).save(photo, exif=exif)
    assert found(detect(models.yolo26(), "--json")) == upright


def test_a_float_model_is_put_on_the_device_that_is_named(detect):
    assert 'using -o "fp16:1;policy:all"' in detect(models.yolov8()).err
    assert "running on the simulator" in detect(models.yolov8(), "-o", "fp16:1;policy:all").err


def test_threshold_and_top(detect):
    assert [label for label, _ in found(detect(models.yolo26(), "--json", "--threshold", 0.8))] == ["0", "0"]
    assert [label for label, _ in found(detect(models.yolov8(), "--json", "--top", 1))] == ["0"]
    assert detect(models.yolov5(), "--threshold", 1).out.startswith("nothing found\ntime: ")
    assert len(found(detect(models.yolo26(), "--json", "--iou", 0.45))) == 2
    assert detect(models.yolov8(), "--iou", 70).is_mistake("--iou is an intersection over union from 0 to 1")
    assert detect(models.yolov8(), "--threshold", 50).is_mistake("--threshold is a score from 0 to 1")


def test_drawings(detect, photo, tmp_path):
    (tmp_path / "other").mkdir()
    twin, bitmap, drawn = tmp_path / "other/scene.png", tmp_path / "scene.bmp", tmp_path / "new/drawn"
    for path in (twin, bitmap):
        scene().save(path)
    assert detect(models.yolo26(), "--draw", drawn, images=[photo, twin, bitmap]).status == 0
    assert sorted(path.name for path in drawn.iterdir()) == ["scene-2.png", "scene.bmp.png", "scene.png"]
    changed = (np.asarray(Image.open(drawn / "scene.png")) != np.asarray(scene())).any(axis=2)
    left, top, right, bottom = BLUE
    assert changed[top:bottom, [left, right]].all() and changed[top, left:right].all()
    assert not changed[top + 4 : bottom - 4, left + 4 : right - 4].any() and not changed[:, 200:250].any()


@pytest.mark.parametrize("name", ["\x00\x1b[2J", "\ud800", "猫\nsecond line", "x" * 5000], ids=range(4))
def test_any_name_can_be_drawn_and_printed(detect, tmp_path, name):
    ran = detect(models.yolov8(), "--draw", tmp_path / "drawn", packed=ultralytics_record(names=[name, "blue"]))
    assert (ran.status, len(ran.out.splitlines())) == (0, 4) and ran.out.replace("\n", "").isprintable()


def test_drawings_never_replace_the_photos(detect, photo, tmp_path):
    before = photo.read_bytes()
    (tmp_path / "link").symlink_to(tmp_path)
    assert detect(models.yolov8(), "--draw", tmp_path / "link").is_mistake("--draw could write over")
    assert detect(models.yolov8(), "--draw", photo).is_mistake("--draw takes a folder")
    assert photo.read_bytes() == before


@pytest.mark.parametrize("channels_first", [False, True])
def test_frames_get_the_photos_boxes(detect, monkeypatch, tmp_path, channels_first):
    frames = np.asarray(scene())[..., ::-1].tobytes() + bytes(384 * 128 * 3)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(frames), isatty=lambda: False))
    ran = detect(models.yolo26(channels_first), "--frames", "bgr:384x128", "--draw", tmp_path / "drawn", images=["-"])
    first, second = ran.out.splitlines()
    assert sorted(each[10:] for each in first.split("; ")) == [f"0 {RED_LEFT}", f"0 {RED_RIGHT}", f"1 {BLUE}"]
    assert (ran.status, second) == (0, "nothing found")
    assert [Image.open(tmp_path / f"drawn/frame_00000{n}.jpg").size for n in (1, 2)] == [(384, 128)] * 2


def test_an_unknown_head_gets_one_line_with_its_shapes(detect):
    pose = detect(models.yolov8(), packed=ultralytics_record(task="pose"))
    assert pose.is_mistake("gives [1, 6, 126], which is no head that `detect` knows") and "'pose'" in pose.err
    assert detect(models.ssd((0, 2))).is_mistake("gives [1, 3, 4], [1, 3], which is no head")
    assert detect(DEMO_MODEL.read_bytes()).is_mistake("for a classifier, use `pydelegate classify`")


@pytest.mark.parametrize("content", [models.yolov8(), models.yolo26(), models.ssd(TENSORFLOW_2)], ids=range(3))
def test_classify_points_to_detect(capsys, tmp_path, photo, content):
    ran = command(capsys, "classify", "-i", photo, "-m", save(tmp_path / "model.tflite", content))
    assert ran.is_mistake("use `pydelegate detect`")


def test_the_bundled_detector(capsys):
    ran = command(capsys, "detect", *MOBILEDET, "-i", DEMO_PHOTO, "--delegate", "sim", "--threshold", 0.5, "--json")
    assert [label for label, _ in found(ran)] == ["person", "tie"]
