"""Runs Mesa's unmodified Teflon, an arm64 library, on the virtual NPU under qemu-user.

It classifies the demo photo. With --record it rewrites the captures in tests/captures instead.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from interop.debian import unpack
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.npu.latency import estimate
from pydelegate.npu.timing import stock_timing
from pydelegate.simulator.emulate.launch import CROSS_COMPILER
from pydelegate.streams.capture import Capture, ExpectedOutput, load_capture, save_capture
from pydelegate.vision.photos import read_image
from tests.support import mesa_models

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "interop" / "arm64"
PACKAGES = ["mesa-teflon-delegate", "libtensorflow-lite2.14.1"]
EXPECTED_LABEL = "military uniform"
PUBLISHED_MS = 11.2  # on a board; the latency model must stay within a quarter of it


class Teflon:
    def __init__(self) -> None:
        self._system = unpack(PACKAGES, BUILD, architecture="arm64")
        self._library = self._system / "usr/lib/teflon/libteflon.so"
        version = re.search(rb"\0(\d\d\.\d+\.\d+)-\d", self._library.read_bytes())
        self.name = f"Mesa {version[1].decode()} rocket" if version else "Mesa rocket"
        self._host = BUILD / "run_model"
        source = Path(__file__).with_name("run_model.c")
        subprocess.run([CROSS_COMPILER, "-Wall", "-Wextra", "-Werror", "-o", self._host, source, "-ldl"], check=True)

    def run(self, model: bytes, image: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], list[Capture]]:
        """The model's output, and what Teflon submitted."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "model").write_bytes(model)
            image.tofile(folder / "input")
            emulator = [sys.executable, "-m", "pydelegate", "emulate", "-o", f"target:rocket;dump:{folder}", "--"]
            guest = [self._host, "libtensorflow-lite.so.2.14.1", self._library]
            files = [folder / name for name in ("model", "input", "output")]
            subprocess.run([*emulator, "qemu-aarch64", "-L", self._system, *guest, *files], check=True)
            return np.fromfile(folder / "output", np.uint8), [load_capture(p) for p in sorted(folder.glob("*.npz"))]


def classify(teflon: Teflon) -> bool:
    model = (ROOT / "models/mobilenet_v1_1.0_224_quant.tflite").read_bytes()
    labels = (ROOT / "models/labels_mobilenet_quant_v1_224.txt").read_text().splitlines()
    scores, captures = teflon.run(model, read_image(ROOT / "images/grace_hopper.jpg", 224, 224, 3))
    jobs = [[capture.words(stream) for stream in job] for capture in captures for job in capture.jobs]
    label = labels[scores.argmax()]
    print(f"{teflon.name} on the virtual NPU: {scores.max() / 255:.6f}: {label}")
    milliseconds = estimate(jobs, stock_timing(KernelDriver.ROCKET)).ms
    print(f"{len(jobs)} jobs, {sum(map(len, jobs))} tasks; estimated for a board: {milliseconds:.1f} ms")
    return label == EXPECTED_LABEL and abs(milliseconds / PUBLISHED_MS - 1) <= 0.25


def record(teflon: Teflon, name: str) -> None:
    """The simulator says only where the output lies. What to expect there comes from TFLite."""
    model, image = mesa_models.build(name)
    _, (capture,) = teflon.run(model, image)
    values, tolerance = mesa_models.reference_output(model, image), mesa_models.MODELS[name][2]
    address, stride = min(output.address for output in capture.outputs), values[..., 0].size * ATOM_BYTES
    expected = ExpectedOutput("output", address, ATOM_BYTES, stride, tolerance, 0.15 * tolerance, values)
    note = "recorded under pydelegate emulate; this stream has not run on a board"
    described = replace(capture, producer=teflon.name, model=name, note=note)
    with (mesa_models.CAPTURES / f"{name}.npz").open("wb") as file:
        save_capture(replace(described, expected_from="tflite-reference", outputs=(expected,)), file)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true")
    arguments, teflon = parser.parse_args(), Teflon()
    if not arguments.record:
        return 0 if classify(teflon) else 1
    for name in mesa_models.MODELS:
        record(teflon, name)
    return 0


if __name__ == "__main__":
    sys.exit(main())
