"""Lists the RK3576's hazards, and finds them. Their numbers start at 101, apart from the RK3588's."""

from collections.abc import Callable, Iterator

from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.chip import RK3576
from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.elements import ATOM_BYTES, INT8
from pydelegate.npu.fields import Register
from pydelegate.npu.groups import KERNEL_GROUP
from pydelegate.npu.hazards.rk3576_usual import unusual_settings
from pydelegate.npu.hazards.table import Match, Report, Standing, Treatment
from pydelegate.npu.modes import PACKED_CHANNELS_BASE
from pydelegate.npu.rk3576.modes import ALL_LANES, BnMode, BnSettings, BsMode, BsSettings, EwMode
from pydelegate.npu.rk3576.registers import CNA, DPU, DPU_RDMA, PPU

_LARGEST_SIZE = 8192
_ENTRY_BYTES = RK3576.bank_bytes // RK3576.bank_entries
_BS_SETTINGS, _BN_SETTINGS = {mode.value for mode in BsMode}, {mode.value for mode in BnMode}

REPORTS = {
    101: Report(
        "An output wider than a byte, with three registers not all set to match: every later job of any process "
        "writes nothing, until the NPU powers down",
        note="Every such output is refused, and half precision stays off on this chip.",
    ),
    102: Report(
        "Two jobs at once, in one window of the buffer or at 786 MHz: wrong words",
        note="The model of `rocket` refuses a job while another runs, and that of `rknpu` a submit for both cores. "
        "The driver lets one job run at a time.",
    ),
    103: Report(
        "An average that leaves its padding out: often the divisor of the window before",
        treatment=Treatment.TOLERATED,
        tolerated="Always, with the right divisor, since a board test passes with it.",
    ),
    104: Report(
        "Rows or weights beyond their banks, or a limit for the rows that is no whole bank: wrong",
        tolerated="A group of kernels that fits its banks but is past the measured limits, and any limit for the rows.",
    ),
    105: Report(
        "A folded image with no left pad, an output width other than W/s, or a width that is no multiple of 16: "
        "nothing is written, or it is sheared",
        treatment=Treatment.TOLERATED,
        tolerated="Every packed image. The vendor's compiler breaks the report, and boards disagree on its converter.",
    ),
    106: Report("A width or a count of channels over 8192: it wraps, and can spoil the next job"),
    107: Report("A write to 0x5068: later jobs stall for minutes", note="The register is not in our table."),
    108: Report("0x40D0 is not 0x40FFFF: half of the lanes stay unwritten"),
    109: Report(
        "An address that is not mapped, or repeated timeouts: silently wrong until a reboot",
        note="An address outside every buffer is refused, and the check allows a board only three hangs.",
    ),
    110: Report(
        "The mode of BS or BN disagrees with what is fetched for it: the task may write nothing",
        tolerated="Any mode whose operands are fetched. Our programs keep to the settings in `npu/rk3576/modes.py`.",
    ),
    111: Report(
        "The sizes of the groups of surfaces are wrong: hang", tolerated="In a task that interleaves its pixels."
    ),
    112: Report(
        "A constant, or a setting that follows from the others, has another value than in every known stream: unknown",
        treatment=Treatment.TOLERATED,
        tolerated="Always, since the simulator has no use for it.",
    ),
}


def _buffer(task: TaskRegisters) -> Iterator[Match]:
    size, entries = task[CNA.DATA_SIZE0], task[CNA.CBUF_CON1].data_entries
    split, end = task[CNA.CBUF_SPLIT], task[CNA.CBUF_CON0].data_end
    width, channels = size.datain_width_m1 + 1, task[CNA.DATA_SIZE1].datain_channel_m1 + 1
    if max(width, channels) > _LARGEST_SIZE:
        yield Match(106, CNA.DATA_SIZE0 if width > channels else CNA.DATA_SIZE1, f"a size is over {_LARGEST_SIZE}")
    needed = RK3576.row_entries(width, ceil_div(channels, INT8.lanes))
    if entries < needed and not task[CNA.CONV_CON1].packed:
        yield Match(104, CNA.CBUF_CON1, f"a row needs {needed} entries")
    room = end - (split.first_weight_bank - split.data_banks) * RK3576.bank_entries
    if (used := entries * (size.datain_height_m1 + 1)) > room:
        yield Match(104, CNA.CBUF_CON0, f"the input takes {used} entries and its banks hold {room}")
    if end != split.first_weight_bank * RK3576.bank_entries:
        yield Match(104, CNA.CBUF_CON0, "the rows do not end where the weights start", Standing.TOLERATED)

    weight_entries = task[CNA.CBUF_WEIGHTS].end_weight_bank * RK3576.bank_entries - end
    banks = weight_entries // RK3576.bank_entries
    total, per_kernel = task[CNA.WEIGHT_SIZE0].weight_bytes, task[CNA.WEIGHT_SIZE1].weight_bytes_per_kernel
    group = min(total, KERNEL_GROUP * per_kernel)
    if group > weight_entries * _ENTRY_BYTES and not task[CNA.CONV_CON1].depthwise:
        yield Match(104, CNA.CBUF_WEIGHTS, f"the weight banks cannot hold one group of kernels, {group} bytes")
    elif not RK3576.holds_group(banks, group, total > group):
        yield Match(104, CNA.CBUF_WEIGHTS, f"no board has run {group} bytes in {banks} banks", Standing.TOLERATED)


