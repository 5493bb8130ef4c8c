"""The host decodes a YOLO's head, however it is written, where that is quicker than the NPU."""

from dataclasses import replace

import numpy as np
import pytest

from pydelegate.compiler import plan_graph
from pydelegate.compiler.cost import program_estimate
from pydelegate.compiler.plan.processor import host_ms
from pydelegate.compiler.rewrites.host_nodes import HOST_HEAD
from pydelegate.delegate import state_of
from pydelegate.driver.packing.head import Unpacker
from pydelegate.errors import InputError
from pydelegate.head import HostTask, SoftmaxSum
from pydelegate.program import Region
from pydelegate.tools.compare import compare
from pydelegate.tools.layers.checks import PartitionCheck
from pydelegate.tools.partition import report_plans
from pydelegate.tools.wording import why_no_time
from synthetic import heads
from synthetic.nets import RELU, Net
from tests.support.pair import Pair
from tests.support.running import OpResolverType, computing_tasks, delegated, interpreter_for, invoke, noise

needs_8_bit_xnnpack = pytest.mark.litert  # tflite-runtime leaves 8-bit nodes to its built-in kernels
TYPES = (pytest.param("int8", marks=needs_8_bit_xnnpack), "float32")


def exact_noise(interpreter, seed=0):
    """Half precision holds these floats as they are."""
    return [np.float32(np.float16(3 * x)) if x.dtype == np.float32 else x for x in noise(interpreter, seed)]


def run(net, *outputs, **options):
    """Return the plan. 8-bit results must be about as near to XNNPACK's as those of TFLite's reference kernels."""
    model = net.build(*outputs)
    xnnpack, reference = interpreter_for(model, kernels=OpResolverType.AUTO), interpreter_for(model)
    ours, plan = delegated(model, policy="all", fp16=1, **options)
    inputs = exact_noise(reference)
    for found, expected, other in zip(*(invoke(each, inputs) for each in (ours, xnnpack, reference)), strict=True):
        if expected.dtype == np.float32:
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=4e-3)
        else:
            errors, usual = (np.abs(each.astype(int) - expected) for each in (found, other))
            assert errors.max() <= usual.max() + 1 and errors.mean() <= usual.mean() + 0.002 and expected.std() > 5
    assert not plan.refusals
    return plan


def on_npu(plan):
    return {plan.graph.operations[task.nodes[0]].op for task in computing_tasks(plan)}


def total_ms(plan):
    target = plan.settings.target
    return sum(program_estimate(part.program, target).ms + host_ms(part.program, target) for part in plan.partitions)


def planned_for(plan, **target):
    return plan_graph(plan.graph, replace(plan.settings, target=replace(plan.settings.target, **target)))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"joined_first": False, "summed_by": "dense", "classes": 1},
        {"summed_by": "transposed conv", "classes": 3, "bins": 8},
        {"summed_by": "product", "classes": 3, "bins": 17},
        {"bins": 32, "sides": (9,), "classes": 3},
    ],
    ids=str,
)
def test_a_head_with_distributions_is_all_the_hosts(dtype, form):
    net = Net(0, dtype)
    assert on_npu(run(net, heads.anchor_free(net, **form), target="rknpu")) == {"MAX_POOL_2D"}


@needs_8_bit_xnnpack
def test_an_8_bit_head_is_the_hosts_on_the_rk3576_too():
    net = Net(0, "int8")
    assert on_npu(run(net, heads.anchor_free(net), target="rknpu", chip="rk3576")) == {"MAX_POOL_2D"}


@needs_8_bit_xnnpack
@pytest.mark.parametrize("summed_by", ["conv", "dense", "product"])
def test_8_bit_distances_round_their_probabilities_as_tflite_does(summed_by):
    net = Net(0, "int8")
    assert on_npu(run(net, heads.distances(net, heads.level(net, 40, 16), summed_by))) == {"MAX_POOL_2D"}


@needs_8_bit_xnnpack
@pytest.mark.parametrize(("dtype", "target"), [("int8", "rocket"), ("uint8", "rocket"), ("float32", "rknpu")])
def test_a_head_with_anchors_is_all_the_hosts(dtype, target):
    net = Net(0, dtype)
    assert on_npu(run(net, heads.anchor_based(net, classes=5), target=target)) == {"MAX_POOL_2D"}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("classes", [3, 16, 70])
def test_the_best_scores_after_a_head_do_not_hold_it_back(dtype, classes):
    net = Net(0, dtype)
    assert on_npu(run(net, *heads.with_best_scores(net, heads.anchor_free(net, classes=classes)))) == {"MAX_POOL_2D"}


@pytest.mark.parametrize("dtype", TYPES)
def test_values_inside_a_head_may_be_outputs_too(dtype):
    net = Net(0, dtype)
    raw = heads.level(net, 12, 16)
    distances = heads.distances(net, raw, "conv")
    squares = heads.arithmetic(net, "MUL", distances, distances, 0, 225)
    moved = net.binary("SUB", net.transpose(squares, (0, 2, 1, 3)), heads.constant(net, [30]), RELU, zero=-20)
    assert on_npu(run(net, raw, distances, squares, moved)) == {"MAX_POOL_2D"}


def test_an_8_bit_network_may_have_a_float_head():
    net, floats = Net(0, "int8"), Net(0, "float32")
    floats.model = net.model
    raw = [heads.level(net, 12, 4, scale=scale, zero=0) for scale in (1, 0.25)]
    summed = heads.arithmetic(net, "ADD", raw[0], raw[0], -128, 127)
    reals = [net.model.op("DEQUANTIZE", [x], floats.tensor(x.shape)) for x in (summed, raw[1])]
    assert on_npu(run(net, floats.concat([floats.binary("MUL", *reals), reals[1]]))) == {"MAX_POOL_2D"}


