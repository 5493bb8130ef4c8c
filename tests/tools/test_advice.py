"""Following a report's advice does what it says, and its share of the MACs counts them all."""

import re

import numpy as np
import pytest

from pydelegate.tools import advice
from pydelegate.tools.partition import partition
from synthetic.nets import Net
from tests.support.operators import MODELS
from tests.support.tools import OPTIONS, saved
from tests.support.transformers import masked_attention, with_int8_weights

DEFAULTS = {"device": "sim"}


def large(net):
    return net.conv(net.conv(net.input((1, 56, 56, 128)), 128), 128)


def hybrid(net):
    result = large(net)
    with_int8_weights(net)
    return result


def only_moved(net):
    return net.reshape(net.input((4, 8)), (8, 4))


def half_weights_for_the_cpu(net):
    stored = net.model.constant(np.ones((4, 8), np.float16))
    operands = [net.input((4, 8)), net.model.op("DEQUANTIZE", [stored], net.tensor((4, 8)))]
    return net.model.op("ATAN2", operands, net.tensor((4, 8)))


def too_wide(net):
    return net.dense(net.input((1, 70001)), 2)


CASES = [  # and the options that the first node's advice names
    (large, {"fp16": "1"}),
    (hybrid, {"fp16": "1"}),
    (lambda net: net.conv(net.input((1, 4, 4, 8)), 8), {"fp16": "1", "policy": "all"}),
    (only_moved, {}),
    (half_weights_for_the_cpu, {}),
    (too_wide, {}),
]


@pytest.mark.parametrize(("build", "options"), CASES)
def test_an_option_is_named_if_and_only_if_it_moves_the_node(build, options, tmp_path):
    net = Net(0, "float32")
    model, target = saved(tmp_path, net, build(net)), DEFAULTS | {"target": "rknpu"}
    node = partition(model, target).nodes[0]
    assert dict(re.findall(r"(fp16|policy):(\w+)", node.advice)) == options
    assert partition(model, target | (options or {"fp16": "1", "policy": "all"})).nodes[0].delegated == bool(options)


@pytest.mark.parametrize(("dtype", "scale"), [("int32", None), ("int64", None), ("bool", None), ("int16", 0.1)])
def test_only_real_numbers_are_to_be_quantised_and_never_without_a_warning(dtype, scale, tmp_path):
    net = Net(0)
    (node,) = partition(
        saved(tmp_path, net, net.reshape(net.model.input((1, 8), dtype, scale, 5), (8,))), OPTIONS
    ).nodes
    assert "can ruin a transformer" in node.advice if scale else node.advice == advice.NOT_QUANTISED


def test_attention_counts_in_the_share_of_macs(tmp_path):
    net = Net(0, "float32")
    report = partition(saved(tmp_path, net, masked_attention(net, tokens=12, depth=16)), OPTIONS)
    assert (report.macs_delegated, report.macs_total) == (0, 2 * 2 * 12 * 12 * 16)


@pytest.mark.parametrize(
    ("name", "steps", "matrices"),
    [
        ("RNN", 1, 2),
        ("LSTM", 1, 8),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", 3, 8),
        ("BIDIRECTIONAL_SEQUENCE_RNN", 3, 4),
        ("BIDIRECTIONAL_SEQUENCE_LSTM", 3, 16),
    ],
)
def test_a_recurrent_layer_counts_each_matrix_at_each_step(name, steps, matrices, tmp_path):
    """For two sequences, with matrices of 4 by 4."""
    (tmp_path / "model.tflite").write_bytes(MODELS[name]())
    assert partition(tmp_path / "model.tflite", OPTIONS).macs_total == 2 * steps * matrices * 4 * 4
