"""Layers that exceed the convolution buffer or a register field."""

import numpy as np
import pytest

from pydelegate.npu.commands import Enable
from pydelegate.npu.registers import CNA, DPU
from synthetic.nets import RELU6, Net
from tests.support.cores import assert_same_bytes
from tests.support.running import TARGETS, assert_matches_reference, computing_tasks, delegated, registers_of
from tests.support.targets import retarget


def with_add(net, x):
    return net.binary("ADD", x, net.input(x.shape, scale=x.scale))


# Each with the bound, in steps.
CASES = {
    "rows": (1, lambda net: net.conv(net.input((1, 90, 80, 64)), 8, stride=(2, 2))),
    "rows with streamed weights": (1, lambda net: net.conv(net.input((1, 60, 30, 256)), 160, stride=(7, 7))),
    "columns": (1, lambda net: net.conv(net.input((1, 4, 700, 192)), 4)),
    "columns past the width field": (1, lambda net: net.conv(net.input((1, 1, 8400, 16)), 16, (1, 3))),
    "columns past the notch field": (1, lambda net: net.conv(net.input((1, 3, 11000, 2)), 2)),
    "rows past the height field": (1, lambda net: net.conv(net.input((1, 3000, 1, 16)), 16, (5, 1))),
    "kernels": (1, lambda net: net.conv(net.input((1, 3, 3, 1408)), 40)),
    "kernels past the channel field": (1, lambda net: net.dense(net.input((1, 20)), 9000)),
    "7x7 kernels, deep": (1, lambda net: net.conv(net.input((1, 7, 7, 224)), 40, (7, 7), same=False)),
    "7x7 kernels, deep, padded and strided": (1, lambda net: net.conv(net.input((2, 9, 8, 230)), 16, (7, 7), (2, 3))),
    "11x11 kernels on a small map": (1, lambda net: net.conv(net.input((1, 3, 4, 65)), 5, (11, 12), dilation=(2, 1))),
    "11x11 depthwise": (1, lambda net: net.conv(net.input((1, 12, 12, 100)), None, (11, 11))),
    "9x9 depthwise": (1, lambda net: net.conv(net.input((1, 9, 9, 240)), None, (9, 9))),
    "transposed, deep": (1, lambda net: net.transposed(net.input((1, 3, 3, 224)), 4, (8, 8), (4, 4))),
    "transposed with a long pad": (1, lambda net: net.transposed(net.input((1, 4, 5, 8)), 4, (14, 13), (2, 2), False)),
    "transposed by 3 and 7": (1, lambda net: net.transposed(net.input((2, 4, 5, 20)), 4, (3, 7), (3, 7))),
    "16 deep kernels at a time": (1, lambda net: net.dense(net.input((1, 22528)), 20)),
    "8 deep kernels at a time": (1, lambda net: net.conv(net.input((1, 5, 5, 1024)), 21, (5, 5))),
    "the deepest vector": (1, lambda net: net.dense(net.input((2, 65520)), 10)),
    "the deepest map": (1, lambda net: net.dense(net.input((1, 16, 16, 512)), 5, 131072)),
    "a map that no kernel covers": (1, lambda net: net.dense(net.input((2, 37, 33, 20)), 10, 37 * 33 * 20)),
    "a map of 32x32": (1, lambda net: net.dense(net.reshape(net.input((1, 32, 32, 32)), (1, 32768)), 20)),
    "depthwise channels": (1, lambda net: net.conv(net.input((1, 5, 300, 400)), activation=RELU6)),
    "depthwise past the channel field": (1, lambda net: net.conv(net.input((1, 2, 2, 9000)))),
    "depth multiplier": (1, lambda net: net.conv(net.input((1, 100, 100, 40)), multiplier=3, stride=(2, 2))),
    "padding past its field": (1, lambda net: net.conv(net.input((1, 33, 33, 80)), 8, dilation=(18, 18))),
    "dilated and deep": (1, lambda net: net.conv(net.input((1, 33, 33, 320)), 8, dilation=(18, 18))),
    "dilated, with a table": (2, lambda net: net.silu(net.conv(net.input((2, 48, 48, 256)), 4, dilation=(12, 6)))),
    "dilated without padding": (
        1,
        lambda net: net.conv(net.input((1, 52, 60, 200)), 4, (2, 3), dilation=(24, 24), same=False),
    ),
    "dilated depthwise": (1, lambda net: net.conv(net.input((1, 90, 90, 70)), None, (4, 5), dilation=(32, 32))),
    "packed image": (1, lambda net: net.conv(net.input((2, 257, 257, 3)), 8, stride=(2, 2))),
    "image too wide to pack": (1, lambda net: net.conv(net.input((1, 3, 2100, 3)), 4)),
    "transposed rows": (1, lambda net: net.transposed(net.input((1, 70, 100, 64)), 2, (3, 3), (2, 2))),
    "transposed columns": (1, lambda net: net.transposed(net.input((1, 2, 1500, 4)), 2, (2, 4), (3, 2))),
    "fused add": (2, lambda net: with_add(net, net.conv(net.input((1, 90, 80, 64)), 40, (1, 1)))),
    "add after split columns": (2, lambda net: with_add(net, net.conv(net.input((1, 2, 2100, 8)), 8, (1, 3)))),
    "add after interlaced rows": (
        2,
        lambda net: with_add(net, net.conv(net.input((1, 48, 48, 256)), 24, dilation=(12, 12))),
    ),
    "add after 16 deep kernels": (2, lambda net: with_add(net, net.conv(net.input((1, 4, 4, 1600)), 40))),
    "add after 8 deep kernels": (2, lambda net: with_add(net, net.conv(net.input((1, 5, 5, 1024)), 21, (5, 5)))),
    "fused table": (2, lambda net: net.unary("HARD_SWISH", net.conv(net.input((1, 90, 80, 64)), 8, (1, 1)))),
    "wide add": (1, lambda net: with_add(net, net.input((1, 2, 8999, 20)))),
    "tall table": (2, lambda net: net.unary("TANH", net.input((1, 9000, 1, 3)))),
    "deep slopes": (1, lambda net: net.prelu(net.input((1, 1, 2, 9000)), (9000,))),
    "wide concatenation": (1, lambda net: net.concat([net.input((2, 100, 100, 4))] * 2, axis=1)),
    "mean of 80x80": (1, lambda net: net.mean(net.input((1, 80, 80, 16)), finer=4)),
    "mean of 300x400": (1, lambda net: net.mean(net.input((1, 300, 400, 4)), finer=2)),
    "mean of a long row": (1, lambda net: net.mean(net.input((1, 1, 5000, 4)))),
    "average of 40x40 windows": (
        1,
        lambda net: net.pool("AVERAGE_POOL_2D", net.input((1, 80, 90, 4)), (40, 40), (20, 25)),
    ),
    "wide maximum": (0, lambda net: net.pool("MAX_POOL_2D", net.input((1, 4, 9000, 4)), (3, 3), (2, 2), True)),
    "global maximum": (0, lambda net: net.pool("MAX_POOL_2D", net.input((1, 40, 50, 4)), (40, 50))),
    "deep bilinear": (
        2,
        lambda net: net.resize("RESIZE_BILINEAR", net.input((1, 140, 3, 80)), (280, 6), half_pixel=True),
    ),
    "wide bilinear": (2, lambda net: net.resize("RESIZE_BILINEAR", net.input((1, 2, 2100, 2)), (4, 4200))),
    "wide nearest": (0, lambda net: net.resize("RESIZE_NEAREST_NEIGHBOR", net.input((1, 2, 4200, 2)), (4, 8400))),
    "large padding": (0, lambda net: net.pad(net.input((1, 100, 100, 20)), [(0, 0), (1, 2), (3, 4), (0, 0)])),
    "many padded channels": (0, lambda net: net.pad(net.input((1, 2, 2, 300)), [(0, 0), (0, 0), (0, 0), (600, 7)])),
}


