"""Work that shares a task with a convolution or a pool: where that is chosen, and that the results hold."""

import numpy as np
import pytest

from pydelegate.tools.compare import compare
from synthetic.nets import NONE, RELU, Net
from tests.support.running import (
    TARGETS,
    assert_matches_reference,
    computing_tasks,
    delegated,
    interpreter_for,
    invoke,
    largest_difference,
    noise,
)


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


@pytest.mark.parametrize("seed", range(8))
def test_a_residual_block_is_one_layer_with_its_function(seed, tmp_path):
    net = Net(seed, "int8")
    x = net.input((1, 24, 24, 32), scale=0.05, zero=-100)
    for _ in range(3):
        y = net.silu(net.conv(x, 32, (net.pick(1, 3),) * 2, spread=4, scale=0.06, zero=0))
        y.scale, y.zero_point = 0.04, -120
        x = net.binary("ADD", *net.pick((x, y), (y, x)), activation=net.pick(NONE, RELU), zero=-110)
        x.scale = 0.06
    (path := tmp_path / "model.tflite").write_bytes(net.build(x))
    options = {"policy": "all", "target": TARGETS[seed % 2]}
    assert ["table-then-add" in layer for layer in layers_of(delegated(path, **options)[1]).values()] == [True] * 3
    assert compare(path, options={"device": "sim", **options}, samples=1).passed
    native, reference = (delegated(path, engine=engine, **options)[0] for engine in ("native", "reference"))
    assert largest_difference(invoke(native, noise(native)), invoke(reference, noise(native))) == 0


def test_an_addition_is_not_fused_into_a_function_that_runs_before_its_other_operand():
    net = Net(0, "int8")
    x = net.input((1, 12, 12, 32))
    first, second = (net.unary("TANH", net.conv(x, 32, spread=4, scale=0.004)) for _ in range(2))
    total = net.binary("ADD", first, second, zero=0)
    total.scale = 1 / 64
    plan = assert_matches_reference(net.build(total), 2, target="rknpu")
    assert [task.nodes for task in computing_tasks(plan) if not task.loads_table] == [(0, 1), (2, 3, 4)]


@pytest.mark.parametrize("reader", ["ADD", "GELU"])
def test_a_reshape_does_not_part_a_dense_layer_from_what_follows(reader, tmp_path):
    net = Net(0, "int8")
    y = net.reshape(net.dense(net.input((1, 50, 64)), 96, spread=4), (1, 50, 96))
    y = net.binary("ADD", y, net.input_like(y)) if reader == "ADD" else net.unary(reader, y)
    (path := tmp_path / "model.tflite").write_bytes(net.build(y))
    assert len(layers_of(delegated(path, policy="all", target="rknpu")[1])) == 1
    assert compare(path, options={"device": "sim", "policy": "all"}, samples=1).passed


def test_a_float_relu_shares_the_task_of_the_convolution_or_addition_before_it():
    net = Net(0, "float32")
    x = net.unary("RELU6", net.conv(net.input((1, 12, 12, 16)), 16))
    model = net.build(net.unary("RELU", net.binary("ADD", net.conv(x, 16), x)))
    assert len(layers_of(assert_matches_reference(model, 3, relative=True, fp16=1, target="rknpu"))) == 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("pool", "dtype", "activation", "value", "folds"),
    [
        ("MAX_POOL_2D", "int8", RELU, None, True),
        ("MAX_POOL_2D", "int8", NONE, -128, True),
        ("MAX_POOL_2D", "int8", NONE, None, False),  # the zeros are larger than some values
        ("MAX_POOL_2D", "float32", RELU, None, True),
        ("MAX_POOL_2D", "float32", NONE, None, False),
        ("AVERAGE_POOL_2D", "int8", NONE, None, True),
        ("AVERAGE_POOL_2D", "float32", NONE, None, True),
        ("AVERAGE_POOL_2D", "int8", NONE, -128, False),
    ],
)
def test_a_pool_pads_for_itself_where_that_gives_the_same(pool, dtype, activation, value, folds, target):
    net = Net(0, dtype)
    x = net.conv(net.input((2, 12, 13, 16)), 24, activation=activation, zero=9, spread=4)
    model = net.build(net.pool(pool, net.pad(x, [(0, 0), (1, 1), (2, 1), (0, 0)], value), (3, 3), (2, 2)))
    plan = assert_matches_reference(model, 2, relative=dtype == "float32", fp16=1, target=target)
    assert ("pool-pad" in used(plan)) == folds


def batch_norm(net, activation):
    """The product often saturates, and the pool after the sum changes no value."""
    x = net.input((net.between(1, 2), net.between(1, 20), net.between(1, 20), net.pick(8, 64, net.between(2, 300))))
    gains, offsets = (
        net.constant(x.shape[-1:], scale=0.008, zero=0),
        net.constant(x.shape[-1:], scale=net.around(0.005)),
    )
    if net.dtype == "float32":
        gains.data, offsets.data = (np.float32(np.float16(each.data)) for each in (gains, offsets))
    product = net.model.op("MUL", net.pick([x, gains], [gains, x]), net.tensor(x.shape, x.scale and x.scale * 0.7))
    total = net.binary("ADD", *net.pick((product, offsets), (offsets, product)), activation, net.pick(-128, None))
    total.scale = total.scale and product.scale * net.pick(0.3, 0.5, 1.1)
    return net.pool("MAX_POOL_2D", total, (1, 1))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32"])
