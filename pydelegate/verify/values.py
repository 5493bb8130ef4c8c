"""The check's arithmetic: how far a board's values may be off, how varied they are, and noise that varies them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.driver.probe import Probe
from pydelegate.npu.access import cubes_read
from pydelegate.npu.description import (
    SPARE_BYTE,
    ChannelMaxTask,
    Convolution,
    Cube,
    Description,
    DpuTask,
    MoveTask,
    output_element,
)
from pydelegate.npu.elements import BFLOAT16, Element
from pydelegate.program import Program
from pydelegate.simulator.engines.reference.numbers import narrow, widen
from pydelegate.simulator.memory import Memory
from pydelegate.verify.cases.builder import random_values

LaneValues = NDArray[Any]  # indexed by surface, row, column and lane
Tensors = list[NDArray[Any]]

FLOAT_STEPS = 256  # as many as 8 bits have, which is 4 to 8 of a float16's last places
_LARGEST_HALF = 65504.0
_LEAST_STEP = 2.0**-15  # hazard 33: cores differ by about half of this
# A whole run in floats may meet another core than its layers did, and that difference grows from layer to layer.
_WHOLE_RUN_MOST, _WHOLE_RUN_MEAN = 1 / 16, 1 / 256  # of a tensor's range
_SAMPLE_ATOMS = 512
_SEED = 1
# How far noise reaches either way from zero: first the usual, and then for layers that amplify or shrink it.
NOISE_LEVELS = ((255, 1.0), (24, 1 / 32), (3, 32.0))  # for integers, and for floats


def values_of(memory: Memory, task: Description) -> LaneValues:
    element = output_element(task)
    return widen(memory.gather(task.output).view(element.dtype), element)


def defined_bytes(task: Description, written: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Mark the bytes of a task's output that a board must get right. Unused lanes may hold anything."""
    defined = np.ones(written.shape, bool)
    if isinstance(task, MoveTask | ChannelMaxTask):  # either may fill only a part of its last atom
        defined[-1, -1, -1] = written[-1, -1, -1] != SPARE_BYTE
    elif task.fill and not task.fill.proven:
        surface, first = divmod(task.fill.first * output_element(task).bytes, written.shape[-1])
        defined[surface + 1 :] = defined[surface : surface + 1, ..., first:] = False
    return defined


def within_range(
    task: Description, found: LaneValues, lowest: LaneValues, highest: LaneValues
) -> tuple[LaneValues, LaneValues, LaneValues]:
    """Return what `error_in_steps` measures: the values found, the nearest that the range allows, and their steps."""
    element = output_element(task)
    if not element.is_float:
        return found, np.clip(found, lowest, highest), np.broadcast_to(1, found.shape)
    # Nobody has measured what silicon makes of NaN, or whether it overflows to infinity.
    largest = _LARGEST_HALF if element.bits == 16 else float(np.finfo(np.float32).max)
    found, lowest, highest = (np.clip(each.astype(np.float64), -largest, largest) for each in (found, lowest, highest))
    allowed = np.where(np.isnan(highest), found, np.fmin(np.fmax(found, lowest), highest))
    scale = 2 if element is BFLOAT16 else 1  # whose last place is itself up to two steps
    return found, allowed, scale * _float_steps(highest)


def _float_steps(values: LaneValues) -> LaneValues:
    """Return the size of a step for each float: a share of its own size, or of its lane's median if that is larger.

    A sum in another order errs by a share of its terms. Neither a mask of -65504 nor an unused lane raises the median.
    """
    sizes = np.abs(np.nan_to_num(values))
    usual = [lane[(lane > 0) & (lane < _LARGEST_HALF)] for lane in _sample(sizes).T]
    floors = [np.median(lane) if lane.size else 0 for lane in usual]
    steps: LaneValues = np.maximum(np.maximum(sizes, floors) / FLOAT_STEPS, _LEAST_STEP)
    return steps


def seeded_inputs(program: Program) -> Tensors:
    random = np.random.default_rng(_SEED)
    return [random_values(random, binding.shape, binding.dtype) for binding in program.inputs]


def blank_outputs(program: Program) -> Tensors:
    return [np.empty(binding.shape, binding.dtype) for binding in program.outputs]


def outputs_of(probe: Probe, program: Program) -> Tensors:
    probe.read_outputs(outputs := blank_outputs(program))
    return outputs


def runs_agree(found: Tensors, expected: Tensors, exactly: bool) -> bool:
    """Whether two runs gave the same tensors. Unless `exactly`, they may differ as floats do between cores."""
    return all(_tensors_agree(*pair, exactly) for pair in zip(found, expected, strict=True))


def _tensors_agree(found: NDArray[Any], expected: NDArray[Any], exactly: bool) -> bool:
    if np.array_equal(found, expected, equal_nan=found.dtype.kind == "f"):
        return True
    found, expected = (
        np.nan_to_num(np.clip(each.astype(np.float64), -_LARGEST_HALF, _LARGEST_HALF)) for each in (found, expected)
    )
    errors, spread = np.abs(found - expected), np.ptp(expected)
    return not exactly and errors.max() <= spread * _WHOLE_RUN_MOST and errors.mean() <= spread * _WHOLE_RUN_MEAN


def _sample(values: LaneValues) -> LaneValues:
    atoms = values.reshape(-1, values.shape[-1])
    return atoms[:: len(atoms) // _SAMPLE_ATOMS | 1]


def variety(memory: Memory, task: Description) -> float:
    """Return the share of a task's results that are at no limit, and over a step from their neighbours."""
    element = output_element(task)
    stored = memory.gather(task.output).view(element.dtype)
    real = task.fill.first if not isinstance(task, MoveTask | ChannelMaxTask) and task.fill else stored.size
    # Neighbouring pixels, since a layer that gives only its biases still differs from channel to channel.
    values = widen(_sample(stored) if stored.shape[1:3] != (1, 1) else stored.reshape(-1, 1)[:real], element)[:, :real]
    if len(values) < 2:
        return 0
    step = np.abs(values[1:]) / FLOAT_STEPS if element.is_float else 1
    with np.errstate(invalid="ignore"):
        varied = (np.abs(np.diff(values, axis=0)) > step) & (values[1:] > values.min()) & (values[1:] < values.max())
    return float(varied.mean())


def noise_for(task: Description, level: int, random: np.random.Generator) -> Iterator[tuple[Cube, NDArray[np.uint8]]]:
    """Yield new contents for each cube that the task reads."""
    elements: tuple[Element, ...] = (output_element(task),)
    zero = 0
    if isinstance(task, DpuTask):
        elements = (task.types.input, task.types.working)
        zero = task.source.pad_values[0] if isinstance(task.source, Convolution) else 0
    for cube, element in zip(cubes_read(task), elements, strict=False):
        count, (whole, fraction) = cube.atoms * cube.pixel_bytes // element.bytes, NOISE_LEVELS[level]
        if element.is_float:
            values: LaneValues = random.uniform(-fraction, fraction, count).astype(np.float32)
        else:
            values = random.integers(max(zero - whole, -128), max(min(zero + whole, 127), zero), count, endpoint=True)
        yield cube, narrow(values, element).view(np.uint8)