def test_what_the_host_cannot_read_in_place_the_npu_lines_up():
    """The bins are neighbouring pixels here, and not channels."""
    net = Net(0, "int8")
    bins = net.transpose(net.reshape(heads.level(net, 16, 48), (1, 16, 16, 48)), (0, 1, 3, 2))
    plan = run(net, heads.distances(net, bins, "conv"))
    assert on_npu(plan) == {"MAX_POOL_2D", "TRANSPOSE"}


def test_sums_across_a_softmaxs_rows_are_not_taken_for_its_own():
    net = Net(0, "float32")
    across = net.transpose(net.softmax(heads.level(net, 16, 16)), (0, 1, 3, 2))
    model = net.build(net.conv(across, 1, (1, 1)))
    (pair := Pair(model, fp16=1)).check(*exact_noise(pair.cpu), steps=0.01)
    assert "SOFTMAX" in on_npu(state_of(pair.delegate).plans[0])


def test_a_head_that_the_npu_reads_stays_there():
    net = Net(0, "float32")
    rows = heads.anchor_free(net, (4, 2), classes=3)
    (pair := Pair(net.build(net.dense(rows, 8)), fp16=1)).check(*exact_noise(pair.cpu), steps=0.05)
    assert state_of(pair.delegate).plans[0].partitions[0].program.head is None


@pytest.mark.parametrize("dtype", TYPES)
def test_the_choice_follows_the_estimates(dtype):
    net = Net(0, dtype)
    plan = delegated(net.build(heads.anchor_free(net)), policy="all", fp16=1, target="rknpu")[1]
    slow = replace(plan.settings.target.timing, cpu_speed=0.05)
    off = frozenset([HOST_HEAD.name])
    assert total_ms(plan) < total_ms(planned_for(plan, turned_off=off))
    assert planned_for(plan, timing=slow).partitions[0].program.head is None


@pytest.mark.parametrize("branch", [0, 3], ids=["boxes", "scores"])
def test_an_overflow_in_a_raw_value_reaches_the_cpus_second_run(branch, capsys):
    """A softmax and a sigmoid would each hide an infinity."""
    net = Net(0, "float32")
    rows = heads.anchor_free(net, (6, 3, 2), classes=3)
    raw, pool = net.model.inputs[branch], net.model.operations[branch]
    pool.inputs[0] = net.model.op("MUL", [raw, net.scalar(-100)], net.tensor(raw.shape))
    net.model.operations.insert(0, net.model.operations.pop())
    inputs = exact_noise((pair := Pair(net.build(rows), fp16=1)).cpu)
    pair.check(*inputs, steps=0.2)
    assert state_of(pair.delegate).overflows == 0
    inputs[branch][0, 1, :2, 2] = 1000
    pair.check(*inputs, steps=1e-5)
    assert state_of(pair.delegate).overflows == 1 and "half precision" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", TYPES)
def test_compare_checks_the_hosts_tasks(dtype, tmp_path, monkeypatch):
    net = Net(0, dtype)
    (model := tmp_path / "head.tflite").write_bytes(net.build(heads.anchor_free(net, (8, 4), classes=3)))
    options = {"device": "sim", "policy": "all", "fp16": "1"}
    assert compare(model, options=options, samples=1).passed
    monkeypatch.setattr(
        SoftmaxSum, "bias", property(lambda _: 1 if dtype == "float32" else 2000, lambda *_: None), False
    )
    found = compare(model, options=options, samples=1)
    assert found.layers[found.first_beyond_bound].op == "CONV_2D"


def test_compare_allows_for_the_hosts_float32_and_still_finds_a_fault_in_place(tmp_path, monkeypatch):
    """A box's width is a small difference of large corners, which the host does not round to half precision."""
    net = Net(0, "float32")
    (model := tmp_path / "head.tflite").write_bytes(net.build(heads.anchor_free(net, (80,), classes=3)))
    options = {"device": "sim", "policy": "all", "fp16": "1"}
    found = compare(model, options=options, samples=1)
    assert found.passed

    widths = next(layer.index for layer in reversed(found.layers) if layer.op == "SUB")
    place = PartitionCheck._place

    def two_percent_off(check, layer, run, own, inputs):
        if layer.operations[-1].index == widths:
            own = {index: values * np.float32(1.02) for index, values in own.items()}
        place(check, layer, run, own, inputs)

    monkeypatch.setattr(PartitionCheck, "_place", two_percent_off)
    found = compare(model, options=options, samples=1)
    assert found.layers[found.first_beyond_bound].index == widths


def test_the_report_says_which_nodes_the_host_computes():
    net = Net(0, "int8")
    plan = delegated(net.build(heads.anchor_free(net)), policy="all")[1]
    reasons = {node.op: why_no_time(node) for node in report_plans("", [plan]).nodes if not node.estimated_ms}
    assert {reasons[op] for op in ("SOFTMAX", "CONV_2D", "SUB")} == {"computed by the host"}
    assert reasons["TRANSPOSE"] == "needs no task"


def test_rows_outside_the_buffer_are_refused():
    net = Net(0, "int8")
    program = delegated(net.build(heads.distances(net, heads.level(net, 8, 16), "conv")), policy="all")[1]
    program = program.partitions[0].program
    (task,) = program.head.tasks
    assert isinstance(task, HostTask)
    with pytest.raises(InputError, match="outside"):
        Unpacker(program.outputs, program.head, np.zeros(program.sizes[Region.OUTPUT] // 2, np.uint8))
