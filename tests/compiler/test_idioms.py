"""Chains in which exporters spell out one operation, and their near misses, against TFLite's reference kernels."""

import math

import pytest

from pydelegate.tools.compare import compare
from pydelegate.tools.partition import partition
from synthetic.nets import Net
from synthetic.sizes import batch_reshape, packed, size_of
from tests.support.pair import Pair, resolvers
from tests.support.running import TARGETS, assert_matches_reference, computing_tasks, random_values
from tests.support.tools import OPTIONS, saved

SEEDS = range(30)


def tiled(net, x, axis, times):
    repeats = [times if index == axis else 1 for index in range(len(x.shape))]
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return net.model.op("TILE", [x, net.model.integers(repeats)], net.same_as(x, shape))


def expanded(net, x, axis):
    shape = (*x.shape[:axis], 1, *x.shape[axis:])
    return net.model.op("EXPAND_DIMS", [x, net.model.integers(axis)], net.same_as(x, shape))


def upsampled(net, x, down, across):
    """As exported with an open batch size."""
    _, height, width, channels = x.shape
    x = batch_reshape(net.model, tiled(net, expanded(net, x, 2), 2, down), (height * down, width, channels))
    return batch_reshape(
        net.model, tiled(net, expanded(net, x, 3), 3, across), (height * down, width * across, channels)
    )


def upsampled_statically(net, x, down, across):
    batch, height, width, channels = x.shape
    x = tiled(net, net.reshape(x, (batch, height, 1, width, channels)), 2, down)
    x = tiled(net, net.reshape(x, (batch, height * down, width, 1, channels)), 3, across)
    return net.reshape(x, (batch, height * down, width * across, channels))


