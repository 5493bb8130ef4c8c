"""The model is driven with bytes packed here, so that a mistake shared with our driver would show."""

import errno
import struct

import numpy as np
import pytest

from pydelegate.npu.chip import RK3588
from pydelegate.npu.commands import Enable, KernelDriver, Stream, trailer, write
from pydelegate.npu.registers import DPU
from tests.support.raw_ioctls import copy_task, error_of, ioctl, open_node

ACTION, SUBMIT, MEM_CREATE = 0xC0086440, 0xC0686441, 0xC0306442
MEM_MAP, MEM_DESTROY, MEM_SYNC = 0xC0106443, 0xC0106444, 0xC0206445
SPACING, WORDS = 1024, 100
COPIED, STALE = list(range(1, 17)), [0] * 16
ONE_EACH = {2: (0, 1), 3: (1, 1), 4: (2, 1)}


class Buffer:
    def __init__(self, file, flags, size=8192, written=8192):
        self.file, self.cached = file, bool(flags & 2)
        self.handle, _, _, self.key, self.address, *_ = ioctl(file, MEM_CREATE, "II4QII", 0, flags, size, *[0] * 5)
        self.data = file.mmap(ioctl(file, MEM_MAP, "IIQ", self.handle, 0, 0)[2], size)
        self.write(0, bytes(written))

    def sync(self, direction, offset=0, size=None):
        ioctl(self.file, MEM_SYNC, "II3Q", direction, 0, self.key, offset, size or self.data.size)

    def write(self, offset, content):
        self.data[offset : offset + len(content)] = np.frombuffer(content, np.uint8)
        if self.cached:
            self.sync(1)


class Chain:
    """Task n copies atom n of one buffer, or `sources[n]`, to atom n + 1. `extra` has commands to go before its own."""

    def __init__(
        self, count=3, linked=True, flags=0x433, table_flags=0x43B, interrupt=0x300, extra=None, sources=None, **board
    ):
        self.file, self.log = open_node(KernelDriver.RKNPU, "/dev/dri/card1", **board)
        self.count, self.atoms = count, Buffer(self.file, flags)
        self.commands = commands = Buffer(self.file, flags)
        self.table = Buffer(self.file, table_flags)
        self.atoms.write(0, bytes(COPIED))
        for index, source in enumerate(sources or range(count)):
            words = copy_task(self.atoms.address + 16 * source, self.atoms.address + 16 * index + 16)
            words = [*(extra or {}).get(index, ()), *words]
            words = [0] * (WORDS - len(words)) + words
            address = commands.address + index * SPACING
            following = Stream(address + SPACING, len(words)) if linked else None
            commands.write(
                index * SPACING, np.array(words[:-4] + trailer(Enable.DPU_ALONE, following), "<u8").tobytes()
            )
            self.table.write(
                index * 40, struct.pack("<8IQ", 0, 0, 0x18, interrupt, 0x1FFFF, 0, len(words) - 4, 0, address)
            )

    def submit(self, mask=0, pairs=None, flags=5, key=None):
        ranges = np.zeros((5, 2), int)
        for index, pair in (pairs or dict.fromkeys(range(3), (0, self.count))).items():
            ranges[index] = pair
        fields = (flags, 100, 0, self.count, 0, 0, key or self.table.key, 0, 0, 0, 0, mask, -1, *ranges.ravel())
        self.argument = bytearray(struct.pack("<5IiQIIQqIi10I", *fields))
        self.file.ioctl(SUBMIT, self.argument)

    @property
    def counter(self):
        return struct.unpack_from("<I", self.argument, 16)[0]

    def copies(self):
        if self.atoms.cached:
            self.atoms.sync(2)
        return [self.atoms.data[16 * n :][:16].tolist() == COPIED for n in range(1, self.count + 2)]


@pytest.mark.parametrize("flags", [{}, {"flags": 0, "table_flags": 8}], ids=["cached", "uncached"])
def test_links_are_followed_for_as_many_tasks_as_were_asked_for(flags):
    chain = Chain(**flags)
    chain.table.write(40, bytes(40))  # the kernel never reads the middle descriptor
    chain.submit()
    assert (chain.copies(), chain.counter, chain.log) == ([True, True, True, False], 3, [])


def test_a_word_count_may_run_on_past_the_start_command_and_its_link():
    chain = Chain()
    chain.table.write(24, struct.pack("<I", WORDS + 2))
    chain.submit()
    assert (chain.copies(), chain.log) == ([True, True, True, False], [])


def test_an_unchained_job_times_out_after_its_first_task():
    chain = Chain(linked=False)
    assert error_of(chain.submit) == errno.ETIMEDOUT
    assert (chain.copies(), chain.counter) == ([True, False, False, False], 1)
    assert "hazard 26" in chain.log[0]


def test_waiting_for_the_wrong_interrupt_times_out():
    assert error_of(Chain(interrupt=0xC00).submit) == errno.ETIMEDOUT