@pytest.mark.parametrize(("dtype", "target"), list(zip(("uint8", "int8"), TARGETS, strict=True)))
@pytest.mark.parametrize("name", CASES)
def test_a_large_layer_is_split_and_right(name, dtype, target):
    bound, build = CASES[name]
    net = Net(1, dtype)
    plan = assert_matches_reference(net.build(build(net)), bound, target=target)
    assert len(computing_tasks(plan)) > 1


@pytest.mark.parametrize("value", [-127, -3, 0, 50, 126])
def test_a_tiled_mean_does_not_amplify_its_rounding(value):
    """Every tile's average rounds the same way here, which noise never shows."""
    net = Net(0, "int8")
    x = net.input((1, 56, 56, 16), zero=value)
    model = net.build(net.mean(x, finer=12))
    tile = value + (np.arange(49)[:, None] < 3 * np.arange(16)).reshape(7, 7, 16)
    assert_matches_reference(model, 1, [np.tile(tile, (8, 8, 1)).astype(np.int8)[None]])


@pytest.mark.parametrize("seed", range(12))
def test_a_strided_image_of_any_size_and_type_comes_in_blocks(seed):
    net = Net(seed, ("uint8", "int8", "float32")[seed % 3])
    shape = (net.pick(1, 2), net.pick(192, 191), net.pick(194, 193), net.between(1, 4))
    planar, same, is_float = net.pick(True, False), net.pick(True, False), net.dtype == "float32"
    x = net.transpose(net.input((shape[0], shape[3], *shape[1:3])), (0, 2, 3, 1)) if planar else net.input(shape)
    x = x if same else net.pad(x, [(0, 0), (1, 1), (1, 0), (0, 0)])
    model = net.build(net.conv(x, 5, (net.between(3, 7), net.between(3, 7)), (2, 2), same=same))
    plan = assert_matches_reference(model, 1 + is_float, relative=is_float, target=TARGETS[seed % 2], fp16=1)
    (image,) = plan.partitions[0].program.inputs
    assert image.features[0].blocks and len(image.pieces) <= 4


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "bound"), [("AVERAGE_POOL_2D", 1), ("MAX_POOL_2D", 0)])
@pytest.mark.parametrize("stride", [(8, 8), (10, 3), (2, 16)])
def test_a_long_stride_does_not_take_a_task_for_each_output(stride, name, bound, target):
    net = Net(0)
    model = net.build(net.pool(name, net.input((1, 33 * stride[0] + 1, 33 * stride[1], 4)), stride, stride))
    assert len(computing_tasks(assert_matches_reference(model, bound, target=target))) < 20


