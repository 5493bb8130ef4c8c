"""With fp16:1, masked attention stays on the NPU and gives the CPU's weights, for wholly masked rows too."""

import numpy as np
import pytest

from pydelegate.delegate import state_of
from pydelegate.tools.compare import compare
from synthetic.nets import Net
from tests.support.pair import Pair
from tests.support.running import assert_close, invoke
from tests.support.tools import OPTIONS, saved

TOKENS = 12
LOWEST = np.finfo(np.float32).min
CLOSED_VALUES = [-100, -1e4, -65504, -1e6, -1e9, LOWEST]


def causal(closed):
    return np.triu(np.full((1, TOKENS, TOKENS), closed, np.float32), 1)


def padding(closed):
    """On the left, so that the first rows of a causal mask are closed wholly."""
    return np.float32([[[closed] * 3 + [0] * (TOKENS - 3)]])


def scores_of(net):
    return net.matmul(net.input((2, TOKENS, 4)), net.input((2, TOKENS, 4)), adj_y=True)


def check(net, weights, *masks, on_cpu=(), also=()):
    pair = Pair(net.build(weights, *also), fp16=1)
    inputs = [np.float32(net.rng.normal(size=x.shape)) for x in net.model.inputs[:2]] + list(masks)
    ours, expected = invoke(pair.ours, inputs), invoke(pair.cpu, inputs)
    assert_close(ours, expected, steps=0.02)
    assert (pair.on_cpu(), state_of(pair.delegate).overflows) == (list(on_cpu), 0)


@pytest.mark.parametrize("closed", [-100, -1e4, -1e9])
@pytest.mark.parametrize("first", ["constant", "input"])
def test_a_causal_and_a_padding_mask_are_added_in_turn(first, closed):
    net = Net(0, "float32")
    scores = scores_of(net)
    mask = net.model.constant(causal(closed)) if first == "constant" else net.input((1, TOKENS, TOKENS))
    masked = net.binary("ADD", net.input((1, 1, TOKENS)), net.binary("ADD", scores, mask))
    check(net, net.softmax(masked), *[causal(closed)] * (first == "input"), padding(closed))


@pytest.mark.parametrize("closed", CLOSED_VALUES)
@pytest.mark.parametrize("given", ["constant", "input"])
def test_a_wholly_masked_row_keeps_its_scores_as_far_as_the_cpus_does(given, closed):
    net, mask = Net(0, "float32"), np.minimum(causal(closed), padding(closed))
    scores = scores_of(net)
    added = net.model.constant(mask) if given == "constant" else net.input(mask.shape)
    check(net, net.softmax(net.binary("ADD", scores, added)), *[mask] * (given == "input"))


def test_minus_infinity_closes_a_position_and_the_mask_itself_is_unchanged():
    net = Net(0, "float32")
    masked = net.binary("ADD", scores_of(net), mask := net.input((1, TOKENS, TOKENS)))
    check(net, net.softmax(masked, 0.25), causal(-np.inf), also=[mask])


def test_a_mask_is_made_on_the_cpu():
    net = Net(0, "float32")
    scores = scores_of(net)
    mask = net.binary("MUL", net.binary("SUB", net.scalar(1), net.input((1, TOKENS, TOKENS))), net.scalar(-1e4))
    is_open = np.float32(np.minimum(causal(-1), padding(-1)) + 1)
    check(
        net,
        net.softmax(net.binary("MUL", net.binary("ADD", scores, mask), net.scalar(0.5))),
        is_open,
        on_cpu=["SUB", "MUL"],
    )


def test_a_mask_that_does_not_meet_the_softmax_row_for_row_is_added_on_the_cpu():
    net, mask = Net(0, "float32"), np.minimum(causal(-1e4), padding(-1e4))
    masked = net.transpose(net.binary("ADD", scores_of(net), net.input(mask.shape)), (0, 2, 1))
    check(net, net.softmax(masked), mask, on_cpu=["ADD", "TRANSPOSE"])


def test_masked_scores_that_are_an_output_are_the_cpus():
    net, mask = Net(0, "float32"), np.minimum(causal(-1e4), padding(-1e4))
    masked = net.binary("ADD", scores_of(net), net.input(mask.shape))
    check(net, net.softmax(masked), mask, on_cpu=["ADD"], also=[masked])


