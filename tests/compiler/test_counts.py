"""What each corpus model costs, in counts, so that no change makes a program larger unnoticed."""

import tracemalloc

import pytest

from pydelegate.compiler import plan_graph
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.latency import estimate
from pydelegate.npu.timing import stock_timing
from pydelegate.program import Region
from pydelegate.streams.capture import load_capture
from pydelegate.tools.jobs import estimate_program
from synthetic.nets import RELU6, Net
from tests.support.running import TARGETS, assert_matches_reference, computing_tasks, delegated
from tests.support.shared import SHARED, corpus_model, needs_shared, shared_files

# Jobs, tasks and thousands of estimated cycles with fp16:1 and the default policy, on rocket and on rknpu.
COUNTS = {
    "ad01_int8": ((0, 0, 0), (0, 0, 0)),
    "deeplabv3_mnv2_dm05_pascal_quant": ((2, 114, 3768), (1, 125, 3669)),
    "ds_cnn_s_quantized_int16": ((1, 18, 41), (1, 21, 44)),
    "efficientdet_tflite_lite0_int8_v1": ((4, 98, 3342), (1, 293, 3567)),
    "face_detection_short_range": ((0, 0, 0), (1, 50, 522)),
    "keras_lstm_mnist_ptq": ((0, 0, 0), (0, 0, 0)),
    "kws_ref_model": ((0, 0, 0), (0, 0, 0)),
    "kws_ref_model_float32": ((0, 0, 0), (0, 0, 0)),
    "mobilenet_v1_0.25_128_quant": ((0, 0, 0), (1, 33, 98)),
    "mobilenet_v1_1.0_224_quant": ((1, 38, 1082), (1, 38, 1082)),
    "mobilenet_v2_1.0_224_quant": ((1, 64, 1174), (1, 65, 1180)),
    "movenet_single_pose_lightning_ptq": ((2, 70, 1094), (1, 112, 1195)),
    "multi_subgraphs_while": ((0, 0, 0), (0, 0, 0)),
    "pretrainedResnet": ((0, 0, 0), (1, 15, 53)),
    "pretrainedResnet_quant": ((0, 0, 0), (1, 12, 32)),
    "ssd_mobilenet_v3_int8": ((6, 30, 446), (1, 146, 857)),
    "ssdlite_mobiledet_coco_qat_postprocess": ((1, 112, 2861), (1, 113, 2860)),
    "tf2_mobilenet_v2_1.0_224_ptq": ((1, 64, 1174), (1, 65, 1180)),
    "vww_96_int8": ((0, 0, 0), (1, 29, 68)),
    "yolo-fastest_192_face_v4": ((0, 0, 0), (1, 98, 501)),
}


def counts(path, target):
    estimates = [estimate_program(part.program) for part in delegated(path, target=target, fp16=1)[1].partitions]
    cycles = sum(one.cycles for one in estimates)
    return sum(len(one.jobs) for one in estimates), sum(len(one.tasks) for one in estimates), round(cycles / 1000)


@pytest.mark.parametrize("path", shared_files("corpus/models/*.tflite"))
def test_a_program_costs_what_it_did(path):
    """A gain fails too, so that the table keeps it."""
    assert tuple(counts(path, target) for target in TARGETS) == COUNTS[path.stem]


def ours_and_theirs(model, capture, target):
    (partition,) = delegated(corpus_model(model), target=target.value)[1].partitions
    theirs = load_capture(SHARED / "captures" / capture)
    return estimate_program(partition.program), estimate(
        [list(map(theirs.words, job)) for job in theirs.jobs], stock_timing(target)
    )


@needs_shared
def test_mobilenet_v2_is_as_lean_as_the_vendors():
    ours, vendor = ours_and_theirs("tf2_mobilenet_v2_1.0_224_ptq", "vendor/mobilenet_v2.npz", KernelDriver.RKNPU)
    assert len(ours.tasks) <= len(vendor.tasks)
    assert ours.cycles <= vendor.cycles
    assert ours.traffic_bytes <= 1.005 * vendor.traffic_bytes  # an image in blocks has a third more bytes


@needs_shared
def test_mobilenet_v2_is_estimated_below_mesas():
    ours, mesa = ours_and_theirs("mobilenet_v2_1.0_224_quant", "mesa/mobilenet_v2_1.0_224.npz", KernelDriver.ROCKET)
    assert len(ours.jobs) == 1
    assert ours.ms < mesa.ms


def residual_network(blocks, size):
    net = Net(0, "int8")
    x = net.conv(net.input((1, size, size, 3)), 16, stride=(2, 2))
    for _ in range(blocks):
        wide = net.conv(net.conv(x, 48, (1, 1), activation=RELU6, spread=4), activation=RELU6, spread=4)
        x = net.binary("ADD", net.conv(wide, 16, (1, 1), spread=4), x)
        x.scale = 0.05
    return net.build(x)


def resources(blocks, size):
    """Tasks, NPU scratch memory, and the compiler's own peak memory."""
    plan = delegated(residual_network(blocks, size))[1]
    tracemalloc.start()
    (partition,) = plan_graph(plan.graph, plan.settings).partitions
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return len(partition.program.tasks), partition.program.sizes[Region.SCRATCH], peak


def test_resources_grow_in_proportion_to_layers_and_to_pixels():
    base, deeper, larger = resources(4, 128), resources(40, 128), resources(4, 404)
    assert all(after <= 11 * before for grown in (deeper, larger) for before, after in zip(base, grown, strict=True))
    assert deeper[1] <= 1.25 * base[1]


def test_slices_that_meet_again_in_a_concatenation_are_not_copied():
    net = Net(0, "int8")
    options = {"scale": 0.05, "zero": 0, "spread": 4}
    first, second = net.split(net.conv(net.input((1, 8, 8, 16)), 64, **options), [32, 32])
    joined = net.concat([first, second, net.conv(second, 32, **options)])
    plan = assert_matches_reference(net.build(net.pool("MAX_POOL_2D", joined, (2, 2), (2, 2))), 3, target="rknpu")
    assert len(computing_tasks(plan)) == 3


def test_a_5x5_maximum_of_wide_rows_is_two_pools():
    net = Net(0, "int8")
    model = net.build(net.pool("MAX_POOL_2D", net.input((1, 20, 20, 32)), (5, 5), same=True))
    assert len(computing_tasks(assert_matches_reference(model, 0, target="rknpu"))) == 2
