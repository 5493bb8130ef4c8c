"""Following a report's advice does what it says, and its share of the MACs counts them all."""

import re

import numpy as np
import pytest

from pydelegate.compiler.plan.advice import APART, AT_THE_END, AT_THE_START
from pydelegate.tools import advice
from pydelegate.tools.partition import partition
from synthetic.nets import Net
from tests.support.operators import MODELS
from tests.support.running import delegated
from tests.support.tools import OPTIONS, on_cpu_only, saved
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


def test_nodes_that_half_precision_would_not_move_have_a_reason_of_their_own(tmp_path):
    net = Net(0, "float32")
    model = saved(tmp_path, net, large(net), net.softmax(net.input((1, 10))))
    moved, left = partition(model, DEFAULTS | {"target": "rknpu"}).reasons
    assert (moved.ops, moved.advice) == ({"CONV_2D": 2}, ("Pass the option fp16:1 to run it in half precision.",))
    assert (left.ops, left.rule) == ({"SOFTMAX": 1}, advice.HALF_PRECISION_PAYS.text)


@pytest.mark.parametrize("policy", ["all", "fast"])  # the second claims none of these small layers
def test_an_unsupported_node_is_worth_replacing_only_in_the_middle(policy, tmp_path):
    net = Net(0, "int8")
    middle = on_cpu_only(net, net.conv(on_cpu_only(net, net.input((1, 8, 8, 16))), 16))
    results = on_cpu_only(net, net.conv(middle, 16)), on_cpu_only(net, net.input((1, 4)))
    report = partition(saved(tmp_path, net, *results), DEFAULTS | {"policy": policy})
    first, between, last, apart = (node.advice for node in report.nodes if node.op == "REVERSE_V2")
    assert (first, last, apart) == (AT_THE_START, AT_THE_END, APART)
    assert between.startswith("It splits the NPU's work. Replace it")
    assert sum("REVERSE_V2" in reason.ops for reason in report.reasons) == 4


def test_an_unsupported_layer_is_worth_replacing_anywhere(tmp_path):
    (tmp_path / "model.tflite").write_bytes(MODELS["CONV_3D"]())
    assert "multiplications. Replace it" in partition(tmp_path / "model.tflite", OPTIONS).nodes[0].advice


def test_the_delegates_own_notice_knows_the_place_too(capsys):
    net = Net(0, "int8")
    delegated(net.build(on_cpu_only(net, net.input((1, 4)))))
    assert APART in capsys.readouterr().err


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
