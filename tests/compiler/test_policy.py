"""policy:fast. `make bench` holds every corpus model to the same: no slower than policy:all or the CPU."""

import itertools
import math

import numpy as np
import pytest

from pydelegate.compiler.cost import program_estimate
from pydelegate.compiler.plan.mincut import cheapest_side
from pydelegate.tools.jobs import estimate_program
from pydelegate.tools.partition import report_plans
from synthetic.nets import Net
from tests.support.running import TARGETS, delegated


def test_the_cut_is_the_best_of_all_subsets():
    for seed in range(150):
        random = np.random.default_rng(seed)
        gains = [*random.normal(size=6).tolist(), random.choice([-math.inf, 5])]
        ties = [(set(random.choice(7, random.integers(2, 5)).tolist()), random.random()) for _ in range(7)]

        def worth(side, gains=gains, ties=ties):
            return sum(gains[i] for i in side) - sum(cost for items, cost in ties if items & side and items - side)

        subsets = (set(items) for count in range(8) for items in itertools.combinations(range(7), count))
        assert worth(cheapest_side(gains, ties)) == pytest.approx(max(map(worth, subsets))), seed


def heavy(net, x):
    return net.conv(x, 64, spread=4)


def placed(net, output, **options):
    plan = delegated(net.build(output), **options)[1]
    return [[op.op for op in part.operations] for part in plan.partitions], plan


def test_a_head_goes_to_whichever_side_is_quicker():
    def model(side):
        net = Net(0, "int8")
        x = heavy(net, heavy(net, net.input((1, 40, 40, 64))))
        return net, net.softmax(net.pool("MAX_POOL_2D", x, (40 // side,) * 2, (40 // side,) * 2))

    partitions, plan = placed(*model(5), target="rknpu")
    assert partitions == [["CONV_2D", "CONV_2D", "MAX_POOL_2D"]]
    assert "the NPU would take" in plan.refusals[3].value
    assert placed(*model(5), target="rknpu", policy="all")[0][0][-1] == "SOFTMAX"
    net = Net(0, "int8")
    x = heavy(net, net.input((1, 40, 40, 64)))
    assert placed(net, net.pool("MAX_POOL_2D", x, (2, 2), (2, 2)), target="rknpu")[0] == [["CONV_2D", "MAX_POOL_2D"]]


def test_a_node_that_the_cut_makes_dear_is_given_back_too():
    """The addition is free in the shortcut's task, until the pool on the CPU comes between them."""
    net = Net(0, "int8")
    x = net.input((1, 72, 72, 64))
    pooled = net.pool("MAX_POOL_2D", net.conv(x, 128, spread=4, scale=0.05), (3, 3), (2, 2), same=True)
    total = net.binary("ADD", pooled, net.conv(x, 128, (1, 1), (2, 2), spread=4, scale=0.05), zero=0)
    assert placed(net, net.conv(total, 128, spread=4))[0] == [["CONV_2D", "CONV_2D"], ["CONV_2D"]]


def test_a_slow_node_in_the_middle_is_cut_out_only_if_that_repays_another_partition():
    def model():
        net = Net(0, "int8")
        x = net.conv(heavy(net, net.input((1, 64, 64, 64))), 16, stride=(2, 2), spread=4)
        x = net.softmax(net.pool("MAX_POOL_2D", x, (2, 2), (2, 2)))
        return net, net.conv(net.conv(x, 256, spread=4), 256, spread=4)

    assert [len(placed(*model(), target=target)[0]) for target in ("rocket", "rknpu")] == [2, 1]


def test_a_cut_at_the_end_leaves_the_conversion_at_the_start_to_the_host():
    net = Net(0, "int8")
    x = net.model.op("QUANTIZE", [net.input((1, 3, 160, 160), dtype="float32")], net.tensor((1, 3, 160, 160)))
    x = net.softmax(net.mean(heavy(net, heavy(net, net.transpose(x, (0, 2, 3, 1))))))
    assert placed(net, x)[0] == [["QUANTIZE", "TRANSPOSE", "CONV_2D", "CONV_2D", "MEAN"]]


def test_a_plan_that_loses_claims_nothing_and_says_why():
    net = Net(0, "int8")
    x = net.input((1, 4, 4, 32))
    for _ in range(12):
        x = net.conv(x, 32, spread=4)
    partitions, plan = placed(net, x)
    assert not partitions and len(plan.refusals) == 12
    assert all("and the CPU takes" in each.value and "policy:all" in each.advice for each in plan.refusals.values())


def test_a_layer_is_claimed_from_just_the_size_at_which_it_wins():
    claimed = []
    for width in range(20, 200, 8):
        net = Net(0, "int8")
        model = net.build(net.conv(net.input((1, 20, width, 32)), 32, spread=4))
        fast, everything = (report_plans("", [delegated(model, policy=policy)[1]]) for policy in ("fast", "all"))
        assert fast.estimated_total_ms == min(everything.estimated_total_ms, fast.estimated_cpu_only_ms), width
        claimed.append(fast.partitions)
    assert claimed[0] < claimed[-1]


def any_network(seed):
    net = Net(seed, "int8")
    made = [net.input((1, *[net.pick(8, 24, 40)] * 2, 32))]
    for _ in range(net.between(2, 9)):
        x = net.pick(*made[-2:])
        steps = (
            lambda x: net.conv(x, 32, spread=4),
            lambda x: net.conv(x, 32, (5, 5), spread=4),
            lambda x: net.binary("ADD", x, net.pick(*made)),
            lambda x: net.conv(x, spread=4),
            net.softmax,
            lambda x: net.model.op("REVERSE_V2", [x, net.model.integers([1])], net.same_as(x, x.shape)),
        )
        made.append(net.pick(*steps)(x))
    return net.build(*made[-2:])


@pytest.mark.parametrize("target", TARGETS)
def test_the_default_plan_is_never_slower_than_either_extreme(target):
    cut = 0
    for seed in range(20):
        (interpreter, fast), (_, everything) = (
            delegated(any_network(seed), target=target, policy=policy) for policy in ("fast", "all")
        )
        ours, theirs = report_plans("", [fast]), report_plans("", [everything])
        assert ours.estimated_total_ms <= min(theirs.estimated_total_ms, ours.estimated_cpu_only_ms), seed
        for part in everything.partitions:
            priced = program_estimate(part.program, everything.settings.target)
            assert priced.ms == pytest.approx(estimate_program(part.program).ms, rel=0.005)
        kernels = [node for node in interpreter._get_ops_details() if node["op_name"] == "DELEGATE"]
        assert len(kernels) == ours.partitions
        cut += 0 < ours.ops_delegated < theirs.ops_delegated
    assert cut >= 2
