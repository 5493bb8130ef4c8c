"""With fp16:1, a value that half precision cannot hold gives the CPU's result for its partition, and one notice."""

import numpy as np
import pytest

from pydelegate.delegate import state_of
from synthetic.nets import RELU, RELU6, Net
from tests.support.magnifiers import l2_norm, larger
from tests.support.pair import BUILT_IN, Pair, resolvers
from tests.support.running import (
    TARGETS,
    interpreter_for,
    invoke,
    placed_on_npu,
    random_values,
    resize_and_invoke,
    simulator,
)

NOTICE = "half precision cannot hold"


def floats(shape=(1, 6, 6, 8), scale=1.0):
    return random_values(shape, dtype=np.float32) * np.float32(scale / 128)


def scaled_conv(net, x, gain, **options):
    result = net.conv(x, 8, **options)
    net.model.operations[-1].inputs[1].data *= np.float32(gain)
    return result


def swelling():
    """Between its layers, values are 1000 times the input's."""
    net = Net(0, "float32")
    return net.build(scaled_conv(net, scaled_conv(net, net.input((1, 6, 6, 8)), 1e3), 1e-3))


def assert_is_the_cpus(pair, *inputs):
    np.testing.assert_equal(resize_and_invoke(pair.ours, *inputs), resize_and_invoke(pair.cpu, *inputs))


@pytest.mark.parametrize("target", TARGETS)
def test_an_overflow_inside_the_network(target, capsys):
    pair = Pair(swelling(), fp16=1, target=target)
    for scale, overflows in [(1, 0), (255, 1), (1, 1), (300, 2)]:
        if scale > 1:
            assert_is_the_cpus(pair, floats(scale=scale))
        else:
            assert pair.check(floats(), steps=0.01)
        assert state_of(pair.delegate).overflows == overflows
    assert capsys.readouterr().err.count(NOTICE) == 1


@pytest.mark.parametrize("value", [65505, -1e9, np.finfo(np.float32).min, np.nan])
def test_an_input_out_of_range_is_caught_though_the_output_is_clamped(value, capsys):
    net = Net(0, "float32")
    pair = Pair(net.build(scaled_conv(net, net.input((1, 6, 6, 8)), 1e-4, activation=RELU6)), fp16=1)
    values = floats()
    values[0, 3, 3, 5] = value
    assert_is_the_cpus(pair, values)
    assert NOTICE in capsys.readouterr().err


