import itertools
from contextlib import closing

import numpy as np
import pytest

import pydelegate
from pydelegate.delegate import state_of
from pydelegate.delegate.devices import open_simulator
from pydelegate.host.model import open_model
from pydelegate.npu.commands import KernelDriver
from pydelegate.options import Options
from pydelegate.verify.cases import CASES
from tests.support.boards import program_for, run
from tests.support.opencl import needs_opencl
from tests.support.shared import corpus_model, needs_shared

EIGHT_BIT_NETWORKS = [
    "ad01_int8",
    "deeplabv3_mnv2_dm05_pascal_quant",
    "efficientdet_tflite_lite0_int8_v1",
    "keras_lstm_mnist_ptq",
    "kws_ref_model",
    "mobilenet_v1_0.25_128_quant",
    "mobilenet_v1_1.0_224_quant",
    "mobilenet_v2_1.0_224_quant",
    "movenet_single_pose_lightning_ptq",
    "pretrainedResnet_quant",
    "ssd_mobilenet_v3_int8",
    "ssdlite_mobiledet_coco_qat_postprocess",
    "tf2_mobilenet_v2_1.0_224_ptq",
    "vww_96_int8",
    "yolo-fastest_192_face_v4",
]


def partition_outputs(name, target, engine):
    """Every tensor that the simulator gives back, on the second of two inputs."""
    delegate = pydelegate.load(device="sim", target=target, engine=engine, policy="all")
    interpreter = open_model(corpus_model(name), [delegate], experimental_preserve_all_tensors=True)
    rng = np.random.default_rng(0)
    for _ in range(2):
        for tensor in interpreter.get_input_details():
            interpreter.set_tensor(tensor["index"], rng.integers(0, 256, tensor["shape"]).astype(tensor["dtype"]))
        interpreter.invoke()
    partitions = state_of(delegate).plans[0].partitions
    return [interpreter.get_tensor(output.tensor) for partition in partitions for output in partition.program.outputs]


@needs_shared
@needs_opencl
@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
@pytest.mark.parametrize(("name", "target"), list(zip(EIGHT_BIT_NETWORKS, itertools.cycle(["rocket", "rknpu"]))))
def test_a_network_gives_the_native_engines_bytes(name, target):
    ours, expected = (partition_outputs(name, target, engine) for engine in ("opencl", "native"))
    assert any(np.ptp(output) for output in expected)
    for output, wanted in zip(ours, expected, strict=True):
        assert np.array_equal(output, wanted)


@needs_opencl
@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case.dtype != "float32"])
def test_each_8_bit_case_of_the_doctor_gives_the_native_engines_bytes(case):
    program = program_for(KernelDriver.RKNPU, case, CASES[case].cores)
    cores, outputs = tuple(range(CASES[case].cores)), []
    for engine in ("opencl", "native"):
        with closing(open_simulator(Options(target=KernelDriver.RKNPU, engine=engine, cores=cores))) as device:
            outputs.append(run(device.load(program), program))
    assert np.array_equal(*outputs)
