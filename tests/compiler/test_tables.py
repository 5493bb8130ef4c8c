"""Tables are loaded seldom, and a shared one keeps each layer's bound."""

from dataclasses import replace

import numpy as np
import pytest

from pydelegate.compiler import plan_graph
from pydelegate.compiler.ops.weighted import Weighted
from pydelegate.compiler.quantize.tables import TableUse
from pydelegate.compiler.rewrites.tables import FUSED_TABLE, SHARED_TABLE
from pydelegate.host.runtime import OpResolverType
from synthetic.nets import NONE, RELU6, Net
from tests.support.fused_tables import steps_from_nearest_input
from tests.support.running import TARGETS, assert_close, computing_tasks, delegated, interpreter_for, invoke, noise
from tests.support.targets import retarget

XNNPACK = OpResolverType.AUTO


def uploads(plan):
    return sum(task.loads_table for task in computing_tasks(plan))


def activated(net, name, x):
    """With the output's range near the function's, as calibration makes it."""
    result = net.silu(x) if name == "SiLU" else net.unary(name, x, **{"Alpha": 0.1} if name == "LEAKY_RELU" else {})
    if name not in ("LOGISTIC", "TANH"):
        result.scale, result.zero_point = x.scale * net.around(0.6, 1.6), net.between(-125, -100)
    return result


def branches(seed, name):
    """Layers side by side, so that each meets TFLite's on the same input. Returns the net and its results."""
    net = Net(seed, "int8")
    x, results = net.input((1, 12, 12, 16)), []
    for _ in range(4):
        scale, zero = net.around(0.06, 3), net.between(-60, 60)
        if name != "LEAKY_RELU" and net.pick(0, 0, 1):
            source = net.input((1, 12, 12, 16), scale=scale, zero=zero)
        else:
            source = net.conv(x, 24, (1, 1), activation=net.pick(NONE, NONE, NONE, RELU6), scale=scale, zero=zero)
        results.append(activated(net, name, source))
    return net, results


@pytest.mark.parametrize("name", ["SiLU", "HARD_SWISH", "LEAKY_RELU", "GELU", "TANH", "LOGISTIC"])
def test_layers_that_share_a_table_keep_their_bounds(name):
    sharing = 0
    for seed in range(12):
        net, results = branches(seed, name)
        model = net.build(*results)
        (ours, plan), reference = delegated(model, policy="all"), interpreter_for(model)
        inputs = noise(reference)
        invoke(ours, inputs), invoke(reference, inputs)
        for node in plan.partitions[0].rewritten.nodes:
            if SHARED_TABLE in node.strategies:
                sharing, index = sharing + 1, node.output.tensor.index
                if isinstance(node.op, Weighted) or node.source.tensor in plan.graph.producers:
                    assert steps_from_nearest_input(net, net.model.tensors[index], inputs, ours.get_tensor(index)) <= 2
                else:
                    assert_close([ours.get_tensor(index)], [reference.get_tensor(index)], steps=2)
    assert sharing >= 4


@pytest.mark.parametrize("scale", [0.03, 0.1, 0.9])
@pytest.mark.parametrize("slope", [1.7, 2.8, 5.5])
def test_a_fused_silu_rounds_the_convolution_as_xnnpack_does(scale, slope):
    """`slope` is how many steps of the result one step of the convolution makes."""
    net = Net(0, "int8")
    result = net.silu(net.conv(net.input((1, 40, 40, 32)), 32, (1, 1), scale=scale, zero=0, spread=4))
    result.scale, result.zero_point = scale / slope, -110
    (ours, plan), cpu = delegated(net.build(result), policy="all"), interpreter_for(net.build(result), None, XNNPACK)
    assert all(len(task.nodes) == 3 for task in computing_tasks(plan))
    assert np.mean(invoke(ours, noise(cpu))[0] != invoke(cpu, noise(cpu))[0]) < 0.03


def silu_chain(layers, size=8, scales=(0.06, 0.035), zero=-120):
    net = Net(0, "int8")
    x = net.input((1, size, size, 64))
    for _ in range(layers):
        x = net.silu(net.conv(x, 64, (1, 1), scale=net.around(scales[0], 1.3), zero=0, spread=4))
        x.scale, x.zero_point = net.around(scales[1], 1.1), zero
    return net.build(x)


def test_a_chain_of_layers_loads_one_table():
    plan = delegated(silu_chain(6), policy="all")[1]
    assert uploads(plan) == 1
    target = replace(plan.settings.target, turned_off=frozenset({SHARED_TABLE.name}))
    assert uploads(plan_graph(plan.graph, replace(plan.settings, target=target))) == 6


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("scales", "zero"), [((0.03, 0.016), -110), ((0.01, 0.005), -70), ((0.002, 0.001), 0)])
def test_twelve_silu_layers_at_fine_scales_upload_at_most_three_tables(scales, zero, target):
    plan = delegated(silu_chain(12, 8, scales, zero), policy="all", target=target)[1]
    assert plan.refusals == {} and uploads(plan) <= 3


def test_a_shared_table_at_fine_scales_still_clamps_the_convolution_from_below():
    net = Net(0, "int8")
    x, sums = net.input((1, 12, 12, 64)), []
    for zero in (-100, -90):  # so that many sums lie below the range, where the function is still steep
        sums.append(net.conv(x, 64, (1, 1), scale=0.01, zero=zero, spread=4))
    results = [net.silu(each) for each in sums]
    for result in results:
        result.scale, result.zero_point = 0.01, -100
    model = net.build(*(net.pool("MAX_POOL_2D", result, (1, 2), same=True) for result in results))
    (ours, plan), cpu = delegated(model, policy="all", target="rknpu"), interpreter_for(model)
    fused = [task for task in computing_tasks(plan) if FUSED_TABLE.name in task.strategies and not task.loads_table]
    assert uploads(plan) == 1 and len(fused) == 2
    assert_close(invoke(ours, noise(cpu)), invoke(cpu, noise(cpu)), 2)


def test_a_function_runs_apart_only_where_that_is_cheaper_than_an_upload(monkeypatch):
    def fused_tasks(size):
        plan = delegated(silu_chain(3, size, (0.01, 0.005), -70), policy="all", target="rknpu")[1]
        return {FUSED_TABLE.name in task.strategies for task in computing_tasks(plan)}

    assert fused_tasks(8) == {True}
    monkeypatch.setattr(TableUse, "clamped_below", lambda _: None)  # as where a layer's sums are too coarse for it
    assert (fused_tasks(8), fused_tasks(120)) == ({False}, {True})
    retarget(monkeypatch, table_upload_ms=0)
    assert fused_tasks(20) == {True}


def test_the_tiles_of_a_layer_follow_one_upload():
    plan = delegated(silu_chain(1, 120), policy="all")[1]
    assert (uploads(plan), len(computing_tasks(plan)) > 3) == (1, True)


def test_each_job_loads_its_table_again(monkeypatch):
    whole = delegated(silu_chain(3), policy="all")[0]
    retarget(monkeypatch, longest_job_ms=1e-9)
    apart, plan = delegated(silu_chain(3), policy="all")
    assert uploads(plan) == len(plan.partitions[0].program.jobs) == 3
    assert np.array_equal(invoke(apart, noise(whole))[0], invoke(whole, noise(whole))[0])
