import re
import shutil

import pytest

import pydelegate
from pydelegate.host import runtime
from pydelegate.tools import bench as bench_module
from pydelegate.tools.bench import bench
from pydelegate.tools.partition import partition
from synthetic.models import ModelBuilder
from synthetic.nets import Net
from tests.support.shared import corpus_model, needs_shared
from tests.support.tools import FLAGS, OPTIONS, command, on_cpu_only, residual_model, saved, softmax
from tests.support.transformers import layer_norm
from tests.support.wrong_outputs import FAULTS, faults, plant


def test_the_parts_of_a_run_are_reported_apart(capsys, tmp_path):
    model = residual_model(tmp_path)
    result, _ = command(capsys, "bench", "--json", model, model, "--runs", 1, "--num_threads", 2, *FLAGS).json
    assert result["runtime"] == f"{runtime.name} {runtime.version}"
    assert [result[key] for key in ("version", "cpu_threads", "simulator_threads", "partitions")] == [1, 2, 1, 1]
    assert [column["name"] for column in result["columns"]] == ["cpu", "pydelegate"]
    parts, ours = result["breakdown"], result["columns"][1]
    assert min(parts.values()) > 0
    assert parts["host_ms"] + parts["device_ms"] + parts["cpu_nodes_ms"] == pytest.approx(ours["median_ms"])
    assert parts["compile_ms"] < ours["setup_ms"]
    assert ours["first_run_ms"] != ours["median_ms"]


def test_the_simulator_is_never_shown_as_an_npu(capsys, tmp_path):
    result = bench(residual_model(tmp_path), OPTIONS, runs=2)
    assert (result.simulated, result.speedup) == (True, None)
    assert {(each.measured_ms, each.error) for each in result.estimates} == {(None, None)}
    out = command(capsys, "bench", residual_model(tmp_path), *FLAGS).out
    assert "Simulator wall time  Estimated NPU time" in out
    assert "XNNPACK, 1 thread" in out
    assert "times the CPU" not in out


def test_a_real_npu_gets_a_speedup(capsys, monkeypatch, tmp_path):
    def as_board(*arguments, open_delegated=bench_module.open_delegated, **keywords):
        delegated = open_delegated(*arguments, **keywords)
        delegated.state.simulated = False
        return delegated

    monkeypatch.setattr(bench_module, "open_delegated", as_board)
    result = bench(residual_model(tmp_path), OPTIONS, runs=2)
    assert result.speedup == result.columns[0].median_ms / result.columns[1].median_ms
    out = command(capsys, "bench", residual_model(tmp_path), *FLAGS).out
    assert "times the CPU's speed" in out and "imulator" not in out

    estimated, parts = partition(residual_model(tmp_path), OPTIONS), result.breakdown
    assert {each.name: each.error for each in result.estimates} == {
        "npu": estimated.estimated_ms / parts.device_ms - 1,
        "host": estimated.estimated_host_ms / parts.host_ms - 1,
        "cpu_nodes": None,
        "total": estimated.estimated_total_ms / result.columns[1].median_ms - 1,
        "cpu_only": estimated.estimated_cpu_only_ms / result.columns[0].median_ms - 1,
    }
    assert re.search(r"Whole inference +[\d.]+ +[\d.]+ +[+-]\d+%", out)
    threaded = bench(residual_model(tmp_path), OPTIONS, runs=1, cpu_threads=2)
    assert [each.name for each in threaded.estimates if each.measured_ms] == ["npu", "host"]


def test_runs_take_turns_after_a_warm_up(monkeypatch, tmp_path):
    order, invoke = [], runtime.Interpreter.invoke
    monkeypatch.setattr(runtime.Interpreter, "invoke", lambda self: (order.append(id(self)), invoke(self)))
    bench(residual_model(tmp_path), OPTIONS, runs=5)
    assert order[:18] == order[:2] * 9 and set(order[:2]).isdisjoint(order[18:])
    assert order[0] != order[1]


def test_streams_each_have_an_interpreter(monkeypatch, tmp_path):
    seen, invoke = set(), runtime.Interpreter.invoke
    monkeypatch.setattr(runtime.Interpreter, "invoke", lambda self: (seen.add(self), invoke(self)))
    result = bench(residual_model(tmp_path), OPTIONS, runs=2, streams=3)
    assert len(seen) == 2 + 2 * 3 + 2  # the last two check the results
    assert all(column.inferences_per_second > 0 for column in result.columns)


