"""Models that the default plan leaves on the CPU, that only XNNPACK runs, or on which TFLite's kernels abort."""

import struct

import numpy as np
import pytest

from pydelegate.tools.compare import compare
from pydelegate.tools.layers import reference
from synthetic.nets import Net
from tests.support.checked import STRIDE_2, board_with, on
from tests.support.hosts import DEMO_PHOTO
from tests.support.running import OpResolverType, interpreter_for
from tests.support.tools import FLAGS, OPTIONS, command, loop_model, residual_model, saved
from tests.support.wrong_outputs import plant

SIMULATOR = ("-o", "device:sim;threads:1")
CHECKS = [("compare",), ("bench", "--runs", 1)]
TOOLS = [*CHECKS, ("disasm",)]


def by_name(commands):
    return pytest.mark.parametrize("words", commands, ids=lambda words: words[0])


def convolution(folder, dtype, size):
    net = Net(0, dtype)
    return saved(folder, net, net.conv(net.input((1, size, size, size)), size))


@by_name(TOOLS)
@pytest.mark.parametrize(
    ("dtype", "size", "added"),
    [("int8", 4, "policy:all"), ("float32", 32, "fp16:1"), ("float32", 4, "fp16:1;policy:all")],
)
def test_the_least_options_put_a_model_on_the_npu_and_are_said_first(capsys, tmp_path, words, dtype, size, added):
    ran = command(capsys, *words, convolution(tmp_path, dtype, size), *SIMULATOR)
    assert ran.status == 0 and "nothing delegated" not in ran.out
    assert ran.err == f'pydelegate: by default this model stays on the CPU; using -o "{added}" to put it on the NPU\n'


@by_name(CHECKS)
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_dead_device_fails_on_a_small_model(capsys, monkeypatch, tmp_path, words, dtype):
    plant(monkeypatch, np.zeros_like)
    assert command(capsys, *words, convolution(tmp_path, dtype, 4), *SIMULATOR).status == 1


@pytest.mark.parametrize(("dtype", "choice"), [("int8", "policy:fast"), ("float32", "fp16:0")])
def test_the_users_own_choice_stands(capsys, monkeypatch, tmp_path, dtype, choice):
    model = convolution(tmp_path, dtype, 4)
    assert command(capsys, "compare", model, *SIMULATOR, "-o", choice).is_mistake("no layer to check")
    monkeypatch.setenv("PYDELEGATE_OPTIONS", choice)
    assert command(capsys, "compare", model, *SIMULATOR).is_mistake("no layer to check")
    timed = command(capsys, "bench", model, "--runs", 1, *SIMULATOR).out
    assert "Nothing ran on the NPU" in timed and "agree" not in timed


def test_a_board_that_has_failed_the_check_gets_no_more_to_try(capsys, tmp_path):
    net = Net(0, "int8")
    model = saved(
        tmp_path, net, net.conv(net.input((1, 64, 64, 64)), 64, stride=(2, 2)), net.conv(net.input((1, 2, 2, 4)))
    )
    with on(board_with("rknpu", f"hang:{STRIDE_2}")):
        ran = command(capsys, "compare", model, "-o", f"device:npu;cache:{tmp_path}")
    assert (ran.status, "hung" in ran.err, "using -o" in ran.err) == (2, True, False)


def test_a_model_that_the_npu_cannot_run_gets_no_options(capsys, tmp_path):
    net = Net(0, "float32")
    model = saved(tmp_path, net, net.unary("FLOOR", net.input((1, 4))))
    assert command(capsys, "compare", model, *SIMULATOR).is_mistake("no layer to check")


@by_name(CHECKS)
def test_a_dead_device_fails_in_the_body_of_a_loop(capsys, monkeypatch, tmp_path, words):
    assert command(capsys, *words, loop_model(tmp_path), *FLAGS).status == 0
    plant(monkeypatch, np.zeros_like)
    ran = command(capsys, *words, loop_model(tmp_path), *FLAGS)
    assert ran.status == 1 and ("FAIL: node 2:1 " in ran.out or words[0] == "bench")