def dilated(net, x, kernels, kernel, blocks, same, shift=0, crop=0, **options):
    """`shift` adds padding in front, and `crop` removes outputs there."""
    batch, *sizes, channels = x.shape
    padding, crops, parts, outputs = [], [], [], []
    for size, taps, block in zip(sizes, kernel, blocks, strict=True):
        extra = (taps - 1) * block
        total = size + shift + extra * same
        padding.append([extra // 2 * same + shift, (extra - extra // 2) * same + -total % block])
        crops.append([crop, -total % block + shift])
        parts.append(math.ceil(total / block))
        outputs.append(total - extra - shift - crop)
    integers, count = net.model.integers, batch * math.prod(blocks)
    x = net.model.op(
        "SPACE_TO_BATCH_ND", [x, integers(blocks), integers(padding)], net.same_as(x, (count, *parts, channels))
    )
    if len(sizes) == 2:
        x = net.conv(x, kernels, kernel, same=False, **options)
    else:
        x = net.conv(expanded(net, x, 1), kernels, (1, *kernel), same=False, **options)
        x = net.reshape(x, (count, *x.shape[2:]))
    result = net.same_as(x, (batch, *outputs, x.shape[-1]))
    return net.model.op("BATCH_TO_SPACE_ND", [x, integers(blocks), integers(crops)], result)


def left_on_cpu(net, *outputs):
    pair = Pair(net.build(*outputs))
    pair.check(*(random_values(tensor.shape, dtype=tensor.dtype) for tensor in net.model.inputs))
    return set(pair.on_cpu())


@pytest.mark.parametrize("target", TARGETS)
def test_upsampling_is_exact(target):
    for seed in SEEDS:
        net = Net(seed)
        x = net.input((net.between(1, 2), net.between(1, 9), net.between(1, 9), net.between(1, 40)))
        y = net.pick(upsampled, upsampled_statically)(net, x, net.pick(1, 2, 2, 3, 7), net.pick(1, 2, 2, 3, 7))
        assert_matches_reference(net.build(y), 0, target=target)


def split_layers(net, groups, depth, kernels, order=lambda parts: parts, **last):
    """A grouped convolution, as onnx2tf writes it. `last` changes the last group's layer."""
    parts = net.split(net.input((1, 7, 6, groups * depth)), [depth] * groups)
    options = {"scale": 0.05, "zero": 3, "stride": net.pick((1, 1), (2, 2)), "spread": 4}
    layers = [net.conv(part, kernels, **options | (last if part is parts[-1] else {})) for part in parts]
    return net.concat(order(layers))


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_layers_between_a_split_and_a_concatenation_are_one(dtype):
    for seed in SEEDS[:8]:
        net = Net(seed, dtype)
        model = net.build(split_layers(net, net.pick(2, 3, 16, 40), *net.pick((1, 1), (1, 2), (4, 4), (3, 5))))
        plan = assert_matches_reference(model, 2 if dtype == "float32" else 1, relative=dtype == "float32", fp16=1)
        assert len(plan.partitions[0].network.nodes) == 1


@pytest.mark.parametrize("change", [{"order": lambda parts: parts[::-1]}, {"activation": 1}, {"kernel": (1, 1)}])
def test_layers_that_differ_stay_apart(change):
    net = Net(0, "int8")
    plan = assert_matches_reference(net.build(split_layers(net, 3, 2, 2, **change)), 1)
    assert len(plan.partitions[0].network.nodes) == 5


def test_doubling_takes_the_same_tasks_as_a_resize():
    def tasks(layer):
        net = Net(0)
        return len(computing_tasks(assert_matches_reference(net.build(layer(net, net.input((1, 5, 7, 16)))), 0)))

    resize = tasks(lambda net, x: net.resize("RESIZE_NEAREST_NEIGHBOR", x, (10, 14)))
    assert tasks(lambda net, x: upsampled(net, x, 2, 2)) == resize


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dimensions", [1, 2])
def test_a_dilated_convolution_is_within_one_step(dimensions, target):
    for seed in SEEDS:
        net = Net(seed)
        kernel, blocks = ([net.between(low, 4) for _ in range(dimensions)] for low in (1, 2))
        sizes = [(taps - 1) * block + net.between(1, 9) for taps, block in zip(kernel, blocks, strict=True)]
        x = net.input((net.between(1, 2), *sizes, net.between(1, 40)))
        if net.pick(True, False):
            x = net.pad(x, [(0, 0), *[(1, 0)] * dimensions, (0, 0)])
        y = dilated(net, x, net.pick(None, 20), kernel, blocks, net.pick(True, False), activation=net.activation())
        assert_matches_reference(net.build(y), 1, target=target)


@pytest.mark.parametrize("layout", [{"shift": 1}, {"crop": 1}, {"blocks": (33, 2)}], ids=str)
def test_space_to_batch_that_is_no_dilation_we_can_run_leaves_its_convolution_on_the_npu(layout):
    net = Net(0, "int8")
    y = dilated(net, net.input((1, 9, 9, 4)), 8, (3, 3), **{"blocks": (2, 2), "same": True, **layout})
    assert left_on_cpu(net, y) == {"SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"}


@pytest.mark.parametrize(
    ("new_axis", "tiled_axis", "shape"),
    [(1, 1, (1, 8, 4, 4)), (2, 1, (1, 8, 4, 4)), (2, 2, (1, 4, 8, 4)), (4, 4, (1, 4, 4, 8))],
)
def test_a_tile_that_is_no_upsampling_is_not_taken_for_one(new_axis, tiled_axis, shape):
    net = Net(0, "int8")
    x = expanded(net, net.input((1, 4, 4, 4)), new_axis)
    assert left_on_cpu(net, net.reshape(tiled(net, x, tiled_axis, 2), shape)) == set()


def test_a_chain_whose_middle_is_wanted_is_not_folded():
    net = Net(0, "int8")
    middle = tiled(net, expanded(net, net.input((1, 4, 4, 4)), 2), 2, 2)
    assert left_on_cpu(net, net.reshape(middle, (1, 8, 4, 4)), middle) == set()


def test_a_chain_that_would_span_two_partitions_stays_on_the_cpu():
    net = Net(0, "int8")
    x = net.conv(net.input((1, 4, 4, 4)), 4)
    middle = tiled(net, expanded(net, x, 2), 2, 2)
    shape = packed(net.model, size_of(net.model, x), 8, 4, 4)
    assert "TILE" in left_on_cpu(net, net.model.op("RESHAPE", [middle, shape], net.same_as(x, (1, 8, 4, 4))), shape)


def small_u_net(folder):
    net = Net(0, "int8")
    x = net.conv(net.input((1, 8, 8, 4)), 8)
    return saved(folder, net, upsampled(net, dilated(net, x, 8, (3, 3), (2, 2), same=True), 2, 2))


@resolvers
def test_chains_follow_a_resize(resolver, tmp_path):
    pair = Pair(small_u_net(tmp_path), resolver)
    for batch in (1, 3, 1):
        assert pair.check(random_values((batch, 8, 8, 4)), steps=3)


def test_compare_checks_each_chain_at_its_last_node(tmp_path):
    result = compare(small_u_net(tmp_path), options=OPTIONS)
    checked = [(layer.op, layer.bound) for layer in result.layers if layer.isolated]
    assert result.passed and checked == [("CONV_2D", 1), ("BATCH_TO_SPACE_ND", 1), ("RESHAPE", 0)]


def test_the_report_points_from_a_dilated_convolution_to_the_node_with_its_time(tmp_path):
    convolution, last = partition(small_u_net(tmp_path), OPTIONS).nodes[2:4]
    assert (convolution.op, convolution.fused_into) == ("CONV_2D", last.index) and last.estimated_ms > 0
