"""What the host does while it copies. MAXIMUM of a tensor and itself stands for the NPU's work, since it is exact."""

import numpy as np
import pytest

from synthetic.nets import Net
from tests.support.generators import check_each_seed
from tests.support.running import assert_matches_reference, computing_tasks, delegated


def work(net, x):
    return net.model.op("MAXIMUM", [x, x], net.same_as(x, x.shape))


def any_move(net, x, another):
    """`another` makes a second tensor for a concatenation."""
    rank, kind = len(x.shape), net.pick("reshape", "transpose", "slice", "concatenate")
    axis = net.between(0, rank - 1)
    if kind == "reshape":
        return net.reshape(x, net.factors_of(int(np.prod(x.shape)), 4))
    if kind == "transpose":
        return net.transpose(x, net.rng.permutation(rank).tolist())
    if kind == "slice":
        first = net.between(0, x.shape[axis] - 1)
        cut = slice(first, net.between(first + 1, x.shape[axis]), net.pick(None, None, 2, 3))
        return net.slice(x, [cut if a == axis else slice(None) for a in range(rank)])
    other = another(x, (*x.shape[:axis], net.pick(1, 3, 16, 21), *x.shape[axis + 1 :]))
    return net.concat([x, other][:: net.pick(1, -1)], axis)


def any_input(net, **arguments):
    return net.input((net.between(1, 2), net.between(1, 6), net.between(2, 9), net.pick(1, 3, 8, 24, 45)), **arguments)


def moves_on_both_sides(net):
    x = any_input(net)
    for _ in range(net.between(0, 3)):
        x = any_move(net, x, net.input_like)
    results = [work(net, x)]
    for _ in range(net.between(1, 4)):
        results.append(any_move(net, results[-1], lambda x, shape: work(net, net.input_like(x, shape))))
    return list({id(x): x for x in (net.pick(*results), results[-1])}.values())


def test_any_chain_of_moves_at_either_edge_is_exact():
    check_each_seed(moves_on_both_sides, 0, seeds=range(80))


def test_in_half_precision_too():
    check_each_seed(moves_on_both_sides, 0, "float32", range(40), relative=True, fp16=1)


def floats_outside(net):
    x = any_input(net, dtype="float32")
    x = net.model.op("QUANTIZE", [x], net.tensor(x.shape))
    x = work(net, any_move(net, x, net.input_like))
    x = any_move(net, x, lambda x, shape: work(net, net.input_like(x, shape)))
    return net.model.op("DEQUANTIZE", [x], net.tensor(x.shape, dtype="float32"))


@pytest.mark.parametrize("fp16", [0, 1])
def test_floats_are_converted_as_tflite_converts_them(fp16):
    check_each_seed(floats_outside, 0, seeds=range(30), fp16=fp16)


@pytest.mark.parametrize("name", ["QUANTIZE", "LOGISTIC", "RELU6"])
@pytest.mark.parametrize("last", [False, True])
def test_a_function_of_bytes_is_a_table_on_the_host(name, last):
    def build(net):
        x = any_input(net)
        return net.unary(name, work(net, x)) if last else work(net, net.unary(name, x))

    for plan in check_each_seed(build, 1, seeds=range(6)):
        assert {task.nodes for task in computing_tasks(plan)} == {(0,) if last else (1,)}


def test_tables_follow_one_another_in_their_order():
    net = Net(0, "int8")
    x = work(net, net.input((1, 4, 8, 32), scale=0.1, zero=0))
    assert_matches_reference(net.build(net.unary("LOGISTIC", net.model.op("RELU", [x], net.same_as(x, x.shape)))), 1)


@pytest.mark.parametrize(("target", "side"), [("rknpu", 30), ("rocket", 128)])
def test_a_detector_as_pytorch_exports_it_has_tasks_only_for_its_layers(target, side):
    net = Net(0, "int8")
    x = net.model.op("QUANTIZE", [net.input((1, 3, side, side), dtype="float32")], net.tensor((1, 3, side, side)))
    x = net.transpose(x, (0, 2, 3, 1))
    heads = [net.conv(x, 42, stride=(2, 2), scale=0.1, zero=0, spread=4) for _ in range(2)]
    x = net.concat([net.reshape(net.transpose(head, (0, 3, 1, 2)), (1, 42, side**2 // 4)) for head in heads], 2)
    model = net.build(net.model.op("DEQUANTIZE", [x], net.tensor(x.shape, dtype="float32")))
    plan = assert_matches_reference(model, 0.1001, target=target)
    assert {node for task in computing_tasks(plan) for node in task.nodes} == {2, 3}
    (image,) = plan.partitions[0].program.inputs[0].features
    assert image.blocks


def test_a_conversion_with_no_work_beside_it_stays_on_the_cpu():
    net = Net(0, "int8")
    x = net.model.op("DEQUANTIZE", [work(net, net.input((1, 40)))], net.tensor((1, 40), dtype="float32"))
    x = net.model.op("QUANTIZE", [x], net.tensor(x.shape))
    x = net.model.op("LOG_SOFTMAX", [x], net.tensor(x.shape, 1 / 16, 127))
    x = net.model.op("DEQUANTIZE", [x], net.tensor(x.shape, dtype="float32"))
    assert sorted(delegated(net.build(x), policy="all")[1].refusals) == [1, 2, 3, 4]


def test_a_chain_that_doubles_its_parts_at_each_node_ends_on_the_npu():
    net = Net(0, "int8")
    x = work(net, net.input((1, 16)))
    for _ in range(12):
        x = net.concat([x, x], 0)
    plan = assert_matches_reference(net.build(x), 0)
    assert len(plan.partitions[0].program.outputs[0].pieces) <= 256
