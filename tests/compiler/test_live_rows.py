"""The layers before a slice of rows compute little more than those rows, and give the same bytes."""

import numpy as np
import pytest

from pydelegate.compiler.cost import program_estimate
from synthetic.nets import Net
from tests.support.running import delegated, invoke, noise
from tests.support.transformers import layer_norm

ALL = slice(None)


def run(dtype, cuts, also_whole):
    """The end of a classifier. A second reader of its last layer leaves no row dead."""
    net = Net(0, dtype)
    x = net.dense(net.input((2, 150, 48), zero=0), 48, spread=4)
    hidden = net.unary("TANH", net.dense(layer_norm(net, x), 96, spread=4))
    whole = net.binary("MUL", net.binary("ADD", x, net.dense(hidden, 48, spread=4)), net.constant((1, 1, 48)))
    scores = net.dense(net.slice(net.reshape(whole, (2, 150, 48)), cuts), 10, spread=4)
    interpreter, plan = delegated(net.build(scores, *[whole] * also_whole), policy="all", fp16=1, target="rknpu")
    (partition,) = plan.partitions
    assert not plan.refusals
    return invoke(interpreter, noise(interpreter))[0], program_estimate(partition.program, plan.settings.target).cycles


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize(
    ("cuts", "is_a_run"),
    [
        ((slice(0, 1), slice(0, 1), ALL), True),
        ((slice(1, 2), slice(149, 150), ALL), True),
        ((slice(1, 2), slice(30, 50), ALL), True),
        ((ALL, slice(0, 1), ALL), False),
        ((slice(0, 1), slice(0, 20, 2), ALL), False),
        ((slice(0, 1), slice(0, 1), slice(16, 32)), False),
    ],
)
def test_dead_rows_are_not_computed(dtype, cuts, is_a_run):
    (found, cycles), (expected, all_cycles) = (run(dtype, cuts, also_whole) for also_whole in (False, True))
    np.testing.assert_array_equal(found, expected)
    assert np.ptp(found) and (cycles < all_cycles / 3) == is_a_run
