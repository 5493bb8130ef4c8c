"""The model is driven with bytes packed here, so that a mistake shared with our driver would show."""

import ctypes
import errno
import struct
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

from pydelegate.npu.commands import KernelDriver, Stream
from pydelegate.npu.registers import CNA, DPU
from pydelegate.program import Region
from tests.support.boards import program_for, with_fields
from tests.support.raw_ioctls import copy_task, error_of, ioctl, logging_board

VERSION, GEM_CLOSE = 0xC0406400, 0x40086409
CREATE_BO, SUBMIT, PREP_BO, FINI_BO = 0xC0186440, 0x40186441, 0x40106442, 0x40086443


class Rocket:
    def __init__(self, beside=None, **faults):
        self.board, self.log = (beside.board, beside.log) if beside else logging_board(KernelDriver.ROCKET, **faults)
        self.file = self.board.open("/dev/accel/accel0")
        self.first, self.commands, self.source, self.result = (self.create(4096) for _ in range(4))
        self.words = copy_task(self.source[1], self.result[1])
        self.write(self.commands, np.array(self.words, "<u8").view(np.uint8))
        self.write(self.source, np.arange(1, 17))

    def create(self, size):
        _, handle, address, offset = ioctl(self.file, CREATE_BO, "IIQQ", size, 0, 0, 0)
        return handle, address, self.file.mmap(offset, size)

    def prepare(self, buffer, deadline=None):
        ioctl(self.file, PREP_BO, "IIq", buffer[0], 0, time.monotonic_ns() + 10**9 if deadline is None else deadline)
        return buffer[2][:16].tolist()

    def write(self, buffer, data):
        self.prepare(buffer)
        buffer[2][: len(data)] = data
        ioctl(self.file, FINI_BO, "II", buffer[0], 0)

    def submit(self, reads=None, writes=None, tasks=None, job_size=40, reserved=0):
        lists = [
            [self.commands[1], len(self.words)] if tasks is None else tasks,
            [self.source[0]] if reads is None else reads,
            [self.result[0]] if writes is None else writes,
        ]
        arrays = [np.array(values, "<u4") for values in lists]
        counts = (len(lists[0]) // 2, 8, len(lists[1]), len(lists[2]))
        job = ctypes.create_string_buffer(struct.pack("<3Q4I", *(a.ctypes.data for a in arrays), *counts), 64)
        ioctl(self.file, SUBMIT, "QIIQ", ctypes.addressof(job), 1, job_size, reserved)


COPIED, STALE = list(range(1, 17)), [0] * 16


@pytest.fixture
def rocket():
    return Rocket()


def test_version_gives_the_length_and_as_much_of_the_name_as_fits(rocket):
    name = ctypes.create_string_buffer(8)
    fields = ioctl(rocket.file, VERSION, "4i6Q", 9, 9, 9, 0, 4, ctypes.addressof(name), 0, 0, 0, 0)
    assert (fields[:3], fields[4], name.value) == ((0, 0, 0), 6, b"rock")


def test_each_file_starts_at_address_zero_and_freed_addresses_return_once_unmapped(rocket):
    assert (rocket.first[1], rocket.commands[1], Rocket().first[1]) == (0, 4096, 0)
    ioctl(rocket.file, GEM_CLOSE, "II", rocket.commands[0], 0)
    assert rocket.create(1)[1] == 16384
    del rocket.commands
    assert [rocket.create(size)[1] for size in (4097, 1)] == [20480, 4096]


def test_another_files_buffer_cannot_be_mapped(rocket):
    offset = ioctl(Rocket(rocket).file, CREATE_BO, "IIQQ", 1, 0, 0, 0)[3]
    assert error_of(rocket.file.mmap, offset, 4096) == errno.EACCES


def test_a_longer_struct_and_other_direction_bits_are_accepted(rocket):
    assert ioctl(rocket.file, 0xC0206440, "II3Q", 1, 0, 0, 0, 77) == (1, 5, 16384, (1 << 32) + 16384, 77)
    ioctl(rocket.file, GEM_CLOSE | 1 << 31, "II", 5, 0)
    assert ioctl(rocket.file, 0xC010640C, "QQ", 5, 0)[1] == 3  # GET_CAP


def test_a_deadline_that_passes_during_a_job_is_a_timeout(rocket):
    rocket.submit()
    rocket.file.space.job((Stream(4096, len(rocket.words)),)).least_cycles = 99_000_000  # nearly 0.5 s
    assert error_of(rocket.prepare, rocket.result, time.monotonic_ns() + 490_000_000) == errno.ETIMEDOUT
    assert rocket.prepare(rocket.result) == COPIED


@pytest.mark.parametrize("job_size", [40, 48])
def test_only_a_wait_on_an_output_shows_the_result(rocket, job_size):
    rocket.submit(job_size=job_size)
    rocket.prepare(rocket.source)
    assert rocket.result[2][:16].tolist() == STALE
    assert rocket.prepare(rocket.result) == COPIED
    assert rocket.log == []


def test_a_buffer_that_the_job_does_not_list_is_not_waited_for(rocket):
    rocket.submit(writes=[rocket.first[0]])
    assert rocket.prepare(rocket.result) == STALE


def test_a_job_that_lists_no_output_runs_at_once(rocket):
    rocket.submit(writes=[])
    assert rocket.prepare(rocket.result) == COPIED


def test_a_write_without_a_sync_does_not_reach_the_npu(rocket):
    rocket.source[2][:16] = 99
    rocket.submit()
    assert rocket.prepare(rocket.result) == COPIED


def test_commands_that_are_synced_again_are_decoded_again(rocket):
    rocket.submit()
    rocket.prepare(rocket.result)
    changed = with_fields(rocket.words, DPU.OUT_CVT_OFFSET, out_cvt_offset=1)
    rocket.write(rocket.commands, np.array(changed, "<u8").view(np.uint8))
    rocket.submit()
    assert rocket.prepare(rocket.result) == list(range(2, 18))


def test_bytes_that_the_cpu_wrote_before_prep_bo_survive_it_and_reach_the_npu_at_fini_bo(rocket):
    rocket.source[2][:16] = 99
    assert rocket.prepare(rocket.source) == [99] * 16
    ioctl(rocket.file, FINI_BO, "II", rocket.source[0], 0)
    rocket.submit()
    assert (rocket.prepare(rocket.result), rocket.log) == ([99] * 16, [])


@pytest.mark.parametrize("synced_before", [False, True])
def test_such_bytes_also_survive_beside_a_jobs_results_and_over_them(rocket, synced_before):
    if synced_before:
        rocket.write(rocket.result, [5] * 32)
    rocket.result[2][[0, 20]] = 99
    rocket.submit()
    assert rocket.prepare(rocket.result) == [99, *COPIED[1:]]
    assert rocket.result[2][20:22].tolist() == [99, 5 * synced_before]


def test_a_deadline_that_has_passed_is_busy_at_once_and_polling_ends(rocket):
    """That is also what a duration in place of a deadline gives."""
    space, may_end = rocket.file.space, threading.Event()
    run, space.run = space.run, lambda streams: may_end.wait(10) and run(streams)
    rocket.submit()
    assert [error_of(rocket.prepare, rocket.result, deadline) for deadline in (10**6, 0, -1)] == [errno.EBUSY] * 3
    may_end.set()
    for _ in range(1000):
        with suppress(OSError):
            assert rocket.prepare(rocket.result, 0) == COPIED
            return
    pytest.fail("the job never ended")


@pytest.mark.parametrize(("address", "why"), [(0, ""), (16, ""), (24, "no multiple of 16")])
def test_where_commands_may_lie(rocket, address, why):
    rocket.write(rocket.first, np.array([0] * (address // 8) + rocket.words, "<u8").view(np.uint8))
    rocket.submit(tasks=[address, len(rocket.words)])
    assert rocket.prepare(rocket.result) == (STALE if why else COPIED)
    assert [why in line for line in rocket.log] == [True] * bool(why)


def test_a_task_longer_than_pc_can_count_is_dropped(rocket):
    rocket.submit(tasks=[4096, 131074])
    assert "from 1 to 131072" in rocket.log[0]


@pytest.mark.parametrize("followed", [False, True])
def test_the_padding_of_a_packed_images_last_row_must_be_mapped(rocket, followed):
    program = program_for(KernelDriver.ROCKET, "packed RGB input, odd width")
    addresses = {region: rocket.create(1 << 16)[1] for region in Region}
    (image,), task = program.inputs[0].features, program.tasks[0]
    end = addresses[Region.INPUT] = rocket.create(4096)[1] + 4096
    addresses[Region.INPUT] -= image.offset + image.rows * image.row_stride - 16
    words = program.linked_commands(addresses)[task.offset // 8 :][: task.words].tolist()
    words = with_fields(words, CNA.DATA_SIZE0, datain_width=image.columns)  # ours count the padding as pixels
    words = with_fields(words, CNA.FC_DATA_SIZE0, dma_width=image.columns)
    if followed:
        assert rocket.create(4096)[1] == end
    rocket.write(rocket.commands, np.array(words, "<u8").view(np.uint8))
    rocket.submit(tasks=[4096, len(words)])
    rocket.prepare(rocket.result)
    assert ["last row" in line for line in rocket.log] == [True] * (not followed)


@pytest.mark.parametrize(
    "mistake",
    [{"reads": [77]}, {"reads": [4]}, {"reads": [3, 3]}, {"tasks": []}, {"tasks": [4096, 0]}, {"tasks": [1 << 20, 8]}],
    ids=str,
)
def test_a_jobs_own_error_is_swallowed(rocket, mistake):
    rocket.submit(**mistake)
    assert rocket.prepare(rocket.result) == STALE
    assert len(rocket.log) == 1


def test_a_job_that_must_take_over_500_ms_times_out(rocket):
    rocket.submit()
    rocket.file.space.job((Stream(4096, len(rocket.words)),)).least_cycles = 100_000_001
    assert rocket.prepare(rocket.result) == STALE
    assert "timed out" in rocket.log[0]


def cores_used(*rounds):
    """Each round's files all submit, and then wait in turn."""
    cores = []
    for files in rounds:
        for file in files:
            file.submit()
        for file in files:
            file.board.environment.jobs_by_core.clear()
            file.prepare(file.result)
            cores += file.board.environment.jobs_by_core.elements()
    return cores


def test_a_lone_file_alternates_between_cores_0_and_1_and_queued_jobs_stay_together(rocket):
    assert cores_used(*[[rocket]] * 4) == [0, 1, 0, 1]
    assert cores_used([rocket] * 3, [rocket]) == [0, 0, 0, 1]


def test_three_busy_files_reach_every_core_and_an_idle_one_keeps_others_off_its_core(rocket):
    second, third = Rocket(rocket), Rocket(rocket)
    assert cores_used([rocket, second, third]) == [0, 1, 2]
    third.file.close()
    assert cores_used(*[[second]] * 3) == [2, 1, 2]


def test_a_chip_with_two_cores_shares_them_among_three_files():
    first = Rocket(two_cores=True)
    assert cores_used([first, Rocket(first), Rocket(first)]) == [0, 1, 0]


@pytest.mark.parametrize(("core", "results"), [(0, [STALE, COPIED]), (1, [COPIED, STALE]), (2, [COPIED, COPIED])])
def test_a_dead_core_finishes_no_job_and_the_wait_succeeds(core, results):
    rocket = Rocket(dead_cores=(core,))
    for expected in results * 2:
        rocket.write(rocket.result, STALE)
        rocket.submit()
        assert rocket.prepare(rocket.result) == expected
        ioctl(rocket.file, FINI_BO, "II", rocket.result[0], 0)
    assert [f"core {core} is dead" in line for line in rocket.log] == [True] * 2 * results.count(STALE)


def test_errors(rocket):
    file = rocket.file
    assert error_of(rocket.submit, job_size=32) == errno.EINVAL
    assert error_of(rocket.submit, reserved=1) == errno.EINVAL
    assert error_of(ioctl, file, SUBMIT, "QIIQ", 0, 1, 40, 0) == errno.EFAULT
    assert error_of(ioctl, file, SUBMIT, "QIIQ", 8, 1 << 30, 40, 0) == errno.ENOMEM
    assert error_of(ioctl, file, PREP_BO, "IIq", 77, 0, 0) == errno.ENOENT
    assert error_of(ioctl, file, PREP_BO, "IIq", 1, 1, 0) == errno.EINVAL
    assert error_of(ioctl, file, FINI_BO, "II", 77, 0) == errno.ENOENT
    assert error_of(ioctl, file, GEM_CLOSE, "II", 77, 0) == errno.EINVAL
    assert error_of(ioctl, file, 0xC0106440, "2Q", 1, 0) == errno.EINVAL  # CREATE_BO with a shorter struct
    assert error_of(rocket.create, 0) == errno.ENOSPC
    assert error_of(rocket.create, 0xFFFF_F000) == errno.ENOSPC
    assert error_of(file.mmap, 4096, 4096) == errno.EINVAL
