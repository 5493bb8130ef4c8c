"""`compare` passes what only TFLite's kernels or half precision's rounding set apart, and still finds a fault there."""

import numpy as np
import pytest

from pydelegate.compiler.passes import lowering
from pydelegate.tools.compare import compare
from pydelegate.tools.layers import checks, reference
from pydelegate.tools.layers.arithmetic import FUNCTIONS, activated
from synthetic.nets import RELU6, Net
from tests.support import generators as g
from tests.support.running import interpreter_for, invoke, noise
from tests.support.shared import corpus_model, needs_shared
from tests.support.tools import FLAGS, OPTIONS, command, saved
from tests.support.transformers import layer_norm, masked_attention, with_int8_weights
from tests.support.wrong_outputs import faults, plant, plant_in_node

HALF = OPTIONS | {"fp16": "1"}


def two_percent(values):
    return values * np.float32(1.02)


def notes(result):
    return {layer.index: layer.note for layer in result.layers if layer.note}


def arrays(folder, *inputs):
    np.savez(folder / "inputs.npz", **{f"t{index}": values for index, values in inputs})
    return [folder / "inputs.npz"]


def dilated(net):
    """As TensorFlow spells it out."""
    x, block, integers = net.input((1, 8, 8, 8)), [2, 2], net.model.integers
    parts = net.model.op("SPACE_TO_BATCH_ND", [x, integers(block), integers([[2, 2]] * 2)], net.tensor((4, 6, 6, 8)))
    operands = [net.conv(parts, 8, same=False), integers(block), integers([[0, 0]] * 2)]
    return net.model.op("BATCH_TO_SPACE_ND", operands, net.tensor(x.shape))


WEIGHTED = [
    g.conv_2d,
    g.depthwise_conv_2d,
    g.grouped_conv,
    g.transpose_conv,
    g.fully_connected,
    g.batch_matmul,
    dilated,
]
OTHERS = [
    lambda net: net.softmax(net.input((5, 40))),
    g.divide,
    g.squared_difference,
    g.any_bilinear,
    g.prelu,
    g.pool("AVERAGE_POOL_2D"),
]
OTHERS += [*map(g.binary, ("ADD", "SUB", "MUL")), *map(g.reduction, ("MEAN", "SUM"))]
OTHERS += [*map(g.function, ("EXP", "GELU", "ELU", "TANH", "LOGISTIC", "HARD_SWISH")), g.function("RSQRT", True)]
OTHERS += [lambda net: net.silu(g.image(net)), lambda net: layer_norm(net, g.image(net, depth=net.between(8, 99)))]


@pytest.mark.parametrize("build", WEIGHTED + OTHERS)
def test_a_float_layer_passes_and_fails_with_two_percent_more(build, monkeypatch, tmp_path):
    net = Net(1, "float32")
    model = saved(tmp_path, net, build(net))
    result = compare(model, options=HALF, samples=1)
    assert result.passed and result.layers[-1].isolated.max > 0
    plant(monkeypatch, two_percent)
    assert compare(model, options=HALF, samples=1).layers[-1].beyond_bound


@pytest.mark.parametrize("build", [*WEIGHTED, g.pool("AVERAGE_POOL_2D"), g.reduction("SUM"), g.softmax])
def test_the_exact_arithmetic_is_tflites_in_float32(build):
    for seed in range(6):
        net, reader = Net(seed, "float32"), reference.CorrectedKernels()
        interpreter = interpreter_for(net.build(build(net)), reader, experimental_preserve_all_tensors=True)
        (expected,) = invoke(interpreter, noise(interpreter))
        op = reader.graphs[0].operations[-1]
        operands = [tensor and interpreter.get_tensor(tensor.index) for tensor in op.inputs]
        np.testing.assert_allclose(activated(op, FUNCTIONS[op.op](op, operands)), expected, atol=1e-4)


@pytest.mark.parametrize("node", [0, 1, 2])
def test_two_percent_in_the_weights_of_one_deep_layer_is_pinned_on_it(node, monkeypatch, tmp_path):
    net = Net(0, "float32")
    model = saved(tmp_path, net, net.conv(net.conv(net.conv(net.input((1, 4, 4, 512)), 16), 512, activation=RELU6), 8))
    plant_in_node(monkeypatch, node, two_percent)
    assert [layer.index for layer in compare(model, options=HALF, samples=1).layers if layer.beyond_bound] == [node]


