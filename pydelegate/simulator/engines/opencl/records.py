"""Writes tasks, with their weights reshaped, as the constants that the kernels read."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import DeviceError
from pydelegate.npu.access import cubes_written
from pydelegate.npu.alignment import round_up
from pydelegate.npu.description import (
    AffineOp,
    ChannelMaxTask,
    Convolution,
    Cube,
    Description,
    DpuTask,
    Fetch,
    InputConverter,
    LaneFill,
    MoveTask,
    PoolTask,
)
from pydelegate.npu.elements import ATOM_BYTES, FLOAT16
from pydelegate.simulator.constants import read_operand, read_weights
from pydelegate.simulator.engines.opencl.source import (
    CHANNELS,
    COMBINE_CODES,
    GEMM_TILE,
    GROUP_ITEMS,
    MOVE,
    MOVE_CODES,
    QUAD,
    TASK,
    TERM,
    TILE,
    WINDOW_PIXELS,
    kernel_for,
)
from pydelegate.simulator.engines.reference.windows import convert_input
from pydelegate.simulator.memory import Memory

Struct = NDArray[Any]

_FLOAT16_ONE = int(np.float16(1).view(np.int16))


class Records:
    def __init__(self, memory: Memory, max_bytes: int) -> None:
        self._memory = memory
        self._max_bytes = max_bytes
        self._parts = [bytes(ATOM_BYTES)]  # so that no offset is zero
        self._size = ATOM_BYTES
        self._shared: dict[Hashable, int] = {}

    def joined(self) -> bytes:
        return b"".join(self._parts)

    def add(self, array: NDArray[Any]) -> int:
        offset = self._size // ATOM_BYTES
        self._parts.append(array.tobytes().ljust(round_up(array.nbytes, ATOM_BYTES), b"\0"))
        self._size += len(self._parts[-1])
        if self._size > self._max_bytes:
            raise DeviceError(f"the job's weights exceed the OpenCL device's largest buffer, {self._max_bytes} bytes")
        return offset

    def add_task(self, task: Description, features_origin: int, operand_origin: int, output_origin: int) -> Struct:
        """Return its tiles, one for each work-group. An origin is the address at which a device buffer starts."""
        if isinstance(task, MoveTask | ChannelMaxTask):
            return self._move(task, features_origin, output_origin)
        (function, types), features, output = kernel_for(task), task.features, task.output
        lanes = types.output.lanes
        written = np.concatenate([_quad_offsets(cube, lanes, output_origin) for cube in cubes_written(task)])
        record, channels = np.zeros((), TASK), np.zeros(written.size, CHANNELS)
        real = channels[: len(output.surfaces) * lanes // QUAD]
        channels["output"] = written
        _set(record, pixels=output.height * output.width, width=output.width, quads=channels.size, real_quads=real.size)
        _set(record, out_line=output.line_stride, out_pixel=output.pixel_stride)
        _set(record, in_height=features.height, in_width=features.width, in_pixel_bytes=features.pixel_bytes)
        _set(record, in_line=features.line_stride, in_pixel=features.pixel_stride, upsampling_y=1, upsampling_x=1)
        fill = task.fill or LaneFill(real.size * QUAD, 0)
        _set(record, first_filled=fill.first, fill=np.uint32(fill.bits).view(np.int32))
        if function not in ("convolve", "reduce"):
            real["features"] = _quad_offsets(features, types.input.lanes, features_origin)

        if isinstance(task, PoolTask):
            self._window(record, task, (1, 1), [0], 0)
            real["pad"] = _pad_word([task.pad_value] * QUAD)
            _set(record, pooling=task.method.value, reciprocal_y=task.reciprocals[0], reciprocal_x=task.reciprocals[1])
        else:
            if isinstance(task.source, Fetch):
                record["upsampling_x"] = task.source.repeat
            else:
                self._convolution(record, real, task, task.source, features_origin)
            self._finish(record, real, task, operand_origin)
        record["channels"] = self.add(channels)
        tile_pixels = GEMM_TILE if function == "convolve" else WINDOW_PIXELS
        return _tiles(self.add(record), int(record["pixels"]), channels.size, tile_pixels)

    def _move(self, task: MoveTask | ChannelMaxTask, features_origin: int, output_origin: int) -> Struct:
        record = np.zeros((), MOVE)
        for name, cube, origin in (("input", task.features, features_origin), ("output", task.output, output_origin)):
            surfaces = self.add((np.array(cube.surfaces, np.int64) - origin).astype(np.uint32))
            record[name] = surfaces, cube.atoms, cube.height, cube.width, cube.line_stride, cube.pixel_stride
        kind, element = (MOVE_CODES[task.move], task.element) if isinstance(task, MoveTask) else (0, FLOAT16)
        _set(record, kind=kind, value_bytes=element.bytes)
        return _tiles(self.add(record), task.output.atoms, 1, GROUP_ITEMS)

    def _once(self, key: Hashable, make: Callable[[], NDArray[Any]]) -> int:
        if key not in self._shared:
            self._shared[key] = self.add(make())
        return self._shared[key]

    def _window(
        self, record: Struct, window: PoolTask | Convolution, dilation: tuple[int, int], surfaces: list[int], pad: int
    ) -> None:
        terms = np.zeros((*window.kernel, len(surfaces)), TERM)
        rows, columns, _ = np.indices(terms.shape)
        _set(terms, y=rows * dilation[0] - window.padding[0], x=columns * dilation[1] - window.padding[1])
        _set(terms, surface=surfaces, pad=pad)
        _set(record, terms=self.add(terms), term_count=terms.size, stride_y=window.stride[0], stride_x=window.stride[1])

    def _convolution(self, record: Struct, channels: Struct, task: DpuTask, conv: Convolution, origin: int) -> None:
        features, (even, odd) = conv.features, conv.pad_values
        if conv.depthwise:
            self._window(record, conv, conv.dilation, [0], 0)
            first_half = np.arange(channels.size) * QUAD % 64 < 32
            channels["pad"] = np.where(first_half, _pad_word([even, odd] * 2), _pad_word([even] * QUAD))
        else:
            pad = _pad_word([even] * min(QUAD, features.pixel_bytes))
            self._window(record, conv, conv.dilation, [address - origin for address in features.surfaces], pad)
        channels["weight_offset"] = read_operand(self._memory, conv.weight_offset, task.channels).reshape(-1, QUAD)
        _set(record, upsampling_y=conv.upsampling[0], upsampling_x=conv.upsampling[1], truncate=conv.truncate)
        if converter := conv.converter:
            record["converter"] = self._once(converter, lambda: _conversion_table(converter))

        def weights() -> NDArray[Any]:
            values = read_weights(self._memory, task)
            if not conv.depthwise:
                return _strips(values)
            return values if task.types.input.is_float else values.astype(np.int16)  # a pair's sum needs nine bits

        # The tasks that a layer is split into by rows share their weights.
        stored = (
            conv.weights_address,
            conv.weight_channels,
            conv.kernels,
            conv.kernel,
            conv.depthwise,
            conv.layout,
            task.types,
        )
        record["weights"] = self._once((stored, task.channels, len(features.surfaces), features.pixel_bytes), weights)

    def _finish(self, record: Struct, channels: Struct, task: DpuTask, operand_origin: int) -> None:
        for name, stage in (("bs", task.bs), ("bn", task.bn)):
            if stage:
                self._stage(record[name], channels[f"{name}_addend"], channels[f"{name}_multiplier"], task, stage)
        if table := task.table:
            record["table"] = self._once(table, lambda: np.array([table.negative, table.positive], np.int32))
            _set(record, slope_below=table.slope_below[0], shift_below=table.slope_below[1])
            _set(record, slope_above=table.slope_above[0], shift_above=table.slope_above[1])
        if step := task.elementwise:
            _set(record, operand_offset=step.offset, operand_scale=step.scale, operand_shift=step.shift)
            record["combine"] = COMBINE_CODES[step.combine]
            if isinstance(cube := step.operand, Cube):
                channels["operand"] = _quad_offsets(cube, task.types.working.lanes, operand_origin)[: channels.size]
                _set(record, operand_in_memory=1, operand_line=cube.line_stride, operand_pixel=cube.pixel_stride)
            else:
                record["operand"] = step.operand
        _set(record, relu=task.relu, out_scale=task.out_scale, out_shift=task.out_shift, out_offset=task.out_offset)
        record["minus_exp"] = task.minus_exp

    def _stage(self, record: Struct, addends: Struct, multipliers: Struct, task: DpuTask, stage: AffineOp) -> None:
        multiplier = (
            (_FLOAT16_ONE if task.types.working.is_float else 1) if stage.multiplier is None else stage.multiplier
        )
        values = read_operand(self._memory, multiplier, task.channels)
        if task.types.working.is_float:
            values = values.astype(np.int16).view(np.float16).astype(np.float32).view(np.int32)
        multipliers[...] = values.reshape(-1, QUAD)
        addends[...] = read_operand(self._memory, stage.addend or 0, task.channels).reshape(-1, QUAD)
        _set(record, enabled=1, shift=stage.shift, negative_shift=stage.negative_shift, prelu=stage.prelu)
        _set(record, relu=stage.relu, limited=stage.limit is not None, limit=stage.limit or 0)


def _set(struct: Struct, **members: Any) -> None:
    for name, value in members.items():
        struct[name] = value


def _pad_word(values: list[int]) -> int:
    return int.from_bytes(np.array(values, np.int8).tobytes(), "little")


def _quad_offsets(cube: Cube, lanes: int, origin: int) -> NDArray[np.int64]:
    """Find where each four channels of the first pixel lie."""
    within = np.arange(0, ATOM_BYTES, QUAD * ATOM_BYTES // lanes)
    offsets: NDArray[np.int64] = np.add.outer(np.array(cube.surfaces, np.int64) - origin, within).ravel()
    return offsets


def _tiles(task: int, pixels: int, quads: int, tile_pixels: int) -> Struct:
    first_quad, first_pixel = np.mgrid[0 : quads : GROUP_ITEMS // tile_pixels, 0:pixels:tile_pixels]
    tiles = np.zeros(first_quad.size, TILE)
    _set(tiles, task=task, first_pixel=first_pixel.ravel(), first_quad=first_quad.ravel())
    return tiles


def _strips(weights: NDArray[Any]) -> NDArray[Any]:
    """Rearrange [kernel][row][column][channel] as [tile of kernels][depth][kernel], so a vector holds four kernels.

    In 8 bits a step in depth is four channels. A packed image's pixel is padded to a whole atom.
    """
    kernels, channels = len(weights), weights.shape[-1]
    lanes = ATOM_BYTES // weights.itemsize
    padded = np.pad(weights, [(0, -kernels % GEMM_TILE), (0, 0), (0, 0), (0, -channels % lanes)])
    words = padded.view(np.int32) if weights.dtype == np.int8 else padded
    return words.reshape(len(padded) // GEMM_TILE, GEMM_TILE, -1).transpose(0, 2, 1)


def _conversion_table(converter: InputConverter) -> NDArray[np.int8]:
    """Tabulate what each byte of each channel becomes."""
    return convert_input(converter, np.arange(256, dtype=np.uint8)[:, None]).T.astype(np.int8)
