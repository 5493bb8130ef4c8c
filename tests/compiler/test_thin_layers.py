"""Rows as surfaces: thin convolutions give the same results in fewer cycles."""

from collections import Counter

import pytest

from pydelegate.compiler.passes import thin
from pydelegate.tools.jobs import estimate_program
from synthetic.nets import Net
from tests.support.running import (
    assert_matches_reference,
    computing_tasks,
    delegated,
    invoke,
    largest_difference,
    noise,
)


def thin_layer(seed):
    """A layer with a random window, whose channels or kernels leave a surface over."""
    net = Net(seed, ("uint8", "int8", "float32")[seed % 3])
    lanes = 8 if net.dtype == "float32" else 16
    kind = net.pick("dense", "dense", "depthwise", "added")
    channels = net.pick(lanes, lanes, lanes - 3, 2 * lanes, 5 * lanes, 6 * lanes - 1)
    x = net.input((1, net.pick(24, 32, net.between(9, 40)), net.between(12, 20), channels))
    kernels = None if kind == "depthwise" else net.pick(lanes, lanes - 5, 2 * lanes, 3 * lanes)
    window = (net.pick(1, 2, 3, 3, 5, 7), net.between(1, 3)), (net.pick(1, 1, 2), net.between(1, 2))
    y = net.conv(x, kernels, *window, same=net.pick(True, False), spread=4)
    return net.build(net.binary("ADD", y, net.input_like(y)) if kind == "added" else y), net.dtype == "float32"


def test_every_way_gives_the_plain_layers_results(monkeypatch):
    def results(model, wanted):
        """The results with the way of that number, or with none, and all the ways that there are."""
        ways = []

        def forced(conv, target):
            found = ((strategy, layers) for strategy, ways_of in thin._WAYS.items() for layers in ways_of(conv))
            ways[:] = [way for way in found if all(thin._is_as_proven(layer, conv, target) for layer in way[1])]
            return None if wanted is None else ways[wanted]

        monkeypatch.setattr(thin, "_quickest_way", forced)
        interpreter, plan = delegated(model, policy="all", fp16=1, target="rknpu")
        assert not plan.refusals
        return invoke(interpreter, noise(interpreter)), ways

    tried = Counter()
    for seed in range(60):
        model, is_float = thin_layer(seed)
        expected, ways = results(model, None)
        for wanted, (strategy, _) in enumerate(ways):
            # Floats are summed in another order.
            assert largest_difference(results(model, wanted)[0], expected) <= (2**-7 if is_float else 0), seed
            tried[strategy.name] += 1
    assert tried["row-pairs"] >= 20 and tried["row-bands"] >= 10


@pytest.mark.parametrize(
    ("channels", "kernels", "size", "strategy", "share"),
    [
        (16, 16, 3, "row-pairs", 0.37),
        (16, 64, 3, "row-pairs", 0.68),
        (32, 16, 1, "row-pairs", 0.51),
        (32, None, 3, "row-bands", 0.55),
        (80, None, 3, "row-bands", 0.68),
    ],
)
def test_a_thin_layer_takes_a_share_of_the_cycles(channels, kernels, size, strategy, share):
    net = Net(0, "int8")
    model = net.build(net.conv(net.input((1, 80, 80, channels)), kernels, (size, size), spread=4))
    plan = assert_matches_reference(model, 1, target="rknpu")
    assert all(strategy in task.strategies for task in computing_tasks(plan))
    groups = -(-kernels // 32) if kernels else -(-channels // 64)
    cycles = sum(task.compute_cycles for task in estimate_program(plan.partitions[0].program).tasks)
    assert cycles <= share * 80 * 80 * groups * max(size * size, 4)
