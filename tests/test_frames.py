import itertools
import sys

import numpy as np
import pytest
from PIL import Image

from pydelegate.errors import InputError
from pydelegate.frames import LAYOUTS, FrameConverter, FrameFormat
from tests.support.opencl import needs_opencl

UNCHANGED = np.arange(256, dtype=np.uint8)
both_ways = pytest.mark.parametrize(
    "device", [pytest.param(None, id="cpu"), pytest.param("", id="opencl", marks=needs_opencl)]
)


def convert(frames, data, device, shape=None, levels=UNCHANGED):
    converter = FrameConverter(frames, shape or (frames.height, frames.width, 3), levels, device)
    assert (converter.device is None) == (device is None)
    return converter(data)


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def bt601(y, u, v):
    red_share, blue_share = 0.299, 0.114
    luma, blue_difference, red_difference = (y - 16.0) / 219, (u - 128.0) / 224, (v - 128.0) / 224
    red = luma + 2 * (1 - red_share) * red_difference
    blue = luma + 2 * (1 - blue_share) * blue_difference
    green = (luma - red_share * red - blue_share * blue) / (1 - red_share - blue_share)
    return np.clip(np.stack([red, green, blue], axis=-1) * 255, 0, 255)


def pack_yuv(layout, y, u, v):
    if layout == "yuyv":
        y = np.pad(y, [(0, 0), (0, y.shape[1] % 2)])
        return np.stack([y[:, ::2], u, y[:, 1::2], v], axis=2).tobytes()
    return y.tobytes() + np.stack([u, v], axis=2).tobytes()


@both_ways
@pytest.mark.parametrize("layout", ["yuyv", "nv12"])
@pytest.mark.parametrize(("width", "height"), [(512, 512), (37, 21), (1, 1)])
def test_colour_is_within_one_of_floating_point_bt601(device, layout, width, height):
    rows = 2 if layout == "nv12" else 1
    y, (u, v) = noise(height, width), noise(2, -(-height // rows), -(-width // 2))
    expected = bt601(y, *(plane.repeat(rows, 0).repeat(2, 1)[:height, :width] for plane in (u, v)))
    result = convert(FrameFormat(layout, width, height), pack_yuv(layout, y, u, v), device)
    assert np.abs(result - expected).max() < 1


@both_ways
@pytest.mark.parametrize("layout", ["rgb", "bgr"])
def test_grey_is_within_one_of_pillows(device, layout):
    pixels = noise(300, 401, 3)
    data = pixels if layout == "rgb" else pixels[:, :, ::-1]
    frames = FrameFormat(layout, 401, 300)
    grey = convert(frames, data, device, (300, 401, 1))[:, :, 0]
    assert np.abs(grey - np.asarray(Image.fromarray(pixels).convert("L"), int)).max() <= 1
    assert np.array_equal(grey, (pixels @ [4899, 9617, 1868] + 8192) >> 14)
    assert np.array_equal(convert(frames, data, device), pixels)


@both_ways
@pytest.mark.parametrize("size", [(224, 224), (7, 300), (1, 1), (500, 333)])
def test_resizing_is_within_two_of_pillows_bilinear(device, size):
    pixels = noise(240, 320, 3)
    expected = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR), int)
    assert np.abs(convert(FrameFormat("rgb", 320, 240), pixels, device, (*size[::-1], 3)) - expected).max() <= 2


@both_ways
@pytest.mark.parametrize("levels", [(np.arange(256) - 128).astype(np.int8), np.linspace(-1, 1, 256, dtype=np.float32)])
def test_pixels_are_quantised_through_the_levels(device, levels):
    pixels = noise(9, 31, 3)
    result = convert(FrameFormat("rgb", 31, 9), pixels, device, levels=levels)
    assert result.dtype == levels.dtype
    assert np.array_equal(result, levels[pixels])


@both_ways
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_bytes_between_rows_do_not_matter(device, layout):
    tight, spaced = FrameFormat(layout, 22, 6), FrameFormat(layout, 22, 6, 71)
    rows = noise(spaced.frame_bytes // 71, 71)
    assert np.array_equal(convert(spaced, rows, device), convert(tight, rows[:, : tight.row_stride], device))


@needs_opencl
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_cpu_and_opencl_give_the_same_bytes(layout):
    rng = np.random.default_rng(0)
    for width, slack, channels in itertools.product([1, 2, 15, 16, 17, 47, 130, 641], [0, 1, 13], [1, 3]):
        height, *size = rng.integers(1, 70, 3).tolist()
        frames = FrameFormat(layout, width, height, slack and FrameFormat(layout, width, height).row_stride + slack)
        data, shape = noise(frames.frame_bytes), (*size, channels)
        levels = noise(channels, 256).astype(rng.choice([np.int8, np.int16, np.float32]))
        assert np.array_equal(*(convert(frames, data, each, shape, levels) for each in ("", None))), (frames, shape)


def test_the_cpu_serves_without_pyopencl_unless_a_device_was_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    frames = FrameFormat("bgr", 1, 1)
    assert FrameConverter(frames, (1, 1, 3), UNCHANGED)(b"\1\2\3").tolist() == [[[3, 2, 1]]]
    with pytest.raises(InputError, match="pip install"):
        FrameConverter(frames, (1, 1, 3), UNCHANGED, "mali")


@pytest.mark.parametrize(
    ("text", "size"),
    [("yuyv:640x480", 614400), ("NV12:640X480", 460800), ("nv12:5x3", 27), ("yuyv:5x3", 36), ("bgr:5x3:16", 48)],
)
def test_frame_sizes(text, size):
    assert FrameFormat.parse(text).frame_bytes == size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("yuyv", "FORMAT:WIDTHxHEIGHT"),
        ("yuyv:-1x4", "FORMAT:WIDTHxHEIGHT"),
        ("mjpeg:640x480", "choose from yuyv, nv12, bgr, rgb"),
        ("rgb:0x480", "1 to 16384 pixels"),
        ("rgb:640x480000", "1 to 16384 pixels"),
        ("yuyv:640x480:640", "stride must be 1280 to"),
    ],
)
def test_a_bad_format_names_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        FrameFormat.parse(text)


def test_bad_arguments_name_their_cause():
    frames = FrameFormat("rgb", 2, 2)
    with pytest.raises(InputError, match="12 bytes, not 11"):
        convert(frames, bytes(11), None)
    with pytest.raises(InputError, match="1 or 3"):
        convert(frames, bytes(12), None, (2, 2, 4))
    with pytest.raises(InputError, match="256 levels"):
        convert(frames, bytes(12), None, levels=UNCHANGED[:10])


@both_ways
def test_a_window_with_levels_for_each_channel(device):
    pixels, levels = noise(40, 50, 3), noise(3, 256).astype(np.float32)
    converter = FrameConverter(FrameFormat("rgb", 50, 40), (9, 11, 3), levels, device, window=(7, 3, 41, 30))
    cut_out = convert(FrameFormat("rgb", 34, 27), pixels[3:30, 7:41], device, (9, 11, 3))
    assert np.array_equal(converter(pixels), levels[np.arange(3), cut_out])
    with pytest.raises(InputError, match="is not within a frame of 50x40"):
        FrameConverter(converter.frames, (9, 11, 3), levels, device, window=(7, 3, 51, 30))
