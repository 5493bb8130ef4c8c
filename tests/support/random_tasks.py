"""Random task descriptions, with every mode and extreme operands, to hold an engine to the reference."""

import numpy as np

from pydelegate.npu.description import (
    TABLE_ENTRIES,
    AffineOp,
    Combine,
    Convolution,
    Cube,
    DpuTask,
    ElementwiseOp,
    Fetch,
    InputConverter,
    LaneFill,
    PerChannel,
    Pooling,
    PoolTask,
    Table,
    Types,
)
from pydelegate.npu.elements import ATOM_BYTES, INT8
from pydelegate.simulator.machine import Machine

CONSTANTS, SMALL_SHORTS, SMALL_INTS, DATA = 0x10_0000, 0x20_0000, 0x30_0000, 0x100_0000
CONSTANT_BYTES, OPERAND_BYTES, DATA_BYTES = 1 << 19, 1 << 13, 1 << 18
COMBINATIONS = [combine for combine in Combine if combine != Combine.DIVIDE]


class RandomTasks:
    """Cubes lie anywhere in one buffer, so tasks read each other's results and sometimes write over their inputs.

    A saturated output would hide any error. So `_bits` follows the size of the values from stage to stage, and
    most operands and shifts are chosen to suit it. A few are extreme.
    """

    def __init__(self, seed, element=INT8):
        self.rng, self.element = np.random.default_rng(seed), element
        self.floats, self.lanes = element.is_float, element.lanes
        self.memory = {
            CONSTANTS: self._bytes(CONSTANT_BYTES),
            SMALL_SHORTS: self.rng.integers(-128, 128, OPERAND_BYTES // 2, np.int16).view(np.uint8),
            SMALL_INTS: self.rng.integers(-128, 128, OPERAND_BYTES // 4, np.int32).view(np.uint8),
            DATA: self._bytes(DATA_BYTES),
        }
        self._bits = 0

    def run(self, engine, tasks):
        """The data buffer after the tasks."""
        machine = Machine(engine)
        for address, data in self.memory.items():
            machine.write(buffer := machine.allocate(address, data.size), 0, data)
        machine.engine.prepare(tasks)()
        result = machine.read(buffer, 0, DATA_BYTES).copy()
        machine.close()
        return result

    def task(self, kind=None):
        kind = kind or self._pick("dense", "depthwise", "fetch", *(() if self.floats else ("packed", "pool")))
        height, width, surfaces = self._between(1, 9), self._between(1, 14), self._between(1, 5)
        if kind == "pool":
            return self._pool(self.cube(surfaces, height, width))
        if kind == "fetch":
            source = Fetch(self.cube(surfaces, height, width), self._pick(1, 1, 2, 3))
            width, self._bits = width * source.repeat, 7
        else:
            source = self._convolution(kind, surfaces, (height + self._between(0, 4), width + self._between(0, 6)))
        spare = self._pick(0, 0, 1, 3)
        written = self.cube(surfaces + spare, height, width)
        shape = (height, width, written.line_stride, written.pixel_stride)
        output = Cube(written.surfaces[:surfaces], *shape)
        bs, bn = self._sometimes(0.6, self._stage), self._sometimes(0.4, self._stage)
        table = None if self.floats else self._sometimes(0.3, self._table)
        elementwise = self._sometimes(0.5, lambda: self._elementwise(output))
        scale, shift = (1, 0) if self.floats else self._scale(self._bits, 7)
        return DpuTask(
            types=Types.of(self.element),
            source=source,
            bs=bs,
            bn=bn,
            table=table,
            elementwise=elementwise,
            relu=self._pick(False, False, True),
            out_scale=scale,
            out_shift=shift,
            out_offset=0 if self.floats else self._operand(5),
            output=output,
            spare=Cube(written.surfaces[surfaces:], *shape) if spare else None,
            fill=self._fill(output),
        )

    def cube(self, surfaces, height, width):
        pixel = ATOM_BYTES * self._pick(1, 1, 1, 2)
        line = width * pixel + ATOM_BYTES * self._pick(0, 0, 3)
        pitch = height * line + ATOM_BYTES * self._pick(0, 5)
        start = DATA + self._offset(DATA_BYTES - surfaces * pitch)
        return Cube(tuple(range(start, start + surfaces * pitch, pitch)), height, width, line, pixel)

    def _fill(self, output):
        channels = len(output.surfaces) * self.lanes
        first = self._between(max(channels - 2 * self.lanes, self.lanes // 2), channels - 1)
        return self._sometimes(0.3, lambda: LaneFill(first, 0x4400 if self.floats else self._between(0, 255)))

    def _bytes(self, size):
        if self.floats:  # small whole numbers, whose sums are exact in any order
            return self.rng.integers(-3, 4, size // 2).astype(np.float16).view(np.uint8)
        return self.rng.integers(0, 256, size, np.uint8)

    def _pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def _between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def _pair(self, low, high):
        return self._between(low, high), self._between(low, high)

    def _signed(self, bits):
        low, high = -(1 << bits - 1), (1 << bits - 1) - 1
        return self._pick(low, high, *(self._between(low, high) for _ in range(6)))

    def _offset(self, room):
        return ATOM_BYTES * self._between(0, room // ATOM_BYTES)

    def _sometimes(self, chance, make):
        return make() if self.rng.random() < chance else None

    def _operand(self, bits):
        return self._signed(32 if self.rng.random() < 0.05 else min(bits + 1, 32))

    def _shift(self, suitable):
        return self._pick(0, 47) if self.rng.random() < 0.05 else min(max(suitable, 0), 47)

    def _scale(self, bits, wanted_bits):
        """A multiplier and a shift. Short multipliers give ties to round."""
        multiplier = self._signed(self._pick(3, 8, 16)) or 1
        return multiplier, self._shift(bits + abs(multiplier).bit_length() - 1 - wanted_bits)

    def _per_channel(self, item_bytes):
        base = CONSTANTS if self.floats or self.rng.random() < 0.05 else {2: SMALL_SHORTS, 4: SMALL_INTS}[item_bytes]
        return PerChannel(base + self._offset(OPERAND_BYTES // 2), self._pick(32, 64), item_bytes)

    def _convolution(self, kind, surfaces, size):
        kernel, depthwise = self._pick((1, 1), self._pair(1, 5)), kind == "depthwise"
        converter = None
        if kind == "packed":
            channels = self._pick(1, 3, 4)
            start = DATA + self._between(0, DATA_BYTES // 2)
            features = Cube((start,), *size, (size[1] + self._between(0, 5)) * channels, channels, channels)
            scales, shifts = zip(*(self._scale(8, 7) for _ in range(channels)), strict=True)
            converter = self._pick(None, InputConverter(tuple(self._signed(9) for _ in scales), scales, shifts))
        else:
            features = self.cube(surfaces if depthwise else self._between(1, 11), *size)
        atoms = len(features.surfaces)
        channels = (atoms + (atoms % 4 == 3 and (depthwise or self.floats))) * self.lanes
        kernels = 1 if depthwise else surfaces * self.lanes - self._between(0, self.lanes - 1)
        weight_bytes = kernels * kernel[0] * kernel[1] * channels * ATOM_BYTES // self.lanes
        upsampling = (1, 1) if kind == "packed" else self._pick((1, 1), (1, 1), self._pair(1, 3))
        pads = (0, 0) if self.floats else (self._signed(8), self._signed(8))
        terms = kernel[0] * kernel[1] * (1 if depthwise else atoms * features.pixel_bytes)
        truncate = 0 if self.floats else self._pick(0, 0, 1, 6)
        self._bits = 13 + terms.bit_length() // 2 - truncate
        return Convolution(
            features=features,
            converter=converter,
            depthwise=depthwise,
            weights_address=CONSTANTS + self._offset(CONSTANT_BYTES - weight_bytes),
            weight_channels=channels,
            kernels=kernels,
            kernel=kernel,
            stride=self._pick((1, 1), self._pair(1, 3)) if upsampling == (1, 1) else (1, 1),
            dilation=self._pair(1, 2),
            upsampling=upsampling,
            padding=tuple(self._between(0, side - 1) for side in kernel),
            pad_values=pads if depthwise else (pads[0], pads[0]),
            truncate=truncate,
            weight_offset=0 if self.floats else self._pick(0, self._signed(8), self._per_channel(2)),
            weight_bytes=weight_bytes,
            keeps_weights=False,
            keeps_features=False,
        )

    def _stage(self):
        addend = self._pick(None, self._constant(np.float32, self._bits - 1), self._per_channel(4))
        multiplier = self._pick(None, self._constant(np.float16, self._pick(2, 8, 15)), self._per_channel(2))
        prelu, relu = multiplier is not None and self._pick(False, False, False, True), self._pick(False, False, True)
        shift = negative_shift = 0
        if multiplier is not None and not self.floats:
            self._bits += 6 if isinstance(multiplier, PerChannel) else abs(multiplier).bit_length()
            shift = self._shift(self._bits - self._pick(8, 14, 20, 31))
            negative_shift = self._pick(shift, shift, self._shift(shift + 2))
            self._bits = min(max(self._bits - shift, 1), 31)
        limit = self._sometimes(0.5 * relu, lambda: self._constant(np.float32, self._bits + 1))
        return AffineOp(None if prelu else addend, multiplier, shift, negative_shift, prelu, relu, limit)

    def _constant(self, float_type, bits):
        if self.floats:
            return int(float_type(self._signed(8) / 30).view(f"i{np.dtype(float_type).itemsize}"))
        return self._operand(max(bits, 1)) if float_type is np.float32 else self._signed(bits + 1)

    def _table(self):
        entries = self.rng.integers(-(1 << 15), 1 << 15, (2, TABLE_ENTRIES)).tolist()
        slopes = [self._scale(self._bits, 14) for _ in range(2)]
        self._bits = 15
        return Table(*map(tuple, entries), *((scale, min(shift, 31)) for scale, shift in slopes))

    def _elementwise(self, output):
        surfaces, combine = len(output.surfaces), self._pick(*COMBINATIONS)
        broadcast = Cube(self.cube(surfaces, 1, 1).surfaces, output.height, output.width, 0, 0)
        cubes = (self.cube(surfaces, output.height, output.width), broadcast, output)
        if self.floats:
            return ElementwiseOp(combine, self._pick(*cubes), 0, 1, 0)
        scale = self._scale(7, 6 if combine == Combine.MULTIPLY else self._bits)
        self._bits = min(self._bits + 5 * (combine == Combine.MULTIPLY), 31)
        return ElementwiseOp(combine, self._pick(*cubes, self._operand(7)), self._operand(6), *scale)

    def _pool(self, output):
        kernel = self._pair(1, 8)
        reciprocals = self._pick(tuple(65536 // side for side in kernel), self._pair(0, (1 << 17) - 1))
        if self.floats:
            reciprocals = tuple(int(np.float16(65504 / side).view(np.uint16)) for side in kernel)
        return PoolTask(
            method=self._pick(*Pooling),
            features=self.cube(len(output.surfaces), *self._pair(1, 14)),
            kernel=kernel,
            stride=self._pair(1, 3),
            padding=tuple(self._between(0, side - 1) for side in kernel),
            pad_value=0 if self.floats else self._signed(8),
            reciprocals=reciprocals,
            output=output,
            element=self.element,
            fill=self._fill(output),
        )
