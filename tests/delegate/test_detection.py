"""The delegate's detection post-processing gives TFLite's boxes in TFLite's order, or leaves the node to TFLite."""

import numpy as np
import pytest

from pydelegate.delegate import state_of
from pydelegate.graph import DETECTION_POST_PROCESS
from pydelegate.tools.compare import compare
from synthetic import heads
from synthetic.nets import Net
from tests.support.checked import board_with, start
from tests.support.pair import BUILT_IN, Pair, resolvers
from tests.support.running import (
    TARGETS,
    both_chips,
    delegated,
    interpreter_for,
    invoke,
    noise,
    photo,
    resize_and_invoke,
    simulator,
)
from tests.support.shared import SHARED, corpus_model, needs_shared


def assert_same_detections(ours, theirs, tolerance=0):
    """TFLite leaves the places after the last detection as they were. Returns how many there are."""
    count = int(theirs[3][0])
    assert [each.shape for each in ours] == [each.shape for each in theirs] and ours[3] == count
    for found, expected in zip(ours[:3], theirs[:3], strict=True):
        np.testing.assert_allclose(found[:, :count], expected[:, :count], rtol=0, atol=tolerance)
        assert not found[:, count:].any()
    return count


def model_with(dtype="uint8", **options):
    net = Net(0, dtype)
    return net.build(*heads.single_shot(net, **options))


@pytest.mark.parametrize("seed", range(24))
@both_chips
def test_random_detectors_give_tflites_bytes(seed, chip):
    net = Net(seed)
    results = heads.single_shot(
        net,
        sides=net.pick((9, 4, 1), (1,), (12,)),
        per_cell=net.pick(1, 3, 6),
        classes=net.pick(1, 2, 15, 16, 33, 90),
        background=net.pick(0, 1),
        box_depth=net.pick(4, 4, 10),
        max_detections=net.pick(1, 10, 300),
        nms_score_threshold=net.pick(-np.inf, 0, 0.5, 0.875, 1),
        nms_iou_threshold=net.pick(0.05, 0.5, 1),
    )
    model = net.build(*results)
    reference = interpreter_for(model)
    ours, plan = delegated(model, policy="all", target=net.pick(*TARGETS), chip=chip)
    assert not plan.refusals
    for kept_bits in (0xFF, 0xF0, 0x40, 0):  # the fewer values there are, the more scores and overlaps tie
        inputs = [(x.view(np.uint8) & kept_bits).view(x.dtype) for x in noise(reference, kept_bits)]
        assert_same_detections(invoke(ours, inputs), invoke(reference, inputs))


@pytest.mark.parametrize(("size", "most_overlap", "count"), [(0.5, 1.0, 10), (0.5, 0.99, 1), (0, 0.01, 10)])
def test_equal_boxes_suppress_each_other_only_above_the_threshold_and_with_an_area(size, most_overlap, count):
    net = Net(0, "int8")
    results = heads.single_shot(net, nms_iou_threshold=most_overlap)
    net.model.operations[-1].inputs[2].data[:] = (0.5, 0.5, size, size)
    model = net.build(*results)
    reference, (ours, plan) = interpreter_for(model), delegated(model, policy="all")
    inputs = [np.full_like(x, 50) for x in noise(reference)]
    assert not plan.refusals and assert_same_detections(invoke(ours, inputs), invoke(reference, inputs)) == count


@pytest.mark.parametrize("curve", [None, "ABS"])
def test_scores_need_no_sigmoid_and_their_function_need_not_rise(curve):
    model = model_with("int8", curve=curve, max_detections=40)
    reference, (ours, plan) = interpreter_for(model), delegated(model, policy="all")
    inputs = noise(reference)
    assert not plan.refusals and assert_same_detections(invoke(ours, inputs), invoke(reference, inputs)) == 40


@needs_shared
@pytest.mark.parametrize("name", ["ssdlite_mobiledet_coco_qat_postprocess", "efficientdet_tflite_lite0_int8_v1"])
def test_real_detectors_give_what_tflites_kernel_makes_of_the_same_scores(name):
    ours, plan = delegated(corpus_model(name), target="rknpu")
    theirs = delegated(corpus_model(name), target="rknpu", keep_on_cpu=DETECTION_POST_PROCESS)[0]
    assert not plan.refusals
    for inputs in (noise(ours), *(photo(path, ours) for path in sorted(SHARED.glob("corpus/images/*.jpg")))):
        assert assert_same_detections(invoke(ours, inputs), invoke(theirs, inputs)) >= 10


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_regular_nms": True}, "use_regular_nms is set"),
        ({"max_classes_per_detection": 2, "classes": 2}, "max_classes_per_detection is 2"),
        ({"y_scale": -10.0}, "y_scale is -10"),
        ({"max_detections": 10.0}, "max_detections is 10.0"),
    ],
    ids=str,
)
def test_other_options_stay_with_tflite(dtype, options, reason):
    model = model_with(dtype, **options)
    assert (pair := Pair(model)).check(*noise(pair.cpu), steps=1e-6)
    assert [refusal.value for refusal in state_of(pair.delegate).plans[0].refusals.values()] == [reason]


