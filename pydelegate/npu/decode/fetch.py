"""Decodes what DPU_RDMA reads: the input of a DPU that runs alone, and the element-wise operand."""

from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.description import Cube, Fetch, Types
from pydelegate.npu.elements import ATOM_BYTES, INT16, Element
from pydelegate.npu.modes import TWO_OPERAND_ENGINES, TWO_SOURCE_ENGINES, WIDTHS
from pydelegate.npu.registers import DPU, DPU_RDMA


def decode_fetch(task: TaskRegisters, types: Types, widens: bool) -> Fetch:
    """Decode the input of a DPU that runs alone. `widens` says that its mode needs floats turned into float32."""
    mode, shape = task[DPU_RDMA.FEATURE_MODE_CFG], task[DPU_RDMA.SRC_DMA_CFG]
    known = mode.flying_mode and not (mode.mrdma_disable or mode.conv_mode)
    task.require(known, DPU_RDMA.FEATURE_MODE_CFG, "a DPU that runs alone needs a plain fetch from memory")
    task.require_fields(DPU_RDMA.FEATURE_MODE_CFG, comb_use=TWO_SOURCE_ENGINES if types.narrows else 0)
    task.require_fields(DPU_RDMA.FEATURE_MODE_CFG, mrdma_fp16tofp32_en=widens and types.input.is_float)
    no_sum = types.working.is_float or task[DPU.BS_OW_CFG].od_bypass
    task.require(no_sum, DPU.BS_OW_CFG, "there is no sum for OW_OP to multiply")
    height, width = task[DPU_RDMA.DATA_CUBE_HEIGHT].height + 1, task[DPU_RDMA.DATA_CUBE_WIDTH].width + 1
    channels, declared = task[DPU_RDMA.DATA_CUBE_CHANNEL].channel + 1, task[DPU.DATA_CUBE_CHANNEL].channel + 1
    address, row = task.atom_address(DPU_RDMA.SRC_BASE_ADDR), width + shape.line_notch_addr
    kernel, stride = (shape.kernel_height, shape.kernel_width), (shape.kernel_stride_height, shape.kernel_stride_width)
    if shape.unpooling_en:
        task.require(kernel == stride, DPU_RDMA.SRC_DMA_CFG, "unpooling with gaps or overlaps is not modelled")
        one_surface = channels == INT16.lanes and declared <= types.input.lanes
        task.require(one_surface, DPU_RDMA.DATA_CUBE_CHANNEL, "unpooling takes one surface")
        # The copies of a row come out as surfaces.
        return Fetch(Cube((address,) * (kernel[0] + 1), height, width, row * ATOM_BYTES), kernel[1] + 1)
    task.require(kernel == stride == (0, 0), DPU_RDMA.SRC_DMA_CFG, "a kernel without unpooling is not modelled")
    task.require(channels == declared, DPU_RDMA.DATA_CUBE_CHANNEL, "the DPU's channel count differs")
    if types.narrows:
        _check_second_engine(task, types.input)
        count = 2 * ceil_div(channels, types.output.lanes)
        return Fetch(_shared_by_two_engines(task, count, height, width, surfaces_per_stride=2))
    pitch = ((height - 1) * row + width + task[DPU_RDMA.SURF_NOTCH].surf_notch_addr) * ATOM_BYTES
    surfaces = tuple(address + index * pitch for index in range(ceil_div(channels, types.input.lanes)))
    return Fetch(Cube(surfaces, height, width, row * ATOM_BYTES))


def decode_operand(task: TaskRegisters, element: Element, channels: int, height: int, width: int) -> Cube:
    task.require(task.has(Enable.DPU_RDMA), DPU.EW_CFG, "the operand comes from memory, but DPU_RDMA is off")
    config, count = task[DPU.EW_CFG], ceil_div(channels, element.lanes)
    _check_second_engine(task, element)
    # The vendor's layer norm leaves this second copy of the width zero.
    task.require(config.edata_size in (0, WIDTHS[element.bits]), DPU.EW_CFG, f"the operand is not {element}")
    same_mode = task[DPU_RDMA.ERDMA_CFG].erdma_data_mode == config.ew_data_mode <= 1
    task.require(same_mode, DPU.EW_CFG, "ERDMA_DATA_MODE differs")
    base = task.atom_address(DPU_RDMA.EW_BASE_ADDR)
    two_engines = task[DPU_RDMA.FEATURE_MODE_CFG].comb_use == TWO_OPERAND_ENGINES
    if not config.ew_data_mode:
        task.require(not two_engines, DPU_RDMA.FEATURE_MODE_CFG, "a broadcast by two engines is not modelled")
        return Cube(tuple(base + index * ATOM_BYTES for index in range(count)), height, width, 0, 0)
    task.require(two_engines == task.has(Enable.CNA), DPU_RDMA.FEATURE_MODE_CFG, "this COMB_USE is not modelled")
    if two_engines:
        return _shared_by_two_engines(task, count, height, width, surfaces_per_stride=1)
    row, pitch = _second_engines_pitches(task, height, width)
    _check_stride(task, count <= 1 or pitch == task[DPU_RDMA.EW_SURF_STRIDE].ew_surf_stride)
    return Cube(tuple(base + index * pitch * ATOM_BYTES for index in range(count)), height, width, row * ATOM_BYTES)


def _check_second_engine(task: TaskRegisters, element: Element) -> None:
    fetch = task[DPU_RDMA.ERDMA_CFG]
    task.require(not fetch.erdma_disable, DPU_RDMA.ERDMA_CFG, "the task needs what ERDMA fetches, but it is off")
    task.require(fetch.erdma_data_size == WIDTHS[element.bits], DPU_RDMA.ERDMA_CFG, f"this is not {element}'s width")


def _second_engines_pitches(task: TaskRegisters, height: int, width: int) -> tuple[int, int]:
    """Return ERDMA's distances between rows and between surfaces, in atoms."""
    row = width + task[DPU_RDMA.DATA_CUBE_HEIGHT].ew_line_notch_addr
    return row, (height - 1) * row + width + task[DPU_RDMA.EW_SURF_NOTCH].ew_surf_notch


def _shared_by_two_engines(task: TaskRegisters, count: int, height: int, width: int, surfaces_per_stride: int) -> Cube:
    """Decode a cube whose even surfaces MRDMA fetches, and whose odd ones ERDMA does."""
    task.require_fields(DPU_RDMA.ERDMA_CFG, erdma_data_mode=1)
    row, pitch = _second_engines_pitches(task, height, width)
    same_rows = height == 1 or width + task[DPU_RDMA.SRC_DMA_CFG].line_notch_addr == row
    task.require(same_rows, DPU_RDMA.SRC_DMA_CFG, "the two engines have different row pitches")
    _check_stride(task, count <= 2 or pitch * surfaces_per_stride == 2 * task[DPU_RDMA.EW_SURF_STRIDE].ew_surf_stride)
    starts = task.atom_address(DPU_RDMA.SRC_BASE_ADDR), task.atom_address(DPU_RDMA.EW_BASE_ADDR)
    pitches = (height - 1) * row + width + task[DPU_RDMA.SURF_NOTCH].surf_notch_addr, pitch
    surfaces = tuple(starts[index % 2] + index // 2 * pitches[index % 2] * ATOM_BYTES for index in range(count))
    return Cube(surfaces, height, width, row * ATOM_BYTES)


def _check_stride(task: TaskRegisters, agrees: bool) -> None:
    if not agrees:
        task.refuse_hazard(25, DPU_RDMA.EW_SURF_STRIDE, "the stride disagrees with EW_SURF_NOTCH")