def test_another_delegate_is_a_column(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PYDELEGATE_OPTIONS", FLAGS[1])
    ran = command(capsys, "bench", residual_model(tmp_path), "-e", pydelegate.library_path(), "--streams", 2)
    assert "Simulator wall time libpydelegate.so Estimated NPU time" in " ".join(ran.out.split())
    assert ran.status == 0 and re.search(r"Layers +agree +not checked", ran.out)
    assert "Inferences/s, 2 streams" in ran.out


def flat_classifier(net):
    """Its 1000 probabilities all round to zero, whatever the scores. TFLite's reference SOFTMAX would abort."""
    return softmax(net, net.dense(net.input((1, 64), zero=0), 1000))


def segmenter(net):
    """One class wins everywhere."""
    scores = net.conv(net.input((1, 8, 8, 16), zero=0), 8, zero=0)
    net.model.operations[-1].inputs[2].data[0] = 2**24
    return net.model.op("ARG_MAX", [scores, net.model.integers(3)], net.model.tensor((1, 8, 8), "int64"), OutputType=4)


def two_scores(net):
    return softmax(net, net.dense(net.input((1, 64), zero=0), 2))


@faults
@pytest.mark.parametrize("build", [flat_classifier, segmenter, two_scores])
def test_a_dead_device_fails_though_the_outputs_hide_it(capsys, monkeypatch, tmp_path, build, fault):
    net = Net(0, "int8")
    model = saved(tmp_path, net, build(net))
    assert command(capsys, "bench", model, "--runs", 1, *FLAGS).status == 0
    plant(monkeypatch, fault)
    ran = command(capsys, "bench", model, "--runs", 1, *FLAGS)
    assert (ran.status, "DIFFER" in ran.out) == (1, True)


@faults
def test_a_partition_after_the_last_softmax_is_judged_too(monkeypatch, tmp_path, fault):
    net = Net(0, "int8")
    shares = on_cpu_only(net, softmax(net, net.conv(net.input((1, 8, 8, 16), zero=0), 4)))
    model = saved(tmp_path, net, net.pool("MAX_POOL_2D", shares, (2, 2), (2, 2)))
    assert bench(model, OPTIONS, runs=1).outputs_agree
    plant(monkeypatch, fault, where=lambda outputs: outputs[0].size == 4 * 4 * 4)
    assert not bench(model, OPTIONS, runs=1).outputs_agree


@faults
def test_a_norm_that_is_more_exact_than_tflites_agrees(monkeypatch, tmp_path, fault):
    """Its squares are quantised so coarsely that the CPU's result is far off, whichever kernels compute it."""
    net = Net(0, "int8")
    result = layer_norm(net, net.input((1, 20, 44), scale=0.04, zero=3))
    net.model.operations[2].outputs[0].scale = 0.01
    model = saved(tmp_path, net, result)
    assert bench(model, OPTIONS, runs=1).outputs_agree
    plant(monkeypatch, fault)
    assert not bench(model, OPTIONS, runs=1).outputs_agree


def chain_with_gain(folder, gain, layers):
    net = Net(0, "int8")
    x = net.input((1, 8, 8, 16), zero=0, scale=0.05)
    for _ in range(layers):
        x = net.conv(x, 16, spread=4, zero=0, scale=0.05 * gain)
        x.scale = 0.05
        net.model.operations[-1].inputs[2].data[:] = 0
    return saved(folder, net, x)


def test_a_network_that_magnifies_rounding_agrees_and_a_small_gain_in_it_does_not(monkeypatch, tmp_path):
    restless = bench(chain_with_gain(tmp_path, 4, 30), OPTIONS, runs=1)
    assert restless.outputs_agree and restless.conclusive
    plant(monkeypatch, lambda values: values - values // 16)
    assert not bench(chain_with_gain(tmp_path, 4, 30), OPTIONS, runs=1).outputs_agree


def test_minus_infinity_agrees_and_an_overflow_is_reported(capsys, tmp_path):
    model = ModelBuilder()
    source = model.input((1, 4, 4, 8), "float32")
    logarithms = model.op(
        "LOG",
        [model.op("RELU", [source], model.tensor(source.shape, "float32"))],
        model.tensor(source.shape, "float32"),
    )
    (tmp_path / "masked.tflite").write_bytes(
        model.build([model.op("ADD", [logarithms, source], model.tensor(source.shape, "float32"))])
    )
    result = bench(tmp_path / "masked.tflite", OPTIONS | {"fp16": "1"}, runs=1)
    assert result.partitions and result.outputs_agree and result.overflows > 0

    net = Net(0, "float32")
    large = net.conv(net.input((1, 8, 8, 8)), 8)
    net.model.operations[0].inputs[1].data[:] = 15000
    ran = command(capsys, "bench", saved(tmp_path, net, large), "--runs", 1, *FLAGS, "-o", "fp16:1")
    assert (ran.status, "The CPU did 5 runs of a partition again" in ran.out) == (0, True)


@needs_shared
@pytest.mark.parametrize("name", ["mobilenet_v1_0.25_128_quant", "vww_96_int8", "keras_lstm_mnist_ptq"])
def test_a_real_model_agrees_and_would_not_with_a_dead_device(name, monkeypatch):
    result = bench(corpus_model(name), {"device": "sim", "threads": "1"}, runs=1)
    assert result.outputs_agree and result.conclusive and result.breakdown.device_ms > 0
    plant(monkeypatch, FAULTS["zeroed"])
    assert not bench(corpus_model(name), {"device": "sim", "threads": "1"}, runs=1).outputs_agree


@needs_shared
def test_a_changed_file_of_the_same_name_is_compiled_afresh(tmp_path):
    estimates = []
    for name in ("kws_ref_model", "vww_96_int8"):
        shutil.copyfile(corpus_model(name), tmp_path / "model.tflite")
        result = bench(tmp_path / "model.tflite", OPTIONS, runs=1)
        assert result.outputs_agree and result.breakdown.compile_ms > 0
        estimates.append(result.estimated_npu_ms)
    assert estimates[0] != estimates[1]


def test_outputs_listed_against_the_order_of_their_tensors_agree(tmp_path):
    net = Net(0, "int8")
    image = net.input((1, 8, 8, 16), zero=0)
    first, second = net.conv(image, 16), net.conv(image, 16)
    assert bench(saved(tmp_path, net, second, first), OPTIONS, runs=1).columns[1].difference < 0.05


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--runs", "0"), "run"),
        (("--streams", "0"), "streams"),
        (("--num_threads", "9999"), "threads"),
        (("-e", "/absent/libteflon.so"), "libteflon.so"),
        (("absent.tflite",), "absent.tflite"),
    ],
)
def test_bad_flags_are_one_line(capfd, tmp_path, flags, cause):
    assert command(capfd, "bench", residual_model(tmp_path), *flags).is_mistake(cause)
