"""Says in one line what a task does."""

from pydelegate.npu.commands import Enable
from pydelegate.npu.decode import TaskRegisters
from pydelegate.npu.description import (
    AffineOp,
    ChannelMaxTask,
    Convolution,
    Cube,
    Description,
    DpuTask,
    Move,
    MoveTask,
    PerChannel,
    PoolTask,
    Types,
)
from pydelegate.npu.elements import BFLOAT16, FLOAT16, FLOAT32, INT8, Element
from pydelegate.npu.registers import DPU

_SHORT_NAMES = {FLOAT16: "fp16", BFLOAT16: "bf16", FLOAT32: "fp32"}


def summarize(task: Description) -> list[str]:
    """Describe a task in phrases: first its kind and shapes, and then each of its post-ops."""
    if isinstance(task, PoolTask):
        shapes = f"{_shape(task.features, task.element)} -> {_shape(task.output, task.element)}"
        kind = f"{task.method.name.lower()} pool {_window(task.kernel, task.stride)}"
        return [f"{_types(Types.of(task.element))}{kind} {shapes}"]
    if isinstance(task, ChannelMaxTask):
        return [f"fp16 max over channels {_shape(task.features, FLOAT16)} -> {task.features.width} values"]
    return [_move(task)] if isinstance(task, MoveTask) else _dpu(task)


def _move(task: MoveTask) -> str:
    """Describe a layout change. Its shapes count atoms, since these tasks do not say what the atoms hold."""
    read = "x".join(map(str, (len(task.features.surfaces), task.features.height, task.features.width)))
    output, bits = task.output, task.element.bits
    kind, written = {
        Move.RESHAPE: (task.move.value, f"{len(output.surfaces)}x{output.height}x{output.width} atoms"),
        Move.SCATTER: (task.move.value, f"{output.width} surfaces"),
        Move.TRANSPOSE: (f"{bits}-bit transpose", f"{task.features.atoms // task.element.lanes} squares"),
        Move.EXTRACT: (f"{bits}-bit extract", f"{task.features.atoms} values"),
    }[task.move]
    return f"{kind} {read} atoms -> {written}"


def _dpu(task: DpuTask) -> list[str]:
    source, post_ops = task.source, _post_ops(task)
    output = _shape(task.output, task.types.output)
    if isinstance(source, Convolution):
        kind = _convolution(source)
        if not source.depthwise:
            output = f"{task.output.height}x{task.output.width}x{source.kernels}"
    elif source.repeat > 1:
        kind = f"upsample x{source.repeat}"
    elif post_ops or task.out_scale != 1 << task.out_shift or task.out_offset:
        kind = "elementwise"
    else:
        kind = "copy" if task.types.input is task.types.output else "convert"
    if task.fill and task.fill.proven:
        post_ops.append(f"fill from channel {task.fill.first}")
    return [f"{_types(task.types)}{kind} {_shape(task.features, task.types.input)} -> {output}", *post_ops]


def _types(types: Types) -> str:
    """Name the types that a task reads and writes, unless they are 8 bits throughout."""
    read, written = (_SHORT_NAMES.get(element, element.name) for element in (types.input, types.output))
    if read != written:
        return f"{read} to {written} "
    return "" if types.input is INT8 else f"{read} "


def summarize_registers(task: TaskRegisters) -> str:
    """Describe a task that the decoder refuses, by its blocks and the size that they are given."""
    if task.enable == Enable.POOLING:
        kind, prefix = "pool", "PPU.DATA_CUBE_OUT"
    else:
        kind = "conv" if task.has(Enable.CNA) else "elementwise"
        prefix = "DPU.DATA_CUBE"
        if DPU.FEATURE_MODE_CFG in task.values and task[DPU.FEATURE_MODE_CFG].tp_en:
            kind = "transposing " + ("conv" if task.has(Enable.CNA) else "copy")
    sizes = [task.chip.registers.by_name[f"{prefix}_{size}"] for size in ("HEIGHT", "WIDTH", "CHANNEL")]
    if not all(register in task.values for register in sizes):
        return kind
    # Each register's lowest field holds the size, less one.
    lengths = [next(iter(register.fields.values())).read(task.values[register]) + 1 for register in sizes]
    return f"{kind} -> {'x'.join(map(str, lengths))}"


def _shape(cube: Cube, element: Element) -> str:
    channels = len(cube.surfaces) * cube.pixel_bytes * 8 // element.bits
    return f"{cube.height}x{cube.width}x{channels}"


def _window(kernel: tuple[int, int], stride: tuple[int, int]) -> str:
    return f"{kernel[0]}x{kernel[1]}" + _unless_one(" stride", stride)


def _unless_one(label: str, pair: tuple[int, int]) -> str:
    if pair == (1, 1):
        return ""
    return f"{label} {pair[0]}" if pair[0] == pair[1] else f"{label} {pair[0]}x{pair[1]}"


def _convolution(source: Convolution) -> str:
    kind = "depthwise" if source.depthwise else "conv"
    spread = _unless_one(" dilation", source.dilation) + _unless_one(" upsampling", source.upsampling)
    return f"{kind} {_window(source.kernel, source.stride)}{spread}"


def _post_ops(task: DpuTask) -> list[str]:
    converts = isinstance(task.source, Convolution) and task.source.converter and task.source.converter.signed
    post_ops = (["input converter"] if converts else []) + _affine(task.bs) + _affine(task.bn)
    if task.table:
        post_ops.append("table")
    if task.elementwise and isinstance(task.elementwise.operand, Cube):
        post_ops.append(f"{task.elementwise.combine.value} tensor")
    elif task.elementwise:
        post_ops.append(f"{task.elementwise.combine.value} {task.elementwise.operand}")
    if task.relu:
        post_ops.append("relu")
    if isinstance(task.source, Convolution) and task.source.keeps_weights:
        post_ops.append("keeps weights")
    if isinstance(task.source, Convolution) and task.source.keeps_features:
        post_ops.append("keeps input")
    return post_ops


def _affine(unit: AffineOp | None) -> list[str]:
    if unit is None:
        return []
    post_ops = [] if unit.addend is None else ["bias"]
    if unit.prelu:
        post_ops.append("prelu")
    elif unit.multiplier is not None:
        post_ops.append("per-channel scale" if isinstance(unit.multiplier, PerChannel) else "scale")
    if unit.relu:
        post_ops.append("relu" if unit.limit is None else "clamp")
    return post_ops
