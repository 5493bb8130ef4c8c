"""Real networks give the same bytes on one, two and three cores. PYDELEGATE_TEST_CORPUS=all tries every one."""

import os
import subprocess
import sys

import pytest

from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.playback import replay
from pydelegate.streams.capture import load_capture
from tests.compiler.test_graphs import computed, random_graph
from tests.support.cores import BANDS, assert_same_bytes, digest, on, programs
from tests.support.generators import SEEDS
from tests.support.shared import ROOT, SHARED, needs_shared

WHOLE = os.environ.get("PYDELEGATE_TEST_CORPUS") == "all"
BUNDLED = sorted(ROOT.glob("models/*.tflite"))
RECENT = [
    SHARED / "corpus" / "recent" / f"{name}.tflite" for name in ("yolov8n_320_nchw_int8", "deit_tiny_2_layers_hybrid")
]
CORPUS = sorted(SHARED.glob("corpus/*/*.tflite")) if WHOLE else RECENT

# Prints a digest of each model's outputs on each set of cores. Real system calls reach the device.
THROUGH_EMULATE = """
import sys
from tests.support.cores import GROUPS, digest

for path in sys.argv[1:]:
    print(*(digest(path, device="npu", cores=cores, verify=0) for cores in ("auto", *GROUPS)))
"""


@pytest.mark.parametrize(
    "path", [*BUNDLED, *(pytest.param(path, marks=needs_shared) for path in CORPUS)], ids=lambda path: path.stem
)
def test_in_the_simulator(path):
    """With the default policy, which must give the NPU the same nodes on any number of cores."""
    *_, three = assert_same_bytes(path, runs=1, policy="fast", fp16="deit" in path.stem)
    assert WHOLE or any(any(program.job_cores) for program in programs(three))


@needs_shared
@pytest.mark.parametrize("path", CORPUS if WHOLE else RECENT[:1], ids=lambda path: path.stem)
def test_in_rockets_files(path):
    _, three = assert_same_bytes(path, ["0,1,2"], target="rocket", policy="fast")
    assert not any(program.sharing_failure for program in programs(three))
    assert WHOLE or any(program.exchange for program in programs(three))


def assert_same_through_emulate(paths, options=""):
    command = [sys.executable, "-m", "pydelegate", "emulate", "-o", f"target:rknpu;{options}", "--"]
    command += [sys.executable, "-c", THROUGH_EMULATE, *paths]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=3600)
    assert done.returncode == 0 and "pydelegate:" not in done.stderr, done.stderr
    assert [line.split() for line in done.stdout.splitlines()] == [[digest(path, device="sim")] * 3 for path in paths]


def test_networks_and_random_graphs_through_emulate(tmp_path):
    paths = [tmp_path / f"{seed}.tflite" for seed in SEEDS[: len(SEEDS) // 16]]
    for seed, path in enumerate(paths):
        path.write_bytes(random_graph(seed, computed, sides=(40, 50)))
    assert any(any(program.job_cores) for path in paths for program in programs(on("0,1,2", path)[1]))
    assert_same_through_emulate(paths + (CORPUS if WHOLE else BUNDLED[:1]))


def test_what_emulate_records_of_several_cores_replays(tmp_path):
    (model := tmp_path / "model.tflite").write_bytes(BANDS)
    assert_same_through_emulate([model], f"dump:{tmp_path / 'captures'}")
    captures = [load_capture(path) for path in tmp_path.glob("captures/*")]
    assert sorted(capture.job_cores for capture in captures) == [(0,), (0, 1), (0, 1, 2)]
    assert all(result.passed for capture in captures for result in replay(capture, EngineChoice("native")))