@pytest.mark.parametrize("activation", [NONE, RELU])
def test_a_batch_norm_of_its_own_is_one_task(activation, dtype):
    for seed in range(20):
        net = Net(seed, dtype)
        model, options = net.build(batch_norm(net, activation)), {"fp16": 1, "target": TARGETS[seed % 2]}
        reference, (ours, plan) = interpreter_for(model), delegated(model, policy="all", **options)
        norm, _ = plan.partitions[0].rewritten.nodes
        assert sum(0 in task.nodes or 1 in task.nodes for task in computing_tasks(plan)) == 1
        assert_matches_reference(model, norm.bound, relative=dtype == "float32", **options)
        if dtype != "float32":
            found, expected = (invoke(each, noise(ours))[0].astype(int) for each in (ours, reference))
            assert abs((found - expected).mean()) < 0.1, seed


def padded_with_minus_infinity(net, amount):
    """As PyTorch's converter writes a pool's padding."""
    x = net.conv(net.input((1, 14, 15, 16)), 24)
    padded = net.tensor((1, 14 + 2 * amount, 15 + 2 * amount, 24))
    amounts = net.model.integers([(0, 0), (amount, amount), (amount, amount), (0, 0)])
    return net.model.op("PADV2", [x, amounts, net.scalar(-np.inf)], padded)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("size", "stride"), [(3, 2), (5, 1), (9, 1), (13, 1)])
def test_minus_infinity_before_a_max_pool_stays_on_the_npu(size, stride, target, capsys):
    net = Net(0, "float32")
    pooled = net.pool("MAX_POOL_2D", padded_with_minus_infinity(net, size // 2), (size, size), (stride, stride))
    assert_matches_reference(net.build(pooled), 2, relative=True, fp16=1, target=target)
    assert "half precision" not in capsys.readouterr().err


@pytest.mark.parametrize(("pool", "amount"), [("AVERAGE_POOL_2D", 1), ("MAX_POOL_2D", 3)])
def test_minus_infinity_that_reaches_a_result_is_padded_on_the_cpu(pool, amount):
    net = Net(0, "float32")
    model = net.build(net.pool(pool, padded_with_minus_infinity(net, amount), (3, 3)))
    assert [refusal.value for refusal in delegated(model, policy="all", fp16=1)[1].refusals.values()] == [
        "it pads with -inf"
    ]


def test_a_thin_residual_operand_is_not_copied_into_its_concatenation():
    """The addition fetches a spare surface, which lies in the concatenation's next part."""
    net = Net(0, "int8")
    options = {"scale": 0.05, "zero": 0, "spread": 4}
    first, second = net.split(net.conv(net.input((1, 8, 8, 16)), 32, **options), [16, 16])
    total = net.binary("ADD", net.conv(second, 16, **options), second, zero=0)
    total.scale = 0.05
    model = net.build(net.pool("MAX_POOL_2D", net.concat([first, second, total]), (2, 2), (2, 2)))
    assert len(layers_of(assert_matches_reference(model, 3, target="rknpu"))) == 3


@pytest.mark.parametrize("seed", range(8))
def test_convolutions_of_one_input_are_one_layer_whatever_their_scales(seed):
    net = Net(seed, "float32" if seed % 4 == 3 else "int8")
    x, size, activation = net.input((1, 20, 20, 128)), net.pick(1, 3), net.pick(NONE, RELU)
    zero = -128 if activation else None
    results = [net.conv(x, n, (size, size), activation=activation, zero=zero, spread=4) for n in (5, 16, 24)]
    options = {"relative": net.dtype == "float32", "fp16": 1, "target": TARGETS[seed % 2]}
    plan = assert_matches_reference(net.build(*results), 1, **options)
    assert {task.nodes for task in computing_tasks(plan)} == {(0, 1, 2)}


def test_convolutions_with_other_bounds_stay_apart():
    net = Net(0, "int8")
    x = net.input((1, 20, 20, 128))
    results = [net.conv(x, 16, (1, 1), activation=RELU, zero=zero, spread=4) for zero in (-128, -20)]
    assert "merged-siblings" not in used(assert_matches_reference(net.build(*results), 1, target="rknpu"))


@pytest.mark.parametrize("cores", ["0", "0,1,2"])
def test_a_merged_result_still_ends_its_concatenation_in_place(cores):
    net = Net(0, "float32")
    x = net.input((1, 40, 40, 128))
    first, second = (net.silu(net.conv(x, 32, (1, 1))) for _ in range(2))
    model = net.build(net.conv(net.concat([net.conv(first, 32), second]), 16, (1, 1)))
    plan = assert_matches_reference(model, 3, relative=True, fp16=1, target="rknpu", cores=cores)
    assert "merged-siblings" in used(plan) and not plan.partitions[0].program.sharing_failure
    assert cores != "0" or "copy" not in used(plan)