def test_a_body_that_never_runs_is_not_called_checked(capsys, tmp_path):
    model = loop_model(tmp_path, turns=0)
    assert command(capsys, "compare", model, *FLAGS).is_mistake("never ran")
    assert "not checked" in command(capsys, "bench", model, "--runs", 1, *FLAGS).out


def segmenter(folder):
    """It ends as MediaPipe's do, in a transposed convolution that only XNNPACK implements."""
    net = Net(0, "float32")
    features = net.conv(net.input((1, 8, 8, 3)), 16)
    operands = [features, net.constant((1, 2, 2, 16)), net.constant((1,))]
    options = struct.pack("<3i", 1, 2, 2)  # SAME padding, and the strides
    mask = net.model.op("Convolution2DTransposeBias", operands, net.tensor((1, 16, 16, 1)), raw=options)
    return saved(folder, net, net.unary("LOGISTIC", mask))


@pytest.mark.litert
@by_name([*TOOLS, ("partition",)])
def test_a_model_with_one_of_xnnpacks_own_operators_opens(capsys, tmp_path, words):
    assert command(capsys, *words, segmenter(tmp_path), *FLAGS, "-o", "fp16:1").status == 0


@pytest.mark.litert
def test_its_other_layers_are_held_to_xnnpack(monkeypatch, tmp_path):
    result = compare(segmenter(tmp_path), options=OPTIONS | {"fp16": "1"})
    assert (result.kernels, result.passed, result.checked_nodes) == ("XNNPACK", True, 2)
    plant(monkeypatch, np.flip)
    assert compare(segmenter(tmp_path), options=OPTIONS | {"fp16": "1"}).first_beyond_bound == 0


def test_a_scale_on_which_the_reference_kernels_abort_is_compared_with_the_built_in_ones(tmp_path):
    net = Net(0, "int8")
    scores, features = net.softmax(net.input((1, 10), scale=8e-9)), net.conv(net.input((1, 4, 4, 8)), 8)
    result = compare(saved(tmp_path, net, scores, features), options=OPTIONS)
    assert (result.kernels, result.passed) == ("built-in", True)
    assert compare(residual_model(tmp_path), options=OPTIONS).kernels == "reference"


@pytest.mark.litert  # tflite-runtime's kernel takes these
def test_so_are_values_on_which_they_abort(monkeypatch, tmp_path):
    monkeypatch.setattr(reference, "_FLATTEST_SOFTMAX", np.inf)  # as for a kernel whose aborts we do not know of
    net = Net(0, "int8")
    scores = net.softmax(net.conv(net.input((1, 1, 1, 8)), 1000, (1, 1), scale=1e-4))
    result = compare(saved(tmp_path, net, scores), options=OPTIONS | {"keep_on_cpu": "SOFTMAX"})
    assert (result.kernels, result.passed) == ("built-in", True)


@by_name([*TOOLS, ("partition",), ("classify", "-i", DEMO_PHOTO, "-m")])
def test_a_model_on_which_every_kernel_aborts_is_one_line(capfd, tmp_path, words):
    net = Net(0, "int8")
    image = net.input((1, 4, 4, 3))
    total = net.binary("ADD", image, image)
    total.scale = 1e-12
    assert command(capfd, *words, saved(tmp_path, net, total), *FLAGS).is_mistake("aborts")


def test_a_model_with_float16_activations_opens_or_is_told_what_to_export(capsys, tmp_path):
    """As onnx2tf's `_float16` files are. Only XNNPACK in a recent LiteRT runs them."""
    net = Net(0, "float32")
    result = net.conv(net.input((1, 4, 4, 3)), 8)
    for tensor in net.model.tensors:
        tensor.dtype, tensor.data = "float16", None if tensor.data is None else tensor.data.astype(np.float16)
    model = saved(tmp_path, net, result)
    ran = command(capsys, "partition", model, *FLAGS)
    try:
        interpreter_for(model, kernels=OpResolverType.AUTO)
    except RuntimeError:
        assert ran.is_mistake("use a float32 export")
    else:
        assert ran.status == 0 and "float16" in ran.out