@pytest.mark.parametrize("row", [[-2e9, -3e9], [-1e9, -6e4], [-7e4, -8e4], [-7e4, -70001]])
def test_very_low_scores_from_the_cpu_keep_their_differences(row):
    net = Net(0, "float32")
    pair = Pair(net.build(net.softmax(net.input((2, 2)))), fp16=1)
    assert pair.check(np.float32([row, row[::-1]]), steps=0.002) and state_of(pair.delegate).overflows == 0


@pytest.mark.parametrize("closed", [-1e4, -1e9])
def test_compare_passes_two_masks(closed, tmp_path):
    net = Net(0, "float32")
    masked = net.binary(
        "ADD", net.binary("ADD", scores_of(net), net.model.constant(causal(closed))), net.input((1, 1, TOKENS))
    )
    samples = [np.float32(net.rng.normal(size=x.shape)) for x in net.model.inputs[:2]] + [padding(closed)]
    np.savez(tmp_path / "inputs.npz", *samples)
    report = compare(saved(tmp_path, net, net.softmax(masked)), [tmp_path / "inputs.npz"], OPTIONS | {"fp16": "1"})
    assert [layer for layer in report.layers if layer.beyond_bound] == []


def node(net, name, first, second):
    return net.model.op(name, [first, second], net.tensor(np.broadcast_shapes(first.shape, second.shape)))


def less_its_maximum(net, x):
    return net.binary("SUB", x, net.reduce("REDUCE_MAX", x, (2,)))


def spelled_out_softmax(net, x):
    powers = net.unary("EXP", less_its_maximum(net, x))
    return node(net, "DIV", powers, net.reduce("SUM", powers, (2,)))


AFTER_A_MASK = {
    "a division": (lambda net, x: net.softmax(node(net, "DIV", x, net.scalar(2))), []),
    "a clamp": (lambda net, x: net.softmax(node(net, "MAXIMUM", x, net.scalar(-3e38))), ["ADD", "MAXIMUM"]),
    "a shift": (lambda net, x: net.softmax(less_its_maximum(net, x)), ["ADD", "REDUCE_MAX", "SUB"]),
    "a spelled-out softmax": (spelled_out_softmax, ["ADD", "REDUCE_MAX", "SUB", "EXP", "SUM", "DIV"]),
    "a log-softmax": (lambda net, x: net.unary("LOG_SOFTMAX", x), ["ADD", "LOG_SOFTMAX"]),
}


@pytest.mark.parametrize("closed", [-1e4, -1e9])
@pytest.mark.parametrize("name", AFTER_A_MASK)
def test_a_wholly_masked_row_is_right_whatever_follows_the_mask(name, closed):
    net, mask = Net(0, "float32"), np.minimum(causal(closed), padding(closed))
    rest, on_cpu = AFTER_A_MASK[name]
    check(net, rest(net, net.binary("ADD", scores_of(net), net.input(mask.shape))), mask, on_cpu=on_cpu)


@pytest.mark.parametrize("closed", [-1e4, -1e9])
def test_a_mask_may_be_subtracted(closed):
    net = Net(0, "float32")
    masked = net.binary("SUB", scores_of(net), net.model.constant(-causal(closed)))
    check(net, net.softmax(net.binary("ADD", masked, net.input((1, 1, TOKENS)))), padding(closed))


def test_a_mask_may_come_from_a_product():
    net = Net(0, "float32")
    scores, is_open = scores_of(net), net.input((1, TOKENS, 1))
    is_closed = net.binary("SUB", net.scalar(1), net.matmul(is_open, is_open, adj_y=True))
    masked = net.binary("ADD", scores, net.binary("MUL", is_closed, net.scalar(-1e4)))
    check(net, net.softmax(masked), padding(-1).reshape(is_open.shape) + 1, on_cpu=["MUL", "ADD"])


def test_low_logits_that_are_also_an_output_are_not_shifted():
    net = Net(0, "float32")
    logits = net.binary("MUL", net.input((2, 4)), net.scalar(0.5))
    pair = Pair(net.build(logits, net.softmax(logits)), fp16=1)
    assert pair.check(np.arange(-108, -100, dtype=np.float32).reshape(2, 4), steps=0.002)
