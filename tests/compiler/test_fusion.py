"""Work that shares a task with a convolution or a pool: where that is chosen, and that the results hold."""

import numpy as np
import pytest

from synthetic.nets import Net
from tests.support.running import assert_matches_reference, computing_tasks


def layers_of(plan):
    """The strategies of each layer, by its number."""
    return {task.layer: task.strategies for task in computing_tasks(plan)}


def used(plan):
    return set().union(*layers_of(plan).values())


@pytest.mark.parametrize("gain", [1, 300])
@pytest.mark.parametrize(("size", "layers"), [(1, 2), (3, 3)])
def test_a_cheap_float_convolution_runs_twice_for_its_silu_and_a_dear_one_once(size, layers, gain):
    net = Net(0, "float32")
    model = net.build(net.silu(net.conv(net.input((1, 40, 40, 64)), 64, (size, size))))
    inputs = [np.random.default_rng(0).normal(0, gain, (1, 40, 40, 64)).astype(np.float32)]
    plan = assert_matches_reference(model, 2, inputs, relative=True, fp16=1, target="rknpu")
    assert len(layers_of(plan)) == layers
    assert ("convolved-twice" in used(plan)) == (layers == 2)
