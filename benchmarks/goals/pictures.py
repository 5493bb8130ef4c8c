"""The host's work on photos and frames, against the plain way to do each step, and its memory over a long video."""

import io
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from itertools import islice
from pathlib import Path

import av
import numpy as np
from PIL import Image

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import ROOT, SHARED, shared_model
from pydelegate import cli
from pydelegate.frames import FrameConverter, FrameFormat, _taps
from pydelegate.host.model import invoke, open_model
from pydelegate.vision.detector import Detector
from pydelegate.vision.model import ImageModel
from pydelegate.vision.outputs import StoredOutput
from pydelegate.vision.preprocessing import Preprocessing
from pydelegate.vision.scaling import InputType, choose_scaling
from synthetic.nets import Net

_SIDE = 640
_PHOTOS, _PHOTO_SIZE = 16, (4000, 3000)
_EARLY_FRAME, _LATE_FRAME = 1000, 10_000
_SPARE_FRAMES = 1000  # more lines than a pipe holds, so that the command still runs when it is measured


def _in_turns(ours: Callable[[], object], peer: Callable[[], object], rounds: int) -> list[float]:
    """Return the median milliseconds of CPU time that each takes, on all threads."""

    def milliseconds(work: Callable[[], object]) -> float:
        started = time.process_time()
        work()
        return 1000 * (time.process_time() - started)

    return np.median([[milliseconds(ours), milliseconds(peer)] for _ in range(rounds)], axis=0).tolist()


def _scaling(rounds: int) -> Row:
    pixels = np.asarray(Image.open(ROOT / "images/coffee.png").convert("RGB").resize((_SIDE, _SIDE)))
    scaling = choose_scaling(InputType(np.dtype(np.float32), 0, 0, 3), (124, 116, 104), (58, 57, 57), None)

    def plain() -> np.ndarray:
        return scaling.table[np.arange(3), pixels]

    assert np.array_equal(scaling.apply(pixels), plain())
    ours, peer = _in_turns(lambda: scaling.apply(pixels), plain, rounds)
    return Row("Scaling a 640×640 photo's pixels", ours, "a look-up by two indices", peer, "ms", 0.4, 0.2)


def _nv12_in_numpy(frame: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """The converter's arithmetic, on whole planes."""

    def to_bytes(weighted: np.ndarray) -> np.ndarray:
        return np.clip((weighted + (1 << 13)) >> 14, 0, 255)

    def resized(plane: np.ndarray, size: int) -> np.ndarray:
        taps = _taps(0, len(plane), size, antialias=True).transpose(1, 2, 0)
        return to_bytes(sum(plane[indices] * weights[:, None] for indices, weights in taps))

    luma, chroma = np.split(frame, [len(frame) * 2 // 3])
    y = (luma.astype(np.int32) - 16) * 19077
    u, v = (chroma.repeat(2, axis=0)[:, first::2].astype(np.int32) - 128 for first in (0, 1))
    planes = (to_bytes(y + tint.repeat(2, axis=1)) for tint in (26149 * v, -6419 * u - 13320 * v, 33050 * u))
    return np.stack([resized(resized(plane, shape[0]).T.copy(), shape[1]).T for plane in planes], axis=2)


def _nv12(rounds: int) -> Row:
    frame, shape = np.random.default_rng(0).integers(0, 256, (1620, 1920), np.uint8), (_SIDE, _SIDE, 3)
    convert = FrameConverter(FrameFormat("nv12", 1920, 1080), shape, np.arange(256, dtype=np.uint8), None)
    assert np.array_equal(convert(frame), _nv12_in_numpy(frame, shape))
    ours, peer = _in_turns(lambda: convert(frame), lambda: _nv12_in_numpy(frame, shape), rounds)
    return Row("A 1080p NV12 frame to 640×640, without OpenCL", ours, "NumPy", peer, "ms", 0.35, 0.25)


def _large_photos(setup: Setup) -> Row:
    (folder := setup.folder / "photos").mkdir()
    enlarged = np.asarray(Image.open(ROOT / "images/coffee.png").convert("RGB").resize(_PHOTO_SIZE))
    # Grain gives the file a camera's size, about 4 MB. An enlarged photo alone would be quicker to reduce.
    grain = np.random.default_rng(0).integers(-8, 9, (*enlarged.shape[:2], 1), np.int16)
    Image.fromarray((enlarged + grain).clip(0, 255).astype(np.uint8)).save(content := io.BytesIO(), "JPEG", quality=92)
    for number in range(_PHOTOS):
        (folder / f"{number}.jpg").write_bytes(content.getvalue())

    def classify() -> None:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            status = cli.main(["classify", "-i", str(folder), "-m", str(setup.models.v1.path), "--delegate", "cpu"])
        assert status == 0

    def decode() -> None:
        for path in folder.iterdir():
            Image.open(path).load()

    ours, peer = _in_turns(classify, decode, min(setup.rounds, 3))
    return Row(f"`classify` on {_PHOTOS} JPEGs of 12 megapixels", ours, "only decoding them", peer, "ms", 1.1, 0.8)


def _decoding(path: Path, rounds: int) -> Row:
    model, interpreter = ImageModel.inspect(path, Preprocessing()), open_model(path)
    detector, (details,) = Detector(model, None, 300, 0.25), interpreter.get_output_details()
    tensor, placement = model.input.prepare_photo(ROOT / "images/coffee.png")
    invoke(path, interpreter, {model.input.index: tensor})

    def decode() -> object:
        return detector.decode([StoredOutput.of(interpreter, details, 1)], placement)

    def plain() -> object:
        rows = interpreter.get_tensor(details["index"])[0].astype(np.float64)
        return detector.decode([StoredOutput(rows[rows[:, 5:].max(axis=1) * rows[:, 4] >= 0.25], 0, 0)], placement)

    assert decode() == plain() != ()
    ours, peer = _in_turns(decode, plain, rounds)
    return Row("`detect`'s decoding of a float YOLOv5n", ours, "with every row in float64", peer, "ms", 0.4, 0.2)


def _long_video(setup: Setup) -> Row:
    with av.open(str(video := setup.folder / "long.mkv"), "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"})
        stream.codec_context.width, stream.codec_context.height = 160, 120
        for number in range(_LATE_FRAME + _SPARE_FRAMES):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.full((120, 160), number % 256, np.uint8), "gray"))
            )
        container.mux(stream.encode())
    net = Net(0, "uint8")
    model = setup.saved("frames", net.build(net.reshape(net.conv(net.input((1, 8, 8, 3)), 16), (1, 8 * 8 * 16))))
    flags = "-i", video, "-m", model, "--delegate", "sim", "-o", "policy:all;threads:1", "--json-lines"
    command, peaks = [sys.executable, "-m", "pydelegate", "classify", *flags], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        for count in (_EARLY_FRAME, _LATE_FRAME - _EARLY_FRAME):
            assert sum(1 for _ in islice(process.stdout, count)) == count
            peaks.append(int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1000)
        process.communicate()
    assert process.returncode == 0
    return Row(
        f"Peak memory after {_LATE_FRAME:,} frames of video", peaks[1], f"after {_EARLY_FRAME:,}", peaks[0], "MB", 1.05
    )


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    yield _scaling(setup.rounds)
    yield _nv12(setup.rounds)
    yield _large_photos(setup)
    if SHARED.is_dir():
        yield _decoding(shared_model("yolov5n_640_fp16"), setup.rounds)
    else:
        yield Unmeasured("the decoding of a float YOLO")
    yield _long_video(setup)
