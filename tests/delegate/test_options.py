from pathlib import Path

import pytest

import pydelegate
from pydelegate.delegate import state_of
from pydelegate.host import runtime
from pydelegate.npu.commands import KernelDriver
from pydelegate.options import parse_options, resolve_options
from tests.support.checked import table_model
from tests.support.running import (
    assert_close,
    delegated,
    interpreter_for,
    invoke,
    noise,
    random_values,
    resize_and_invoke,
    simulator,
)
from tests.support.small_models import tiny_model


@pytest.mark.parametrize(
    "text",
    ["device:sim;threads:2", " device : sim ; threads: 2 ;", ";device:sim;;threads:2;\n", "device:SIM;threads:2"],
)
def test_options_as_people_type_them(text):
    options = resolve_options(parse_options(text))
    assert (options.device, options.threads) == ("sim", 2)


def test_a_value_may_hold_colons():
    assert resolve_options(parse_options("dump:/tmp/12:30")).dump == Path("/tmp/12:30")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("devise:sim", "unknown option 'devise'; choose from device, target, chip, engine"),
        ("device:gpu", "device cannot be 'gpu'; choose from auto, npu, sim"),
        ("device:sim,threads:2", "device cannot be 'sim,threads:2'"),
        ("device=sim", "has no value; write options as 'key:value;key:value'"),
        ("threads:0", "from 1 to 64"),
        ("threads:" + "9" * 5000, "from 1 to 64"),
        ("fp16:2", "choose from auto, 0, 1"),
        ("cores:3", "cores cannot be '3'; choose from auto, 0, 1, 2"),
        ("cores:", "choose from auto, 0, 1, 2"),
        ("cores:2, 0", "cores cannot be 0,2; the kernel starts together only 0,1 or 0,1,2"),
        ("cores:0,2;device:sim", "rocket chooses them by itself; give 0,1 or 0,1,2 to share each inference"),
        ("cores:1;device:sim", "cores needs the rknpu driver"),
        ("dump:", "give a folder"),
        ("cache:", "give a folder"),
        ("verify:maybe", "choose from 0, 1"),
        ("keep_on_cpu:SOFTMAXX", "'SOFTMAXX' is no built-in operation, node number or range; write as in SOFTMAX,12"),
        ("keep_on_cpu:3,-1", "'-1' is no built-in operation"),
        ("keep_on_cpu:9-4", "write the range 9-4 as 4-9"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_option_lists_the_good_ones(text, message):
    with pytest.raises(pydelegate.InputError, match=message):
        pydelegate.load(**parse_options(text))


def test_the_environment_gives_defaults(monkeypatch):
    monkeypatch.setenv("PYDELEGATE_OPTIONS", "device:sim; target:rknpu; policy:all;")
    delegate = runtime.load_delegate(pydelegate.library_path(), {"policy": "fast"})
    state = state_of(delegate)
    assert (state.target, state.simulated, state.options.policy) == (KernelDriver.RKNPU, True, "fast")


def test_a_bad_default_names_the_variable(monkeypatch):
    monkeypatch.setenv("PYDELEGATE_OPTIONS", "engine:fast")
    with pytest.raises(pydelegate.InputError, match="^PYDELEGATE_OPTIONS: option engine"):
        pydelegate.load()


def test_python_values_and_the_spaces_that_benchmark_model_leaves():
    delegate = runtime.load_delegate(pydelegate.library_path(), {" device": " sim ", "fp16": True, "threads": 3})
    options = state_of(delegate).options
    assert (options.device, options.fp16, options.threads) == ("sim", True, 3)


@pytest.mark.parametrize(
    ("text", "on_cpu"),
    [("", []), ("1", [1]), (" 0 - 1, 3,", [0, 1, 3]), ("logistic", [1]), ("MUL,3-99", [2, 3]), ("CONV_2D", [0, 3])],
)
def test_nodes_can_be_kept_on_the_cpu(text, on_cpu, capsys):
    interpreter, plan = delegated(table_model(), policy="all", keep_on_cpu=text)
    assert sorted(plan.refusals) == on_cpu and all("keep_on_cpu names" in r.value for r in plan.refusals.values())
    reference = interpreter_for(table_model())
    assert_close(invoke(interpreter, noise(reference)), invoke(reference, noise(reference)), 2)
    assert "names node" not in capsys.readouterr().err


def test_a_node_number_that_the_model_lacks_gets_a_notice(capsys):
    assert not delegated(table_model(), policy="all", keep_on_cpu=40)[1].refusals
    assert "names node 40, but this model's last is 3" in capsys.readouterr().err


def test_verbose_logs_each_decision(capsys):
    interpreter_for(tiny_model(), simulator(verbose=1))
    assert "node 0 CONV_2D: NPU, partition 0" in capsys.readouterr().err
    interpreter_for(tiny_model(), simulator(verbose=1, policy="fast"))
    assert "node 0 CONV_2D: CPU: " in capsys.readouterr().err
    interpreter_for(tiny_model(), simulator())
    assert capsys.readouterr().err == ""


def test_dump_writes_a_capture_for_each_partition(tmp_path):
    resize_and_invoke(interpreter_for(tiny_model(), simulator(dump=tmp_path / "captures")), random_values())
    assert len(list((tmp_path / "captures").glob("*.npz"))) == 1


def test_times_add_up():
    delegate = simulator()
    interpreter, state = interpreter_for(tiny_model(), delegate), state_of(delegate)
    compiled = state.compile_seconds
    resize_and_invoke(interpreter, random_values())
    assert 0 < state.device_seconds < state.invoke_seconds
    assert state.compile_seconds == compiled > 0  # nothing is left for the first invoke