def test_a_long_job_starts_again_from_a_descriptor(monkeypatch):
    monkeypatch.setitem(vars(RK3588), "max_job_tasks", 1)
    chain = Chain(linked=False)
    chain.submit()
    assert chain.copies() == [True, True, True, False]


@pytest.mark.parametrize(
    ("mask", "pairs"),
    [(1, {0: (0, 3)}), (4, {2: (0, 3)}), (3, {0: (0, 1), 1: (1, 2)}), (7, ONE_EACH)],
)
def test_each_core_mask_reads_its_own_ranges(mask, pairs):
    chain = Chain(sources=(0, 0, 0))
    chain.submit(mask, pairs)
    assert chain.copies() == [True, True, True, False]


@pytest.mark.parametrize(
    ("sources", "mask", "pairs", "first", "second"),
    [
        ((0, 0, 1), 3, {0: (0, 1), 1: (1, 2)}, "task 0 of core 0 writes", "task 1 of core 1 reads"),
        ((0, 3, 0), 7, ONE_EACH, "task 0 of core 1 reads", "task 0 of core 2 writes"),
        ((0, 0, 0), 3, {0: (0, 3), 1: (2, 1)}, "task 2 of core 0 writes", "task 0 of core 1 writes"),
    ],
)
def test_a_race_is_refused_before_anything_runs_and_names_both_tasks(sources, mask, pairs, first, second):
    chain = Chain(sources=sources)
    for _ in range(2):
        assert error_of(chain.submit, mask, pairs) == errno.ETIMEDOUT
    assert not any(chain.copies()) and f"a race: {first}" in chain.log[1] and f"which {second}" in chain.log[1]


@pytest.mark.parametrize(("place", "what"), [("atoms", "writes"), ("commands", "has a command in")])
def test_a_race_is_found_in_jobs_that_had_none_until_their_commands_changed(place, what):
    chain = Chain(sources=(0, 0, 0))
    chain.submit(7, ONE_EACH)
    words = copy_task(chain.atoms.address, getattr(chain, place).address + 16)
    chain.commands.write(2 * SPACING, np.array([0] * (WORDS - len(words)) + words, "<u8").tobytes())
    assert error_of(chain.submit, 7, ONE_EACH) == errno.ETIMEDOUT
    assert f"task 0 of core 0 {what}" in chain.log[0] and "task 0 of core 2 writes" in chain.log[0]


@pytest.mark.parametrize(("start", "error"), [(2, errno.ETIMEDOUT), (0, errno.EFAULT)])
def test_an_empty_range_hangs_its_core_or_has_the_kernel_read_before_the_table(start, error):
    chain = Chain(sources=(0, 0, 0))
    assert error_of(chain.submit, 7, ONE_EACH | {4: (start, 0)}) == error
    assert "core 2's range" in chain.log[0]


@pytest.mark.parametrize("mask", [5, 6])
def test_masks_5_and_6_start_nothing(mask):
    chain = Chain()
    assert error_of(chain.submit, mask) == errno.EINVAL
    assert not any(chain.copies()) and "waits until it gives up" in chain.log[0]


@pytest.mark.parametrize(
    ("fault", "errors"),
    [
        ({"dead_cores": (1, 2)}, dict.fromkeys((2, 4, 3, 7), errno.ETIMEDOUT)),
        ({"two_cores": True}, dict.fromkeys((4, 7), errno.EINVAL)),
    ],
)
def test_cores_that_are_broken_or_missing(fault, errors):
    chain, pairs = Chain(sources=(0, 0, 0), **fault), {index: (index % 3, 1) for index in range(5)}
    for mask in {0, 1, 2, 4, 3, 7} - errors.keys():
        chain.submit(mask, pairs if mask else None)
    assert {mask: error_of(chain.submit, mask, pairs) for mask in errors} == errors


@pytest.mark.parametrize(
    "command",
    [write(DPU.LUT_ACCESS_CFG, DPU.LUT_ACCESS_CFG.pack(lut_access_type=1)), write(DPU.EW_CFG, 0x302)],
    ids=["load", "use"],
)
@pytest.mark.parametrize("task", [0, 2])
def test_ping_pong_over_a_table_is_refused_unless_no_other_task_is_there(command, task):
    chain = Chain(extra={task: [command, 0]})
    assert error_of(chain.submit) == errno.ETIMEDOUT
    assert not any(chain.copies()) and f"task {task}: it loads or uses a lookup table" in chain.log[0]
    chain.submit(1, {0: (task, 1)})
    chain.submit(flags=1)
    assert chain.copies() == [True, True, True, False]


@pytest.mark.parametrize(
    ("flags", "release", "lost"), [(0x433, (0, 9, 8), True), (0x33, (0, 9, 8), False), (0x433, (0, 9, 6), False)]
)
def test_a_tight_buffers_page_loses_results_until_the_cpu_has_touched_it(flags, release, lost):
    chain = Chain(count=1, release=release)
    result = Buffer(chain.file, flags, written=4096)
    words = copy_task(chain.atoms.address, result.address + 4096)
    chain.commands.write(0, np.array([0] * (WORDS - len(words)) + words, "<u8").tobytes())
    for expected in (STALE if lost else COPIED, COPIED):
        chain.submit()
        result.sync(2)
        assert result.data[4096:][:16].tolist() == expected
        result.write(0, bytes(8192))
    assert ["never written" in line for line in chain.log] == [True] * lost


