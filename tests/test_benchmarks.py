"""That the benchmark measures what it says. Its goals are not tests, since they depend on the machine."""

import subprocess
import sys

import numpy as np

from benchmarks import goals, networks, pages, speeds
from benchmarks.__main__ import goal_table
from benchmarks.goals import Goal
from pydelegate.simulator.engines.native import NativeEngine
from synthetic.nets import Net
from tests.support.pair import BUILT_IN
from tests.support.running import delegated, interpreter_for, invoke, noise
from tests.support.shared import needs_shared


def test_each_timed_instruction_set_is_the_one_that_runs(tmp_path, monkeypatch):
    net, used, prepare = Net(seed=0, dtype="uint8"), [], NativeEngine.prepare
    model = tmp_path / "convolution.tflite"
    model.write_bytes(net.build(net.conv(net.input((1, 56, 56, 64)), kernels=64)))
    monkeypatch.setattr(NativeEngine, "prepare", lambda *args: used.append(args[0].instruction_set) or prepare(*args))
    speed = next(iter(speeds.measure_speeds([networks.Model("one", model)], rounds=1).values()))
    assert used[: len(speed.simulated)] == list(speed.simulated) == speeds.timed_instruction_sets()
    assert speed.multiplications == 56 * 56 * 64 * 64 * 9
    assert speed.xnnpack.device == 0 < speed.best.device < speed.best.invoke


def test_generated_networks_stand_in_without_the_reference_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(networks, "SHARED", tmp_path / "absent")
    models = goals.Setup(1, tmp_path).models
    assert models.efficientdet is None and models.v1.path.exists() and models.mobiledet.path.exists()
    for model in (models.v2, models.v2_int8):
        (partition,) = delegated(model.path)[1].partitions
        assert model.name.startswith("Generated") and len(partition.operations) == 64
        assert round(sum(operation.macs for operation in partition.operations) / 1e6) == 301  # as the real one has
        cpu = interpreter_for(model.path, kernels=BUILT_IN)
        assert np.std(invoke(cpu, noise(cpu))) > 10


def test_the_benchmark_imports_nothing_from_the_tests():
    modules = ", ".join(f"benchmarks.goals.{name}" for name in goals.module_names())
    source = f"import sys, benchmarks.__main__, {modules}; print({{'tests', 'pytest'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", source], cwd=networks.ROOT, text=True) == "set()\n"


def test_a_goal_past_its_limit_is_shown_as_missed():
    rows = [Goal("task", ours, "peer", 4, "ms", limit=0.75) for ours in (3, 3.1)]
    assert list(goal_table(rows).columns[-1].cells) == ["yes", "NO"]


def test_a_goal_with_a_floor_is_missed_on_either_side():
    assert [Goal("", ours, "", 1, "", 1.1, 0.9).met for ours in (0.8, 1, 1.2)] == [False, True, False]


def test_a_table_replaces_only_its_own_block(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "DOCS", tmp_path)
    blocks = [f"{pages.opening(name)}\n{{}}\n{pages.CLOSING}\n" for name in ("one", "two")]
    (page := tmp_path / "page.md").write_text("text\n".join(blocks).format("old", "kept"))
    assert pages.write_block("one", r"| \1 |") and not pages.write_block("three", "")
    assert page.read_text() == "text\n".join(blocks).format(r"| \1 |", "kept")


def test_each_table_has_one_place_in_the_docs():
    text = "".join(page.read_text() for page in pages.DOCS.rglob("*.md"))
    names = [*goals.module_names(), "machine", "kernels"]
    assert {name: text.count(pages.opening(name)) for name in names} == dict.fromkeys(names, 1)


@needs_shared
def test_the_model_of_the_cpu_is_within_a_fifth_of_what_it_was_fitted_to(tmp_path):
    ratios = [goal.ratio for goal in goals.measure("processor", goals.Setup(1, tmp_path)) if ": fitted" in goal.what]
    assert len(ratios) == 6 and all(0.8 < ratio < 1.2 for ratio in ratios)
