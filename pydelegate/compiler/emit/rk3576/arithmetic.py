"""Emits the arithmetic of the RK3576's DPU. BS and BN take all their numbers from memory, in a few fixed modes."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.emit.arithmetic import negative_shift
from pydelegate.compiler.emit.constants import Constants
from pydelegate.compiler.emit.task import TaskWriter
from pydelegate.compiler.ir.layers import Affine, Conv, Elementwise, PostOps, Scale
from pydelegate.npu.description import TABLE_LIMIT, TABLE_STEP_BITS, Combine
from pydelegate.npu.fields import FieldOverflowError, Register
from pydelegate.npu.modes import DataUse
from pydelegate.npu.rk3576.modes import NO_CLAMP, SCALAR_BYTES, TABLE_IN_USE, BnMode, BsMode, EwMode
from pydelegate.npu.rk3576.registers import DPU, DPU_RDMA

_EW_MODES = {
    Combine.MAX: EwMode.MAX,
    Combine.ADD: EwMode.ADD,
    Combine.MULTIPLY: EwMode.MULTIPLY,
}
_BS_FETCH = (DPU_RDMA.BRDMA_CFG, DPU_RDMA.BS_BASE_ADDR, DPU_RDMA.BS_SCALAR_ADDR)
_BN_FETCH = (DPU_RDMA.NRDMA_CFG, DPU_RDMA.BN_BASE_ADDR, DPU_RDMA.BN_SCALAR_ADDR)
_LOWER_LIMITS = (DPU.LUT_LE_START_0, DPU.LUT_LE_START_1, DPU.LUT_LE_START_2, DPU.LUT_LE_START_3)
_UPPER_LIMITS = (DPU.LUT_LO_END_0, DPU.LUT_LO_END_1, DPU.LUT_LO_END_2, DPU.LUT_LO_END_3)


def emit_post_ops(task: TaskWriter, layer: Conv | Elementwise, group_sizes: int, constants: Constants) -> None:
    """Write all the arithmetic. `group_sizes` is the half of BS_CFG_2 that describes the output."""
    post = layer.post
    bs = _bs_mode(layer).value
    task.write_whole(DPU.BS_CFG, bs.config)
    task.write_whole(DPU.BS_CFG_1, bs.shifting)
    task.write_whole(DPU.BS_CFG_2, bs.multiplying << 16 | group_sizes)
    _emit_operands(task, _BS_FETCH, bs.fetch, post.bs or Affine(), layer, constants)
    bn = _bn_mode(post.bn).value
    task.write_whole(DPU.BN_CFG, bn.config)
    _emit_operands(task, _BN_FETCH, bn.fetch, _adding_first(post.bn or Affine()), layer, constants)
    for unit, affine in (("BS", post.bs), ("BN", post.bn), ("EW", Affine(relu=post.relu))):
        _emit_clamp(task, unit, affine or Affine())
    _emit_elementwise(task, post)
    task.write(DPU.OUT_CVT_OFFSET, out_cvt_offset=post.offset)
    fetches_features = isinstance(layer, Elementwise) or post.second is not None  # the vendor then sets the bit
    task.write(DPU.OUT_CVT_SCALE, out_cvt_scale=post.scale.multiplier, fp32tofp16_en=fetches_features)
    task.write(DPU.OUT_CVT_SHIFT, out_cvt_shift=post.scale.shift)


def without_minimum(post: PostOps) -> PostOps:
    """Turn min(a, b) into −max(−a, −b), since no stream shows this chip's code for a minimum."""
    if post.second is None or post.second.combine != Combine.MIN:
        return post
    assert post.bs is post.bn is None and post.scale == post.second.scale == Scale(), "a minimum only compares bytes"
    second = replace(post.second, combine=Combine.MAX, scale=Scale(-1))
    return replace(post, bs=Affine(0, -1), second=second, scale=Scale(-1))


def _bs_mode(layer: Conv | Elementwise) -> BsMode:
    if isinstance(layer, Conv):
        # With one scale too, since boards have run only the modes with a scale for each channel.
        return BsMode.DEPTHWISE if layer.depthwise else BsMode.DENSE
    if (affine := layer.post.bs) is None:
        return BsMode.OFF
    assert not affine.prelu, "BS multiplies negative values alone only in float16"
    if affine.multiplier is None:
        return BsMode.ADD
    only_multiplies = affine.addend is None and not (affine.shift or negative_shift(affine))
    return BsMode.MULTIPLY if only_multiplies else BsMode.ADD_AND_SCALE


def _bn_mode(affine: Affine | None) -> BnMode:
    if affine is None:
        return BnMode.OFF
    if affine.prelu:
        return BnMode.PRELU_BY_CHANNEL if isinstance(affine.multiplier, np.ndarray) else BnMode.LEAKY_RELU
    if affine.multiplier is not None:
        return BnMode.ADD_AND_SCALE
    return BnMode.CLAMP if affine.addend is None else BnMode.ADD


