"""Norms, attention and changes of layout, as exporters spell them out."""

import math

import numpy as np
import pytest

from pydelegate.compiler.ops.norm import Norm
from pydelegate.tools.jobs import estimate_program
from synthetic.nets import RELU, Net
from tests.support.generators import SEEDS, check_each_seed
from tests.support.running import (
    HALF_STEP,
    TARGETS,
    assert_matches_reference,
    computing_tasks,
    delegated,
    interpreter_for,
    invoke,
    noise,
)

EPSILON = 1e-5


class Spelling:
    """Builds a norm's nodes. In 8 bits, their ranges suit an input whose deviation is about 1."""

    def __init__(self, net, x):
        self.net, self.x, self.depth = net, x, x.shape[-1]
        self.gains, self.offsets = None, None

    def constant(self, values):
        values = np.asarray(values, np.float32)
        if self.net.dtype == "float32":
            return self.net.model.constant(values)
        scale = np.abs(values).max() / 127
        return self.net.model.constant(np.rint(values / scale).astype(np.int8), scale, 0)

    def op(self, name, *inputs, **options):
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        zero = -128 if name == "RSQRT" else 0
        return self.net.model.op(name, list(inputs), self.net.tensor(shape, 0.04, zero), **options)

    def mean(self, x):
        axis = self.net.model.integers([self.net.pick(-1, len(x.shape) - 1)])
        return self.net.model.op("MEAN", [x, axis], self.net.tensor((*x.shape[:-1], 1), 0.04, 0), KeepDims=True)

    def inverse_root(self, variance):
        return self.op("RSQRT", self.op("ADD", variance, self.constant([EPSILON])))

    def torch(self):
        centred = self.op("SUB", self.x, self.mean(self.x))
        return self.op("MUL", centred, self.inverse_root(self.mean(self.op("MUL", centred, centred))))

    def keras(self):
        self.gains = self.constant(self.net.rng.uniform(0.5, 1.5, self.depth))
        self.offsets, mean = self.constant(self.net.rng.normal(0, 0.3, self.depth)), self.mean(self.x)
        factor = self.op("MUL", self.inverse_root(self.mean(self.op("SQUARED_DIFFERENCE", self.x, mean))), self.gains)
        rest = self.op("SUB", self.offsets, self.op("MUL", mean, factor))
        return self.op("ADD", self.op("MUL", self.x, factor), rest)

    def keras_corrected(self):
        """Keras 3 takes the square of what rounding has left of the mean off the variance."""
        self.gains = self.constant(self.net.rng.uniform(0.5, 1.5, self.depth))
        mean = self.mean(self.x)
        centred = self.op("SUB", self.x, mean)
        left = self.mean(centred)
        if self.net.dtype == "float32":
            square = self.op("SQUARE", left)
        else:  # which TFLite has no 8-bit kernel for
            left = self.net.unary("DEQUANTIZE", left, "float32")
            square = self.op("QUANTIZE", self.net.unary("SQUARE", left, "float32"))
        squares = self.mean(self.op("SQUARED_DIFFERENCE", self.x, mean))
        variance = self.op("SUB", squares, square, FusedActivationFunction=RELU)
        factor = self.op("MUL", self.inverse_root(variance), self.gains)
        return self.op("MUL", centred, factor)

    def rms(self):
        return self.op("MUL", self.x, self.inverse_root(self.mean(self.op("MUL", self.x, self.x))))


def real(values, tensor):
    return (
        values.astype(np.float64) if tensor.dtype == "float32" else (values - float(tensor.zero_point)) * tensor.scale
    )


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("name", ["torch", "keras", "rms"])
def test_a_norm_is_one_chain_within_its_bound_of_exact_arithmetic(name, dtype):
    for seed in SEEDS[:10]:
        net = Net(seed, dtype)
        x = net.input((net.between(1, 2), net.between(1, 40), net.pick(24, 192, 384, net.between(8, 300))), scale=0.014)
        spelling = Spelling(net, x)
        result = getattr(spelling, name)()
        interpreter, plan = delegated(net.build(result), policy="all", fp16=1, target=TARGETS[seed % 2])
        (values,) = noise(interpreter, seed)
        if dtype == "float32":
            values[..., 3] += net.pick(0, 1221)  # its square is far past half precision
            values = values.astype(np.float16).astype(np.float32)
        (ours,) = invoke(interpreter, [values])

        d = real(values, x) - (0 if name == "rms" else real(values, x).mean(-1, keepdims=True))
        exact = d / np.sqrt((d * d).mean(-1, keepdims=True) + EPSILON)
        if spelling.gains:
            exact = exact * real(spelling.gains.data, spelling.gains) + real(spelling.offsets.data, spelling.offsets)
        step = HALF_STEP * np.abs(exact).max() if dtype == "float32" else result.scale
        exact = exact if dtype == "float32" else np.clip(exact, -128 * step, 127 * step)
        (node,) = plan.partitions[0].network.nodes
        assert isinstance(node.op, Norm) and not plan.refusals
        assert np.abs(real(ours, result) - exact).max() <= (node.bound if dtype == "float32" else 1) * step, seed


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_term_that_only_corrects_for_rounding_leaves_the_same_norm(dtype):
    net = Net(0, dtype)
    spelling = Spelling(net, net.input((1, 20, 96), scale=0.014))
    plan = delegated(net.build(spelling.keras_corrected()), policy="all", fp16=1)[1]
    (node,) = plan.partitions[0].network.nodes
    assert isinstance(node.op, Norm) and node.op.centred and not node.op.offsets.any() and not plan.refusals
    assert node.op.epsilon == pytest.approx(EPSILON)
    np.testing.assert_allclose(node.op.gains, real(spelling.gains.data, spelling.gains), rtol=1e-6)


