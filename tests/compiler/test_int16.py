"""With fp16:1, models with int16 activations run in half precision, and saturate as TFLite's kernels do."""

import numpy as np
import pytest

from pydelegate.compiler.ops.common import FLOAT_IS_ALLOWED, ONE_INT16_SCALE, int16_fits_float16
from pydelegate.delegate import state_of
from pydelegate.tools.compare import compare
from synthetic.int16 import with_int16_activations
from synthetic.nets import RELU, Net
from tests.support.pair import Pair
from tests.support.running import TARGETS, delegated, invoke
from tests.support.tools import OPTIONS, saved

pytestmark = pytest.mark.litert  # tflite-runtime lacks several int16 kernels

NETWORKS = {
    "residual": lambda net, x: net.conv(net.binary("ADD", x, net.conv(net.conv(x, activation=RELU), 12)), 8),
    "silu": lambda net, x: net.conv(net.silu(net.conv(x, 16)), 8, (1, 1)),
    "classifier": lambda net, x: net.softmax(net.dense(net.mean(net.conv(x, 16), keep=False), 10)),
    "moves": lambda net, x: net.conv(net.concat([net.transpose(net.conv(x, 8), (0, 2, 1, 3)), x]), 8),
    "upsampling": lambda net, x: net.transposed(
        net.pool("MAX_POOL_2D", net.conv(x, 8), (2, 2), (2, 2)), 8, (2, 2), (2, 2)
    ),
    "constants": lambda net, x: net.unary("TANH", net.binary("MUL", net.binary("SUB", x, net.constant((12,))), x)),
}


def network(name, limit):
    net = Net(0, "float32")
    result = NETWORKS[name](net, net.input((1, 8, 8, 12)))
    return with_int16_activations(net, limit), result


def noise_of(net):
    return [net.rng.normal(0, 1 / x.scale, x.shape).clip(-32767, 32767).astype(np.int16) for x in net.model.inputs]


@pytest.mark.parametrize("limit", [8, 1], ids=["roomy", "saturating"])
@pytest.mark.parametrize("name", NETWORKS)
def test_an_int16_network_gives_the_cpus_result(name, limit):
    net, result = network(name, limit)
    pair = Pair(net.build(result), fp16=1, target=TARGETS[limit == 1])
    assert pair.check(*noise_of(net), steps=0.006 / result.scale)
    assert (pair.on_cpu(), state_of(pair.delegate).overflows) == ([], 0)


@pytest.mark.parametrize("name", NETWORKS)
def test_compare_holds_each_int16_layer_to_its_bound(name, tmp_path):
    net, result = network(name, 4)
    report = compare(saved(tmp_path, net, result), options=OPTIONS | {"fp16": "1"}, samples=1)
    assert report.passed and all(layer.isolated for layer in report.layers)


def test_compare_ignores_a_biass_own_scale_as_tflite_does(tmp_path):
    net, result = network("silu", 4)
    net.model.operations[-1].inputs[2].scale *= 3
    assert compare(saved(tmp_path, net, result), options=OPTIONS | {"fp16": "1"}, samples=1).passed


def test_conversions_at_the_edges_saturate_and_round():
    net = Net(0, "float32")
    floats = net.input((1, 8, 8, 12))
    stored = net.model.op("QUANTIZE", [floats], net.model.tensor(floats.shape, "int16", 1.3 / 32767))
    doubled = net.model.op("ADD", [stored, stored], net.model.tensor(floats.shape, "int16", 4 / 32767))
    narrow = net.model.op("QUANTIZE", [doubled], net.model.tensor(floats.shape, "int8", 0.02))
    pair = Pair(net.build(net.unary("DEQUANTIZE", doubled, "float32"), narrow), fp16=1)
    values = [np.float32(net.rng.normal(size=floats.shape))]
    for ours, expected, error in zip(invoke(pair.ours, values), invoke(pair.cpu, values), (0.002, 1), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=error)
    assert pair.on_cpu() == []


def test_without_half_precision_the_reason_names_the_option():
    net, result = network("silu", 8)
    refusals = delegated(net.build(result), policy="all")[1].refusals
    assert set(refusals.values()) == {FLOAT_IS_ALLOWED.refusal("the tensors are int16")}


@pytest.mark.parametrize(
    ("scale", "rule"), [(1e-9, int16_fits_float16), (3.0, int16_fits_float16), (0.01, ONE_INT16_SCALE)]
)
def test_what_half_precision_would_get_wrong_stays_on_the_cpu(scale, rule):
    net = Net(0, "float32")
    x = net.model.input((4, 8), "int16", 0.001)
    moved = net.model.op("RESHAPE", [x, net.model.integers([8, 4])], net.model.tensor((8, 4), "int16", scale))
    model = net.build(net.model.op("ADD", [moved, moved], net.same_as(moved, moved.shape)))
    assert delegated(model, policy="all", fp16=1)[1].refusals[0].rule == rule.text
