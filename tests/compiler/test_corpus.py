"""Real networks: what is delegated, and whether the answers stay the CPU's."""

from contextlib import closing

import numpy as np
import pytest

from pydelegate.compiler import compile_part
from pydelegate.delegate import state_of
from pydelegate.delegate.devices import open_device
from pydelegate.host.model import Kernels, open_model
from pydelegate.host.runtime import OpResolverType
from pydelegate.options import resolve_options
from pydelegate.tools.layers.fused_tables import nearest_allowed
from tests.support.running import (
    TARGETS,
    both_chips,
    delegated,
    interpreter_for,
    invoke,
    largest_difference,
    noise,
    photo,
    simulator,
)
from tests.support.shared import SHARED, corpus_model, needs_shared, shared_files

pytestmark = needs_shared

BUILTIN = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
MOBILEDET, EFFICIENTDET = "ssdlite_mobiledet_coco_qat_postprocess", "efficientdet_tflite_lite0_int8_v1"
DEEPLAB, MOVENET = "deeplabv3_mnv2_dm05_pascal_quant", "movenet_single_pose_lightning_ptq"
CLASSIFIERS = ("mobilenet_v1_1.0_224_quant", "mobilenet_v2_1.0_224_quant", "tf2_mobilenet_v2_1.0_224_ptq")
NETWORKS = (
    *CLASSIFIERS,
    MOBILEDET,
    EFFICIENTDET,
    DEEPLAB,
    MOVENET,
    "mobilenet_v1_0.25_128_quant",
    "ssd_mobilenet_v3_int8",
    "yolo-fastest_192_face_v4",
    "pretrainedResnet_quant",
    "kws_ref_model",
    "vww_96_int8",
    "ad01_int8",
)
NEARLY_ALIKE = 8  # steps of DeepLab's scores; XNNPACK's masks need 6, and a typical pixel's class leads by 30
PHOTOS = sorted(SHARED.glob("corpus/images/*"))


def sample(interpreter):
    shape = interpreter.get_input_details()[0]["shape"]
    return photo(SHARED / "corpus/images/pets.jpg", interpreter) if len(shape) == 4 else noise(interpreter)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("path", shared_files("corpus/models/*.tflite"))
def test_every_model_runs_and_trips_no_hazard(path, target):
    """The simulator fails the invoke on a hazard."""
    for options in ({"policy": "fast"}, {"policy": "all", "fp16": 1}):
        interpreter = interpreter_for(path, delegate := simulator(target=target, **options), BUILTIN)
        inputs = noise(interpreter)
        outputs = invoke(interpreter, inputs)
        plans = state_of(delegate).plans
        assert not [refusal for plan in plans for refusal in plan.refusals.values() if "fault" in refusal.rule]
        if not any(plan.partitions for plan in plans):
            assert largest_difference(outputs, invoke(interpreter_for(path, kernels=BUILTIN), inputs)) == 0


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", NETWORKS)
@both_chips
def test_an_8_bit_network_is_one_partition(name, target, chip):
    _, plan = delegated(corpus_model(name), target=target, policy="all", chip=chip)
    assert [op.index for op in plan.graph.operations if op.macs and op.index in plan.refusals] == []
    assert sum(any(op.macs for op in partition.operations) for partition in plan.partitions) == 1


