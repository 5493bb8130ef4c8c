"""Models as today's exporters write them run with the delegate loaded, and the float ones give float32's results."""

import numpy as np
import pytest
from PIL import Image

from pydelegate.delegate import state_of
from pydelegate.host import model as host
from pydelegate.host.runtime import OpResolverType
from pydelegate.tools.compare import compare
from pydelegate.tools.feeds import noise_feeds
from tests.support.pair import BUILT_IN
from tests.support.running import TARGETS, interpreter_for, invoke, simulator
from tests.support.shared import SHARED, needs_shared, shared_files
from tests.support.tools import OPTIONS
from tests.support.unquantised import with_float_weights

# Each setting takes one target, since the simulator needs a minute for all these models on both.
SETTINGS = [{"policy": "fast", "target": "rknpu"}, {"fp16": 1, "policy": "all", "target": "rocket"}]
IMAGENET = ((123.7, 116.3, 103.5), (58.4, 57.1, 57.4))


def recent(name):
    return SHARED / "corpus" / "recent" / f"{name}.tflite"


def photo(name, mean=0, std=255):
    def inputs(details):
        shape = details[0]["shape"]
        pixels = np.asarray(Image.open(SHARED / "corpus" / "images" / name).convert("RGB").resize((shape[2],) * 2))
        values = np.float32((pixels - np.array(mean)) / std)[None]
        return [values if shape[-1] == 3 else values.transpose(0, 3, 1, 2)]

    return inputs


def padded_sentence(details):
    """90 tokens between BERT's first and last, then padding."""
    tokens = np.zeros((1, 128), np.int32)
    tokens[0, :92] = [101, *np.random.default_rng(0).integers(999, 1024, 90), 102]
    return [tokens, np.int32(tokens > 0)]


def padded_utterances(details):
    """Normalised features, as the model's own tests have."""
    rng, (frames, batch, _) = np.random.default_rng(0), details[0]["shape"]
    return [np.float32(rng.normal(size=details[0]["shape"])), np.arange(frames) >= rng.integers(50, frames, (batch, 1))]


FLOAT_MODELS = {
    "deit_tiny_2_layers_hybrid": photo("parrot.jpg", *IMAGENET),
    "face_landmark": photo("face.jpg"),
    "hand_landmark_lite": photo("astronaut.jpg"),
    "minilm_2_layers_hybrid": padded_sentence,
    "mobilenet_v1_0.25_224_float": photo("parrot.jpg", 127.5, 127.5),
    "palm_detection_lite": photo("astronaut.jpg"),
    "pose_detection": photo("astronaut.jpg", 127.5, 127.5),
    "torchaudio_conformer": padded_utterances,
    "yolov5n_640_fp16": photo("pets.jpg"),
    "yolov8n_224_hybrid": photo("pets.jpg"),
    "yolov8n_320_fp16": photo("pets.jpg"),
}


def cosine(first, second):
    first, second = (values.astype(np.float64).ravel() for values in (first, second))
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


@pytest.mark.parametrize("options", SETTINGS, ids=["default", "all"])
@pytest.mark.parametrize("path", shared_files("corpus/recent/*.tflite"))
def test_it_runs(path, options):
    interpreter = host.open_model(path, [simulator(**options)])
    host.invoke(path, interpreter, next(noise_feeds(interpreter, 1, seed=0)))
    assert all(np.isfinite(interpreter.get_tensor(each["index"])).all() for each in interpreter.get_output_details())


@needs_shared
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_half_precision_gives_float32s_outputs_on_real_inputs(name):
    delegate, content = simulator(fp16=1, target="rknpu"), recent(name).read_bytes()
    ours = interpreter_for(content, delegate, BUILT_IN)
    exact = interpreter_for(with_float_weights(content) if "hybrid" in name else content, kernels=OpResolverType.AUTO)
    inputs, state = FLOAT_MODELS[name](ours.get_input_details()), state_of(delegate)
    cosines = list(map(cosine, invoke(ours, inputs), invoke(exact, inputs)))
    assert min(cosines) >= 0.999
    (plan,) = state.plans
    assert state.overflows == 0 and not any(op.macs for op in plan.graph.operations if op.index in plan.refusals)


@needs_shared
@pytest.mark.parametrize("target", TARGETS)
def test_a_model_whose_activations_overflow_gives_the_cpus_result_and_says_so(target, capsys):
    path = recent("prisma-net_fp16")
    ours, cpu = interpreter_for(path, simulator(fp16=1, target=target), BUILT_IN), interpreter_for(path, None, BUILT_IN)
    inputs = photo("astronaut.jpg")(ours.get_input_details())
    np.testing.assert_equal(invoke(ours, inputs), invoke(cpu, inputs))
    assert capsys.readouterr().err.count("half precision cannot hold") == 1


@needs_shared
@pytest.mark.parametrize(
    "name", ["face_landmark", "minilm_2_layers_hybrid", "minilm_2_layers_int8", "yamnet_int8", "yolov8n_320_nchw_int8"]
)
def test_compare_passes(name):
    """TFLite's reference kernels need minutes for all the models, so `python -m benchmarks.recent` has the others."""
    result = compare(recent(name), options=OPTIONS | {"fp16": "1", "target": "rknpu"}, samples=1)
    assert result.passed and all(layer.isolated for layer in result.layers if layer.bound is not None)
