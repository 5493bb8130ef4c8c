import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from pydelegate.cli import accuracy
from tests.support.hosts import DEMO_MODEL
from tests.support.image_models import echo_model, save
from tests.support.shared import ROOT, SHARED, needs_shared
from tests.support.tools import command

CLASSES = 8
# Each photo's classes, best first. With every truth 0, the first is right, the second in the top five, the third not.
RANKINGS = {"a.png": [0, 1, 2, 3, 4, 5, 6, 7], "b.png": [4, 3, 2, 1, 0, 5, 6, 7], "c.png": [1, 2, 3, 4, 5, 0, 6, 7]}


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for name, ranking in RANKINGS.items():
        Image.fromarray(np.uint8([255 - 20 * np.argsort(ranking)])).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


@pytest.fixture
def score(capsys, tmp_path, photos):
    model = save(tmp_path / "model.tflite", echo_model((1, 1, CLASSES, 1), "uint8", 1.0))

    def score(truth, *flags):
        (photos / "truth.csv").write_text(truth)
        return command(capsys, "classify", "-m", model, "-i", photos, "--truth", photos / "truth.csv", *flags)

    return score


def test_the_delegate_and_the_cpu_side_by_side(score):
    ran = score("a.png,0\nb.png,0\nc.png,0\n", "--delegate", "sim")
    assert [" ".join(line.split()) for line in ran.out.splitlines()] == [
        "Delegate CPU",
        "Top-1 1 of 3 (33.3%) 1 of 3 (33.3%)",
        "Top-5 2 of 3 (66.7%) 2 of 3 (66.7%)",
        "Both give the same first answer for 3 of 3.",
    ]
    assert ran.status == 0 and "left out" not in ran.err


def test_each_column_has_its_own_answers(score, monkeypatch):
    class Backwards(accuracy.Runner):
        def run(self, tensor, read):
            return super().run(255 - tensor, read)

    monkeypatch.setattr(accuracy, "Runner", Backwards)
    report = score("a.png,0\nb.png,4\nc.png,7\n", "--delegate", "sim", "--json", "--top", 1).json
    assert report["accuracy"] == {
        "photos": 3,
        "delegate": {"top1": 2, "top5": 2},
        "cpu": {"top1": 1, "top5": 1},
        "top1_agreed": 0,
        "shift": 0,
    }
    first = report["images"][0]
    assert (first["truth"], *([each["index"] for each in first[key]] for key in ("top", "cpu_top"))) == (0, [0], [7])


@pytest.mark.parametrize(
    ("truth", "shift"),
    [
        ("file,label_9\na.png,1\nb.png,5\n", -1),
        ("a.png,1\nb.png,5\nc.png,8\n", -1),
        ("file,label\na.png,0\nb.png,4\n", 0),
    ],
)
def test_numbers_that_count_a_background_class(score, truth, shift):
    result = score(truth, "--json", "--delegate", "cpu").json["accuracy"]
    assert (result["shift"], result["cpu"]["top1"]) == (shift, 2)


def test_numbers_that_look_shifted_get_a_notice(score):
    ran = score("a.png,1\nb.png,5\nc.png,2\n", "--json", "--delegate", "cpu")
    assert ran.json["accuracy"]["cpu"]["top1"] == 0 and "the CPU gets 3 right: head them label_9" in ran.err


@pytest.mark.parametrize(("first", "shift"), [(0, 1), (1, 0)])
def test_imagenet_is_numbered_both_ways(capsys, tmp_path, first, shift):
    (tmp_path / "truth.csv").write_text(f"grace_hopper.jpg,{652 + first}\ncoffee.png,{967 + first}\n")
    flags = "--truth", tmp_path / "truth.csv", "--delegate", "cpu", "--json"
    result = command(capsys, "classify", "-m", DEMO_MODEL, "-i", ROOT / "images", *flags).json["accuracy"]
    assert (result["shift"], result["cpu"]["top1"]) == (shift, 2)


def test_what_is_left_out_is_named(score, photos):
    (photos / "b.png").write_bytes(b"")
    (photos / "d.heic").write_bytes(b"\0\0\0\x18ftypheic")
    ran = score("a.png,0\nb.png,0\nd.heic,0\n", "--json", "--delegate", "cpu")
    assert (ran.status, ran.json["accuracy"]["photos"]) == (2, 1)
    for notice in ("b.png is empty", "cannot read HEIC", "line 3 (d.heic)", f"no row for them: {photos / 'c.png'}"):
        assert notice in ran.err


def test_a_subfolder_for_each_class(score, photos):
    for folder, name in (("cats", "a.png"), ("dogs", "b.png")):
        (photos / folder).mkdir()
        (photos / name).rename(photos / folder / "1.png")
    (photos / "cats/up").symlink_to(photos)
    ran = score("D:\\val\\dogs\\1.png,4\nD:\\val\\cats\\1.png,0\n", "--json", "--delegate", "cpu")
    assert ran.json["accuracy"]["cpu"]["top1"] == 2
    assert score("1.png,0\n").is_mistake("1.png in line 1, which may be any of")


