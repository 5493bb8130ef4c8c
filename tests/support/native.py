"""Holds the native engine to the reference, on random tasks of the kinds that its fast paths take."""

import itertools
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

from pydelegate.npu.description import (
    TABLE_LIMIT,
    AffineOp,
    Cube,
    DpuTask,
    ElementwiseOp,
    Fetch,
    MoveTask,
    PerChannel,
    Table,
    Types,
)
from pydelegate.npu.elements import ATOM_BYTES, BFLOAT16, FLOAT16, INT8
from pydelegate.simulator.constants import read_weights
from pydelegate.simulator.engines import reference
from pydelegate.simulator.engines.base import ReferenceEngine
from pydelegate.simulator.engines.reference.numbers import load, widen
from pydelegate.simulator.engines.reference.windows import _taps, convolve, is_reduction
from pydelegate.simulator.memory import Buffer, Memory
from tests.support.random_modes import MODES, RandomModes
from tests.support.random_tasks import COMBINATIONS, DATA, DATA_BYTES, RandomTasks

LAYER_DATA, LAYER_OPERANDS = 0x200_0000, 0x300_0000
KINDS = ("dense", "packed", "depthwise", "fetch", "pool")


def memory_of(contents):
    """Each buffer is an allocation of exactly its size, so that a sanitizer sees any access past it."""
    memory = Memory()
    for address, data in contents.items():
        memory.add(Buffer(address, data.copy()))
    return memory


def all_bytes(memory):
    return np.concatenate([buffer.data for buffer in memory.buffers])


def run(contents, tasks, make_engine=lambda memory: ReferenceEngine(memory, 1)):
    """All of memory after the tasks."""
    memory = memory_of(contents)
    make_engine(memory).prepare(tasks)()
    return all_bytes(memory)


def _convolve_in_order(memory, task, conv):
    """The reference, but that dense float sums are rounded after each product, in the native kernels' order."""
    if conv.depthwise or task.types.input not in (FLOAT16, BFLOAT16) or is_reduction(task):
        return convolve(memory, task, conv)
    element, lanes = task.types.input, conv.features.pixel_bytes // task.types.input.bytes
    weights = widen(read_weights(memory, task), element).astype(np.float64)
    taps = list(_taps(load(memory, conv.features, element).astype(np.float64), np.array(0), conv, task.output))
    total = np.zeros((task.output.height, task.output.width, task.channels), np.float32)
    for first, ((row, column), pixels) in itertools.product(range(0, weights.shape[3], lanes), taps):
        for channel in range(first, first + lanes):
            total += pixels[:, :, channel, None] * weights[:, row, column, channel]
    return total


def sums_in_order():
    return mock.patch.object(reference, "convolve", _convolve_in_order)


def float_result(task):
    """The type of what the task computes, if that is a float."""
    if isinstance(task, MoveTask):
        return None
    element = task.types.output if isinstance(task, DpuTask) else getattr(task, "element", FLOAT16)
    return element if element.is_float else None


def assert_like_the_reference(contents, tasks, *engine_makers):
    """Every byte must agree, but for a NaN's bits and the sign of a zero."""
    with sums_in_order():
        expected = run(contents, tasks)
        for make_engine in engine_makers:
            ours = run(contents, tasks, make_engine)
            if not np.array_equal(ours, expected):
                assert np.array_equal(ours, checked_one_by_one(contents, tasks, make_engine)), (make_engine, tasks)


def checked_one_by_one(contents, tasks, make_engine):
    """Later tasks may read those bits as anything, so each task is checked from the state that the engine left."""
    memory = memory_of(contents)
    engine = make_engine(memory)
    for task in tasks:
        expected = memory_of({buffer.address: buffer.data for buffer in memory.buffers})
        reference.run_task(expected, task)
        engine.prepare([task])()
        if element := float_result(task):
            got, wanted = (load(each, task.output, element) for each in (memory, expected))
            assert np.array_equal(got, wanted, equal_nan=True), (make_engine, task)
            expected.scatter(task.output, memory.gather(task.output))
        assert np.array_equal(all_bytes(memory), all_bytes(expected)), (make_engine, task)
    return all_bytes(memory)


