import cProfile
import pstats
import tracemalloc

import numpy as np
import pytest

from pydelegate.delegate.segments import NpuSegment
from pydelegate.driver.device import LoadedProgram
from pydelegate.tensor_error import TensorError, error_in_steps
from pydelegate.tools.compare import compare
from pydelegate.tools.partition import partition
from synthetic.nets import Net
from tests.support.hosts import DEMO_LABELS, DEMO_MODEL, DEMO_PHOTO
from tests.support.shared import corpus_model, needs_shared, shared_files
from tests.support.tools import FLAGS, OPTIONS, command, cut_model, float_model, on_cpu_only, residual_model, saved
from tests.support.wrong_outputs import plant_in_node


def plant_fault(monkeypatch, node):
    def one_sign_flipped(weights):
        weights.flat[np.abs(weights).argmax()] *= -1
        return weights

    plant_in_node(monkeypatch, node, one_sign_flipped)


def test_a_sound_model_passes_and_a_fused_add_is_checked_as_it_runs(tmp_path):
    result = compare(residual_model(tmp_path), options=OPTIONS)
    assert result.passed
    assert [(layer.bound, layer.fused_with) for layer in result.layers] == [(1, ())] * 3 + [(2, (2,)), (1, ())]
    assert [layer.accumulated is None for layer in result.layers] == [False, False, True, False, False]
    assert result.layers[0].accumulated == result.layers[0].isolated
    assert result.outputs[0].error == result.layers[-1].accumulated


@pytest.mark.parametrize("node", [0, 1, 4])
def test_a_wrong_weight_is_pinned_on_its_layer(capsys, monkeypatch, tmp_path, node):
    sound = compare(residual_model(tmp_path), options=OPTIONS)
    plant_fault(monkeypatch, node)
    ran = command(capsys, "compare", "--json", residual_model(tmp_path), *FLAGS)
    layers = ran.json["layers"]
    assert (ran.status, ran.json["first_beyond_bound"]) == (1, node)
    assert [layer["index"] for layer in layers if layer["isolated"]["max"] > layer["bound"]] == [node]
    assert layers[node]["accumulated"]["max"] > 4
    assert layers[-1]["accumulated"]["mean"] > 3 * sound.layers[-1].accumulated.mean
    assert f"FAIL: node {node} " in command(capsys, "compare", residual_model(tmp_path), *FLAGS).out


def test_error_accumulates_through_cpu_nodes(monkeypatch, tmp_path):
    plant_fault(monkeypatch, 0)
    first, on_cpu, last = compare(cut_model(tmp_path), options=OPTIONS).layers
    assert (on_cpu.delegated, on_cpu.isolated, first.beyond_bound, last.beyond_bound) == (False, None, True, False)
    assert on_cpu.accumulated.max > 0


def test_nodes_without_a_task_of_their_own_are_checked_too(tmp_path):
    net = Net(0, "int8")
    padded = net.pad(net.input((1, 4, 4, 8)), [(0, 0), (1, 1), (1, 1), (0, 0)])
    flat = net.reshape(net.conv(padded, 20, same=False), (1, 320))
    result = compare(saved(tmp_path, net, net.dense(flat, 10)), options=OPTIONS)
    assert result.passed
    assert [(layer.fused_with, layer.isolated is not None) for layer in result.layers] == [
        ((), True),
        ((0,), True),
        ((), True),
        ((), True),
    ]


def test_a_photo_gives_top1_agreement(capsys):
    ran = command(capsys, "compare", DEMO_MODEL, "-i", DEMO_PHOTO, "-o", "device:sim")
    assert ran.status == 0
    assert "top-1 agrees on 1 of 1" in ran.out
    assert "The simulator against the reference kernels" in ran.out


def test_a_changed_winner_is_counted(monkeypatch, tmp_path):
    net = Net(0, "int8")
    model = saved(tmp_path, net, net.dense(net.input((1, 2), zero=0), 2, bias=False, spread=0))
    assert compare(model, options=OPTIONS, samples=20).outputs[0].top1_agreed == 20
    plant_fault(monkeypatch, 0)
    assert compare(model, options=OPTIONS, samples=20).outputs[0].top1_agreed < 20


def test_the_seed_decides_the_noise(tmp_path):
    first, again, other = (compare(residual_model(tmp_path), options=OPTIONS, seed=seed) for seed in (1, 1, 2))
    assert first.layers == again.layers != other.layers