@pytest.mark.parametrize("name", ["LOGISTIC", "TANH", "ELU", "GELU", "HARD_SWISH", "EXP", "RSQRT", "SOFTMAX", "DIV"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_function_that_flattens_out_hides_no_overflow_before_it(name, sign):
    net = Net(0, "float32")
    x = net.input((4, 8))
    large = net.binary("MUL", net.binary("MUL", x, x), net.scalar(sign * 1e-5))
    large = net.binary("ADD", large, net.scalar(2))  # an epsilon, without which a root or a quotient stays on the CPU
    result = net.binary(name, x, large) if name == "DIV" else net.softmax(large) if name == "SOFTMAX" else None
    pair = Pair(net.build(result or net.unary(name, large)), fp16=1)
    assert_is_the_cpus(pair, np.linspace(200, 300, 32, dtype=np.float32).reshape(4, 8))
    assert state_of(pair.delegate).overflows == 1


def test_an_infinite_input_excuses_no_overflow():
    net = Net(0, "float32")
    large = net.binary("MUL", net.binary("ADD", net.input((2, 8)), net.input((2, 8))), net.scalar(0.25))
    pair = Pair(net.build(large), fp16=1)
    assert_is_the_cpus(pair, np.full((2, 8), -6e4, np.float32), np.float32([[-6e4] * 8, [-np.inf] * 8]))


def swollen(net, sign=1):
    """Moderate values, which on the way were past half precision for inputs of 300."""
    x = net.input((1, 6, 6, 8))
    return net.binary("MUL", net.binary("MUL", x, x), net.scalar(sign * 1e-5))


def quantized(net, x):
    return net.model.op("QUANTIZE", [x], net.tensor(x.shape, 0.02, 0, "int8"))


def with_one_signed_weights(net, x, sign, **options):
    result = net.conv(x, **options)
    weights = net.model.operations[-1].inputs[1]
    weights.data = sign * np.abs(weights.data)
    return result


def first_channel(net, x):
    return net.slice(x, [slice(None)] * 3 + [slice(0, 1)])


def one_channel_negative(net, x):
    """Channel 0 drops the overflow, while the others show it."""
    result = with_one_signed_weights(net, x, 1, kernels=8, kernel=(1, 1), activation=RELU)
    _, weights, bias = net.model.operations[-1].inputs
    weights.data[0], bias.data[0] = -weights.data[0], 5
    return result


HIDERS = {
    "quantize": lambda net: quantized(net, swollen(net)),
    "l2 norm": lambda net: quantized(net, l2_norm(net, net.input((1, 6, 6, 8)), epsilon=1.0)),
    "relu6": lambda net: net.unary("RELU6", swollen(net)),
    "clamp to one": lambda net: net.unary("RELU_N1_TO_1", swollen(net, -1)),
    "fused relu6": lambda net: with_one_signed_weights(net, swollen(net), 1, kernels=8, activation=RELU6),
    "depthwise relu": lambda net: with_one_signed_weights(net, net.unary("NEG", swollen(net)), 1e-2, activation=RELU),
    "relu": lambda net: net.binary("ADD", swollen(net, -1), net.scalar(3), RELU),
    "minimum": lambda net: net.model.op("MINIMUM", [swollen(net), net.scalar(4)], net.tensor((1, 6, 6, 8))),
    "maximum": lambda net: larger(net, swollen(net, -1), net.scalar(-4)),
    "max pool": lambda net: net.pool(
        "MAX_POOL_2D", net.binary("SUB", swollen(net, -1), net.input((1, 6, 6, 8))), (6, 6)
    ),
    "softmax": lambda net: net.softmax(net.reshape(swollen(net, -1), (9, 32))),
    "last slice": lambda net: first_channel(net, one_channel_negative(net, net.unary("ABS", swollen(net)))),
    "slice": lambda net: net.unary(
        "NEG", first_channel(net, one_channel_negative(net, net.unary("ABS", swollen(net))))
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", HIDERS)
def test_an_overflow_that_a_later_node_would_hide_reaches_the_cpu(name, target):
    net = Net(0, "float32")
    pair = Pair(net.build(HIDERS[name](net)), fp16=1, target=target)
    inputs = [floats() for _ in net.model.inputs]
    assert pair.check(*inputs, steps=1) and state_of(pair.delegate).overflows == 0
    inputs[0][0, 5, 5, 7] = 300
    assert_is_the_cpus(pair, *inputs)
    assert pair.on_cpu() == [] and state_of(pair.delegate).overflows == 1


def test_a_clamp_straight_after_an_overflow_needs_no_alarm_and_is_right():
    net = Net(0, "float32")
    first = scaled_conv(net, net.input((1, 6, 6, 8)), 1e3, activation=RELU6)
    pair = Pair(net.build(quantized(net, net.conv(net.conv(first, 8), activation=RELU6))), fp16=1)
    assert pair.check(np.full((1, 6, 6, 8), 1000, np.float32))
    (partition,) = state_of(pair.delegate).plans[0].partitions
    assert (partition.program.alarms, state_of(pair.delegate).overflows) == ((), 0)


@resolvers
def test_weights_that_another_partition_holds_reach_the_cpu_at_every_size(resolver):
    """TFLite puts every DEQUANTIZE in the first partition, and only the second overflows."""
    net = Net(0, "float32")

    def stored_as_half(x, gain):
        result = scaled_conv(net, x, gain)
        node = net.model.operations.pop()
        stored = net.model.constant(node.inputs[1].data.astype(np.float16))
        node.inputs[1] = net.model.op("DEQUANTIZE", [stored], net.tensor(stored.shape))
        net.model.operations.append(node)
        return result

    middle = net.unary("ROUND", stored_as_half(net.input((1, 6, 6, 8)), 30))
    content = net.build(stored_as_half(stored_as_half(middle, 3e4), 1e-2), middle)
    pair = Pair(content, resolver, fp16=1)
    for run, shape in enumerate([(1, 6, 6, 8), (1, 6, 6, 8), (2, 5, 7, 8), (1, 6, 6, 8)]):
        (ours, _), (expected, _) = (resize_and_invoke(each, floats(shape)) for each in (pair.ours, pair.cpu))
        assert np.abs(ours - expected).max() < 0.02 * np.abs(expected).max()  # ROUND may turn the first one's ties
        assert state_of(pair.delegate).overflows == run + 1
    assert len(state_of(pair.delegate).plans[0].partitions) == 2


def test_the_hosts_numpy_settings_neither_reach_us_nor_change():
    net = Net(0, "float32")
    content = net.build(scaled_conv(net, scaled_conv(net, net.input((1, 6, 6, 8)), 1e3), 1e-4))  # weights underflow
    cases, delegate = [floats(scale=1e-7), floats(scale=255), floats(scale=1e6)], simulator(fp16=1)
    with np.errstate(all="raise"):
        ours = interpreter_for(content, delegate, BUILT_IN)
        results = [invoke(ours, [values]) for values in cases]
        assert set(np.geterr().values()) == {"raise"}
    assert np.isfinite(results).all() and placed_on_npu(delegate) == [0, 1]


MOVES = {
    "reshape": lambda net, x: net.reshape(x, (36, 8)),
    "transpose": lambda net, x: net.transpose(x, (0, 3, 1, 2)),
    "slice": lambda net, x: net.slice(x, [slice(None), slice(1, 5), slice(None), slice(0, 8, 2)]),
    "split": lambda net, x: net.split(x, [3, 5])[1],
    "pad": lambda net, x: net.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]),
    "pack": lambda net, x: net.unpack(net.pack([x, x], 1), 1)[0],
    "nearest": lambda net, x: net.resize("RESIZE_NEAREST_NEIGHBOR", x, (12, 12)),
    "blocks": lambda net, x: net.model.op("DEPTH_TO_SPACE", [x], net.same_as(x, (1, 12, 12, 2)), BlockSize=2),
    "beside a layer": lambda net, x: net.slice(net.concat([x, net.conv(x, 8)]), [slice(None)] * 3 + [slice(0, 8)]),
    "constants": lambda net, x: net.slice(
        net.concat([net.model.constant(np.full(x.shape, 28658, np.float32)), net.conv(x, 8)]),
        [slice(None)] * 3 + [slice(0, 8)],
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_value_that_is_only_moved_reaches_the_cpu_unchanged(name):
    """Such as a token's id, beside work that the NPU does take."""
    net = Net(0, "float32")
    x = net.input((1, 6, 6, 8))
    pair = Pair(net.build(MOVES[name](net, x), scaled_conv(net, x, 0.1)), fp16=1)
    ids = 28658 + floats(scale=128)
    np.testing.assert_equal(invoke(pair.ours, [ids])[0], invoke(pair.cpu, [ids])[0])
    assert "CONV_2D" not in pair.on_cpu() and state_of(pair.delegate).overflows == 0
