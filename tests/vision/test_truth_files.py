import cProfile
from pathlib import Path

import pytest

from pydelegate import InputError
from pydelegate.vision.class_names import ClassNames
from pydelegate.vision.truth import read_truth

TRUTH = {"1.jpg": 7, "café 2.jpg": 0, "c.png": 1000}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "truth.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_truth(tmp_path / "truth.csv", [Path("photos", name) for name in TRUTH], ClassNames(None, 1001))

    return read


@pytest.mark.parametrize(
    "content",
    [
        "1.jpg,7\ncafé 2.jpg,0\nc.png,1000",
        "\ufefffile,label\r\n1.jpg,7\r\ncafé 2.jpg,0\r\nc.png,1000\r\n\r\n",
        "sep=;\nFile;Class\n1.jpg;7,00\ncafé 2.jpg;0,00\nc.png;1.000\n;\n",
        'Test set, March\n\n"file","label",\n"1.jpg","7",\n"café 2.jpg","0",\n"c.png","1,000",\n',
        "label\tfile\n7.0\t1.jpg\n0.0\tcafé 2.jpg\n1e3\tc.png\n",
        "1.jpg 7\ncafé 2.jpg 0\nc.png 1000\n",
        ",file,y\n0,1.jpg,7\n1,café 2.jpg,0\n2,c.png,1000\n",
        "id,file,width,class_id,class_name\n1,1.jpg,640,7,cock\n2,café 2.jpg,640,0,none\n3,c.png,320,1000,paper\n",
        "file,label_1000,label_1001\n1.jpg,6,7\ncafé 2.jpg,0,0\nc.png,999,1000\n",
        "file,label_1000,label_1001\n,(from 0),(from 0)\n1.jpg,6,7\ncafé 2.jpg,0,0\nc.png,999,1000\n",
        "C:\\val\\1.JPG,7\n./val/cafe\u0301\u00a02.jpg,0\n/data/c.png,1000\n",
        "image,label\n1,7\ncafé 2,0\nc,1000\n",
        "```csv\n# checked\n1.jpg , 7\n\ncafé 2.jpg , 0\nc.png , 1000\n1.jpg , 7\n```\n",
    ],
)
def test_files_as_people_save_them(read, content):
    truth = read(content)
    assert ({path.name: number for path, number in truth.numbers.items()}, truth.unmatched) == (TRUTH, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("file,label\n", "has no row with one of the photos' names and a class, such as '1.jpg,7'"),
        ("file,label\n1.jpg,7\nc.png,#N/A\n", "has '#N/A' for c.png in line 3"),
        ("1.jpg,7\nc.png,\n", "has '' for c.png in line 2"),
        ("1.jpg,7\nc.png,-1\n", "has '-1' for c.png"),
        ("1.jpg,7\nc.png,2.5\n", "has '2.5' for c.png"),
        ("file,label\n1.jpg,cat\n", "has 'cat' for 1.jpg in line 2, which is no class's number"),
        ("1.jpg,7,640\nc.png,3,480\n", "has 2 columns that may hold the classes"),
        ("1.jpg,7\nc.png,3\n1.jpg,8\n", "has two classes for 1.jpg, in lines 1 and 3"),
        ("1.jpg,7\n".encode("utf-16"), "is not UTF-8"),
        (b"PK\x03\x04\x14\x00", "is not UTF-8 text; save it as that, or a workbook as CSV"),
    ],
)
def test_a_refusal_names_its_cause(read, content, message):
    with pytest.raises(InputError) as refusal:
        read(content)
    assert f"truth.csv {message}" in str(refusal.value)


def test_work_grows_with_the_photos_when_class_folders_repeat_their_names(tmp_path):
    def calls(classes):
        truth = {Path(f"val/class_{number}/{name}.jpg"): number for number in range(classes) for name in range(2)}
        (tmp_path / "truth.csv").write_text("".join(f"/data/{photo},{number}\n" for photo, number in truth.items()))
        with cProfile.Profile() as profile:
            found = read_truth(tmp_path / "truth.csv", list(truth), ClassNames(None, classes))
        assert found.numbers == truth
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(200) < 4.2 * calls(50)
