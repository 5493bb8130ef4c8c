"""Assembles the kernels' source, with the shapes and structs that they share with Python."""

import functools
from importlib import resources
from typing import NamedTuple

import numpy as np

from pydelegate.host.opencl import OpenClDevice
from pydelegate.npu import description
from pydelegate.npu.description import Combine, Description, DpuTask, Fetch, Move, Pooling, PoolTask, Types
from pydelegate.npu.elements import FLOAT16, FLOAT32, INT8, INT32, TFLOAT32
from pydelegate.npu.groups import CHANNEL_GROUP
from pydelegate.simulator.engines.reference.windows import is_reduction

QUAD = 4  # a work-item finishes this many channels of one pixel
# A work-group writes 256 quads: a square tile of a GEMM, or one atom of 64 pixels. Common GPUs allow that many items.
GROUP_ITEMS = 256
GEMM_TILE = 32  # a work-group multiplies this many pixels by this many kernels
WINDOW_PIXELS = 64  # the other kernels' work-groups take this many pixels


def _ints(names: str) -> list[tuple[str, str]]:
    return [(name, "<i4") for name in names.split()]


def _offsets(names: str) -> list[tuple[str, str]]:
    return [(name, "<u4") for name in names.split()]


# A job's constants are one buffer of these structs and of weights. Each starts on a multiple of 16 bytes, and is found
# by its offset in those units. Zero means none.
TILE = np.dtype([*_offsets("task"), *_ints("first_pixel first_quad unused")])
# One step of a dot product or a window: a position in the kernel, and for a dense task one surface there.
TERM = np.dtype([*_ints("y x"), *_offsets("surface pad")])
CHANNELS = np.dtype(
    _offsets("features operand output pad")
    + [(name, "<i4", (QUAD,)) for name in ("weight_offset", "bs_addend", "bs_multiplier", "bn_addend", "bn_multiplier")]
)
STAGE = np.dtype(_ints("enabled shift negative_shift prelu relu limited limit"))
TASK = np.dtype(
    _offsets("channels terms weights converter table")
    + _ints("pixels width quads real_quads term_count in_height in_width in_pixel_bytes")
    + _ints("stride_y stride_x upsampling_y upsampling_x truncate pooling reciprocal_y reciprocal_x")
    + _offsets("in_line in_pixel operand_line operand_pixel out_line out_pixel")
    + [("bs", STAGE), ("bn", STAGE)]
    + _ints("slope_below shift_below slope_above shift_above")
    + _ints("combine operand_in_memory operand operand_offset operand_scale operand_shift")
    + _ints("relu out_scale out_shift out_offset minus_exp first_filled fill")
)
STREAM = np.dtype(_offsets("surfaces atoms height width line pixel"))
MOVE = np.dtype([("input", STREAM), ("output", STREAM), *_ints("kind value_bytes")])
MOVE_CODES = {move: code for code, move in enumerate(Move, 1)}  # 0 is the maximum over channels
COMBINE_CODES = {combine: code for code, combine in enumerate(Combine, 1)}

_STRUCTS = {
    "Tile": TILE,
    "Term": TERM,
    "Channels": CHANNELS,
    "Stage": STAGE,
    "Task": TASK,
    "Stream": STREAM,
    "Move": MOVE,
}
_C_TYPES = {
    np.dtype("<i4"): "int",
    np.dtype("<u4"): "uint",
    np.dtype(("<i4", (QUAD,))): "int4",
    STAGE: "Stage",
    STREAM: "Stream",
}
_FIRST_NVIDIA_WITH_DP4A = (6, 1)
_COMMON = {Types.of(INT8), Types.of(FLOAT16), Types(INT8, INT8, FLOAT16), Types(FLOAT16, FLOAT16, FLOAT32)}
_ALONE = {*_COMMON, Types(FLOAT16, FLOAT16, INT8)}
_SUMMED = {*_COMMON, Types(INT8, INT8, INT32), Types(INT8, INT8, FLOAT32), Types(TFLOAT32, FLOAT32, FLOAT32)}


class KernelName(NamedTuple):
    function: str
    types: Types


def has_kernel(task: Description) -> bool:
    """Tell whether a kernel takes this task. The kernels read a repacked copy of its weights and operands."""
    if not isinstance(task, DpuTask):
        return True
    if task.computed_constants:
        return False
    if isinstance(task.source, Fetch):
        return task.types in _ALONE
    return task.types in _SUMMED and not (task.source.converter and task.source.converter.signed)


def kernel_for(task: Description) -> KernelName:
    if isinstance(task, PoolTask):
        return KernelName("pool", Types.of(task.element))
    if not isinstance(task, DpuTask):
        return KernelName("move", Types.of(INT8))
    if isinstance(task.source, Fetch):
        return KernelName("elementwise", task.types)
    return KernelName(
        "depthwise" if task.source.depthwise else "reduce" if is_reduction(task) else "convolve", task.types
    )


@functools.cache
def program_source(device: OpenClDevice, types: Types) -> str:
    """Write the OpenCL program for a set of types. Tasks are data, so it serves every job."""
    defines = {
        "FLOATS": int(types.input.is_float),
        "INPUT_BYTES": types.input.bytes,
        "OUTPUT_BYTES": types.output.bytes,
        "FLOAT_OUTPUT": int(types.output.is_float),
        "CHANNEL_GROUP": CHANNEL_GROUP,
        "HAS_DP4A": int(_has_dp4a(device)),
        "GROUP_ITEMS": GROUP_ITEMS,
        "GEMM_TILE": GEMM_TILE,
        "WINDOW_PIXELS": WINDOW_PIXELS,
        **{
            name: getattr(description, name)
            for name in ("ATOM_BYTES", "SPARE_BYTE", "TABLE_ENTRIES", "TABLE_LIMIT", "TABLE_STEP_BITS")
        },
        **{f"COMBINE_{combine.name}": code for combine, code in COMBINE_CODES.items()},
        **{f"MOVE_{move.name}": code for move, code in MOVE_CODES.items()},
        **{f"POOLING_{method.name}": method.value for method in Pooling},
    }
    parts = [f"#define {name} {value}" for name, value in defines.items()]
    for name, struct in _STRUCTS.items():
        members = " ".join(f"{_C_TYPES[struct[member]]} {member};" for member in struct.names or ())
        aligned = "" if struct in (STAGE, STREAM) else "__attribute__((aligned(16)))"
        parts.append(f"typedef struct {aligned} {{ {members} }} {name};")
    folder = resources.files(__package__)
    parts += [
        (folder / name).read_text("utf-8") for name in ("common.cl", "finish.cl", "gemm.cl", "windows.cl", "moves.cl")
    ]
    return "\n".join(parts)


def _has_dp4a(device: OpenClDevice) -> bool:
    handle = device.handle
    if "cl_nv_device_attribute_query" not in handle.extensions or "NVIDIA" not in device.platform:
        return False
    return (handle.compute_capability_major_nv, handle.compute_capability_minor_nv) >= _FIRST_NVIDIA_WITH_DP4A