def _adding_first(affine: Affine) -> Affine:
    """Turn a layer's x·m + a into this chip's (x + a/m)·m."""
    if affine.addend is None or affine.multiplier is None:
        return affine
    addend, rest = divmod(_whole(affine.addend), _whole(affine.multiplier))
    assert not rest, "on a chip whose BN adds first, its addend is a multiple of its multiplier"
    return replace(affine, addend=addend)


def _emit_operands(
    task: TaskWriter,
    registers: tuple[Register, Register, Register],
    fetch: int,
    affine: Affine,
    layer: Conv | Elementwise,
    constants: Constants,
) -> None:
    """Place what BS or BN fetches in this mode, and point the task at it."""
    selector, arrays_address, scalars_address = registers
    task.write_whole(selector, fetch)
    chosen = {name for name, field in selector.fields.items() if field.read(fetch)}
    addend = 0 if affine.addend is None else affine.addend
    multiplier = 1 if affine.multiplier is None else affine.multiplier
    by_channel = (
        ("channel_alu", DataUse.ADDENDS, addend),
        ("channel_ow", DataUse.WEIGHT_OFFSETS, -layer.weights.zero if isinstance(layer, Conv) else 0),
        ("channel_mul", DataUse.MULTIPLIERS, multiplier),
    )
    if arrays := {use: _for_each_channel(values, layer) for name, use, values in by_channel if name in chosen}:
        task.write_address(arrays_address, constants.operands(arrays, layer.output.atoms * layer.output.lanes))

    scalars = {}
    if "scalar_alu" in chosen:
        scalars["scalar_alu"] = _bytes([_whole(addend), 0, 0, 0, _whole(addend)], np.int32)
    if "scalar_mul" in chosen:
        scalars["scalar_mul"] = _bytes([_whole(multiplier)], np.int16)
    if "scalar_shift" in chosen:
        scalars["scalar_shift"] = _bytes([affine.shift, negative_shift(affine)], np.int8)
    if packed := b"".join(data.ljust(SCALAR_BYTES[name], b"\0") for name, data in scalars.items()):
        task.write_address(scalars_address, constants.verbatim(np.frombuffer(packed, np.uint8)))


def _for_each_channel(values: Any, layer: Conv | Elementwise) -> NDArray[Any]:
    if isinstance(values, np.ndarray):
        return values[layer.first_channel :][: layer.output.channels]
    return np.full(layer.output.channels, _whole(values))


def _whole(value: Any) -> int:
    assert np.isscalar(value), "no mode of this chip takes that operand by channel"
    return int(value)  # type: ignore[arg-type]


def _bytes(values: list[int], dtype: type[np.signedinteger[Any]]) -> bytes:
    limits = np.iinfo(dtype)
    if not limits.min <= min(values) <= max(values) <= limits.max:
        raise FieldOverflowError(f"{values[0]} does not fit an operand of {limits.bits} bits")
    return np.array(values, dtype).tobytes()


def _emit_clamp(task: TaskWriter, unit: str, affine: Affine) -> None:
    low, high = 0 if affine.relu else NO_CLAMP[0], NO_CLAMP[1] if affine.limit is None else int(affine.limit)
    for copy in (0, 1):
        task.write(getattr(DPU, f"{unit}_CLAMP_{copy}_MIN"), min=low)
        task.write(getattr(DPU, f"{unit}_CLAMP_{copy}_MAX"), max=high)


def _emit_elementwise(task: TaskWriter, post: PostOps) -> None:
    if second := post.second:
        task.write_whole(DPU.EW_CFG, _EW_MODES[second.combine])
        task.write(DPU.EW_CVT_OFFSET_VALUE, ew_op_cvt_offset=second.offset)
        task.write(DPU.EW_CVT_SCALE_VALUE, ew_op_cvt_scale=second.scale.multiplier, ew_op_cvt_shift=second.scale.shift)
        return
    task.write_whole(DPU.EW_CFG, EwMode.OFF if post.table is None else EwMode.TABLE)
    task.write(DPU.EW_CVT_SCALE_VALUE, ew_op_cvt_scale=1)
    if post.table is not None:
        _emit_table_settings(task, below=int(post.table[0]), above=int(post.table[-1]))


def _emit_table_settings(task: TaskWriter, below: int, above: int) -> None:
    task.write(DPU.LUT_CFG, lut_cfg=TABLE_IN_USE)
    task.write(DPU.LUT_INFO, lut_le_index_select=TABLE_STEP_BITS, lut_lo_index_select=TABLE_STEP_BITS)
    for lower, upper in zip(_LOWER_LIMITS, _UPPER_LIMITS, strict=True):
        task.write(lower, lut_le_start=-TABLE_LIMIT)
        task.write(upper, lut_lo_end=TABLE_LIMIT)
    # Every known stream leaves the first of the four lanes zero.
    task.write(DPU.LUT_UFLOW_VALUE_01, value_1=below)
    task.write(DPU.LUT_UFLOW_VALUE_23, value_2=below, value_3=below)
    task.write(DPU.LUT_OFLOW_VALUE_01, value_1=above)
    task.write(DPU.LUT_OFLOW_VALUE_23, value_2=above, value_3=above)
