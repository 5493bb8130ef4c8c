import io
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from pydelegate.cli import results
from pydelegate.vision import sources, video
from pydelegate.vision.pipes import PipeReader
from pydelegate.vision.runners import Runner
from synthetic.nets import Net
from tests.support import image_models as models
from tests.support.image_models import BLUE_BOX, RED_BOXES, save, scene
from tests.support.shared import ROOT
from tests.support.tools import command, saved
from tests.support.videos import CELLS, GROUP, RATE, cell_classifier, encoded, numbered_frame

FRAMES = [numbered_frame(number) for number in range(1, 61)]
ALL = list(range(1, len(FRAMES) + 1))


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "model.tflite", cell_classifier())


@pytest.fixture
def classify(capfd, model):
    return lambda *arguments: command(capfd, "classify", "-m", model, "--delegate", "cpu", "-i", *arguments)


def with_damaged_middle(clip):
    with av.open(str(clip)) as container:
        middle = [packet.pos for packet in container.demux()][2 * GROUP] + 200
    content = bytearray(clip.read_bytes())
    content[middle : middle + 2000] = bytes(2000)
    clip.write_bytes(content)
    return clip


def records(ran):
    return [json.loads(line) for line in ran.out.splitlines()]


def right_frames(ran):
    """The frames' numbers, each of which must be the one that its picture shows."""
    assert all(each["top"][0]["index"] == each["frame"] % CELLS for each in records(ran))
    return [each["frame"] for each in records(ran)]


@pytest.mark.parametrize(
    ("name", "codec"), [("12:30.mp4", "libx264"), ("a.ts", "libx264"), ("a.mjpeg", "mjpeg"), ("a.nut", "mpeg4")]
)
def test_a_file_drops_no_frame(classify, tmp_path, monkeypatch, name, codec):
    encoded(tmp_path / name, FRAMES, codec)
    monkeypatch.chdir(tmp_path)
    ran = classify(name, "--json-lines")
    assert (ran.status, right_frames(ran)) == (0, ALL)
    assert [each["time_s"] for each in records(ran)] == pytest.approx(np.arange(len(FRAMES)) / RATE)
    assert records(ran)[0].items() >= {"version": 1, "image": name}.items()


def test_photos_and_videos_together_in_each_form(classify, tmp_path):
    clip, photo = encoded(tmp_path / "a.mkv", FRAMES[:3]), tmp_path / "b.png"
    Image.fromarray(FRAMES[6]).save(photo)
    lines = classify(clip, photo, "--top", 1).out.splitlines()
    assert [line.split(": ")[-1] for line in lines[:-1]] == [f"{clip}:", "1", "2", "3", f"{photo}:", "7"]
    report = classify(clip, photo, "--json").json
    assert ([each["frame"] for each in report["frames"]], report["images"][0]["image"]) == ([1, 2, 3], str(photo))
    assert [each["top"][0]["index"] for each in records(classify(photo, clip, "--json-lines"))] == [7, 1, 2, 3]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.ts", "libx264"), ("a.avi", "mjpeg")]
)
def test_a_damaged_middle_is_reported_and_the_rest_is_right(classify, tmp_path, name, codec):
    clip = with_damaged_middle(encoded(tmp_path / name, FRAMES, codec))
    ran = classify(clip, "--json-lines")
    times = [round(each["time_s"] * RATE) + 1 for each in records(ran)]
    assert ran.status == 2 and f"{clip} is damaged near frame" in ran.err
    assert times[:GROUP] == ALL[:GROUP] and len(times) < len(ALL)
    if codec != "mjpeg":  # AVI has no timestamps
        assert right_frames(ran) == times and times[-GROUP:] == ALL[-GROUP:]
    assert all(line.startswith(("pydelegate: ", "INFO: ")) for line in ran.err.splitlines())