def test_float_layers_are_measured_in_half_precision_steps(tmp_path):
    result = compare(float_model(tmp_path), options=OPTIONS | {"fp16": "1"})
    assert result.passed
    assert all(0 < layer.isolated.max <= layer.bound for layer in result.layers)
    assert error_in_steps(np.float32([1, 1027]), np.float32([1, 1024])).max == 3


def test_nothing_to_check_is_no_pass(capsys, tmp_path):
    assert command(capsys, "compare", float_model(tmp_path), *FLAGS).is_mistake("nothing delegated")
    ran = command(capsys, "compare", float_model(tmp_path), *FLAGS, "--json")
    assert (ran.status, ran.json["passed"], ran.json["checked_nodes"]) == (2, False, 0)


@needs_shared
def test_state_is_reset_between_inputs():
    result = compare(corpus_model("keras_lstm_mnist_ptq"), options=OPTIONS, samples=3)
    assert result.passed and result.outputs[0].error.max <= 2


@pytest.mark.parametrize("path", shared_files("corpus/models/*.tflite"))
def test_every_corpus_model_is_within_its_bounds(path):
    result = compare(path, options=OPTIONS, samples=1)
    assert [layer for layer in result.layers if layer.beyond_bound] == []
    # The nodes inside a chain that is one operation have no bound of their own.
    assert all(layer.isolated for layer in result.layers if layer.delegated and layer.op != "DEQUANTIZE")
    assert all(layer.isolated for layer in result.layers if layer.bound is not None)
    assert all(output.error for output in result.outputs)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("--samples", "0"), "sample"), (("--seed", "-1"), "seed"), (("-i", DEMO_LABELS), "not an image")],
)
def test_bad_inputs_are_one_line(capsys, tmp_path, flags, cause):
    assert command(capsys, "compare", residual_model(tmp_path), *flags, *FLAGS).is_mistake(cause)


def test_a_layer_that_is_right_alone_and_wrong_in_its_partition_fails(capsys, monkeypatch, tmp_path):
    """As a fault in the layouts between layers would be."""

    def run(self, inputs, outputs, sound=LoadedProgram.run):
        sound(self, inputs, outputs)
        if len(outputs) > 1:
            outputs[1][...] = np.roll(outputs[1], 16)

    monkeypatch.setattr(LoadedProgram, "run", run)
    ran = command(capsys, "compare", residual_model(tmp_path), *FLAGS)
    assert (ran.status, "FAIL: node 1 " in ran.out, "in its place" in ran.out) == (1, True, True)


def test_a_fault_of_the_real_program_alone_fails(monkeypatch, tmp_path):
    def run(self, memory, sound=NpuSegment.run):
        sound(self, memory)
        memory[self.writes[0]][:] = 0
        return True

    monkeypatch.setattr(NpuSegment, "run", run)
    assert compare(residual_model(tmp_path), options=OPTIONS).first_beyond_bound == 4


def test_a_large_models_programs_take_turns_in_the_npus_memory(monkeypatch, tmp_path):
    together, run = [], LoadedProgram.run

    def counting(self, inputs, outputs):
        seen.add(self)
        together.append(sum(each in each._device.programs for each in seen))
        run(self, inputs, outputs)

    seen, small = set(), compare(residual_model(tmp_path), options=OPTIONS)
    monkeypatch.setattr(LoadedProgram, "run", counting)
    monkeypatch.setattr("pydelegate.tools.compare._LARGE_BYTES", 0)
    monkeypatch.setattr("pydelegate.tools.layers.checks._MOST_KEPT_BYTES", 0)
    assert compare(residual_model(tmp_path), options=OPTIONS) == small
    assert set(together) == {1}


def test_measuring_a_tensor_takes_less_memory_than_it_does():
    values, expected = np.zeros(1 << 23, np.int8), np.ones(1 << 23, np.int8)
    tracemalloc.start()
    try:
        assert error_in_steps(values, expected) == TensorError(1, 1)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * values.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("cut", [False, True], ids=["compare, on the CPU", "partition, in many pieces"])
def test_the_work_grows_no_faster_than_a_long_chain(tmp_path, cut):
    def calls(length):
        net = Net(0, "int8")
        x = net.input((1, 2, 2, 8))
        for _ in range(length):
            x = on_cpu_only(net, net.pool("MAX_POOL_2D", x, (1, 1)) if cut else x)
        model, profile = saved(tmp_path, net, x), cProfile.Profile()
        profile.runcall(partition if cut else compare, model, options=OPTIONS)
        return pstats.Stats(profile).total_calls

    calls(1)  # imports what it needs
    few, more, most = map(calls, (20, 40, 60) if cut else (100, 200, 300))
    assert most - more < 1.01 * (more - few)
