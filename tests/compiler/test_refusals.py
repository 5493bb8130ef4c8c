"""A node that the NPU cannot take stays on the CPU with a reason, and the model still runs."""

import numpy as np
import pytest

from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.ops import common
from pydelegate.compiler.ops.padding import Pad
from pydelegate.compiler.page import operations_page
from synthetic.nets import Net
from tests.support.running import delegated, interpreter_for, invoke, largest_difference, noise

IMAGE = (1, 8, 8, 16)
FUSED_TANH = 4


def huge_weights(net):
    output = net.dense(net.input((1, 8)), 4)
    net.model.operations[0][1][1].data[0, 0] = 1e6
    return output


def far_scales(net):
    return net.model.op("ADD", [net.input(IMAGE, scale=1.0), net.input(IMAGE)], net.tensor(IMAGE, 0.001))


def steep(net):
    return net.model.op("QUANTIZE", [net.input(IMAGE, scale=1.0)], net.tensor(IMAGE, 1e-5))


def reversed_slice(net):
    return net.slice(net.input(IMAGE), [slice(None)] * 3 + [slice(None, None, -1)])


# The element type, the model, and what the reason must say.
CASES = {
    "stride 50": ("int8", lambda net: net.conv(net.input((1, 1, 400, 4)), 4, (1, 3), (1, 50)), "stride is (1, 50)"),
    "dilation": ("uint8", lambda net: net.conv(net.input(IMAGE), dilation=(33, 1)), "dilation is (33, 1)"),
    "kernel": ("int8", lambda net: net.conv(net.input(IMAGE), 2, (1, 32)), "the kernel is 1 by 32"),
    "window": ("int8", lambda net: net.conv(net.input((1, 9, 9, 2048)), 2, (9, 9)), "spans 165888 values"),
    "depth": ("int8", lambda net: net.dense(net.input((1, 65521)), 16), "it reads 65521 values"),
    "fused tanh": ("uint8", lambda net: net.conv(net.input(IMAGE), 4, activation=FUSED_TANH), "activation is TANH"),
    "upsampling": ("int8", lambda net: net.transposed(net.input(IMAGE), 2, (9, 9), (9, 9)), "stride is (9, 9)"),
    "seven dimensions": ("int8", lambda net: net.unary("RELU", net.input((1, 1, 1, *IMAGE))), "[1, 1, 1, 1, 8, 8, 16]"),
    "long softmax": ("float32", lambda net: net.softmax(net.input((1, 40000))), "the shape [1, 40000]"),
    "long product": ("int8", lambda net: net.matmul(net.input((2, 9000)), net.input((9000, 2))), "sums 9000 values"),
    "moved float": ("float32", lambda net: net.reshape(net.input(IMAGE), (64, 16)), "with no arithmetic done"),
    "slopes by pixel": ("int8", lambda net: net.prelu(net.input(IMAGE), IMAGE[1:]), "shape [8, 8, 16]"),
    "padded batch": ("int8", lambda net: net.pad(net.input(IMAGE), [(1, 0)] + [(0, 0)] * 3), "the padding is"),
    "reversed slice": ("int8", reversed_slice, "the strides are [1, 1, 1, -1]"),
    "nearest": ("int8", lambda net: net.resize("RESIZE_NEAREST_NEIGHBOR", net.input(IMAGE), (8, 601)), "601 pieces"),
    "scales": ("int8", far_scales, "1000 times the output's"),
    "fine mean": ("int8", lambda net: net.mean(net.input(IMAGE), finer=1000), "1000 times the output's"),
    "field": ("int8", steep, "needs more than 16 bits"),
    "past half precision": ("float32", huge_weights, "holds 1e+06"),
}


def run_beside_the_cpu(model, **options):
    interpreter, plan = delegated(model, **options)
    inputs = noise(interpreter)
    return plan, largest_difference(invoke(interpreter, inputs), invoke(interpreter_for(model), inputs))


@pytest.mark.parametrize("name", CASES)
def test_a_declined_node_names_the_offending_value(name):
    dtype, build, reason = CASES[name]
    net = Net(0, dtype)
    plan, difference = run_beside_the_cpu(net.build(build(net)), policy="all", fp16=1)
    assert reason in plan.refusals[0].value
    assert plan.refusals[0].rule in operations_page()
    assert (plan.partitions, difference) == ((), 0)


