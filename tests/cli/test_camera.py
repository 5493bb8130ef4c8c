import io
import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pydelegate.cli import main, pictures, rates
from tests.support.opencl import needs_opencl
from tests.support.shared import ROOT

MODEL = [
    *("-m", str(ROOT / "models" / "mobilenet_v1_1.0_224_quant.tflite")),
    *("-l", str(ROOT / "models" / "labels_mobilenet_quant_v1_224.txt")),
]
PHOTOS = sorted(path for path in (ROOT / "images").iterdir() if path.suffix != ".md")
FFMPEG_FORMATS = {"yuyv": "yuyv422", "nv12": "nv12", "bgr": "bgr24", "rgb": "rgb24"}
TINY, TINY_BYTES = ["--frames", "rgb:4x4"], 48

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="the system package ffmpeg is not installed")


def film(layout, width, height):
    """One frame of each demo photo."""
    options = ["-vf", f"scale={width}:{height}:out_range=tv", "-pix_fmt", FFMPEG_FORMATS[layout], "-f", "rawvideo", "-"]
    return b"".join(subprocess.check_output(["ffmpeg", "-v", "error", "-i", photo, *options]) for photo in PHOTOS)


def labels(text):
    return re.findall(r"^\d\.\d{6}: (.*)$", text, re.MULTILINE)


@pytest.fixture
def classify(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        stream = io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=stream, isatty=lambda: False))
        return main(["classify", *MODEL, "--delegate", "sim", *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def photo_labels(classify):
    found = labels(classify("-i", *PHOTOS, "--top", "1")[1])
    assert len(set(found)) == len(PHOTOS) >= 3
    return found


@needs_ffmpeg
@needs_opencl
@pytest.mark.parametrize("layout", FFMPEG_FORMATS)
@pytest.mark.parametrize(("width", "height"), [(640, 480), (333, 251)])
def test_ffmpegs_frames_get_the_photos_labels(classify, photo_labels, layout, width, height):
    status, out, err = classify("-i", "-", "--frames", f"{layout}:{width}x{height}", stdin=film(layout, width, height))
    assert (status, labels(out), out.count("\n")) == (0, photo_labels, len(PHOTOS))
    assert "converting frames with OpenCL" in err


@needs_ffmpeg
def test_a_real_pipe_works_without_pyopencl(photo_labels):
    code = "import sys; sys.modules['pyopencl'] = None; from pydelegate.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "classify", *MODEL, "-i", "-", "--frames", "yuyv:640x480"]
    result = subprocess.run(command, input=film("yuyv", 640, 480), cwd=ROOT, capture_output=True, check=True)
    assert labels(result.stdout.decode()) == photo_labels
    assert b"converting frames with the CPU" in result.stderr


def test_a_short_last_frame_is_an_error_after_the_earlier_results(classify, tmp_path):
    path = tmp_path / "cut.raw"
    path.write_bytes(bytes(2 * TINY_BYTES + 5))
    status, out, err = classify("-i", path, *TINY)
    assert (status, len(labels(out))) == (2, 2)
    assert "2 frames, " in err
    assert f"{path} ends within frame 3, after 5 of its 48 bytes" in err.splitlines()[-1]


class Camera:
    """Takes 5 s to start and 0.1 s for each frame, on a clock of its own. Ctrl-C comes after the third."""

    def __init__(self):
        self.now, self.frames = 5.0, 0

    def clock(self):
        return self.now

    def read(self, size):
        if self.frames == 3:
            raise KeyboardInterrupt
        self.now += 0.1 if self.frames else 5.0
        self.frames += 1
        return bytes(size)


def test_the_rate_is_split_and_survives_ctrl_c(classify, monkeypatch):
    slow = Camera()
    for module in (pictures, rates):
        monkeypatch.setattr(module, "perf_counter", slow.clock)
    status, out, err = classify("-i", "-", *TINY, "--json", "--top", "2", stdin=slow)
    assert status == 130
    assert "3 frames, 10.0 a second; each took 100.00 ms waiting for the source" in err
    report = json.loads(out)
    assert [len(frame["top"]) for frame in report["frames"]] == [2, 2, 2]
    assert (report["version"], report["waiting_ms"]) == (1, pytest.approx(100))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-i", "-"], "need their format"),
        (["-i", "-", "--frames", "mjpeg:4x4"], "unknown frame format"),
        (["-i", "-", *TINY], "standard input holds no frames"),
        (["-i", "absent.raw", *TINY], "absent.raw: No such file"),
        (["-i", "-", *TINY, "-o", "opencl_device:absent"], "OpenCL"),
    ],
)
def test_a_mistake_names_its_cause(classify, arguments, cause):
    status, out, err = classify(*arguments)
    assert (status, out) == (2, "")
    assert cause in err.splitlines()[-1]
