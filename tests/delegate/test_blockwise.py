"""Weights whose scales lie in other tensors. Only TFLite's own interpreter may run their nodes."""

import numpy as np
import pytest

from pydelegate.compiler.ops.common import quantization_is_affine
from pydelegate.delegate.cpu.sandbox import Sandbox
from pydelegate.host.runtime import OpResolverType
from pydelegate.tools.compare import compare
from synthetic.nets import Net
from tests.support.running import delegated, interpreter_for, invoke, noise, resize_and_invoke
from tests.support.tools import OPTIONS, saved

pytestmark = pytest.mark.litert

BLOCKWISE, MULTI_AXIS = 2, 3
HALF = {"fp16": 1, "policy": "all"}
DEFAULT_KERNELS = OpResolverType.AUTO


def blockwise_weights(net, kind=BLOCKWISE, sizes=None, zero_points=None):
    """As converters write them, the scales come after the tensors that the nodes use."""
    weights = net.model.tensor((64, 64), "int4", data=net.rng.integers(-8, 8, (64, 64), np.int8))
    for _ in range(500):
        net.tensor((1,))
    scales = net.model.constant(net.rng.uniform(0.01, 0.05, (64, 2)).astype(np.float16))
    zeros = -1 if zero_points is None else net.model.constant(zero_points).index
    weights.details = kind, scales.index, zeros, 32, sizes
    return weights


def dense_pair(net, **quantization):
    operands = [net.input((8, 64)), blockwise_weights(net, **quantization), None]
    return net.dense(net.model.op("FULLY_CONNECTED", operands, net.tensor((8, 64))), 64)


def positions(net):
    """The lookup has only constant operands, so it would be folded."""
    operands = [net.model.integers(range(8)), blockwise_weights(net)]
    return net.binary("ADD", net.input((8, 64)), net.model.op("EMBEDDING_LOOKUP", operands, net.tensor((8, 64))))


def assert_near(found, expected):
    np.testing.assert_allclose(found[0], expected[0], atol=0.01 * np.abs(expected[0]).max())


@pytest.mark.parametrize("build", [dense_pair, positions])
@pytest.mark.parametrize("options", [{}, HALF])
def test_the_result_is_the_cpus_and_the_next_layer_can_run_on_the_npu(build, options):
    net = Net(0, "float32")
    model = net.build(build(net))
    cpu = interpreter_for(model, kernels=DEFAULT_KERNELS)
    interpreter, plan = delegated(model, DEFAULT_KERNELS, **options)
    assert sorted(plan.refusals) == ([0, 1] if not options else [0] if build is positions else [])
    assert not any("dynamic" in refusal.value for refusal in plan.refusals.values())
    assert_near(invoke(interpreter, noise(cpu)), invoke(cpu, noise(cpu)))


@pytest.mark.parametrize("build", [dense_pair, positions])
def test_compare_checks_the_next_layer(build, tmp_path):
    net = Net(0, "float32")
    result = compare(saved(tmp_path, net, build(net)), options=OPTIONS | {"fp16": "1"})
    assert result.passed and all(layer.isolated for layer in result.layers[build is positions :])


def test_a_resize_reaches_the_next_layer():
    net = Net(0, "float32")
    model, rows = net.build(dense_pair(net)), net.rng.normal(size=(3, 64)).astype(np.float32)
    expected = resize_and_invoke(interpreter_for(model, kernels=DEFAULT_KERNELS), rows)
    assert_near(resize_and_invoke(delegated(model, DEFAULT_KERNELS, **HALF)[0], rows), expected)


def test_the_cpu_computes_a_blockwise_layer_again_after_an_overflow():
    net = Net(0, "float32")
    model, rows = net.build(dense_pair(net)), net.rng.normal(0, 1e5, (8, 64)).astype(np.float32)
    expected = invoke(interpreter_for(model, kernels=DEFAULT_KERNELS), [rows])
    assert_near(invoke(delegated(model, DEFAULT_KERNELS, **HALF)[0], [rows]), expected)


def test_the_graph_holds_the_real_weights():
    net = Net(0, "float32")
    operands = [net.model.integers(range(64)), blockwise_weights(net)]
    table = net.model.op("EMBEDDING_LOOKUP", operands, net.tensor((64, 64)))
    product = net.model.op("FULLY_CONNECTED", [net.input((8, 64)), operands[1], None], net.tensor((8, 64)))
    interpreter, plan = delegated(net.build(table, product), DEFAULT_KERNELS, **HALF)
    weights = plan.graph.operations[0].input(1)
    real = weights.data * np.repeat(weights.block_scales.scales, weights.block_scales.block_size, axis=-1)
    np.testing.assert_array_equal(real, invoke(interpreter, noise(interpreter))[0])
    assert 1 not in plan.refusals


@pytest.mark.parametrize(
    "quantization",
    [{"sizes": [1, 32]}, {"kind": MULTI_AXIS, "sizes": [0, 1]}, {"zero_points": np.ones((64, 2), np.int8)}],
    ids=["block shape", "multi-axis", "zero points"],
)
def test_no_private_kernel_meets_a_kind_of_quantisation_that_we_cannot_read(quantization, monkeypatch):
    prepared, prepare = [], Sandbox.prepare
    monkeypatch.setattr(Sandbox, "prepare", lambda self, node: (prepared.append(node.index), prepare(self, node)))
    net = Net(0, "float32")
    operands = [blockwise_weights(net, **quantization), net.model.integers([4096])]
    flat = net.model.op("RESHAPE", operands, net.model.tensor((4096,), "int4"))
    _, plan = delegated(net.build(flat, net.dense(net.input((8, 64)), 64)), **HALF)
    assert plan.refusals == {0: quantization_is_affine.refusal("tensor 0 has an unknown kind of quantisation")}
    assert set(prepared) == {1}
