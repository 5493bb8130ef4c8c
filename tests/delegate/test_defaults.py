"""What the delegate does and says for a program that passes no options: `fp16:auto`, and the notice of an idle NPU."""

import numpy as np
import pytest

import pydelegate
from pydelegate.delegate import state_of
from pydelegate.host.hooks import Hook
from pydelegate.host.runtime import Interpreter
from synthetic.nets import Net
from tests.support.hosts import DEMO_MODEL, DEMO_PHOTO
from tests.support.running import delegated, interpreter_for, invoke, noise, resize_and_invoke
from tests.support.tools import command, loop_model, on_cpu_only, saved

KEY = "reduced_precision_support"


def convolution(dtype, size=32, metadata=None):
    net = Net(0, dtype)
    return net.model.build([net.conv(net.input((1, size, size, size)), size)], metadata)


@pytest.mark.parametrize(
    ("support", "is_on"),
    [(b"fp16accfp32", True), (b"fp16accfp16", True), (b"bf16fp16accfp32", True), (b"bf16accfp32", False)]
    + [(b"bf16accfp16", False), (b"fp16", False), (b"fp16accfp32!", False), (b"", False), (None, False)],
)
def test_a_model_may_ask_for_half_precision(support, is_on):
    model = convolution("float32", 4, None if support is None else {KEY: support})
    assert bool(delegated(model, policy="all")[1].partitions) == is_on


def test_the_option_overrules_the_model():
    model = convolution("float32", 4, {KEY: b"fp16accfp32"})
    claims = [bool(delegated(model, policy="all", fp16=value)[1].partitions) for value in ("auto", 0, 1)]
    assert claims == [True, False, True]


def test_a_host_may_ask_for_half_precision():
    """Python has no SetAllowFp16PrecisionForFp32, which sets this flag."""
    delegate = pydelegate.load(device="sim", policy="all")
    allow = Hook(lambda context: setattr(context, "allow_fp32_relax_to_fp16", True))
    Interpreter(model_content=convolution("float32", 4), experimental_delegates=[allow, delegate])
    assert state_of(delegate).plans[0].partitions
    interpreter_for(convolution("float32", 4), delegate)  # the same delegate, for a host that has not asked
    assert not state_of(delegate).plans[0].partitions


@pytest.mark.parametrize(("dtype", "size", "option"), [("float32", 32, "fp16:1"), ("int8", 4, "policy:all")])
def test_an_idle_npu_is_said_once_with_the_option_that_changes_it(capsys, dtype, size, option):
    model, delegate = convolution(dtype, size), pydelegate.load(device="sim")
    for interpreter in [interpreter_for(model, delegate) for _ in range(2)]:
        invoke(interpreter, noise(interpreter))
    (line,) = capsys.readouterr().err.splitlines()
    assert "whole model runs on the CPU" in line and "CONV_2D" in line and option in line
    assert delegated(model, **dict([option.split(":")]))[1].partitions and not capsys.readouterr().err


@pytest.mark.parametrize(("on_npu", "on_cpu", "is_said"), [(64, 8, False), (8, 64, True)])
def test_it_goes_by_the_share_of_the_work(capsys, on_npu, on_cpu, is_said):
    net = Net(0, "int8")
    image = net.input((1, 16, 16, 16))
    delegated(
        net.build(net.conv(image, on_npu), on_cpu_only(net, net.conv(image, on_cpu))), policy="all", keep_on_cpu=1
    )
    assert ("most of this model runs on the CPU. The main cause, as at node 1 (" in capsys.readouterr().err) == is_said


@pytest.mark.parametrize(("size", "is_said"), [(2, True), (96, False)])
def test_an_open_size_is_judged_by_the_size_that_runs(capsys, size, is_said):
    net = Net(0, "int8")
    image = net.input((1, 1, 1, 32))
    image.signature = (1, -1, -1, 32)
    interpreter, _ = delegated(net.build(net.conv(image, 64)), target="rknpu")
    for each in (size, size + 1):
        resize_and_invoke(interpreter, np.zeros((1, each, each, 32), np.int8))
    assert capsys.readouterr().err.count("runs on the CPU") == is_said


@pytest.mark.parametrize(("policy", "notices"), [("all", 0), ("fast", 1)])
def test_a_loop_is_judged_with_its_body(capsys, tmp_path, policy, notices):
    delegated(loop_model(tmp_path), policy=policy)
    err = capsys.readouterr().err
    assert err.count("runs on the CPU") == err.count("policy:all") == notices


def test_a_model_on_the_npu_gets_no_notice(capsys):
    assert delegated(DEMO_MODEL)[1].partitions and not capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "added"), [("uint8", "policy:all"), ("float32", "fp16:1;policy:all")])
def test_naming_a_device_means_run_it_there(capsys, tmp_path, dtype, added):
    net = Net(0, dtype)
    model = saved(tmp_path, net, net.dense(net.conv(net.input((1, 8, 8, 3)), 4), 10, depth=8 * 8 * 4))
    words = ["classify", "-i", DEMO_PHOTO, "-m", model]
    named = command(capsys, *words, "--delegate", "sim").err
    assert f'using -o "{added}"' in named.splitlines()[0] and "running on the simulator" in named
    assert "runs on the CPU" not in named
    unnamed = command(capsys, *words, "-o", "device:sim").err
    assert "running on the CPU" in unnamed and unnamed.count("whole model runs on the CPU") == 1