def test_terms_that_cancel_or_are_clamped_away_set_the_step(monkeypatch, tmp_path):
    """An edge filter on a bright, nearly flat picture."""
    net = Net(0, "float32")
    model_output = net.conv(net.input((1, 12, 12, 3)), 8, same=False, activation=RELU6)
    weights = net.model.operations[0].inputs[1]
    weights.data = 5 * (weights.data - weights.data.mean(axis=(1, 2), keepdims=True))
    model, picture = saved(tmp_path, net, model_output), net.rng.normal(200, 0.3, (1, 12, 12, 3)).astype(np.float32)
    result = compare(model, arrays(tmp_path, (0, picture)), HALF)
    assert result.passed and result.outputs[0].error.max > 10 * result.layers[0].bound
    plant_in_node(monkeypatch, 0, lambda values: values[:, ::-1])
    assert not compare(model, arrays(tmp_path, (0, picture)), HALF).passed


def test_a_squared_difference_from_a_number_that_the_npu_does_not_round_passes(tmp_path):
    net = Net(0, "float32")
    operands = [net.input((200, 16)), net.model.constant(np.float32([0.7003]))]
    assert compare(
        saved(tmp_path, net, net.model.op("SQUARED_DIFFERENCE", operands, net.tensor((200, 16)))), options=HALF
    ).passed


def test_one_large_value_excuses_no_error_in_the_others(monkeypatch, tmp_path):
    net = Net(0, "float32")
    offsets = net.model.constant(np.float32([-1e4] + [0] * 7))
    model = saved(tmp_path, net, net.binary("ADD", net.input((4, 8)), offsets))
    plant(monkeypatch, lambda values: np.where(values > -1e3, two_percent(values), values))
    assert not compare(model, options=HALF).passed


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("closed", [-np.inf, np.finfo(np.float32).min, -1e9, -1e4])
def test_a_mask_passes_and_hides_no_fault(closed, computed, monkeypatch, tmp_path):
    net, mask = Net(0, "float32"), np.triu(np.full((1, 12, 12), closed, np.float32), 1)
    model = saved(tmp_path, net, masked_attention(net, None if computed else mask))
    given = [
        (x.index, mask if x.shape == mask.shape else np.float32(net.rng.normal(size=x.shape))) for x in net.model.inputs
    ]
    result = compare(model, arrays(tmp_path, *given), HALF)
    assert result.passed and notes(result) == {} and all(layer.in_place for layer in result.layers)
    assert max(layer.accumulated.max for layer in result.layers) < 10
    plant(monkeypatch, lambda values: np.where(values > -1e3, two_percent(values), values))
    assert all(layer.beyond_bound for layer in compare(model, arrays(tmp_path, *given), HALF).layers)