def test_a_signal_ends_the_wait_and_not_the_job():
    chain = Chain()
    chain.file.environment.faults.interruptions = 1
    assert error_of(chain.submit) == errno.EINTR
    assert chain.copies() == [True, True, True, False]


@pytest.mark.parametrize("release", [(0, 8, 2), (0, 9, 8)])
def test_drm_takes_both_sizes_of_mem_create(release):
    file, log = open_node(KernelDriver.RKNPU, "/dev/dri/card1", release=release)
    assert ioctl(file, 0xC0286442, "II4Q", 0, 0x433, 1, 0, 0, 0)[0] == 1
    assert (Buffer(file, 0x433).handle, log) == (2, [])


def test_a_release_before_0_8_cannot_read_a_submit():
    chain = Chain(release=(0, 7, 2))
    assert error_of(chain.submit) == errno.EFAULT and "another layout" in chain.log[0]


def test_a_sync_moves_only_its_range():
    chain = Chain()
    chain.submit()
    chain.atoms.sync(2, 32, 16)
    assert chain.atoms.data[16:64].tolist() == STALE + COPIED + STALE


def test_files_share_addresses_from_the_top_and_a_close_frees_them():
    first, _ = open_node(KernelDriver.RKNPU, "/dev/dri/card1")
    second = type(first)(first.environment, first.kernel)
    assert [Buffer(file, 0x433).address for file in (first, second)] == [(1 << 32) - 8192, (1 << 32) - 16384]
    first.close()
    assert Buffer(second, 0x433).address == (1 << 32) - 8192


def test_what_would_crash_a_kernel_is_an_error_with_a_reason():
    chain = Chain(table_flags=0x433)
    assert error_of(chain.submit) == errno.EFAULT
    ioctl(chain.file, MEM_DESTROY, "IIQ", chain.atoms.handle, 0, chain.atoms.key)
    assert error_of(chain.atoms.sync, 1) == errno.EFAULT
    assert ["would crash a real kernel" in line for line in chain.log] == [True] * 2


def test_a_null_object_is_refused_or_ignored():
    chain = Chain()
    assert error_of(ioctl, chain.file, MEM_SYNC, "II3Q", 1, 0, 0, 0, 16) == errno.EINVAL
    ioctl(chain.file, MEM_DESTROY, "IIQ", chain.atoms.handle, 0, 0)
    assert (len(chain.file.objects), chain.log) == (2, [])


def test_a_submit_reports_its_core_and_time_unless_it_does_not_block():
    chain = Chain()
    chain.submit()
    nanoseconds, mask = struct.unpack_from("<qI", chain.argument, 48)
    assert nanoseconds > 0 and mask == 1
    chain.submit(flags=7)
    assert chain.counter == 0


def test_mem_create_with_a_handle_or_a_domain():
    file, _ = open_node(KernelDriver.RKNPU, "/dev/dri/card1")
    first = ioctl(file, MEM_CREATE, "II4QII", 0, 0x433, 4096, *[0] * 5)
    assert ioctl(file, MEM_CREATE, "II4QII", first[0], 0x433, 1, *[0] * 5) == first
    assert ioctl(file, MEM_CREATE, "II4QII", 77, 0x433, 1, *[0] * 5)[0] == 2
    assert error_of(ioctl, file, MEM_CREATE, "II4QII", 0, 0x433, 1, 0, 0, 0, 16, 0) == errno.EINVAL


@pytest.mark.parametrize(
    ("flags", "release", "pages"), [(0x433, (0, 9, 8), 5), (0x33, (0, 9, 8), 8), (0x433, (0, 9, 6), 8)]
)
def test_only_a_tight_buffer_is_not_aligned_to_a_power_of_two(flags, release, pages):
    file, _ = open_node(KernelDriver.RKNPU, "/dev/dri/card1", release=release)
    assert Buffer(file, flags, size=5 * 4096).address == (1 << 32) - pages * 4096


def test_actions_and_errors():
    chain = Chain()
    assert [ioctl(chain.file, ACTION, "II", action, 0)[1] for action in (1, 2, 18, 13, 22)] == [908, 10**9, 1, 0, 0]
    assert error_of(ioctl, chain.file, ACTION, "II", 99, 0) == errno.EINVAL
    for mistake in ({"mask": 8}, {"flags": 4}, {"flags": 9}, {"pairs": {0: (0, 3)}}):
        assert error_of(chain.submit, **mistake) == errno.EINVAL
    assert error_of(Buffer(chain.file, 0).sync, 1) == errno.EINVAL
    assert error_of(chain.atoms.sync, 1, 8190, 3) == errno.EINVAL
    assert error_of(Buffer, chain.file, 0x433, 1 << 32) == errno.ENOMEM
