"""Photos and frames become the same input in every command."""

import numpy as np
import pytest
from PIL import Image

from pydelegate.tools.feeds import Feeds
from pydelegate.vision.preprocessing import Preprocessing
from tests.support.image_models import echo_model, normalization_metadata, save
from tests.support.tools import command

PIXELS = np.uint8([[[10, 20, 30], [40, 50, 60]], [[70, 80, 90], [200, 220, 240]]])
MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
LAST, FIRST = (1, 2, 2, 3), (1, 3, 2, 2)


def flags(mean, std):
    return "--input_mean", ",".join(map(str, mean)), "--input_std", ",".join(map(str, std))


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.fixture(params=["photo", "frame"])
def seen(request, capsys, tmp_path):
    """What the model's input holds, as real values, and the notices."""

    def seen(content, *flags, pixels=PIXELS):
        source = [tmp_path / "photo.png"]
        if request.param == "frame":
            source = [tmp_path / "frame.raw", "--frames", f"rgb:{pixels.shape[1]}x{pixels.shape[0]}"]
            source[0].write_bytes(pixels.tobytes())
        else:
            Image.fromarray(pixels).save(source[0])
        model = save(tmp_path / "model.tflite", content)
        ran = command(
            capsys, "classify", "-m", model, "-i", *source, "--delegate", "cpu", "--json", "--top", 99, *flags
        )
        (result,) = ran.json.get("images") or ran.json["frames"]
        return [guess["score"] for guess in sorted(result["top"], key=lambda guess: guess["index"])], ran.err

    return seen


@pytest.mark.parametrize("fractions", [False, True], ids=["0 to 255", "0 to 1"])
@pytest.mark.parametrize(("dtype", "scale", "error"), [("float32", None, 1e-5), ("int8", 0.02, 0.01)])
@pytest.mark.parametrize("shape", [LAST, FIRST])
def test_a_mean_and_std_for_each_channel(seen, shape, dtype, scale, error, fractions):
    given = (np.round(np.divide(each, 255 if fractions else 1), 3) for each in (MEAN, STD))
    values, notices = seen(echo_model(shape, dtype, scale, -10), *flags(*given))
    expected = ((PIXELS - np.array(MEAN)) / STD).transpose((2, 0, 1) if shape == FIRST else (0, 1, 2))
    assert values == pytest.approx(expected.ravel(), abs=error)
    assert "mean 123.675,116.28,103.53 and std 58.395,57.12,57.375 (as given" in notices
    assert ("channels first" in notices) == (shape == FIRST)


@pytest.mark.parametrize(
    ("given", "mean", "std", "source"),
    [
        ((), [1, 2, 3], 255, "from the model's metadata"),
        (("--input_mean", 100, "--input_std", 2), 100, 2, "as given"),
        (("--input_std", 2), [1, 2, 3], 2, "std as given, mean is from the model's metadata"),
    ],
)
def test_flags_win_over_metadata(seen, given, mean, std, source):
    values, notices = seen(echo_model(LAST, metadata=normalization_metadata([1, 2, 3], [255])), *given)
    assert values == pytest.approx(((PIXELS.astype(float) - mean) / std).ravel()) and f"({source})" in notices


@pytest.mark.parametrize(
    "metadata",
    [{"TFLITE_METADATA": b"\xff" * 9}, normalization_metadata([0], [0]), normalization_metadata([0, 0], [1, 1])],
    ids=["damaged", "a std of 0", "two channels"],
)
def test_unusable_metadata_counts_as_absent(seen, metadata):
    values, notices = seen(echo_model(LAST, metadata=metadata))
    assert values == pytest.approx(PIXELS.ravel() / 127.5 - 1) and "(the default)" in notices


def test_metadata_that_an_8_bit_input_cannot_hold_is_set_aside(seen):
    values, notices = seen(echo_model(LAST, "uint8", 1.0, metadata=normalization_metadata([127.5], [127.5])))
    assert values == PIXELS.ravel().tolist() and "do not suit its range of 0 to 255" in notices


def test_a_crop_is_a_share_of_the_shorter_side(seen):
    framed = np.pad(PIXELS, [(1, 1), (4, 4), (0, 0)], constant_values=255)
    values, notices = seen(echo_model(LAST, "uint8", 1.0), "--crop", 0.5, pixels=framed)
    assert values == PIXELS.ravel().tolist() and "the central 50%" in notices


def test_compare_and_bench_prepare_photos_the_same_way(capsys, tmp_path, photo):
    model = save(tmp_path / "model.tflite", echo_model(FIRST))
    (feed,) = Feeds(model, [photo], asked=Preprocessing(MEAN, STD))
    assert feed[0][0] == pytest.approx(((PIXELS - np.array(MEAN)) / STD).transpose(2, 0, 1))
    for status, name, *more in ([2, "compare"], [0, "bench", "--runs", 1]):  # an echo has no layer to compare
        ran = command(capsys, name, model, "-i", photo, *flags(MEAN, STD), "--crop", 0.9, "-o", "device:sim", *more)
        assert ran.status == status and "channels first, the central 90%; mean 123.675,116.28,103.53" in ran.err


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (("--input_mean", "1,2"), "--input_mean has 2 numbers, but the model's input has 3 channels"),
        (("--input_std", "1,0,1"), "--input_std cannot be 0"),
        (("--input_mean", "a,b,c"), "is not a number, or one for each channel"),
        (("--crop", "87.5"), "--crop is a fraction above 0 and at most 1"),
        (("--crop", "nan"), "--crop is a fraction"),
    ],
)
def test_a_bad_flag_gets_one_line(capsys, tmp_path, photo, given, cause):
    model = save(tmp_path / "model.tflite", echo_model(LAST))
    assert command(capsys, "classify", "-m", model, "-i", photo, *given).is_mistake(cause)


def test_names_cannot_steer_the_terminal(capsys, tmp_path):
    escapes = "\x1b]0;title\x07\x9b2J\u202e"
    model = save(tmp_path / "model.tflite", echo_model((1, 1, 1, 3)), {"labels.txt": f"red{escapes}\ngreen\nblue"})
    folder = tmp_path / "photos\x1b[2J"
    folder.mkdir()
    Image.new("RGB", (1, 1), "red").save(folder / "good\x1b[31m\n.png")
    for name in ("empty\x1b[31m.png", "notes\x1b[31m.txt"):
        (folder / name).touch()
    ran = command(capsys, "classify", "-m", model, "-i", folder, "--delegate", "cpu")
    assert (ran.out + ran.err).replace("\n", "").isprintable()
    assert r"red\x1b]0;title\x07\x9b2J\u202e" in ran.out and r"good\x1b[31m\n.png:" in ran.out
    assert r"empty\x1b[31m.png is empty" in ran.err and r"notes\x1b[31m.txt" in ran.err
