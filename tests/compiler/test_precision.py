"""With fp16:1, what a later node would magnify is not computed in half precision."""

import numpy as np
import pytest

from pydelegate.compiler.ops.norm import Norm
from pydelegate.delegate import state_of
from synthetic.nets import Net
from tests.support.magnifiers import MAGNIFIERS, l2_norm, log_plus, moments_norm, quotient
from tests.support.pair import Pair
from tests.support.running import invoke, noise


def assert_near_the_cpu(pair, inputs, share):
    (ours,), (expected,) = invoke(pair.ours, inputs), invoke(pair.cpu, inputs)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(ours, expected, rtol=0, atol=share * np.abs(expected).max())


@pytest.mark.parametrize("name", MAGNIFIERS)
def test_a_magnified_value_is_near_the_cpus_and_the_layer_before_it_stays_on_the_npu(name):
    net = Net(0, "float32")
    x = net.input((1, 8, 8, 16))
    layer = net.conv(x, 16, (1, 1))
    _, weights, bias = net.model.operations[-1].inputs
    weights.data, bias.data = -np.eye(16, dtype=np.float32).reshape(weights.shape), 0 * bias.data  # so nothing rounds
    pair = Pair(net.build(MAGNIFIERS[name](net, layer)), fp16=1)
    assert_near_the_cpu(pair, [np.float16(noise(pair.cpu)[0]).astype(np.float32)], 0.005)
    assert "CONV_2D" not in pair.on_cpu()
    assert state_of(pair.delegate).overflows == (name == "bare l2 norm of less")


def test_an_epsilon_that_half_precision_can_tell_keeps_the_nodes_on_the_npu():
    net = Net(0, "float32")
    x = net.input((4, 16))
    deviation = net.unary("SQRT", net.binary("ADD", net.reduce("MEAN", net.unary("SQUARE", x), (0,)), net.scalar(1e-5)))
    pair = Pair(net.build(log_plus(net, net.unary("ABS", quotient(net, x, deviation)), 1e-3)), fp16=1)
    assert_near_the_cpu(pair, noise(pair.cpu), 0.005)
    assert pair.on_cpu() == ["LOG"]


def test_weights_below_half_precisions_reach_stay_on_the_cpu():
    net = Net(0, "float32")
    result = net.dense(net.input((4, 16)), 8, bias=False)
    net.model.operations[-1].inputs[1].data *= np.float32(1e-7)
    pair = Pair(net.build(result), fp16=1)
    assert_near_the_cpu(pair, [noise(pair.cpu)[0] * 1e4], 0.005)


@pytest.mark.parametrize("clamp", ["MAXIMUM", "RELU", "fused"])
def test_a_norm_with_its_variance_clamped_at_zero_is_one_operation(clamp):
    net = Net(0, "float32")
    pair = Pair(net.build(moments_norm(net, net.input((1, 6, 256)), 2, clamp)), fp16=1)
    assert_near_the_cpu(pair, [noise(pair.cpu)[0] + 30], 0.01)
    (node,) = state_of(pair.delegate).plans[0].partitions[0].network.nodes
    assert isinstance(node.op, Norm) and pair.on_cpu() == []


def test_moments_of_another_axis_do_not_cancel_in_half_precision():
    net = Net(0, "float32")
    pair = Pair(net.build(moments_norm(net, net.input((1, 256, 6)), 1)), fp16=1)
    assert_near_the_cpu(pair, [noise(pair.cpu)[0] + 30], 0.01)


def blurred(net, x):
    result = net.conv(x, kernel=(4, 4), same=False)
    for constant, value in zip(net.model.operations[-1].inputs[1:], (1 / 16, 0), strict=True):
        constant.data[:] = value
    return result


@pytest.mark.parametrize("negated", [False, True])
@pytest.mark.parametrize("mean", [Net.mean, blurred, lambda net, x: net.pool("AVERAGE_POOL_2D", x, (4, 4))])
def test_moments_do_not_cancel_however_they_are_spelled(mean, negated):
    net = Net(0, "float32")
    x = net.input((1, 8, 8, 16))
    second, first = mean(net, net.unary("SQUARE", x)), net.unary("SQUARE", net.unary("ABS", mean(net, x)))
    variance = net.binary("ADD", second, net.unary("NEG", first)) if negated else net.binary("SUB", second, first)
    pair = Pair(net.build(variance), fp16=1)
    assert_near_the_cpu(pair, [noise(pair.cpu)[0] + 30], 0.01)


@pytest.mark.parametrize("size", [1, 16])
def test_a_factor_below_half_precisions_reach_stays_on_the_cpu(size):
    net = Net(0, "float32")
    pair = Pair(net.build(net.binary("MUL", net.input((4, 16)), net.model.constant(np.full(size, 1e-8, "f")))), fp16=1)
    assert_near_the_cpu(pair, [noise(pair.cpu)[0] * 1e4], 0.005)


def test_a_root_at_the_end_of_a_residual_network_leaves_the_network_on_the_npu():
    net = Net(0, "float32")
    x = net.conv(net.input((1, 8, 8, 16)), 16)
    for _ in range(3):
        x = net.unary("RELU", net.binary("ADD", x, net.conv(x, 16)))
    pair = Pair(net.build(l2_norm(net, net.mean(x))), fp16=1)
    assert_near_the_cpu(pair, noise(pair.cpu), 0.005)
    assert pair.on_cpu() == ["SQUARE", "SUM", "MAXIMUM", "RSQRT", "MUL"]
