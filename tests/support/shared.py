"""The reference material beside the checkout. It is read in place, and tests skip only where it is absent."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"

ABSENT = "the reference folder ../shared is absent"

# How many files of each kind its folders hold, so that a run without it can skip as many cases as it loses.
COUNTS = {
    "captures/extended/boards/*.npz": 48,
    "captures/extended/vendor/*.npz": 50,
    "captures/mesa/*.npz": 35,
    "captures/mesa/*.tflite": 22,
    "captures/vendor/*.npz": 56,
    "captures/vendor/*.tflite": 53,
    "captures/vendor/rknn/*.rknn": 9,
    "corpus/images/*.bmp": 2,
    "corpus/images/*.jpg": 9,
    "corpus/models/*.tflite": 20,
    "corpus/recent/*.tflite": 21,
    "inputs/*.tflite": 11,
    "rk3576/captures/boards/*.npz": 36,
    "rk3576/captures/vendor/*.npz": 63,
}

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=ABSENT)


def expected_count(pattern):
    """Of the files that match. A pattern that picks files by name counts as one."""
    expression = re.escape(pattern).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
    return sum(count for kind, count in COUNTS.items() if re.fullmatch(expression, kind)) or 1


def shared_files(pattern):
    """Parameters for a test, one for each matching file."""
    if not SHARED.is_dir():
        return [
            pytest.param(None, marks=needs_shared, id=f"absent{number}") for number in range(expected_count(pattern))
        ]
    paths = sorted(SHARED.glob(pattern))
    assert paths, f"nothing in {SHARED} matches {pattern}"
    return [pytest.param(path, id=f"{path.parent.name}/{path.stem}") for path in paths]


def corpus_model(name):
    return SHARED / "corpus" / "models" / f"{name}.tflite"
