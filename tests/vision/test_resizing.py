import numpy as np
import pytest
from PIL import Image

from pydelegate.frames import FrameFormat
from pydelegate.vision import photos
from pydelegate.vision.model import ImageModel
from pydelegate.vision.preprocessing import Preprocessing
from tests.support.hosts import DEMO_PHOTO
from tests.support.image_models import HEIGHT, WIDTH, echo_model, save, yolov8


def opencvs_bilinear(pixels, height, width):
    """Each new pixel's centre is interpolated between the two nearest old rows and columns."""
    for axis, size in enumerate((height, width)):
        old = np.arange(pixels.shape[axis])
        centres = (np.arange(size) + 0.5) * len(old) / size - 0.5
        pixels = np.apply_along_axis(lambda line, at=centres, old=old: np.interp(at, old, line), axis, pixels)
    return pixels


@pytest.mark.parametrize("scale", [0.5, 1, 3.25])
def test_a_yolos_photos_and_frames_are_resized_as_ultralytics_does(tmp_path, scale):
    image = ImageModel.inspect(save(tmp_path / "model.tflite", yolov8()), Preprocessing()).input
    pixels = np.random.default_rng(0).integers(0, 256, (int(scale * HEIGHT), int(scale * WIDTH), 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "noise.png")
    frames, expected = FrameFormat("rgb", *pixels.shape[1::-1]), opencvs_bilinear(pixels, HEIGHT, WIDTH)
    for tensor, _ in (image.prepare_photo(tmp_path / "noise.png"), image.prepare_frame(frames, pixels, None)):
        assert np.abs(255 * tensor[0] - expected).max() <= 1.01


@pytest.mark.parametrize("crop", [None, 0.5])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_decoded_smaller_and_gives_nearly_the_same_input(tmp_path, monkeypatch, crop, orientation):
    exif, path = Image.Exif(), tmp_path / "large.jpg"
    exif[0x0112] = orientation
    Image.open(DEMO_PHOTO).resize((1803, 1201), Image.Resampling.BILINEAR).save(path, exif=exif)
    model = save(tmp_path / "model.tflite", echo_model((1, 100, 60, 3), "uint8", 1.0))
    image, sizes, resize = ImageModel.inspect(model, Preprocessing(crop=crop)).input, [], Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda photo, size: sizes.append(photo.size) or resize(photo, size))
    reduced, placement = image.prepare_photo(path)
    monkeypatch.setattr(photos, "_FEWEST_TO_REDUCE", photos.MAX_PIXELS)
    whole, whole_placement = image.prepare_photo(path)
    assert placement == whole_placement and np.abs(reduced.astype(int) - whole).mean() < 4
    assert 1.5 * 100 <= sizes[0][1] <= sizes[1][1] / 1.9 and sizes[0][0] >= 1.5 * 60