@pytest.mark.parametrize("stride", [3, 7])
def test_a_stride_or_dilation_that_is_never_taken_is_not_written(stride):
    net = Net(0)
    x = net.conv(net.input((1, 3, 9, 16)), 8, (3, 1), (stride, 1), (1, stride), same=False)
    (tasks,) = registers_of(assert_matches_reference(net.build(x), 1).partitions[0].program)
    assert (tasks[0][CNA.CONV_CON3].conv_y_stride, tasks[0][CNA.CONV_CON3].atrous_x_dilation) == (1, 0)


@pytest.mark.parametrize(
    ("chip", "shape", "stride"),
    [
        ("rk3588", (1, 4, 64, 1498), (2, 2)),
        ("rk3588", (1, 1, 2050, 16), (1, 7)),
        ("rk3576", (1, 4, 64, 1498), (2, 2)),
        ("rk3576", (1, 21, 1025, 8), (7, 1)),
    ],
)
def test_one_task_is_not_given_the_last_inputs_that_its_stride_skips_and_that_do_not_fit(chip, shape, stride):
    net = Net(0)
    assert_matches_reference(net.build(net.conv(net.input(shape), 262, (1, 1), stride, same=False)), 1, chip=chip)


def test_row_tiles_keep_resident_weights():
    net = Net(0)
    _, plan = delegated(net.build(CASES["rows"][1](net)), policy="all")
    (tasks,) = registers_of(plan.partitions[0].program)
    assert [task[CNA.CBUF_CON0].weight_reuse for task in tasks[:-1]] == [0, 1]


@pytest.mark.parametrize("target", TARGETS)
def test_a_long_program_is_cut_into_jobs_that_stand_alone(target, monkeypatch):
    retarget(monkeypatch, longest_job_ms=1e-9)
    net = Net(0)
    x = net.conv(net.input((1, 90, 80, 64)), 8, (1, 1))
    y = net.unary("TANH", net.input((1, 4, 4, 8)))
    plan = assert_matches_reference(net.build(x, y), 2, target=target)
    jobs = list(registers_of(plan.partitions[0].program))
    assert [len(tasks) for tasks in jobs] == [2, 2, 3]
    assert DPU.LUT_ACCESS_DATA in jobs[2][0].written


def test_only_rknpu_gets_pooling_tasks():
    net = Net(0)
    model = net.build(net.pool("MAX_POOL_2D", net.input((1, 6, 6, 48)), (9, 9), same=True))
    rocket, rknpu = (computing_tasks(assert_matches_reference(model, 0, target=target)) for target in TARGETS)
    assert Enable.POOLING not in {task.enable for task in rocket}
    assert [task.enable for task in rknpu] == [Enable.POOLING] * 2


@pytest.mark.parametrize(
    ("shape", "size", "tasks"),
    [
        ((1, 20, 20, 250), (40, 40), 1),
        ((2, 6, 10, 40), (24, 40), 2),
        ((1, 5, 5, 20), (10, 10), 2),  # its surfaces are padded
        ((1, 2, 2, 64), (3, 3), 2),  # with a copy that crops it
        ((1, 600, 2, 128), (1200, 4), 2),
    ],
)
def test_a_nearest_resize_takes_a_task_for_each_doubling(shape, size, tasks):
    net = Net(0)
    model = net.build(net.resize("RESIZE_NEAREST_NEIGHBOR", net.input(shape), size))
    found = computing_tasks(assert_matches_reference(model, 0, target="rocket"))
    assert len(found) == tasks and all("unpooling" in task.strategies for task in found)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("same", [False, True])
@pytest.mark.parametrize(
    ("width", "size", "stride"), [(147, 3, 2), (320, 3, 2), (301, 2, 2), (50, 3, 1), (41, 5, 1), (61, 13, 1)]
)
def test_a_max_pool_too_wide_for_the_pooling_unit_runs_there_in_strips(width, size, stride, same, dtype):
    net = Net(0, dtype)
    model = net.build(net.pool("MAX_POOL_2D", net.input((2, 33, width, 72)), (size, size), (stride, stride), same))
    plan = assert_matches_reference(model, 0, relative=dtype == "float32", fp16=1, target="rknpu")
    assert all("pool-strips" in task.strategies for task in computing_tasks(plan))
    assert_same_bytes(model, ["0,1,2"], runs=1)
