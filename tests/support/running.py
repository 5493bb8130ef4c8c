"""Runs a model on TFLite's reference kernels and through the delegate."""

import numpy as np
import pytest
from PIL import Image

import pydelegate
from pydelegate.delegate import state_of
from pydelegate.host.runtime import Interpreter, OpResolverType
from pydelegate.npu.chip import CHIPS
from pydelegate.npu.core_state import CoreState
from pydelegate.npu.decode import load_job
from pydelegate.tools.jobs import REGION_ADDRESSES
from tests.support.hazards import broken_as_reported

HALF_STEP = 2**-10  # of the largest result, for a bound that is `relative`
TARGETS = ("rocket", "rknpu")
both_chips = pytest.mark.parametrize("chip", list(CHIPS))


def interpreter_for(model, delegate=None, kernels=OpResolverType.BUILTIN_REF, **options):
    """`model` is a path, or a file's bytes."""
    source = {"model_content": model} if isinstance(model, bytes) else {"model_path": str(model)}
    delegates = [delegate] if delegate else []
    interpreter = Interpreter(
        **source, experimental_delegates=delegates, experimental_op_resolver_type=kernels, **options
    )
    interpreter.allocate_tensors()
    return interpreter


def simulator(**options):
    """A delegate that claims even the tiny models of tests."""
    return pydelegate.load(**{"device": "sim", "policy": "all", "threads": 1, **options})


def delegated(model, kernels=OpResolverType.BUILTIN_REF, **options):
    """An interpreter on the simulator, and the plan of its main subgraph."""
    delegate = pydelegate.load(device="sim", threads=1, **options)
    interpreter = interpreter_for(model, delegate, kernels)
    return interpreter, state_of(delegate).plans[0]


def invoke(interpreter, inputs):
    for details, values in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], values)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def resize_and_invoke(interpreter, *inputs):
    for details, values in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.resize_tensor_input(details["index"], values.shape)
    interpreter.allocate_tensors()
    return invoke(interpreter, inputs)


def random_values(shape=(1, 6, 6, 4), seed=0, dtype=np.int8):
    """Whole numbers from -128 to 127, for one tensor."""
    return np.random.default_rng(seed).integers(-128, 128, shape).astype(dtype)


def noise(interpreter, seed=0):
    rng = np.random.default_rng(seed)
    return [
        rng.integers(0, 256, details["shape"]).astype(details["dtype"])
        if np.dtype(details["dtype"]).itemsize == 1
        else rng.normal(size=details["shape"]).astype(details["dtype"])
        for details in interpreter.get_input_details()
    ]


def photo(path, interpreter):
    (details,) = interpreter.get_input_details()
    _, height, width, channels = details["shape"]
    pixels = np.asarray(Image.open(path).convert("RGB" if channels == 3 else "L").resize((width, height)))
    pixels = pixels.reshape(details["shape"])
    return [(pixels ^ 0x80).view(np.int8) if details["dtype"] == np.int8 else pixels]


def largest_difference(ours, theirs):
    assert [(a.shape, a.dtype) for a in ours] == [(b.shape, b.dtype) for b in theirs]
    return max(np.abs(a.astype(np.float64) - b).max() for a, b in zip(ours, theirs, strict=True))


def assert_close(actual, expected, steps=1):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=0, atol=steps, equal_nan=False)


def assert_matches_reference(model, bound, inputs=None, relative=False, **options):
    """Every node runs on the NPU, clear of hazards, and every output is within `bound` of TFLite's."""
    reference = interpreter_for(model)
    interpreter, plan = delegated(model, policy="all", **options)
    assert {index: str(refusal) for index, refusal in plan.refusals.items()} == {}
    for partition in plan.partitions:
        tasks = (task for job in registers_of(partition.program) for task in job)
        assert [number for task in tasks for number in broken_as_reported(task)] == []
    inputs = noise(reference) if inputs is None else inputs
    inputs = (
        [values.astype(np.float16).astype(values.dtype) if values.dtype == np.float32 else values for values in inputs]
        if relative
        else inputs
    )
    expected = invoke(reference, inputs)
    step = HALF_STEP * max(np.abs(values).max() for values in expected) if relative else 1
    assert largest_difference(invoke(interpreter, inputs), expected) <= bound * step
    return plan


def placed_on_npu(delegate, subgraph=0):
    plan = state_of(delegate).plans[subgraph]
    return sorted(operation.index for partition in plan.partitions for operation in partition.operations)


def computing_tasks(plan):
    """Every task but the receipts."""
    return [task for partition in plan.partitions for task in partition.program.tasks if task.nodes]


def registers_of(program):
    """For each job, the registers that each task starts with."""
    commands = program.linked_commands(REGION_ADDRESSES).tolist()
    for job in program.jobs:
        yield list(
            load_job([commands[task.offset // 8 :][: task.words] for task in job.tasks], CoreState(chip=program.chip))
        )
