"""Access sets, held to sets of addresses that are spelled out byte by byte."""

import itertools
import operator
from dataclasses import replace

import numpy as np
import pytest

from pydelegate.npu import access
from pydelegate.npu.access import ByteSet, Conflict, bytes_read, bytes_written, find_conflict, waves
from pydelegate.npu.decode import decode_job
from pydelegate.npu.description import Cube, Fetch, PerChannel
from pydelegate.simulator.engines.reference import run_task
from pydelegate.streams.capture import load_capture
from tests.support.native import all_bytes, memory_of, plain_task, stage
from tests.support.shared import shared_files


def addresses(*cubes):
    return {
        surface + y * cube.line_stride + x * cube.pixel_stride + byte
        for cube in cubes
        for surface in cube.surfaces
        for y, x, byte in itertools.product(range(cube.height), range(cube.width), range(cube.pixel_bytes))
    }


def spelled_out(byte_set):
    return {address for start, stop in byte_set.ranges.tolist() for address in range(start, stop)}


def random_cube(rng, room):
    count, height, width = rng.integers(1, 4, 3).tolist()
    pixel = int(rng.choice([16, 16, 3]))
    strides = (pixel * rng.choice([0, 1, 1, 2, 3, 7], 2)).tolist()
    return Cube(tuple((16 * rng.integers(0, room, count)).tolist()), height, width, *strides, pixel)


def copy(source, destination, **fields):
    return plain_task(Fetch(source), destination, **fields)


def random_copy(rng, room):
    spare = random_cube(rng, room) if rng.random() < 0.3 else None
    return copy(random_cube(rng, room), random_cube(rng, room), spare=spare)


def reads(task):
    return addresses(task.features)


def writes(task):
    return addresses(*access.cubes_written(task))


def conflict(one, other):
    return writes(one) & (reads(other) | writes(other)) or reads(one) & writes(other)


def row(address, atoms=4, step=16):
    return Cube((address,), 1, atoms, 0, step)


@pytest.mark.parametrize("most_unmerged", [4, access._MOST_UNMERGED])
def test_a_set_holds_exactly_the_bytes_of_its_cubes(monkeypatch, most_unmerged):
    monkeypatch.setattr(access, "_MOST_UNMERGED", most_unmerged)
    rng, shared = np.random.default_rng(0), 0
    for _ in range(200):
        left, right = ([random_cube(rng, 60) for _ in range(rng.integers(4))] for _ in range(2))
        one, other = ByteSet.of(left), ByteSet.of(right)
        assert spelled_out(one) == addresses(*left) and one.size == len(addresses(*left))
        assert spelled_out(one | other) == addresses(*left, *right)
        assert one.first_shared(other) == min(addresses(*left) & addresses(*right), default=None)
        shared += one.meets(other)
    assert 40 < shared < 160


def test_a_conflict_is_found_if_and_only_if_two_tasks_have_one():
    rng, found = np.random.default_rng(1), 0
    for _ in range(150):
        left, right = ([random_copy(rng, 2000) for _ in range(3)] for _ in range(2))
        result = find_conflict(left, right)
        assert bool(result) == any(conflict(one, other) for one in left for other in right)
        if result:
            found += 1
            assert result.left_writes or result.right_writes
            assert result.address in (writes if result.left_writes else reads)(left[result.left])
            assert result.address in (writes if result.right_writes else reads)(right[result.right])
    assert 30 < found < 120


def test_interleaved_writes_do_not_conflict_but_spare_surfaces_and_operands_do():
    even, odd = (copy(row(0), row(4096 + 16 * first, 100, 32)) for first in range(2))
    assert find_conflict([even], [odd]) is None
    assert find_conflict([even], [odd, replace(odd, spare=row(4096 + 64, 1))]) == Conflict(0, 1, 4160, True, True)
    biased = copy(row(0), row(1024), bs=stage(PerChannel(4096 - 48, 64, 4)))
    assert find_conflict([odd, even], [copy(row(0), row(2048))]) is None
    assert find_conflict([biased], [even]) == Conflict(0, 0, 4128, False, True)


def test_no_wave_holds_a_conflict_and_each_task_is_in_the_first_that_it_can_be():
    rng = np.random.default_rng(2)
    tasks = [random_copy(rng, 1500) for _ in range(40)]
    number = {id(task): index for index, wave in enumerate(waves(tasks)) for task in wave}
    for index, task in enumerate(tasks):
        before = [number[id(other)] for other in tasks[:index] if conflict(task, other)]
        assert number[id(task)] == max(before, default=-1) + 1
    assert 3 < max(number.values()) < 30


def test_what_a_task_does_to_itself():
    rng, kinds = np.random.default_rng(3), set()
    for _ in range(200):
        task = random_copy(rng, 100)
        twice = len(writes(task)) < sum(cube.atoms * cube.pixel_bytes for cube in access.cubes_written(task))
        kinds.add(kind := (twice, bool(reads(task) & writes(task))))
        assert (access.writes_twice(task), access.overwrites_input(task, 0)) == kind
    assert len(kinds) == 4 and access.is_order_free(copy(row(0), row(0)))


@pytest.mark.parametrize("path", shared_files("captures/extended/*/*.npz"))
def test_a_task_changes_only_what_it_is_said_to_write_and_needs_only_what_it_is_said_to_read(path):
    capture, rng = load_capture(path), np.random.default_rng(0)
    contents = {buffer.address: buffer.data for buffer in capture.buffers}
    memory = memory_of(contents)
    places = np.concatenate([np.arange(buffer.address, buffer.end) for buffer in memory.buffers])
    for task in [task for job in capture.jobs for task in decode_job([capture.words(stream) for stream in job])][:12]:
        read, written = (accessed([task]).ranges.ravel() for accessed in (bytes_read, bytes_written))
        other = memory_of({buffer.address: buffer.data for buffer in memory.buffers})
        for buffer in other.buffers:
            unread = read.searchsorted(np.arange(buffer.address, buffer.end), "right") % 2 == 0
            buffer.data[unread] ^= rng.integers(1, 256, unread.sum(), np.uint8)
        before, inside = all_bytes(other), written.searchsorted(places, "right") % 2 == 1
        run_task(memory, task)
        run_task(other, task)
        assert np.array_equal(all_bytes(other), np.where(inside, all_bytes(memory), before))


@pytest.mark.parametrize("seed", range(20))
def test_intersections_and_differences_are_those_of_sets(seed):
    random = np.random.default_rng(seed)
    sides = [
        [Cube.of_bytes(*pair) for pair in random.integers(1, (60, 9), (count, 2)).tolist()] for count in (seed % 7, 5)
    ]
    for one, other in itertools.permutations(sides):
        for operation in (operator.and_, operator.sub):
            found = operation(ByteSet.of(one), ByteSet.of(other)).ranges
            assert {a for each in found for a in range(*each)} == operation(addresses(*one), addresses(*other))
            assert (np.diff(found.ravel()) > 0).all()
