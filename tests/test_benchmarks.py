"""That the benchmark measures what it says. Its timings are not tests, since they depend on the machine."""

import subprocess
import sys
import time

import numpy as np
import pytest

from benchmarks import goals, networks, pages, speeds
from benchmarks.__main__ import main
from benchmarks.goals import Row, host, processor
from benchmarks.timing import Simulated, in_cpu_time
from pydelegate.simulator.engines.native import NativeEngine
from pydelegate.simulator.kernel.base import DrmFile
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


@pytest.mark.parametrize(("ours", "status", "cells"), [(3, 0, "0.5|0.75|yes"), (3.1, 1, "0.5|0.75|NO")])
def test_the_limit_decides_the_status_and_the_goal_is_only_shown(ours, status, cells, monkeypatch, capsys):
    monkeypatch.setattr(processor, "measure", lambda setup: [Row("task", ours, "peer", 4, "ms", limit=0.75, goal=0.5)])
    assert main(["--only", "processor"]) == status
    assert cells in capsys.readouterr().out.replace(" ", "")


def test_a_limit_with_two_ends_fails_on_either_side():
    assert [Row("", ours, "", 1, "", (0.9, 1.1)).holds for ours in (0.8, 1, 1.2)] == [False, True, False]


def test_the_hosts_share_leaves_out_the_simulated_kernel(monkeypatch):
    """The clock stands still, but for a second in each call that the kernel handles."""
    seconds, handle = [0], DrmFile.handle

    def slow(*arguments):
        seconds[0] += 1
        handle(*arguments)

    delegated = Simulated(networks.ROOT / "models/mobilenet_v1_1.0_224_quant.tflite", target="rknpu")
    monkeypatch.setattr(DrmFile, "handle", slow)
    monkeypatch.setattr(time, "process_time", lambda: seconds[0])
    with in_cpu_time():
        assert host.share_of_one_run(delegated) == 0
    assert seconds[0] > 0


def test_a_table_replaces_only_its_own_block(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "DOCS", tmp_path)
    blocks = [f"{pages.opening(name)}\n{{}}\n{pages.CLOSING}\n" for name in ("one", "two")]
    (page := tmp_path / "page.md").write_text("text\n".join(blocks).format("old", "kept"))
    assert pages.write_block("one", r"| \1 |") and not pages.write_block("three", "")
    assert page.read_text() == "text\n".join(blocks).format(r"| \1 |", "kept")


def test_each_table_has_one_place_in_the_docs():
    text = "".join(page.read_text() for page in pages.DOCS.rglob("*.md"))
    names = [*goals.module_names(), "kernels"]
    assert {name: text.count(pages.opening(name)) for name in names} == dict.fromkeys(names, 1)


@needs_shared
@pytest.mark.parametrize(("table", "count"), [("boards", 12), ("processor", 8)])
def test_the_cost_model_stays_near_the_published_times(table, count, tmp_path):
    rows = list(goals.measure(table, goals.Setup(1, tmp_path)))
    assert len(rows) == count and [row for row in rows if not row.holds] == []
