"""Each hazard is tripped by changing a sound task, and none by what we compile."""

import re
from contextlib import nullcontext
from dataclasses import replace

import pytest

from pydelegate.driver.device import Device
from pydelegate.errors import DeviceError, StreamError
from pydelegate.npu.commands import Command, Enable, KernelDriver
from pydelegate.npu.decode import decode_job, load_job
from pydelegate.npu.hazards import Standing, find_hazards
from pydelegate.npu.hazards.page import with_table
from pydelegate.npu.hazards.table import REPORTS, Treatment
from pydelegate.npu.registers import CNA, CORE, DPU, DPU_RDMA, PPU
from pydelegate.streams.capture import load_capture
from tests.support.boards import (
    WatchedBoard,
    both_targets,
    program_for,
    run,
    run_without_driver,
    task_words,
    with_fields,
    with_first_task_changed,
)
from tests.support.hazards import broken_as_reported
from tests.support.running import delegated
from tests.support.shared import ROOT, SHARED, needs_shared, shared_files

DENSE, DEEP, DEPTHWISE = "per-channel convolution", "convolution with streamed weights", "depthwise"
FUSED, ADD, HALF_ADD = "convolution with fused add", "add", "float16 add"
PACKED, TABLE, POOL = "packed RGB input, odd width", "logistic", "max pool 3x3, padded"
INT32_OUTPUT = {DPU.DATA_FORMAT: {"out_precision": 4}}
TRANSPOSED = "transpose convolution"


