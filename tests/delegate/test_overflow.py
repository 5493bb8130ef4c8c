"""With fp16:1, a value that half precision cannot hold gives the CPU's result for its partition, and one notice."""

import numpy as np
import pytest

from pydelegate.delegate import state_of
from synthetic.nets import RELU6, Net
from tests.support.pair import BUILT_IN, Pair, resolvers
from tests.support.running import (
    TARGETS,
    assert_close,
    interpreter_for,
    invoke,
    placed_on_npu,
    random_values,
    resize_and_invoke,
    simulator,
)
from tests.support.transformers import masked_attention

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


def masked(then=lambda net, x: x):
    net = Net(0, "float32")
    return Pair(net.build(then(net, net.binary("ADD", net.input((1, 6, 6, 8)), net.input((1, 6, 6, 8))))), fp16=1)


@pytest.mark.parametrize("closed", [-np.inf, -65504])
def test_a_mask_that_half_precision_holds_stays_on_the_npu(closed, capsys):
    pair, mask = masked(), np.where(floats() > 0, 0, closed).astype(np.float32)
    assert_close(invoke(pair.ours, [floats(), mask]), [floats() + mask], steps=0.001 if np.isinf(closed) else 1)
    assert state_of(pair.delegate).device_seconds > 0
    assert (state_of(pair.delegate).overflows, capsys.readouterr().err) == (0, "")


def test_a_mask_excuses_neither_the_other_infinity_nor_nan():
    pair, mask = masked(), np.where(floats() > 0, 60000, -np.inf).astype(np.float32)
    assert_is_the_cpus(pair, np.full_like(mask, 60000), mask)
    mixing = masked(lambda net, x: net.conv(x, 8))
    assert_is_the_cpus(mixing, floats(), np.minimum(mask, 0))
    assert state_of(pair.delegate).overflows == state_of(mixing.delegate).overflows == 1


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


@pytest.mark.parametrize("closed", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_an_attention_mask_that_the_cpu_hands_over_stays_on_the_npu_and_unchanged(closed):
    net, mask = Net(0, "float32"), np.triu(np.full((1, 12, 12), closed, np.float32), 1)
    pair = Pair(net.build(masked_attention(net), net.model.inputs[-1]), fp16=1)
    inputs = [*(np.float32(net.rng.normal(size=(2, 12, 16))) for _ in range(3)), mask]
    (ours, mask_after), (expected, _) = invoke(pair.ours, inputs), invoke(pair.cpu, inputs)
    assert_close([ours], [expected], steps=0.01)
    assert state_of(pair.delegate).overflows == 0 and pair.on_cpu() == [] and np.array_equal(mask_after, mask)


@pytest.mark.parametrize("row", [[-2e9, -3e9], [-1e9, -6e4], [-7e4, -8e4]])
def test_very_low_scores_that_differ_are_not_taken_for_a_mask(row):
    net = Net(0, "float32")
    pair = Pair(net.build(net.softmax(net.input((2, 2)))), fp16=1)
    assert_is_the_cpus(pair, np.float32([row, row[::-1]]))
    assert state_of(pair.delegate).overflows == 1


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