LABELS = ["n01440764 tench, Tinca tinca", "sea lion", "crane", "crane", "Cardigan", "cardigan", "7", "crème"]


@pytest.fixture
def labelled(tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(LABELS), "utf-8")
    return "-l", tmp_path / "labels.txt", "--json", "--delegate", "cpu"


@pytest.mark.parametrize(
    ("name", "number"),
    [("tench", 0), ("n01440764", 0), ("Tinca tinca", 0), ("Sea_Lion", 1), ("Cardigan", 4), ("7", 6), ("3", 3)],
)
def test_class_names(score, labelled, name, number):
    report = score(f"id,file,animal\n,a.png,{name}\n,b.png,cardigan\n", *labelled).json
    assert [image["truth"] for image in report["images"]] == [number, 5]


def test_a_name_that_is_not_one_class(score, labelled):
    assert score("a.png,tench\nb.png,crane\n", *labelled).is_mistake("line 2, which is the name of classes 2 and 3")
    assert score("a.png,tench\nb.png,hen\n", *labelled).is_mistake("'hen' for b.png in line 2, which is no class's")
    assert score("a.png,tench\n").is_mistake("names need the labels, from -l")


@pytest.fixture
def score_folders(capsys, tmp_path, photos):
    def score(folders, *flags):
        for name, folder in zip(RANKINGS, folders, strict=False):
            (photos / folder).mkdir(parents=True)
            (photos / name).rename(photos / folder / "1.png")
        model = save(tmp_path / "model.tflite", echo_model((1, 1, CLASSES, 1), "uint8", 1.0))
        return command(capsys, "classify", "-m", model, "--truth", photos, *flags)

    return score


@pytest.mark.parametrize("folders", [["tench", "Cardigan/puppies"], ["0", "4"]], ids=["names", "numbers"])
def test_the_truth_is_a_folder_for_each_class(score_folders, labelled, folders):
    ran = score_folders(folders, *labelled)
    assert (ran.json["accuracy"]["photos"], ran.json["accuracy"]["cpu"]["top1"]) == (2, 2)
    assert "in no class's folder" in ran.err and "c.png" in ran.err


def test_a_folder_for_every_class_counts_in_order_where_no_label_fits(score_folders, photos):
    for letter in "cdfgh":
        (photos / letter).mkdir()
    ran = score_folders(["a", "e", "b"], "-i", photos, "--json", "--delegate", "cpu")
    assert ran.json["accuracy"]["cpu"]["top1"] == 3 and "in the order of their names" in ran.err


def test_a_folder_that_names_no_class(score_folders, labelled):
    assert score_folders(["tench", "hen"], *labelled).is_mistake("has the subfolder 'hen', which is no class's")


def test_mistakes(score):
    assert score("a.png,0\nb.png,9\n").is_mistake("has class 9 in line 2, but the model's 8 classes are 0 to 7")
    assert score("a.png,0\n", "--frames", "rgb:4x4").is_mistake("cannot go with --frames")
    assert score("a.png,0\n", "-i", "absent").is_mistake("absent: No such file")


@needs_shared
def test_a_pytorch_export_on_imagenet(capsys):
    corpus = SHARED / "corpus"
    model = "-m", corpus / "recent/mobilenet_v2_nchw_int8.tflite", "-l", corpus / "labels/imagenet_labels.txt"
    flags = *model, "--input_mean", "0.485,0.456,0.406", "--input_std", "0.229,0.224,0.225", "--json"
    parrot = command(capsys, "classify", *flags, "-i", corpus / "images/parrot.jpg", "--delegate", "sim")
    assert parrot.json["images"][0]["top"][0]["label"] == "macaw"
    labelled = "-i", corpus / "eval/imagenet", "--truth", corpus / "eval/imagenet/labels.csv"
    result = command(capsys, "classify", *flags, *labelled, "--delegate", "cpu").json["accuracy"]
    assert result["photos"] == 125 and result["cpu"]["top1"] == pytest.approx(94, abs=3)


def test_accents_under_an_ascii_locale(photos, tmp_path):
    (photos / "a.png").rename(photos / "café.png")
    (tmp_path / "truth.csv").write_text("café.png,0\n", "utf-8")
    model = save(
        tmp_path / "m.tflite", echo_model((1, 1, CLASSES, 1), "uint8", 1.0), {"names.txt": "crème\n" * CLASSES}
    )
    start = [sys.executable, "-m", "pydelegate", "classify", "-m", model, "-i", photos, "--delegate", "cpu"]
    settings = {"env": os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}, "cwd": ROOT, "text": True}
    assert r": cr\xe8me" in subprocess.check_output(start, **settings)
    assert "1 of 1" in subprocess.check_output([*start, "--truth", tmp_path / "truth.csv"], **settings)
