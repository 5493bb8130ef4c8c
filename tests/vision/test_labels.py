import zipfile

import pytest

from pydelegate import InputError
from pydelegate.vision.labels import packed_labels, read_labels
from pydelegate.vision.metadata import Metadata
from pydelegate.vision.tables import MAX_BYTES
from tests.support.hosts import DEMO_LABELS
from tests.support.shared import ROOT
from tests.support.small_models import tiny_model

PETS = ["cat", "crème brûlée", "7 up"]


@pytest.fixture
def read(tmp_path):
    def read(content, classes=3):
        (tmp_path / "labels.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_labels(tmp_path / "labels.txt", classes)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "cat\ncrème brûlée\n7 up",
        "cat\r\ncrème brûlée\r\n7 up\r\n",
        "cat\rcrème brûlée\r7 up\r",
        "\ufeffcat\ncrème brûlée\n7 up\n",
        "\ncat  \n\tcrème brûlée\n7 up\n\n \n",
        "cat\r\r\ncrème brûlée\r\r\n7 up\r\r\n",
        "0 cat\n1 crème brûlée\n2 7 up\n",
        "\ufeff  0  cat\r\n  1  crème brûlée\r\n  2  7 up\r\n\r\n",
        "0:cat\n1:crème brûlée\n2:7 up\n",
        "0,cat\n1,crème brûlée\n2,7 up\n",
        "2\t7 up\n0\tcat\n1\tcrème brûlée\n",
        "1. cat\n2. crème brûlée\n3. 7 up\n",
        '"cat"\n"crème brûlée"\n"7 up"\n',
        "cat,\ncrème brûlée,\n7 up,\n,\n",
        "'cat',\n'crème brûlée',\n'7 up'\n",
        '"0","cat",\n"1","crème brûlée",\n"2","7 up",\n',
        "cat,crème brûlée,7 up\n",
        "name\ncat\ncrème brûlée\n7 up\n",
        "Pets\n\ncode;Name\nc;cat\nb;crème brûlée\nu;7 up\n",
        "cat,Remarks\ncrème brûlée,checked\n7 up,checked\n",
        'id,name\n0,cat\n1,"crème\nbrûlée"\n2,7 up\n',
        "sep=;\nname;id\ncat;0.0\ncrème brûlée;1.0\n7 up;2.0\n",
        "index,mid,display_name\n0,/m/1,cat\n1,/m/2,crème brûlée\n2,/m/3,7 up\n",
        "```\ncat\ncre\u0300me\u00a0brûlée\n7 up\n```\n",
        "names:\n- cat\n- crème brûlée\n- 7 up\n",
        "# pets\n- cat\n- 'crème brûlée'\n- 7 up\n",
        "---\nnames: [cat, crème brûlée, 7 up]\n",
        "background\ncat\ncrème brûlée\n7 up\n",
        '["cat", "crème brûlée", "7 up"]',
        '// pets\n["cat", "crème brûlée", "7 up"]',
        "names:\n\t0: cat\n  1: crème brûlée\n  2: 7 up\n",
        "{0: 'cat',\n 1: 'crème brûlée',\n 2: '7 up'}",
        '{"id2label": {"2": "7 up", "0": "cat", "1": "crème brûlée"}}',
        "path: pets\nnames:\n  0: cat\n  1: crème brûlée\n  2: 7 up\n",
        "train: a\nnc: 3\nnames: ['cat', 'crème brûlée',\n  '7 up']  # classes\nval: [b]\n",
    ],
)
def test_files_as_people_save_them(read, content):
    assert read(content) == PETS


@pytest.mark.parametrize("names", [["0", "1", "2"], ["1 euro", "2 euro", "5 euro"], ["30 km/h", "50 km/h", "70 km/h"]])
def test_numbers_that_are_names_stay(read, names):
    assert read("\n".join(names)) == names


@pytest.mark.parametrize(
    "names", [[",", '"', "'"], ["[PAD]", "a", "[MASK]"], ["tench, Tinca tinca", "hen", 'a 12" disc']]
)
def test_punctuation_that_is_a_name_stays(read, names):
    assert read("\n".join(names)) == names


def test_yaml_does_not_turn_names_into_numbers_or_booleans(read):
    assert read("names: [no, 007, null]") == ["no", "007", "null"]


def test_coco_with_and_without_its_gaps(read):
    with_gaps = read_labels(ROOT / "models/coco_labels.txt", 90)
    without = read_labels(ROOT / "models/coco_labels.txt", 80)
    assert (with_gaps[11], with_gaps[17], without[16], without[-1]) == ("", "dog", "dog", "toothbrush")
    assert read("\n".join(without), 90) == with_gaps
    assert read("\n".join(name or "???" for name in ["", *with_gaps]), 80) == without


def test_classes_without_names_keep_their_places(read):
    assert read("cat\n\ndog\n") == read("0 cat\n2 dog\n") == ["cat", "", "dog"]


def test_imagenet_with_and_without_its_background_class(read):
    names = DEMO_LABELS.read_text().splitlines()
    assert read("\n".join(names[1:]), 1001) == names
    assert read("\n".join(names), 1000) == names[1:]
    for first in (0, 1):
        assert read("\n".join(f"{index} {name}" for index, name in enumerate(names[1:], first)), 1001) == names
    with pytest.raises(InputError, match="has 1000 names, but the model has 1001 classes"):
        read("\n".join(names[:-1]), 1001)
    with pytest.raises(InputError, match="blank line 501 that may be a class"):
        read("\n".join([*names[1:501], "", *names[501:]]), 1001)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"cat\ndog\n", "has 2 names, but the model has 3 classes"),
        (b"Pets\ncat\ndog\nbird\n", "has 4 names, but the model has 3 classes; if 'Pets' is a heading"),
        (b"1 cat\n2 dog\n", "numbers its names from 1 to 2, but the model has 3 classes"),
        (b"index,name\n0,\n1,\n2,\n", "has numbers, but no names"),
        (b"2,bird\nn/a,cat\n1,dog\n", "numbers its names, but a line"),
        (b'["cat",\n"dog",\n"bi', "is not valid JSON or YAML"),
        (b'{"0": "cat", "1": null, "2": "bird"}', "has the entry '1'"),
        (b"PK\x03\x04\x14\x00", "a workbook"),
        ("\n".join(PETS).encode("utf-16"), "is not UTF-8"),
        ("\n".join(PETS).encode("cp1252"), "is not UTF-8"),
        (b"\n" * (MAX_BYTES + 1), "larger than 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files(read, content, message):
    with pytest.raises(InputError, match=f"labels.txt .*{message}"):
        read(content)


def test_labels_packed_in_a_model(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(tiny_model())
    assert packed_labels(Metadata.read(path), 3) is None
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("calibration.csv", "0.1,0.2\n" * 3)
        archive.writestr("notes.txt", "one line")
        archive.writestr("labels.txt", "\r\n".join(PETS))
    assert packed_labels(Metadata.read(path), 3) == PETS