def channels(count):
    return {CNA.DATA_SIZE1: {"datain_channel": count}, CNA.CBUF_CON1: {"data_entries": 10 * count // 64 + 10}}


SIXTEEN_DEEP_KERNELS = {
    CNA.WEIGHT_SIZE0: {"weight_bytes": 7 * 7 * 224 * 16},
    CNA.WEIGHT_SIZE1: {"weight_bytes_per_kernel": 7 * 7 * 224},
    CNA.WEIGHT_SIZE2: {"weight_height": 7, "weight_width": 7, "weight_kernels": 16},
    CNA.CBUF_CON0: {"data_bank": 2, "weight_bank": 10},
    **channels(224),
}

# The hazard, a sound program, and the changes to its last real task.
TRIPS = [
    (1, DENSE, {DPU_RDMA.FEATURE_MODE_CFG: {"mrdma_disable": 0}}),
    (2, DENSE, {CNA.S_POINTER: {"pointer_pp_en": 1}}),
    (2, DENSE, {CORE.S_POINTER: {"pointer_pp_en": 1}}),
    (4, DENSE, {CORE.MAC_GATING: {"slcg_op_en": 0}}),
    (5, DENSE, {CNA.DMA_CON2: {"surf_stride": 0}}),
    (6, DENSE, {CNA.CBUF_CON1: {"data_entries": 4}}),
    (6, DENSE, {CNA.CBUF_CON0: {"data_bank": 0}}),
    (6, DENSE, {CNA.CBUF_CON0: {"data_bank": 7, "weight_bank": 6}}),
    (7, DEEP, {CNA.DATA_SIZE0: {"datain_width": 1024}, CNA.FC_DATA_SIZE0: {"dma_width": 1024}}),
    (8, DENSE, {CNA.DATA_SIZE0: {"datain_height": 1023}, CNA.CONV_CON2: {"feature_grains": 0}}),
    (8, ADD, {DPU.DATA_CUBE_WIDTH: {"width": 8190}}),
    (8, TABLE, {DPU.DATA_CUBE_WIDTH: {"width": 8176}}),
    (9, DEEP, {CNA.CBUF_CON0: {"weight_bank": 1}}),
    (10, DEEP, {CNA.CBUF_CON0: {"weight_reuse": 1}}),
    (11, DEEP, {CNA.WEIGHT_SIZE2: {"weight_height": 11, "weight_width": 11}, CNA.CBUF_CON0: {"weight_bank": 1}}),
    (11, DENSE, SIXTEEN_DEEP_KERNELS),
    (12, DENSE, {CNA.CBUF_CON0: {"fc_data_bank": 1}}),
    (13, DENSE, {CORE.DATAOUT_SIZE_1: {"dataout_channel": 15}}),
    (14, DEPTHWISE, {CORE.DATAOUT_SIZE_1: {"dataout_channel": 31}}),
    (15, DENSE, {DPU.BS_OW_CFG: {"size_e_1": 3}}),
    (15, DEEP, {DPU.SURFACE_ADD: {"surf_add": 0}}),
    (15, DENSE, INT32_OUTPUT | {DPU.BS_OW_CFG: {"od_bypass": 1}}),
    (16, DEPTHWISE, INT32_OUTPUT),
    (18, DENSE, INT32_OUTPUT),
    (18, FUSED, INT32_OUTPUT | {DPU.BS_OW_OP: {"ow_op": 1}}),
    (19, DENSE, {DPU.OUT_CVT_SCALE: {"out_cvt_scale": -32768}}),
    (20, DENSE, {DPU.DATA_FORMAT: {"bs_mul_shift_value_neg": 33}}),
    (
        21,
        DENSE,
        {DPU.BN_CFG: {"bn_bypass": 0}, DPU.BN_MUL_CFG: {"bn_mul_src": 1}, DPU_RDMA.NRDMA_CFG: {"nrdma_data_use": 7}},
    ),
    (22, DENSE, {DPU.BS_CFG: {"bs_bypass": 1}}),
    (23, ADD, {DPU_RDMA.FEATURE_MODE_CFG: {"comb_use": 1}}),
    (23, ADD, {DPU.DATA_CUBE_CHANNEL: {"orig_channel": 15}}),
    (24, HALF_ADD, {DPU.EW_CFG: {"ew_op_cvt_bypass": 1}}),
    (24, HALF_ADD, {DPU.EW_CFG: {"ew_op_type": 1}}),
    (25, ADD, {DPU_RDMA.ERDMA_CFG: {"erdma_data_mode": 2}}),
    (25, ADD, {DPU_RDMA.EW_BASE_ADDR: {"ew_base_addr": 4096}, DPU.DST_BASE_ADDR: {"dst_base_addr": 4096}}),
    (25, ADD, {DPU_RDMA.EW_SURF_STRIDE: {"ew_surf_stride": 12}}),
    (26, DENSE, {CNA.CBUF_CON0: {"weight_reuse": 1}}),
    (26, DENSE, {CNA.CBUF_CON0: {"data_reuse": 1}}),
    (26, "convolution split by rows", {CNA.CBUF_CON0: {"data_reuse": 1}}),
    (26, "convolution split by kernels", {CNA.CBUF_CON0: {"weight_reuse": 1}, CNA.WEIGHT_SIZE0: {"weight_bytes": 1}}),
    (27, POOL, {PPU.POOLING_KERNEL_CFG: {"kernel_width": 8}}),
    (27, POOL, {PPU.POOLING_KERNEL_CFG: {"kernel_stride_width": 3}}),
    (28, POOL, {PPU.POOLING_PADDING_CFG: {"pad_left": 3}}),
    (31, PACKED, {CNA.CONV_CON1: {"argb_in": 11}, CNA.DMA_CON1: {"line_stride": 21}}),
    *((35, TRANSPOSED, {CNA.CONV_CON3: {f"deconv_{axis}_stride": field}}) for axis in "xy" for field in (2, 4, 5, 6)),
    (36, TRANSPOSED, {CNA.PAD_CON0: {"pad_top": 12}}),
    (36, TRANSPOSED, {CNA.PAD_CON0: {"pad_left": 15}}),
]
# The simulator lets these pass, and our own programs may hold none.
TOLERATED = [
    (8, DENSE, {CNA.DATA_SIZE0: {"datain_height": 1023}, CNA.CBUF_CON0: {"data_bank": 11, "weight_bank": 1}}),
    (8, ADD, {DPU.DATA_CUBE_HEIGHT: {"height": 8190}}),
    (9, DEEP, {CNA.CBUF_CON0: {"weight_bank": 2}}),  # they hold 32 kernels, but there is none to spare
    (10, DEEP, {CNA.CONV_CON2: {"feature_grains": 7}}),
    (11, DEPTHWISE, {CNA.WEIGHT_SIZE2: {"weight_height": 11, "weight_width": 11}, **channels(128)}),
    (15, DEEP, {DPU.SURFACE_ADD: {"surf_add": 1000}}),
    (19, ADD, {DPU.OUT_CVT_SCALE: {"out_cvt_scale": -32768}}),
    (23, HALF_ADD, {DPU.DATA_CUBE_CHANNEL: {"orig_channel": 3, "channel": 15}}),
    (27, POOL, {PPU.DATA_CUBE_OUT_WIDTH: {"cube_out_width": 32}}),
    (28, POOL, {PPU.OPERATION_MODE_CFG: {"notch_addr": 1}}),
    (28, POOL, {PPU.DATA_CUBE_OUT_HEIGHT: {"cube_out_height": 7}}),
    (37, DENSE, {DPU.DATA_FORMAT: {"out_precision": 2}, DPU.BS_OW_CFG: {f"size_e_{n}": 3 for n in range(3)}}),
]


def is_found(number):
    """As a case that our programs may hold."""
    return lambda task: (
        number in [hazard.number for hazard in find_hazards(task, Standing.SHOWN)] and not broken_as_reported(task)
    )


def pixels(task):
    return task[CNA.DATA_SIZE3].dataout_atomics


def has_odd_surface_stride(task):
    size = task[CNA.DATA_SIZE0]
    return size.datain_width * (size.datain_height - 4) != task[CNA.DMA_CON2].surf_stride


def convolves(check):
    return lambda task: task.has(Enable.CNA) and check(task)


# For each report that our programs do not keep to, what a task of each named capture must do.
SHOWS = {
    5: [
        convolves(has_odd_surface_stride),
        convolves(lambda task: task[CNA.CONV_CON1].group_line_off and not task[CNA.DMA_CON2].surf_stride),
    ],
    11: [is_found(11)],
    13: [convolves(lambda task: not task[CNA.CONV_CON1].conv_mode and task[CNA.WEIGHT_SIZE2].weight_kernels % 32)],
    14: [convolves(lambda task: task[CNA.CONV_CON1].conv_mode and (task[CNA.DATA_SIZE1].datain_channel_real + 1) % 64)],
    15: [convolves(lambda task: task[DPU.SURFACE_ADD].surf_add < task[DPU.DST_SURF_STRIDE].dst_surf_stride)],
    18: [
        convolves(
            lambda task: (
                task[DPU.BS_OW_OP].ow_op
                and task[CNA.PAD_CON0].pad_top
                and task[CNA.DATA_SIZE1].datain_channel_real < 15
            )
        )
    ],
    20: [is_found(20)],
    23: [
        lambda task: is_found(23)(task) and task[DPU.FEATURE_MODE_CFG].comb_use,
        lambda task: is_found(23)(task) and not task[DPU.FEATURE_MODE_CFG].comb_use,
    ],
    25: [convolves(lambda task: task[DPU_RDMA.EW_SURF_STRIDE].ew_surf_stride > pixels(task)), is_found(25)],
}
TESTED_BELOW = {3, 17, 29, 30}


@pytest.mark.parametrize(("number", "case", "changes"), TRIPS, ids=[f"{n} {case}" for n, case, _ in TRIPS])
def test_a_hazard_is_refused_by_number(number, case, changes):
    tasks = task_words(program_for(KernelDriver.RKNPU, case))[:-1]
    decode_job(tasks)
    for register, fields in changes.items():
        tasks[-1] = with_fields(tasks[-1], register, **fields)
    with pytest.raises(StreamError) as raised:
        decode_job(tasks)
    assert re.match(rf"task {len(tasks) - 1}: \w+\.\w+ = 0x[0-9a-f]+: .*hazard {number}\b", str(raised.value))


@pytest.mark.parametrize(("number", "case", "changes"), TOLERATED, ids=[f"{n} {case}" for n, case, _ in TOLERATED])
def test_what_others_streams_may_do_is_still_found_as_reported(number, case, changes):
    words = task_words(program_for(KernelDriver.RKNPU, case))[0]
    assert broken_as_reported(*load_job([words])) == []
    for register, fields in changes.items():
        words = with_fields(words, register, **fields)
    (task,) = load_job([words])
    assert list(find_hazards(task)) == []
    assert [hazard.number for hazard in find_hazards(task, Standing.TOLERATED)] == [number]
    assert REPORTS[number].tolerated


@needs_shared
@pytest.mark.parametrize("number", [number for number, report in REPORTS.items() if report.ours])
def test_a_capture_shows_each_case_that_our_programs_may_hold(number):
    for shown, shows in zip(REPORTS[number].ours, SHOWS[number], strict=True):
        capture = load_capture(SHARED / "captures" / f"{shown.capture}.npz")
        tasks = [task for job in capture.jobs for task in load_job([capture.words(stream) for stream in job])]
        assert any(map(shows, tasks)), shown


@pytest.mark.parametrize("row", range(10, 33, 3))
def test_hazard_5_is_refused_exactly_where_two_surfaces_share_an_atom(row):
    words = with_fields(task_words(program_for(KernelDriver.RKNPU, DENSE))[0], CNA.CONV_CON1, group_line_off=1)
    first = {y * row + x for y in range(10) for x in range(10)}
    for distance in [*range(2 * row), *range(9 * row - 12, 9 * row + 12)]:
        changed = with_fields(
            with_fields(words, CNA.DMA_CON1, line_stride=row), CNA.DMA_CON2, surf_stride=distance - 10
        )
        overlap = first & {atom + distance for atom in first}
        with pytest.raises(StreamError, match="hazard 5") if overlap else nullcontext():
            assert len(decode_job([changed])[0].features.surfaces) == 2


def test_hazard_3_a_count_without_the_trailer():
    with pytest.raises(StreamError, match="hazard 3:"):
        decode_job([task_words(program_for(KernelDriver.ROCKET))[0][:-4]])


def test_a_count_may_run_past_the_start_command():
    first, second = task_words(program_for(KernelDriver.ROCKET))[:2]
    assert decode_job([[*first, 0, 0]]) == decode_job([first + second]) == decode_job([first])


def test_a_bypassed_bn_needs_no_multiplier():
    words = task_words(program_for(KernelDriver.ROCKET))[0]
    fewer = [word for word in words if Command.decode(word).address != DPU.BN_MUL_CFG.address]
    assert len(fewer) < len(words) and decode_job([fewer]) == decode_job([words])


@pytest.mark.parametrize(
    ("case", "register", "stray"),
    [
        (DENSE, CNA.CONV_CON2, 1 << 14),
        (DENSE, CNA.DMA_CON2, 0xF << 28),
        (ADD, DPU_RDMA.DATA_CUBE_CHANNEL, 0x1FFF << 16),
        (POOL, PPU.DST_SURF_STRIDE, 0xF),
    ],
)
def test_the_words_and_reserved_bits_that_boards_ignore_are_ignored(case, register, stray):
    def with_bits(value):
        return [word | value << 16 if Command.decode(word).address == register.address else word for word in words]

    words = task_words(program_for(KernelDriver.RKNPU, case))[0]
    assert decode_job([[0x0001_0000_0000_0000, 0x8001_0000_0001_7038, *with_bits(stray)]]) == decode_job([words])
    if other := ~(stray | register.defined_bits) & 0xFFFF_FFFF:
        with pytest.raises(StreamError, match="a reserved bit"):
            decode_job([with_bits(other)])


def test_hazard_17_the_second_pad_byte_spoils_the_border_of_odd_channels():
    program = program_for(KernelDriver.ROCKET, DEPTHWISE)
    sound = run_without_driver(program)
    low_byte_alone = with_first_task_changed(program, CNA.PAD_CON1, pad_value=-7 % 256)
    (wrong,) = run_without_driver(low_byte_alone) != sound
    assert wrong[0, :, 1::2].any() and not wrong[:, :, ::2].any() and not wrong[1:-1, 1:-1].any()


def test_hazard_29_pooling_on_rocket_drops_the_rest_of_the_job():
    program = replace(program_for(KernelDriver.RKNPU, POOL), target=KernelDriver.ROCKET)
    with pytest.raises(DeviceError, match="though the kernel reported success.*hazard 29"):
        run(Device(WatchedBoard(KernelDriver.ROCKET)).load(program), program)


@needs_shared
@pytest.mark.parametrize(
    ("name", "changes", "spikes"),
    [
        ("table_zero_spike_leaky", {}, True),
        ("table_log", {}, True),
        ("table_silu_signed", {}, False),  # MINUS_EXP is 0
        ("softmax_1_exp", {}, False),  # every entry is at least 1
        ("table_sigmoid", {}, False),  # the offset is 1, after a clamp
        ("table_sigmoid", {DPU.OUT_CVT_OFFSET: {"out_cvt_offset": 0}}, True),
        ("table_sigmoid", {DPU.EW_CFG: {"ew_op_bypass": 1}}, True),  # the lower slope leads below zero
    ],
)
def test_hazard_30_a_table_that_can_reach_the_spike_is_found(name, changes, spikes):
    capture = load_capture(SHARED / "captures/extended/boards" / f"{name}.npz")
    words = capture.words(capture.jobs[0][0])
    for register, fields in changes.items():
        words = with_fields(words, register, **fields)
    (task,) = load_job([words])
    assert list(find_hazards(task)) == []
    assert [hazard.number for hazard in find_hazards(task, Standing.TOLERATED)] == [30] * spikes


def test_hazard_32_a_kernel_that_runs_only_the_first_task_is_noticed():
    board, program = WatchedBoard(KernelDriver.ROCKET), program_for(KernelDriver.ROCKET)
    loaded, space = Device(board).load(program), board.opened[0].space
    space.run = lambda streams: space.machine.run(streams[:1])
    with pytest.raises(DeviceError, match="did not finish"):
        run(loaded, program)


def test_the_page_lists_every_hazard_and_claims_only_those_that_are_tested():
    page = (ROOT / "docs/internals/hazards.md").read_text()
    assert page == with_table(page), "run `make docs`"
    checked = {number for number, report in REPORTS.items() if report.treatment != Treatment.NONE}
    assert checked == {number for number, _, _ in TRIPS + TOLERATED} | TESTED_BELOW


@pytest.mark.parametrize("path", shared_files("captures/**/*.npz"))
def test_no_capture_trips_a_hazard(path):
    capture = load_capture(path)
    for job in capture.jobs:
        assert len(decode_job([capture.words(stream) for stream in job])) == len(job)


@both_targets
@pytest.mark.parametrize("path", shared_files("corpus/models/*.tflite"))
def test_no_program_for_the_corpus_trips_a_hazard(path, target):
    _, plan = delegated(path, target=target, policy="all", fp16=True, engine="reference")
    for partition in plan.partitions:
        tasks = iter(task_words(partition.program))
        for job in partition.program.jobs:
            words = [next(tasks) for _ in job.tasks]
            assert len(decode_job(words)) == len(job.tasks)
            assert [number for task in load_job(words) for number in broken_as_reported(task)] == []
            assert target == KernelDriver.RKNPU or Enable.POOLING not in {task.enable for task in job.tasks}
