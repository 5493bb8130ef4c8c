"""Says what every known stream of the RK3576 has in the fields that the decoder has no use for (hazard 112)."""

from collections.abc import Iterator

from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.chip import RK3576
from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.elements import ATOM_BYTES, INT8
from pydelegate.npu.fields import Register
from pydelegate.npu.groups import KERNEL_GROUP
from pydelegate.npu.hazards.table import Match, Standing
from pydelegate.npu.modes import LONGEST_BURST
from pydelegate.npu.rk3576.modes import TABLE_UPLOAD, EwMode
from pydelegate.npu.rk3576.registers import CNA, CORE, DPU, DPU_RDMA

Usual = Iterator[tuple[Register, dict[str, int]]]


def unusual_settings(task: TaskRegisters) -> Iterator[Match]:
    parts = [_dpu, _convolution, _window, _sizes] if task.has(Enable.CNA) else [_dpu]
    for register, fields in (usual for part in parts for usual in part(task)):
        if register not in task.values:  # the decoder refuses one that is needed and not set
            continue
        for name, value in fields.items():
            if getattr(task[register], name) != value:
                effect = f"{name.upper()} is {int(value)} in every known stream"
                yield Match(112, register, effect, Standing.TOLERATED)


def _interleaves(task: TaskRegisters) -> bool:
    return task[DPU.WDMA_SIZE_1].width_wdma != task[DPU.DATA_CUBE_WIDTH].width


def _dpu(task: TaskRegisters) -> Usual:
    convolves, mode = task.has(Enable.CNA), task.values.get(DPU.EW_CFG)
    yield DPU.FEATURE_MODE_CFG, {"unknown_30": convolves}
    yield DPU.UNKNOWN_40C0, {"value": 0x04440100 if convolves else 0x04440000}
    yield DPU.UNKNOWN_40CC, {"value": 0x10 if mode == EwMode.TABLE and not convolves else 0}
    if convolves and not _interleaves(task):
        yield DPU.WDMA_SIZE_0, {"unknown_11_0": 0x310 if task[CNA.CONV_CON1].depthwise else 0x710}
        yield DPU_RDMA.FEATURE_MODE_CFG, {"unknown_30": 1}
    if mode == EwMode.TABLE:
        for pointer in (CNA.S_POINTER, CORE.S_POINTER, DPU.S_POINTER, DPU_RDMA.S_POINTER):
            yield pointer, {"pointer_pp_en": 0, "pointer_pp_clear": 1, "executer_pp_clear": 1}
    elif DPU.LUT_ACCESS_CFG in task.written and task[DPU.LUT_ACCESS_CFG].lut_access_type:
        yield DPU.LUT_CFG, {"lut_cfg": TABLE_UPLOAD}
    if task.has(Enable.DPU_RDMA):
        operand = task[DPU_RDMA.ERDMA_CFG]
        yield DPU_RDMA.FEATURE_MODE_CFG, {"unknown_3": not (convolves and operand.erdma_disable)}
        if not (operand.erdma_disable or operand.erdma_data_mode):
            yield DPU_RDMA.EW_SURF_STRIDE, {"ew_surf_stride": 1}


def _convolution(task: TaskRegisters) -> Usual:
    mode = task[CNA.CONV_CON1]
    yield CNA.CONV_CON2, {"unknown_11_0": 0xFFF}
    yield CNA.DMA_CON0, {"data_burst_len": LONGEST_BURST, "weight_burst_len": LONGEST_BURST}
    yield CORE.CLIP_TRUNCATE, {"unknown_5": task[CORE.CLIP_TRUNCATE].clip_truncate > 0}
    if not _interleaves(task):
        yield CORE.MISC_CFG, {"unknown_28": 1}
    if not mode.depthwise:
        yield CNA.DW_WEIGHT_OFFSET, {"offset_0": 0, "offset_1": 0}
    if not mode.packed:
        yield CNA.PACKED_COLUMN_PAD, {"packed_column_pad": 0}


def _window(task: TaskRegisters) -> Usual:
    """The task's part of the shared buffer starts at bank 0, or just after the window that does."""
    split = task[CNA.CBUF_SPLIT]
    is_upper = split.first_weight_bank > RK3576.banks
    first = RK3576.banks if is_upper else 0
    yield CNA.CBUF_SPLIT, {"first_weight_bank": first + split.data_banks, "unknown_30": 1}
    yield CNA.CBUF_WEIGHTS, {"end_weight_bank": first + RK3576.banks, "upper_window": is_upper}
    if not split.keep_rows:
        yield CNA.CBUF_CON1, {"window_start": first * RK3576.bank_entries}
        yield CNA.CBUF_CON0, {"fetch_start": first * RK3576.bank_entries}


def _sizes(task: TaskRegisters) -> Usual:
    if task[CNA.CONV_CON1].packed:
        return
    width, rows = task[CNA.DATA_SIZE0].datain_width_m1 + 1, task[CNA.DMA_SIZE0].dma_height_m1 + 1
    entries = RK3576.row_entries(width, ceil_div(task[CNA.DATA_SIZE1].datain_channel_m1 + 1, INT8.lanes))
    if task[CNA.CONV_CON1].depthwise:
        group_bytes = task[CNA.WEIGHT_SIZE0].weight_bytes
    else:
        group_bytes = KERNEL_GROUP * task[CNA.WEIGHT_SIZE1].weight_bytes_per_kernel
    yield CNA.DATA_SIZE1, {"fetched_entries": entries * rows}
    yield CNA.DATA_SIZE2, {"weight_group_atoms": group_bytes // ATOM_BYTES}
    yield CNA.CBUF_CON1, {"data_entries": entries}
    yield CNA.CBUF_CON2, {"row_entries": entries, "row_width": width}
    yield CNA.DMA_CON3, {"fetched_atoms": round_up(width * rows, 4) if width * rows > 1 else 1}
    yield CNA.DMA_SIZE2, {"width_a_m1": width - 1, "width_b_m1": width - 1}