def test_a_file_that_is_cut_short(classify, tmp_path):
    clip = encoded(tmp_path / "a.mkv", FRAMES)
    os.truncate(clip, clip.stat().st_size // 2)
    ran = classify(clip, "--json-lines")
    assert ran.status == 2 and "is damaged near frame" in ran.err and right_frames(ran)[:GROUP] == ALL[:GROUP]


def test_a_size_that_changes(capfd, tmp_path):
    parts = [encoded(tmp_path / f"{n}.h264", [np.asarray(scene().reduce(n))] * 3).read_bytes() for n in (1, 2)]
    (tmp_path / "both.h264").write_bytes(b"".join(parts))
    flags = "--threshold", 0.6, "--json-lines", "--delegate", "cpu", "--draw", tmp_path / "drawn"
    ran = command(capfd, "detect", "-m", save(tmp_path / "m", models.yolov8()), "-i", tmp_path / "both.h264", *flags)
    boxes = np.array([*RED_BOXES, BLUE_BOX])
    found = [sorted(each["box"] for each in record["detections"]) for record in records(ran)]
    assert ran.status == 0 and np.allclose(found, [boxes] * 3 + [boxes / 2] * 3, atol=0.1)
    assert [Image.open(tmp_path / f"drawn/frame_00000{n}.jpg").size for n in (3, 4)] == [(384, 128), (192, 64)]


@pytest.mark.parametrize(
    ("a_b_c_d", "stored"),
    [
        ((0, 1, -1, 0), np.rot90),  # as a phone that is held upright writes it
        ((0, -1, 1, 0), lambda pixels: np.rot90(pixels, -1)),
        ((-1, 0, 0, -1), lambda pixels: np.rot90(pixels, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_a_rotated_video_is_read_as_a_player_shows_it(classify, tmp_path, a_b_c_d, stored):
    clip = encoded(tmp_path / "a.mp4", [stored(numbered_frame(number, 96, 64)).copy() for number in (1, 2, 3)])
    content = bytearray(clip.read_bytes())
    a, b, c, d = (value << 16 for value in a_b_c_d)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)  # the track's matrix
    clip.write_bytes(content)
    assert right_frames(classify(clip, "--json-lines")) == [1, 2, 3]


@pytest.mark.parametrize(
    ("source", "options", "at_once"), [("video", "", 3), ("folder", "", 3), ("video", "cores:1", 1)]
)
def test_each_core_gets_an_interpreter_and_they_run_at_once(capfd, tmp_path, monkeypatch, source, options, at_once):
    all_running, used, run = threading.Barrier(at_once, timeout=60), [], Runner.run

    def together(runner, *arguments):
        used.append(runner)
        if 1 < len(used) <= 1 + at_once:  # the first picture runs alone
            all_running.wait()
        return run(runner, *arguments)

    monkeypatch.setattr(Runner, "run", together)
    net = Net(0, "uint8")
    scores = net.reshape(net.conv(net.input((1, 8, 8, 3)), 16, (1, 1)), (1, 8 * 8 * 16))
    (tmp_path / "folder").mkdir()
    for number, pixels in enumerate(FRAMES[:7]):
        Image.fromarray(pixels).save(tmp_path / f"folder/{number}.png")
    flags = "-m", saved(tmp_path, net, scores), "-o", f"policy:all;target:rknpu;{options}", "--json-lines"
    path = encoded(tmp_path / "a.mp4", FRAMES[:7]) if source == "video" else tmp_path / "folder"
    ran = command(capfd, "classify", "-i", path, "--delegate", "sim", *flags)
    places = [each.get("frame") or each["image"] for each in records(ran)]
    assert (ran.status, len(set(used)), len(places)) == (0, at_once, 7) and places == sorted(places)


def test_what_is_no_video_gets_one_line(classify, tmp_path, monkeypatch):
    clip, notes = encoded(tmp_path / "a.mp4", FRAMES[:2]), tmp_path / "notes.txt"
    notes.write_text("Some words.\n" * 500)
    assert classify(notes).is_mistake("notes.txt is not a readable JPEG, PNG or other photo")
    assert classify(tmp_path / "absent.mp4").is_mistake("No such file")
    os.truncate(clip, 1000)
    assert classify(clip).is_mistake("nor a whole video")
    monkeypatch.setitem(sys.modules, "av", None)
    assert classify(clip).is_mistake("pip install 'pydelegate[video]'")


def test_a_password_is_not_printed(classify):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ran = classify(f"rtsp://admin:se@cret@127.0.0.1:{closed.getsockname()[1]}/stream")
    assert ran.is_mistake("cannot open the video rtsp://127.0.0.1:") and "cret" not in ran.err


def in_background(write):
    def quietly():
        with suppress(OSError):
            write()

    threading.Thread(target=quietly, daemon=True).start()


@pytest.fixture
def slow_reader(monkeypatch):
    """The second result is only printed once the source has been read to its end, or has had to wait for that."""
    has_ended, made = threading.Event(), results._record
    for name in ("read_pictures", "read_raw_frames"):

        def to_the_end(*arguments, read=getattr(sources, name)):  # noqa: B008
            yield from read(*arguments)
            has_ended.set()

        monkeypatch.setattr(f"pydelegate.cli.pictures.{name}", to_the_end)

    def slowed(patience):
        def record(picture, result):
            if picture.number > 1 and not has_ended.wait(patience):
                has_ended.set()
            return made(picture, result)

        monkeypatch.setattr(results, "_record", record)

    return slowed


@pytest.mark.parametrize("flags", [[], ["--no-live"]])
def test_a_live_stream_drops_old_frames_and_keeps_the_newest(classify, tmp_path, slow_reader, flags):
    content = encoded(tmp_path / "a.ts", FRAMES).read_bytes()
    slow_reader(0.2 if flags else 60)
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve():
            with server.accept()[0] as connection:
                connection.sendall(content)

        in_background(serve)
        ran = classify(f"tcp://127.0.0.1:{server.getsockname()[1]}", "--json-lines", *flags)
    numbers = right_frames(ran)
    if flags:
        assert numbers == ALL and "dropped" not in ran.err
    else:
        assert numbers == sorted(numbers) and numbers[-1] == ALL[-1] and len(numbers) <= 4
        assert "is live" in ran.err and f"{len(ALL) - len(numbers)} more were dropped" in ran.err


@pytest.mark.parametrize("flags", [[], ["--live"]])
def test_raw_frames_are_only_dropped_on_request(classify, monkeypatch, slow_reader, flags):
    frames = np.stack(FRAMES)[..., None].repeat(3, axis=3).tobytes()
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(frames), isatty=lambda: False))
    slow_reader(60 if flags else 0.2)
    numbers = right_frames(classify("-", "--frames", "rgb:64x64", "--json-lines", *flags))
    assert numbers[-1] == ALL[-1] and (len(numbers) <= 4 if flags else numbers == ALL)


@pytest.mark.parametrize("seconds_a_reading", [0, 1 / RATE], ids=["a recording", "in real time"])
def test_a_pipe_is_live_if_its_frames_come_in_real_time(classify, tmp_path, monkeypatch, seconds_a_reading):
    content, pipe, ticks = encoded(tmp_path / "a.ts", FRAMES).read_bytes(), tmp_path / "pipe", count()
    monkeypatch.setattr(video, "monotonic", lambda: next(ticks) * seconds_a_reading)
    os.mkfifo(pipe)
    in_background(lambda: pipe.write_bytes(content))
    ran = classify(pipe, "--json-lines")
    assert right_frames(ran)[-1] == ALL[-1] and ("is live" in ran.err) == bool(seconds_a_reading)


def test_a_live_stream_that_decodes_too_slowly_skips_to_key_frames(classify, tmp_path, monkeypatch):
    ticks = count()
    monkeypatch.setattr(video, "monotonic", lambda: next(ticks) * 3 / RATE)
    ran = classify(encoded(tmp_path / "a.mkv", FRAMES), "--live", "--json-lines")
    assert "too much to decode in real time" in ran.err and right_frames(ran)[-1] > len(ALL) - GROUP


def test_a_photo_in_a_pipe_is_still_a_photo(classify, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    Image.fromarray(FRAMES[4]).save(photo := io.BytesIO(), "PNG")
    in_background(lambda: pipe.write_bytes(photo.getvalue()))
    assert classify(pipe, "--json").json["images"][0]["top"][0]["index"] == 5


def test_results_come_while_the_pipe_is_open_and_ctrl_c_ends_the_wait(model, tmp_path):
    content = encoded(tmp_path / "a.nut", FRAMES * 3, "mjpeg").read_bytes()
    start = [
        sys.executable,
        "-m",
        "pydelegate",
        "classify",
        "-m",
        model,
        "-i",
        "-",
        "--json-lines",
        "--delegate",
        "cpu",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(start, cwd=ROOT, **pipes) as process:
        watchdog = threading.Timer(20, process.kill)
        watchdog.start()
        in_background(lambda: (process.stdin.write(content), process.stdin.flush()))
        numbers = [json.loads(process.stdout.readline())["frame"] for _ in range(3 * len(FRAMES))]
        process.send_signal(signal.SIGINT)
        status, errors = process.wait(), process.stderr.read().decode()
        watchdog.cancel()
    assert (status, numbers[-1]) == (130, 3 * len(FRAMES)) and "180 frames, " in errors and "Traceback" not in errors


def test_ctrl_c_is_not_lost_while_ffmpeg_itself_is_at_work(classify, tmp_path, monkeypatch):
    """Python then meets the signal at the very start of the next `read`."""
    content, read, calls = encoded(tmp_path / "a.nut", FRAMES, "mjpeg").read_bytes(), PipeReader.read, count()

    def interrupted_read(reader, size):
        if next(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return read(reader, min(size, len(content) // 8))

    monkeypatch.setattr(PipeReader, "read", interrupted_read)
    os.mkfifo(pipe := tmp_path / "pipe")
    in_background(lambda: pipe.write_bytes(content))
    assert classify(pipe, "--json-lines").status == 130


def test_the_frame_in_which_damage_starts_is_left_out_though_no_thread_has_marked_it(classify, tmp_path, monkeypatch):
    def unmarked(source, packet):
        return source._video.decode(packet), False

    monkeypatch.setattr(video.Video, "_intact_frames", unmarked)
    ran = classify(with_damaged_middle(encoded(tmp_path / "a.mp4", FRAMES)), "--json-lines")
    assert right_frames(ran) == ALL[: 2 * GROUP] + ALL[3 * GROUP :]