def test_a_float_node_names_the_option():
    net = Net(0, "float32")
    plan, _ = run_beside_the_cpu(net.build(net.conv(net.input(IMAGE), 4)), policy="all")
    assert "fp16:1" in str(plan.refusals[0])


def chain(net):
    first = net.pool("MAX_POOL_2D", net.input(IMAGE), (2, 2))
    return net.pool("MAX_POOL_2D", net.pad(first, [(0, 0), (1, 1), (1, 1), (0, 0)]), (2, 2))


def test_a_fault_in_the_compiler_leaves_one_node_on_the_cpu(monkeypatch):
    monkeypatch.setattr(Pad, "lower", lambda *_: 1 / 0)
    net = Net(0)
    plan, difference = run_beside_the_cpu(net.build(chain(net)), policy="all")
    assert {index: refusal.value for index, refusal in plan.refusals.items()} == {
        1: "ZeroDivisionError: division by zero"
    }
    assert (len(plan.partitions), difference) == (2, 0)


@pytest.mark.parametrize(
    ("limit", "value", "reason"),
    [
        ("pydelegate.compiler.emit.link.MAX_PROGRAM_BYTES", 0, "it needs 0 MiB"),
        ("pydelegate.compiler.refusals.MAX_PROGRAM_TASKS", 0, "it needs over 0 tasks"),
    ],
)
def test_a_program_past_a_limit_stays_on_the_cpu(monkeypatch, limit, value, reason):
    monkeypatch.setattr(limit, value)
    net = Net(0)
    plan, difference = run_beside_the_cpu(net.build(chain(net)), policy="all")
    assert [refusal.value for refusal in plan.refusals.values()] == [reason] * 3
    assert difference == 0


def test_many_nodes_that_together_pass_the_task_limit_are_refused_at_that_limit(monkeypatch):
    net, made, add = Net(0, "int8"), [], LayerList.add
    x = net.input((1000, 5, 5, 16))
    for _ in range(80):
        x = net.pool("MAX_POOL_2D", x, (3, 3), same=True)
    monkeypatch.setattr(LayerList, "add", lambda *arguments: made.append(add(*arguments)))
    _, plan = delegated(net.build(x), policy="all", target="rknpu")
    assert [refusal.value for refusal in plan.refusals.values()] == ["it needs over 65536 tasks"] * 80
    assert len(made) <= 65536


def test_a_tensor_past_the_limit_is_declined_before_anything_is_allocated():
    net = Net(0, "int8")
    _, plan = delegated(net.build(net.unary("RELU", net.input((1, 6000, 6000, 1)))), policy="all")
    assert plan.refusals[0].value == "tensor 0 takes 549 MiB"
    assert f"{common.MAX_TENSOR_BYTES >> 20} MiB" in plan.refusals[0].rule


def test_the_fast_policy_keeps_a_network_and_drops_an_island():
    net = Net(0, "int8")
    x = net.conv(net.input((1, 32, 32, 128)), 64)
    on_cpu = net.model.op("REVERSE_V2", [x, net.model.integers([1])], net.same_as(x, x.shape))
    model = net.build(net.unary("TANH", net.unary("LOGISTIC", on_cpu)))
    assert list(delegated(model, policy="all")[1].refusals) == [1]
    refusals = delegated(model)[1].refusals
    assert list(refusals) == [1, 2, 3]
    assert "policy:all" in refusals[2].advice


def test_weights_behind_a_dequantize_are_folded_unless_the_cpu_reads_them_too():
    net = Net(0, "float32")
    halves = [net.model.constant(net.rng.normal(size=(16,)).astype(np.float16)) for _ in range(2)]
    private, shared = (net.model.op("DEQUANTIZE", [half], net.tensor((16,))) for half in halves)
    x = net.binary("ADD", net.binary("ADD", net.input(IMAGE), private), shared)
    plan, difference = run_beside_the_cpu(net.build(x, net.unary("SIN", shared)), policy="all", fp16=1)
    assert sorted(plan.refusals) == [1, 4]
    assert 0 < difference < 0.02