def negative_anchor(node, net):
    node.inputs[2].data[5, 2] = -1


def int8_operands(node, net):
    node.inputs[:2] = [each.inputs[0] for each in net.model.operations[-3:-1]]


@pytest.mark.parametrize(
    ("options", "spoil"),
    [
        ({"nms_iou_threshold": 0.0}, None),
        ({"background": 2}, None),
        ({}, negative_anchor),
        ({}, int8_operands),
    ],
)
def test_what_tflite_fails_on_still_fails(options, spoil):
    net = Net(0, "int8")
    results = heads.single_shot(net, **options)
    if spoil:
        spoil(net.model.operations[-1], net)
    ours, _ = delegated(net.build(*results), policy="all")
    with pytest.raises(RuntimeError, match=DETECTION_POST_PROCESS):
        invoke(ours, noise(ours))


def test_float_scores_that_the_model_also_gives_out_stay_with_tflite():
    net = Net(0, "int8")
    results = heads.single_shot(net)
    pair = Pair(net.build(*results, net.model.operations[-1].inputs[1]))
    assert pair.check(*noise(pair.cpu), steps=1e-6) and pair.on_cpu() == [DETECTION_POST_PROCESS]


@pytest.mark.parametrize(("after", "on_cpu"), [("RESHAPE", []), ("ADD", []), ("TANH", [DETECTION_POST_PROCESS])])
def test_nodes_may_follow_it(after, on_cpu):
    net, floats = Net(0, "uint8"), Net(0, "float32")
    floats.model = net.model
    boxes, classes, scores, count = heads.single_shot(net)
    operands = {"RESHAPE": [net.model.integers([2, 5])], "ADD": [net.scalar(1)]}.get(after, [])
    classes = net.model.op(after, [classes, *operands], floats.tensor((2, 5) if after == "RESHAPE" else (1, 10)))
    pair = Pair(net.build(boxes, classes, scores, count), fp16=1)
    assert pair.check(*noise(pair.cpu), steps=2e-3) and pair.on_cpu() == on_cpu


@resolvers
def test_it_survives_a_resize(resolver):
    """A wider input leaves the pool's result as it is, so that the anchors still fit."""
    net = Net(0, "uint8")
    results = heads.single_shot(net, sides=(6,))
    for pool in net.model.operations:
        if pool.name == "MAX_POOL_2D":
            pool.options["StrideW"] = 2
            pool.inputs[0].shape = (1, 6, 12, pool.inputs[0].shape[3])
    model, delegate = net.build(*results), simulator()
    ours, cpu = interpreter_for(model, delegate, resolver), interpreter_for(model, kernels=BUILT_IN)
    for width in (12, 13, 12):
        inputs = [np.resize(x, (1, 6, width, x.shape[3])) for x in noise(cpu, width)]
        assert assert_same_detections(resize_and_invoke(ours, *inputs), resize_and_invoke(cpu, *inputs), 1e-6) == 10
        assert not state_of(delegate).plans[0].refusals


def test_the_cpus_second_run_covers_it(capsys):
    net, floats = Net(0, "uint8"), Net(0, "float32")
    floats.model = net.model
    results = heads.single_shot(net)
    x = floats.input((1, 4, 4, 8))
    pair = Pair(net.build(*results, floats.binary("MUL", x, x)), fp16=1)
    inputs = noise(pair.cpu)
    inputs[-1][0, 0, 0, 0] = 1000
    assert pair.check(*inputs, steps=0) and not pair.on_cpu()
    assert state_of(pair.delegate).overflows == 1 and "half precision" in capsys.readouterr().err


@pytest.mark.parametrize("target", TARGETS)
def test_it_passes_the_check_on_a_board(target, tmp_path):
    started = start(board_with(target), model_with("int8"), tmp_path)
    assert (started.on_cpu, started.error, started.state.turned_off) == ([], 0, {}) and started.submits


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_compare_holds_it_to_tflites_kernel_with_places_left_over(dtype, tmp_path):
    (model := tmp_path / "ssd.tflite").write_bytes(model_with(dtype, max_detections=300, nms_score_threshold=0.99))
    found = compare(model, options={"device": "sim", "policy": "all"}, samples=3)
    assert found.passed and (found.layers[-1].isolated.max, found.layers[-1].in_place.max) == (0, 0)
