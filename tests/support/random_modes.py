"""Random jobs of the modes beyond 8 bits throughout: floats, wide results, moves and computed weights."""

import math
from dataclasses import replace

import numpy as np

from pydelegate.npu.description import (
    AffineOp,
    ChannelMaxTask,
    Combine,
    Cube,
    DpuTask,
    ElementwiseOp,
    Fetch,
    LaneFill,
    Move,
    MoveTask,
    PerChannel,
    Table,
    Types,
)
from pydelegate.npu.elements import ATOM_BYTES, BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, INT32
from pydelegate.simulator.engines.reference.numbers import narrow
from tests.support.random_tasks import CONSTANTS, DATA, DATA_BYTES, SMALL_INTS, RandomTasks

OUTPUT, ADDENDS = 0x200_0000, 0x300_0000
MODES = ("dense", "depthwise", "fetch", "table", "pool", "wide", "words", "move", "maximum", "computed", "computed8")
_SIZES = ((1, 1), (3, 5), (9, 14), (1, 150), (70, 1), (21, 23))
_SPECIAL = [math.inf, -math.inf, math.nan, 65504, -0.0, 6e-8, 3e-5]


class RandomModes(RandomTasks):
    def __init__(self, seed):
        super().__init__(seed)
        self._memories = {INT8: self.memory | {OUTPUT: self._bytes(DATA_BYTES)}}

    def job(self, mode):
        """Memory, and tasks."""
        task = getattr(self, f"_{mode}_task")()
        return self.memory, task if isinstance(task, list) else [task]

    def _use(self, element):
        """Floats have all their bits, and a few of the features are infinite, NaN or tiny."""
        self.element, self.floats, self.lanes = element, element.is_float, element.lanes
        if element not in self._memories:
            features = self.rng.normal(0, 2, DATA_BYTES // element.bytes)
            features[self.rng.integers(features.size, size=70)] = _SPECIAL * 10
            weights = self.rng.normal(0, 0.5, self.memory[CONSTANTS].size // element.bytes)
            addends = self.rng.normal(0, 2, 2048).astype(np.float32)
            arrays = {DATA: narrow(features, element), CONSTANTS: narrow(weights, element), ADDENDS: addends}
            self._memories[element] = self._memories[INT8] | {at: data.view(np.uint8) for at, data in arrays.items()}
        self.memory = self._memories[element]

    def _per_channel(self, item_bytes):
        operand = super()._per_channel(item_bytes)
        return replace(operand, address=ADDENDS + self._offset(1024)) if self.floats and item_bytes == 4 else operand

    def _output(self, surfaces, height, width):
        cube = self.cube(surfaces, height, width)
        return replace(cube, surfaces=tuple(address - DATA + OUTPUT for address in cube.surfaces))

    def _around(self, types, source, channels, size):
        output = self._output(math.ceil(channels / types.output.lanes), *size)
        channels = len(output.surfaces) * types.output.lanes
        operands = Cube((DATA,) * math.ceil(channels / types.working.lanes), *size, 0)
        step = self._sometimes(0.5, lambda: self._elementwise(operands))
        if step and self.floats:
            step = replace(step, combine=self._pick(*Combine), operand=self._pick(*[step.operand] * 5, 0))
        bs, bn = self._sometimes(0.6, self._stage), self._sometimes(0.4, self._stage)
        fill = self._sometimes(0.3, lambda: LaneFill(self._between(1, channels - 1), self._between(0, 255)))
        relu = self._pick(False, False, True)
        return DpuTask(types, source, bs, bn, None, step, relu, 1, 0, 0, output, None, fill)

    def _convolving(self, kind, element, outputs):
        self._use(element)
        size, surfaces = self._pick(*_SIZES[:3], self._pick(*_SIZES)), self._between(1, 8 if self.floats else 4)
        conv = self._convolution(kind, surfaces, (min(size[0] + 1, 20), min(size[1] + 2, 30)))
        if kind == "dense" and element.bits == 16 and self.rng.random() < 0.2:  # a sum over channels
            kernels, channels = self._between(1, 8), conv.weight_channels
            conv = replace(conv, kernel=(1, 1), padding=(0, 0), kernels=kernels, weight_bytes=2 * kernels * channels)
            conv = replace(conv, weights_address=CONSTANTS)
        if element is FLOAT16 and kind == "dense" and self.rng.random() < 0.2:
            pixel = 2 * self._between(1, 4)
            image = Cube((DATA + 2 * self._between(0, 99),), *size, (size[1] + self._pick(0, 3)) * pixel, pixel, pixel)
            weight_bytes = conv.kernels * math.prod(conv.kernel) * ATOM_BYTES
            conv = replace(conv, features=image, upsampling=(1, 1), weight_channels=8, weight_bytes=weight_bytes)
            conv = replace(conv, weights_address=CONSTANTS)
        channels = surfaces * self.lanes if conv.depthwise else conv.kernels
        return self._around(Types(element, element, self._pick(*outputs)), conv, channels, size)

    def product(self, types):
        """Memory, and a dense convolution without post-processing."""
        task = self._convolving("dense", types.input, [types.output])
        return self.memory, replace(task, types=types, bs=None, bn=None, elementwise=None, relu=False)

    def _dense_task(self):
        element = self._pick(FLOAT16, FLOAT16, FLOAT16, BFLOAT16)
        return self._convolving("dense", element, (element, element, FLOAT32))

    def _depthwise_task(self):
        return self._convolving("depthwise", FLOAT16, (FLOAT16, FLOAT16, FLOAT32))

    def _fetching(self, types):
        self._use(types.input if types.input.is_float else INT8)
        size, repeat = self._pick(*_SIZES), self._pick(1, 1, 1, 2)
        channels = max(types.input.lanes, types.output.lanes) * self._between(1, 3)
        source, self._bits = Fetch(self.cube(channels // types.input.lanes, *size), repeat), types.input.bits - 1
        return self._around(types, source, channels, (size[0], size[1] * repeat))

    def _fetch_task(self):
        halves = [self._pick(FLOAT16, FLOAT16, BFLOAT16) for _ in range(3)]
        types = self._pick(*[Types(*halves)] * 3, Types(FLOAT16, FLOAT16, INT8), Types(FLOAT32, FLOAT32, FLOAT16))
        task = self._fetching(types)
        return replace(task, elementwise=None) if types.narrows else task

    def _table_task(self):
        output = self._pick(FLOAT16, FLOAT16, FLOAT32, INT8)
        task = self._fetching(Types(FLOAT16, FLOAT16, output))
        spread = int(np.float16(self._pick(100, 4000, 30000)).view(np.int16))
        self._bits, table = 14, self._table()
        return replace(
            task,
            bn=AffineOp(None, spread, 0, 0, False, False, None),
            table=self._pick(table, Table(table.negative, table.positive, (0, 0), (0, 0))),
            elementwise=self._pick(None, ElementwiseOp(Combine.MAX, 0, 0, 1, 0)),
            out_offset=self._pick(0, self._operand(12)),
            minus_exp=self._pick(0, 15) if output is FLOAT16 else 0,
        )

    def _pool_task(self):
        self._use(FLOAT16)
        return self._pool(self._output(self._between(1, 5), *self._pick(*_SIZES[:3])))

    def _rescaled(self, task, bits):
        scale, shift = self._scale(self._bits, bits)
        return replace(task, out_scale=scale, out_shift=shift, out_offset=self._operand(5))

    def _wide_task(self):
        kind = self._pick("dense", "dense", "depthwise", "fetch", "conversion")
        if kind in ("dense", "depthwise"):
            return self._rescaled(
                self._convolving(kind, INT8, (FLOAT16, INT32, FLOAT32) if kind == "dense" else (FLOAT16,)), 14
            )
        task = self._fetching(Types(INT8, INT8, FLOAT16))
        if kind == "conversion":
            return replace(task, bs=None, bn=None, elementwise=None, out_offset=self._signed(8))
        return self._rescaled(task, 10)

    def _words_task(self):
        task = replace(self._fetching(Types.of(INT16)), bs=None, bn=None, elementwise=None)
        return self._pick(task, self._rescaled(task, 14))

    def _move_task(self):
        self._use(INT8)
        move, element = self._pick(*Move), self._pick(INT8, INT16)
        shape = [self._between(1, 5), self._between(1, 6), self._between(1, 12)]
        shape[self._between(1, 2)] *= element.lanes if move == Move.TRANSPOSE else self._pick(1, 16)
        if move == Move.EXTRACT:
            output = self._output(1, 1, math.ceil(math.prod(shape) / element.lanes))
        else:
            output = self._output(*self._pick(shape, shape[::-1], shape[1:] + shape[:1]))
        return MoveTask(move, element, self.cube(*shape), output)

    def _maximum_task(self):
        self._use(FLOAT16)
        width = self._between(1, 128)
        return ChannelMaxTask(self.cube(self._between(1, 40), 1, width), self._output(1, 1, math.ceil(width / 8)))

    def _after_copying_constants(self, task):
        """The task reads its weights and operands from where the job first copies them. Those of the start are junk."""
        conv, start = task.source, OUTPUT + DATA_BYTES
        addends = self._pick(SMALL_INTS, SMALL_INTS, CONSTANTS) if self.element is INT8 else ADDENDS
        self.memory = self.memory | {start: self._bytes(1024 + conv.weight_bytes)}

        def copy(source, destination, size):
            cubes = (Cube((address,), size // ATOM_BYTES, 1, ATOM_BYTES) for address in (source, destination))
            return MoveTask(Move.RESHAPE, INT8, *cubes)

        bs = self._pick(task.bs, *[AffineOp(PerChannel(start, 32, 4), None, 0, 0, False, False, None)] * 2)
        task = replace(task, source=replace(conv, weights_address=start + 1024), bs=bs, computed_constants=True)
        return [copy(addends, start, 1024), copy(conv.weights_address, start + 1024, conv.weight_bytes), task]

    def _computed_task(self):
        return self._after_copying_constants(self._pick(self._dense_task, self._dense_task, self._depthwise_task)())

    def _computed8_task(self):
        task = self._convolving(self._pick(*["dense"] * 5, "depthwise"), INT8, (INT8, INT8, INT8, INT32))
        if self.rng.random() < 0.7:  # as a product of two activations is compiled
            conv = replace(task.source, weight_offset=self._pick(0, self._signed(8)), truncate=0)
            bn, self._bits = AffineOp(self._operand(12), None, 0, 0, False, False, None), 16
            task = replace(task, source=conv, bs=None, bn=bn, elementwise=None)
        return self._after_copying_constants(self._rescaled(task, 6))