@pytest.mark.parametrize("build", [g.fully_connected, lambda net: net.conv(net.input((1, 6, 6, 16)), 16)])
def test_a_hybrid_layer_is_held_to_exact_arithmetic_on_the_models_own_weights(build, monkeypatch, tmp_path):
    net = Net(0, "float32")
    result = build(net)
    model, last = saved(tmp_path, with_int8_weights(net), result), len(net.model.operations) - 1
    sound = compare(model, options=HALF)
    assert sound.passed and notes(sound) == {last: checks.EXACT}
    assert sound.layers[-1].accumulated.max > sound.layers[-1].bound  # TFLite's kernel rounds the input to 8 bits
    plant_in_node(monkeypatch, last, lambda values: values - values // 40)
    assert compare(model, options=HALF).first_beyond_bound == last


def test_an_8_bit_norm_is_held_to_exact_arithmetic(monkeypatch, tmp_path):
    net = Net(0, "int8")
    model = saved(tmp_path, net, layer_norm(net, net.input((1, 20, 44), scale=0.04, zero=3)))
    result = compare(model, options=OPTIONS)
    assert result.passed and list(notes(result).values()) == [checks.EXACT]
    assert result.layers[-1].accumulated.max > result.layers[-1].bound
    plant(monkeypatch, lambda values: values - values // 8)
    assert not compare(model, options=OPTIONS).passed


@pytest.mark.parametrize("then", [lambda net, x: x, lambda net, x: net.unary("TANH", x)], ids=["alone", "fused"])
def test_where_tflites_sums_wrap_the_npu_is_right_and_the_report_says_why(then, capsys, monkeypatch, tmp_path):
    net = Net(0, "int8")
    result = net.conv(net.input((1, 6, 6, 16), zero=0), 16, spread=4, zero=0)
    _, weights, bias = net.model.operations[0].inputs
    weights.scale[0] = result.scale * 20 / 2**31 / net.model.inputs[0].scale
    bias.scale[0], bias.data[0] = weights.scale[0] * net.model.inputs[0].scale, -(2**31)
    model = saved(tmp_path, net, then(net, result))
    ran = command(capsys, "compare", model, *FLAGS)
    assert (ran.status, "Node 0: TFLite's 32-bit sums overflow" in ran.out) == (0, True)
    with monkeypatch.context() as patches:
        patches.setattr(reference, "_may_wrap", lambda op: False)
        assert not compare(model, options=OPTIONS).passed
    plant(monkeypatch, lambda values: np.where(np.arange(values.size).reshape(values.shape) % 16, values, 0))
    assert not compare(model, options=OPTIONS).passed


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("policy", ["all", "fast"])
def test_scores_too_flat_for_the_reference_softmax_get_exact_arithmetic(dtype, policy, monkeypatch, tmp_path):
    def compare_with(scale):
        net = Net(0, dtype)
        model = saved(tmp_path, net, net.softmax(net.input((1, 600), scale=scale)))
        return compare(model, options=OPTIONS | {"policy": policy})

    steep, flat = compare_with(scale=0.01), compare_with(scale=0.0005)
    assert (notes(steep), notes(flat)) == ({}, {0: reference.TOO_FLAT})
    assert steep.passed == flat.passed == (policy == "all")  # or else there is no layer to check
    assert flat.layers[0].delegated == (policy == "all")
    plant(monkeypatch, lambda values: values + 3)
    assert compare_with(scale=0.0005).layers[0].beyond_bound == (policy == "all")


def swelling(net, then):
    large = net.conv(net.input((1, 6, 6, 8)), 8)
    net.model.operations[0].inputs[1].data[:] *= 1e4
    large = net.binary("MUL", large, net.model.constant(np.float32([100])))
    return then(net.binary("MUL", large, net.model.constant(np.float32([1e-6]))))


def test_an_overflow_passes_only_if_the_delegate_notices_it(monkeypatch, tmp_path):
    net = Net(0, "float32")
    noticed = compare(saved(tmp_path, net, swelling(net, lambda x: x)), options=HALF)
    assert noticed.passed and notes(noticed) == dict.fromkeys([1, 2], checks.OVERFLOWS)
    net = Net(0, "float32")
    hidden = saved(tmp_path, net, swelling(net, lambda x: net.unary("RELU6", x)))
    assert compare(hidden, options=HALF).passed
    monkeypatch.setattr(lowering, "values_to_watch", lambda *_: set())
    assert compare(hidden, options=HALF).first_beyond_bound == 2


def test_a_device_that_gives_nan_is_not_taken_for_an_overflow(monkeypatch, tmp_path):
    net = Net(0, "float32")
    plant(monkeypatch, lambda values: values * np.nan)
    assert not compare(saved(tmp_path, net, net.conv(net.input((1, 6, 6, 8)), 8)), options=HALF).passed


def test_a_failure_in_a_stand_in_reaches_the_caller(monkeypatch, tmp_path):
    def interrupted(*_):
        raise KeyboardInterrupt

    net = Net(0, "int8")
    monkeypatch.setattr(reference, "exponentials", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compare(saved(tmp_path, net, net.softmax(net.input((1, 600)))), options=OPTIONS)


@needs_shared
@faults
@pytest.mark.parametrize("name", ["mobilenet_v1_0.25_128_quant", "vww_96_int8", "kws_ref_model", "ad01_int8"])
def test_a_dead_device_fails_on_a_real_model(name, fault, capsys, monkeypatch):
    """With zeros, MobileNet's 1001 scores are all alike, on which the CPU's softmax must not abort."""
    plant(monkeypatch, fault)
    ran = command(capsys, "compare", corpus_model(name), "--samples", 1, *FLAGS, "-o", "keep_on_cpu:SOFTMAX")
    assert (ran.status, "FAIL: node 0 " in ran.out) == (1, True)