def every_instruction_set(threads=(1, 2, 3)):
    from pydelegate.simulator.engines.native import NativeEngine, instruction_sets  # the sanitized build comes first

    pairs = zip(instruction_sets.supported(), itertools.cycle(threads))
    return [partial(NativeEngine, threads=count, instruction_set=each) for each, count in pairs]


def plain_task(source, output, **fields):
    task = DpuTask(Types.of(INT8), source, None, None, None, None, False, 1, 0, 0, output, None)
    return replace(task, **fields)


def dense_cube(address, surfaces, height, width):
    pitch = height * width * ATOM_BYTES
    return Cube(tuple(range(address, address + surfaces * pitch, pitch)), height, width, width * ATOM_BYTES)


class RandomLayers(RandomTasks):
    """Tasks as compilers emit them, and large enough to be cut into several tiles."""

    def __init__(self, seed):
        super().__init__(seed)
        self.memory[LAYER_DATA] = self._bytes(1 << 18)
        self.memory[LAYER_OPERANDS] = np.zeros(1 << 10, np.uint8)

    def layer(self, kind):
        height, width, surfaces = self._pick((3, 300, 2), (24, 45, 3), (7, 7, 8), (50, 21, 1), (10, 14, 5), (1, 1, 4))
        height, width = self._between(height - height // 4, height), self._between(width - width // 4, width)
        output = dense_cube(LAYER_DATA, surfaces, height, width)
        output = self._pick(output, output, replace(dense_cube(LAYER_DATA, surfaces, height, width + 1), width=width))
        if kind == "pool":
            task = self._pool(output)
            return replace(task, features=self._input(surfaces, output, task.stride))
        if kind == "fetch":
            source, self._bits = Fetch(self._input(surfaces, output, (1, 1))), 7
        else:
            source = self._layer_convolution(kind, output)
        addends = self.rng.integers(-(1 << self._bits), 1 << self._bits, surfaces * ATOM_BYTES)
        multipliers = self.rng.integers(1, 1 << 15, addends.size)
        addend, multiplier = self._per_channel_values(addends, multipliers)
        bs = self._pick(stage(addend), stage(addend, multiplier, 14), stage(addend, 1 << 14, 15))
        if self.rng.random() < 0.15:
            scale, shift = self._scale(self._bits, 14)
            whole = self._signed(12) << shift if shift < 20 else None
            bn, table = stage(self._pick(None, whole, 1), scale, shift), self._saturating_table()
            return plain_task(source, output, bs=bs, bn=bn, table=table, out_scale=1, out_shift=8)
        bn = self._pick(None, stage(relu=True), stage(relu=True, limit=self._between(0, 1 << self._bits)))
        elementwise = self._sometimes(0.8 if kind == "fetch" else 0.3, lambda: self._operand_input(output))
        if elementwise and self._pick(False, True):
            # Whole steps first, as TFLite rounds before it adds.
            bs = stage(addend, multiplier, self._bits + 8)
            bn = stage(
                self._signed(17), self._pick(256, -3), relu=self._pick(False, True), limit=self._pick(None, 65280)
            )
            self._bits = 15
            elementwise = self._operand_input(output)
        scale, shift = self._scale(self._bits, 6)
        ending = {"relu": self._pick(False, True), "out_scale": scale, "out_shift": shift}
        ending["fill"] = self._fill(output)
        return plain_task(source, output, bs=bs, bn=bn, elementwise=elementwise, out_offset=self._signed(8), **ending)

    def near_float_limits(self):
        """A task whose values lie around a power of two at which float32 stops being exact, and do not saturate."""
        source, output = dense_cube(DATA, 1, 2, 32), dense_cube(LAYER_DATA, 1, 2, 32)
        shift = self._pick(0, 0, 1, 7, 14)
        multiplier = self._pick(1, 3, -5, 1 << shift, self._signed(16) or 1)
        size = self._pick(1 << 24, 1 << 31, *((1 << bits + shift) // abs(multiplier) for bits in (21, 22, 23, 24, 25)))
        centre = self._pick(-1, 1) * min(size + self._pick(-400, -130, 0, 130), (1 << 31) - 3)
        y = centre * multiplier >> shift
        # Either an offset brings y back into range, or a scale does, and then the values straddle a tie.
        out_shift = self._pick(0, 1, 4, max(abs(y).bit_length() - 6, 0), max(abs(y).bit_length() - 8, 0))
        if out_shift > 4:
            centre = (((y >> out_shift) * 2 + 1) << out_shift - 1 << shift) // multiplier
        addends = np.clip(centre + self.rng.integers(-2, 3, ATOM_BYTES), -(1 << 31), (1 << 31) - 1)
        bs = stage(*self._per_channel_values(addends, np.full(ATOM_BYTES, multiplier)), shift)
        bn = self._pick(None, None, stage(relu=True, limit=int(np.clip(y + 1, -(1 << 31), (1 << 31) - 1))))
        step = ElementwiseOp(self._pick(*COMBINATIONS), dense_cube(DATA + 4096, 1, 2, 32), 0, 3, self._pick(0, 1))
        offset = int(np.clip(-(y >> out_shift), -(1 << 31), (1 << 31) - 1))
        ending = {"elementwise": self._pick(None, step), "out_shift": out_shift, "out_offset": offset}
        if ending["elementwise"] and self._pick(False, True):
            # BN takes y back to near zero, or on toward the limits itself.
            slope = self._pick(1, -1, 3, 256)
            addend = int(np.clip(self._pick(0, 1 << 22, -(1 << 24), 1 << 24) - y * slope, -(1 << 31), (1 << 31) - 1))
            value = y * slope + addend
            limit = self._pick(None, int(np.clip(value + 20, -(1 << 31), (1 << 31) - 1)))
            bn = stage(addend, slope, relu=limit is not None, limit=limit)
            ending |= {"out_shift": 0, "out_offset": int(np.clip(-value, -(1 << 31), (1 << 31) - 1))}
        return plain_task(Fetch(source), output, bs=bs, bn=bn, **ending)

    def _input(self, surfaces, output, stride, pixel=ATOM_BYTES):
        """Surfaces overlap, so that an image of any depth fits in the buffer."""
        height, width = (size * step for size, step in zip((output.height, output.width), stride, strict=True))
        starts = tuple(DATA + self._offset(DATA_BYTES - height * width * pixel) for _ in range(surfaces))
        return Cube(starts, height, width, width * pixel, pixel, pixel)

    def _layer_convolution(self, kind, output):
        conv = self._convolution(kind, len(output.surfaces), (1, 1))
        self._bits += conv.truncate
        if kind == "depthwise" and self.rng.random() < 0.6:
            side, step = self._pick(3, 3, 5), self._pick(1, 2)
            shape = {"kernel": (side, side), "stride": (step, step), "dilation": (1, 1), "upsampling": (1, 1)}
            conv = replace(conv, weight_bytes=side * side * conv.weight_channels, **shape)
            conv = replace(conv, weights_address=conv.weights_address & ~0xFFFF, padding=self._pair(0, side // 2))
        features = self._input(len(conv.features.surfaces), output, conv.stride, conv.features.pixel_bytes)
        return replace(conv, features=features, truncate=0)

    def _per_channel_values(self, addends, multipliers):
        operands = self.memory[LAYER_OPERANDS]
        operands[:512].view(np.int32)[: addends.size] = addends
        operands[512:].view(np.int16)[: multipliers.size] = multipliers
        return PerChannel(LAYER_OPERANDS, 32, 4), PerChannel(LAYER_OPERANDS + 512, 16, 2)

    def _saturating_table(self):
        table = self._table()
        slopes = [self._pick((0, 0), (self._between(2, 9), 0), (1, 3)) for _ in range(2)]
        self._bits = TABLE_LIMIT.bit_length()
        return Table(table.negative, table.positive, *slopes)

    def _operand_input(self, output):
        step = self._elementwise(self._input(len(output.surfaces), output, (1, 1)))
        return self._pick(step, replace(step, operand=output))


def stage(addend=None, multiplier=None, shift=0, relu=False, limit=None):
    return AffineOp(addend, multiplier, shift, shift, False, relu, limit)


def sample_jobs(seed, count):
    """Memory and tasks for `count` jobs of each sort. The memory is good until the next job is drawn."""
    random, modes = RandomLayers(seed), RandomModes(seed)
    for index in range(count):
        kind = KINDS[index % len(KINDS)]
        yield random.memory, [random.task(kind), random.task()]
        yield random.memory, [random.layer(kind)]
        yield random.memory, [random.near_float_limits()]
        for mode in itertools.islice(itertools.cycle(MODES), 3 * index, 3 * index + 3):
            yield modes.job(mode)
