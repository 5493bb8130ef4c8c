"""Whatever runs on the CPU runs with the delegate, and gives its results. `compare` is the judge of each layer.

They need LiteRT: the kernels of tflite-runtime abort on some of these ranks.
"""

import numpy as np
import pytest

from pydelegate.compiler.refusals import NO_FAULT
from pydelegate.tools.compare import compare
from pydelegate.tools.session import plan_model
from synthetic.nets import Net
from tests.support.generators import SEEDS
from tests.support.magnifiers import bare_l2_norm, l2_norm, l2_norm_by_division, scaled
from tests.support.odd_graphs import odd_graph
from tests.support.pair import Pair
from tests.support.running import TARGETS, assert_matches_reference, invoke, noise
from tests.support.tools import OPTIONS, saved


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_each_layer_of_a_random_graph_is_within_its_bound(seed, dtype, tmp_path):
    net, options = Net(seed, dtype), OPTIONS | {"fp16": "1", "target": TARGETS[seed % 2]}
    model = saved(tmp_path, net, *odd_graph(net, net.between(2, 10)))
    assert [layer for layer in compare(model, options=options, samples=1).layers if layer.beyond_bound] == []
    assert [each for each in plan_model(model, options)[0].refusals.values() if each.rule == NO_FAULT.text] == []


def errors_from_the_cpu(seed, start):
    """For each output of a random float graph, the largest error as a share of the largest result."""
    net = Net(seed, "float32")
    pair = Pair(net.build(*odd_graph(net, net.between(1, 5), lambda x: start(net, x))), fp16=1)
    inputs = [np.float32(np.float16(values)) for values in noise(pair.cpu, seed)]
    inputs[0].flat[seed % inputs[0].size] = net.pick(9, -9)
    # A norm without an epsilon gives NaN for a constant row.
    results = zip(
        *([np.nan_to_num(x, nan=9) for x in invoke(each, inputs)] for each in (pair.ours, pair.cpu)), strict=True
    )
    return np.array([np.abs(ours - expected).max() / max(np.abs(expected).max(), 1e-3) for ours, expected in results])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_hides_no_overflow(seed):
    """Scaling by a power of two and back changes no value, but for the one that overflows on the way."""
    plain, swollen = (
        errors_from_the_cpu(seed, lambda net, x, factor=factor: scaled(net, scaled(net, x, factor), 1 / factor))
        for factor in (2, 8192)
    )
    assert (swollen <= 2 * plain + 0.002).all()


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_a_random_graph_after_a_norm_of_tiny_values_is_as_near_as_after_one_of_ordinary_values(seed):
    norm = (l2_norm, l2_norm_by_division, bare_l2_norm)[seed % 3]
    plain, tiny = (
        errors_from_the_cpu(seed, lambda net, x, factor=factor: norm(net, scaled(net, x, factor)))
        for factor in (2, 2**-13)
    )
    assert (tiny <= 2 * plain + 0.01).all()


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("shape", "axes"), [((2, 3, 5, 1), (1, 3)), ((1, 4, 3, 1), (2, 3)), ((3, 4, 4, 1), (1, 2, 3))])
def test_a_mean_may_drop_the_axis_of_a_single_channel(shape, axes, dtype):
    net = Net(0, dtype)
    model = net.build(net.reduce("MEAN", net.input(shape), axes, keep=False))
    assert_matches_reference(model, 1, relative=dtype == "float32", fp16=1)


def test_a_clamp_to_one_keeps_small_floats():
    net, values = Net(0, "float32"), np.float32([[-3, -1, -0.25, -1e-4, 3e-5, 1e-3, 1, 2]])
    pair = Pair(net.build(net.unary("RELU_N1_TO_1", net.input(values.shape))), fp16=1)
    np.testing.assert_allclose(invoke(pair.ours, [values])[0], values.clip(-1, 1), rtol=2**-9)
    assert pair.on_cpu() == []