@pytest.mark.parametrize("name", [*NETWORKS, "keras_lstm_mnist_ptq"])
@both_chips
def test_every_layer_is_within_one_step_and_every_fusion_within_two(name, chip):
    _, plan = delegated(corpus_model(name), policy="all", chip=chip)
    claimed = [op for partition in plan.partitions for op in partition.operations]
    kept = {tensor.index for op in claimed for tensor in (*op.inputs, *op.outputs) if tensor and tensor.data is None}
    reference = open_model(corpus_model(name), kernels=Kernels.REFERENCE, keep=kept)
    invoke(reference, sample(reference))
    read = {node.origins[0]: node for partition in plan.partitions for node in partition.network.nodes}
    fused = {node.origins for partition in plan.partitions for node in partition.rewritten.nodes}
    assert read
    with closing(open_device(resolve_options({"device": "sim", "threads": "1", "chip": chip}))) as device:
        for nodes in {*((index,) for index in read), *fused}:
            members = [read[index] for index in sorted(nodes) if index in read]
            program = compile_part(members, members[-1].outputs, plan.settings)
            expected = [reference.get_tensor(binding.tensor) for binding in program.outputs]
            results = [np.empty_like(values) for values in expected]
            with closing(device.load(program)) as loaded:
                loaded.run([reference.get_tensor(binding.tensor) for binding in program.inputs], results)
            # A fused function is held to its value within one step of the convolution's result.
            operations = [op for op in claimed if op.index in nodes]
            expected[0] = nearest_allowed(operations, results[0], expected[0], lambda t: reference.get_tensor(t.index))
            assert largest_difference(results, expected) <= min(len(nodes), 2), nodes


@pytest.mark.parametrize("name", CLASSIFIERS)
@both_chips
def test_top_1_is_the_cpus_on_imagenet(name, chip):
    ours, cpu = (
        delegated(corpus_model(name), BUILTIN, chip=chip)[0],
        interpreter_for(corpus_model(name), kernels=BUILTIN),
    )
    images = [photo(path, cpu) for path in SHARED.glob("corpus/eval/imagenet/*.jpg")]
    assert len(images) == 125
    differing = sum(invoke(ours, image)[0].argmax() != invoke(cpu, image)[0].argmax() for image in images)
    assert differing <= 5


def test_half_precision_keeps_top_1_on_cifar():
    path = corpus_model("pretrainedResnet")
    (ours, plan), cpu = delegated(path, BUILTIN, fp16=1, policy="all"), interpreter_for(path, kernels=BUILTIN)
    assert not plan.refusals
    images = np.load(SHARED / "corpus/eval/cifar10.npz")["images"].astype(np.float32)[:, None]
    agreeing = sum(invoke(ours, [image])[0].argmax() == invoke(cpu, [image])[0].argmax() for image in images)
    assert agreeing >= 198


def overlap(a, b):
    sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    return sides.prod() / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - sides.prod())


def detections(interpreter, path):
    boxes, classes, scores, _ = invoke(interpreter, photo(path, interpreter))
    return list(zip(boxes[0], classes[0], scores[0], strict=True))


@pytest.mark.parametrize("name", [MOBILEDET, EFFICIENTDET])
@both_chips
def test_a_detector_finds_the_cpus_boxes(name, chip):
    ours = delegated(corpus_model(name), BUILTIN, policy="all", chip=chip)[0]
    cpu = interpreter_for(corpus_model(name), kernels=BUILTIN)
    overlaps = []
    for path in PHOTOS:
        found = detections(ours, path)
        for box, kind, score in detections(cpu, path):
            if score >= 0.5:
                overlaps.append(max((overlap(box, other) for other, same, _ in found if same == kind), default=0))
    assert len(overlaps) >= len(PHOTOS)
    assert min(overlaps) >= 0.8


@both_chips
def test_deeplab_gives_the_cpus_mask(chip):
    """A pixel may differ only where the CPU itself scores the two classes nearly alike."""
    path = corpus_model(DEEPLAB)
    ours, plan = delegated(path, BUILTIN, policy="all", chip=chip)
    scores = plan.graph.operations[-1].input(0).index
    cpu, shares = open_model(path, kernels=Kernels.BUILT_IN, keep={scores}), []

    def shortfall(mask):
        values = cpu.get_tensor(scores).astype(int)
        return (values.max(-1) - np.take_along_axis(values, mask[..., None], -1)[..., 0]).max()

    for image in (photo(path, cpu) for path in PHOTOS):
        mask = invoke(ours, image)[0]
        shares.append(np.mean(mask == invoke(cpu, image)[0]))
        assert shortfall(mask) <= NEARLY_ALIKE < shortfall(mask + 1 - 21 * (mask == 20))
    assert np.mean(shares) >= 0.98