def shuffled(net, x):
    for _ in range(net.between(1, 4)):
        x = net.reshape(x, net.factors_of(math.prod(x.shape)))
        x = net.transpose(x, net.rng.permutation(len(x.shape)).tolist()) if net.pick(0, 1, 1) else x
    return x


def between_layers(net):
    """The layers are exact, so that any difference is a value in the wrong place."""
    shape = (net.between(1, 2), net.pick(2, 4, 6, 7), net.pick(3, 4, 8), net.pick(3, 8, 16, 20, 48))
    x = shuffled(net, net.pool("MAX_POOL_2D", net.input(shape), (2, 1), same=True))
    image = net.reshape(x, (1, *(*net.factors_of(math.prod(shape), 3), 1, 1)[:3]))
    return net.pool("MAX_POOL_2D", image, (1, 2), same=True)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_random_reshapes_and_transposes_between_layers_are_exact(dtype):
    check_each_seed(between_layers, 0, dtype, relative=dtype == "float32", fp16=1)


def attention(net, tokens, heads, depth, mask=None):
    x = net.input((1, tokens, heads * depth), zero=0)

    def by_head(order):
        return net.transpose(net.reshape(net.dense(x, heads * depth, spread=4), (1, tokens, heads, depth)), order)

    scores = net.matmul(by_head((0, 2, 1, 3)), by_head((0, 2, 3, 1)))
    scores = scores if mask is None else net.binary("ADD", scores, mask)
    mixed = net.matmul(net.softmax(scores, depth**-0.5), by_head((0, 2, 1, 3)))
    return net.dense(net.reshape(net.transpose(mixed, (0, 2, 1, 3)), (1, tokens, heads * depth)), 32, spread=4)


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min, -1e9, -1e4])
@pytest.mark.parametrize("given", ["constant", "input"])
def test_masked_attention_stays_on_the_npu(lowest, given, capfd):
    net = Net(0, "float32")
    mask = np.triu(np.full((21, 21), lowest, np.float32), 1)
    model = net.build(
        attention(net, 21, 3, 16, net.model.constant(mask) if given == "constant" else net.input(mask.shape))
    )
    inputs = [mask if values.shape == mask.shape else values for values in noise(interpreter_for(model))]
    (ours, plan), (expected,) = delegated(model, policy="all", fp16=1), invoke(interpreter_for(model), inputs)
    assert not plan.refusals
    assert 0 < np.abs(invoke(ours, inputs)[0] - expected).max() < 0.01 * np.abs(expected).max()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_attention_takes_no_task_for_each_token_and_none_to_merge_heads(dtype, target):
    def tasks(tokens):
        net = Net(0, dtype)
        plan = delegated(net.build(attention(net, tokens, 3, 64)), policy="all", fp16=1, target=target)[1]
        assert not plan.refusals
        return computing_tasks(plan), plan.graph.operations[-1].index

    (few, _), (many, projection) = tasks(32), tasks(197)
    assert len(many) - len(few) < (197 - 32) / 4
    assert sum(projection in task.nodes for task in many) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_patches_waste_no_work(target):
    net = Net(0, "int8")
    plan = assert_matches_reference(
        net.build(net.conv(net.input((1, 64, 64, 3)), 32, (16, 16), (16, 16))), 1, target=target
    )
    (conv,) = (task for task in computing_tasks(plan) if "fully-connected" in task.strategies)
    program = plan.partitions[0].program
    cycles = estimate_program(program).tasks[program.tasks.index(conv)].compute_cycles
    assert cycles == plan.graph.operations[0].macs // 1024  # all of the MAC array, all of the time


@pytest.mark.parametrize(("rows", "last", "is_dropped"), [(20, 0, True), (20, 1, False), (1, 0, False)])
def test_a_float_mask_that_closes_nothing_takes_no_task(rows, last, is_dropped):
    net = Net(0, "float32")
    mask = np.zeros((1, 1, 20, 24), np.float32)
    mask[..., -1] = last
    scores = net.matmul(net.input((2, rows, 16)), net.input((2, 16, 24)))
    model = net.build(net.binary("ADD", scores, net.model.constant(mask)))
    plan = assert_matches_reference(model, 2, relative=True, fp16=1)
    assert all(task.nodes == (0,) for task in computing_tasks(plan)) == is_dropped