def _reuse(task: TaskRegisters) -> Iterator[Match]:
    """Find rows and weights that the task takes from the buffer, and that the convolution before has not left there."""
    keeps_rows, weights, before = task[CNA.CBUF_SPLIT].keep_rows, task[CNA.CBUF_WEIGHTS], task.buffered
    if keeps_rows and before is None:
        yield Match(26, CNA.CBUF_SPLIT, "the convolution buffer does not keep its contents between jobs")
    elif keeps_rows and before and _end_of_fetch(before) != task.only_field(CNA.FEATURE_DATA_ADDR):
        yield Match(26, CNA.CBUF_SPLIT, "the last convolution's rows end somewhere else", Standing.TOLERATED)
    # The vendor's dummy convolutions, whose results nobody reads, set the other bit too.
    keeps_weights = weights.weight_reuse and not weights.unknown_30
    if keeps_weights and (before or {}).get(CNA.DCOMP_ADDR0) != task.only_field(CNA.DCOMP_ADDR0):
        yield Match(26, CNA.CBUF_WEIGHTS, "the last convolution has not left these weights", Standing.TOLERATED)


def _end_of_fetch(values: dict[Register, int]) -> int:
    """Return the address of the row after the last that a convolution fetched."""
    mode, size, pitch, start = (
        register.unpack(values.get(register, 0))
        for register in (CNA.CONV_CON1, CNA.DMA_SIZE0, CNA.DMA_CON1, CNA.FEATURE_DATA_ADDR)
    )
    row_atoms = pitch.line_stride if mode.group_line_off else pitch.line_stride // 4
    return start.feature_base_addr + (size.dma_height_m1 + 1) * row_atoms * ATOM_BYTES


def _packing(task: TaskRegisters) -> Iterator[Match]:
    if task[CNA.CONV_CON1].packed:
        channels = task[CNA.CONV_CON1].argb_in - PACKED_CHANNELS_BASE
        yield Match(105, CNA.CONV_CON1, f"packed images of {channels} channels are in doubt", Standing.TOLERATED)


def _last_group(task: TaskRegisters) -> Iterator[Match]:
    sizes, group = task[DPU.BS_CFG_2], 4 if task[CNA.CONV_CON1].depthwise else 2
    last = task[DPU.DATA_CUBE_CHANNEL].channel // INT8.lanes % group
    interleaves = task[DPU.WDMA_SIZE_1].width_wdma != task[DPU.DATA_CUBE_WIDTH].width
    if {sizes.size_e_0, sizes.size_e_1, sizes.size_e_3} != {group - 1}:
        yield Match(111, DPU.BS_CFG_2, f"each SIZE_E must be {group - 1}, or the core hangs")
    elif sizes.size_e_last != (group - 1 if interleaves else last):
        standing = Standing.TOLERATED if interleaves else Standing.REFUSED
        yield Match(111, DPU.BS_CFG_2, f"SIZE_E_LAST must be {last}, or the core may hang", standing)


def _lone_group(task: TaskRegisters) -> Iterator[Match]:
    if task.has(Enable.CNA) or task[DPU.DATA_FORMAT].out_precision != INT8.precision:
        return
    sizes = task[DPU.BS_CFG_2]
    has_groups = sizes.size_e_0 or sizes.size_e_1 or sizes.size_e_last or sizes.size_e_3
    if has_groups and not task[DPU_RDMA.FEATURE_MODE_CFG].unpooling:
        yield Match(111, DPU.BS_CFG_2, "each SIZE_E must be 0 where the DPU runs alone, or the core may hang")


def _dpu(task: TaskRegisters) -> Iterator[Match]:
    if task[DPU.DATA_FORMAT].out_precision != INT8.precision:
        yield Match(101, DPU.DATA_FORMAT, "a mistake in an output wider than a byte spoils every later job")
    if task[DPU.UNKNOWN_40D0].value != ALL_LANES:
        yield Match(108, DPU.UNKNOWN_40D0, f"any value but {ALL_LANES:#x} leaves lanes unwritten")
    if task.values.get(DPU.EW_CFG) == EwMode.MIN:
        yield Match(112, DPU.EW_CFG, "no known stream takes a minimum", Standing.TOLERATED)


def _operands(task: TaskRegisters) -> Iterator[Match]:
    def whole(*registers: Register) -> list[int]:
        return [task.values[register] for register in registers if task[register]]

    config, shifting, multiplying, fetch = whole(DPU.BS_CFG, DPU.BS_CFG_1, DPU.BS_CFG_2, DPU_RDMA.BRDMA_CFG)
    if BsSettings(config, shifting, multiplying >> 16, fetch) not in _BS_SETTINGS:
        yield Match(110, DPU.BS_CFG, "no known layer sets BS up in this way", Standing.TOLERATED)
    if BnSettings(*whole(DPU.BN_CFG, DPU_RDMA.NRDMA_CFG)) not in _BN_SETTINGS:
        yield Match(110, DPU.BN_CFG, "no known layer sets BN up in this way", Standing.TOLERATED)


def _pool(task: TaskRegisters) -> Iterator[Match]:
    if task[PPU.OPERATION_MODE_CFG].exclude_padding and any(vars(task[PPU.POOLING_PADDING_CFG]).values()):
        yield Match(103, PPU.OPERATION_MODE_CFG, "it often divides by the previous window's count", Standing.TOLERATED)


CHECKS: list[tuple[Enable, Callable[[TaskRegisters], Iterator[Match]]]] = [
    (Enable.DPU, _dpu),
    (Enable.DPU_ALONE, _operands),
    (Enable.DPU_ALONE, _lone_group),
    (Enable.CNA, _buffer),
    (Enable.CNA, _reuse),
    (Enable.CNA, _packing),
    (Enable.CNA, _last_group),
    (Enable.DPU, unusual_settings),
    (Enable.PPU, _pool),
]
