"""Where the driver puts its buffers, and what it does to them before their first use."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from pydelegate.driver.device import Device
from pydelegate.npu.commands import KernelDriver
from pydelegate.program import Region
from pydelegate.simulator.kernel.rknpu import RknpuBuild
from tests.support.boards import WatchedBoard, both_targets, open_descriptors, program_for, run, run_without_driver
from tests.support.forks import FORKING_HOST, FORKING_HOST_OUTPUT
from tests.support.hosts import run_python


def check_a_run(device, program):
    with closing(device.load(program)) as loaded:
        np.testing.assert_array_equal(run(loaded, program), run_without_driver(program))


def test_commands_stay_off_address_zero_for_the_life_of_a_rocket_file():
    """One page takes the address, however often the file is used again."""
    board, program = WatchedBoard(KernelDriver.ROCKET), program_for(KernelDriver.ROCKET)
    file = board.open("/dev/accel/accel0")
    file.retire, board.open = lambda: None, lambda path: file
    for _ in range(3):
        with closing(Device(board)) as device:
            check_a_run(device, program)
            check_a_run(device, program)
        assert [(buffer.npu.address, buffer.size) for buffer in file.objects.values()] == [(0, 4096)]
    assert board.log == []


@both_targets
def test_each_buffer_has_a_page_of_its_own_after_it(target):
    board, program = WatchedBoard(target), program_for(target)
    sizes = {region: (8 + 3 * index) * 4096 + 64 for index, region in enumerate(Region)}
    Device(board).load(replace(program, sizes=sizes))
    allocated = sorted(buffer.size for buffer in board.opened[-1].objects.values())[-len(Region) :]
    assert all(whole >= size + 4096 for whole, size in zip(allocated, sizes.values(), strict=True))


def test_every_page_of_a_fresh_rknpu_buffer_is_written():
    """The model loses results in the others, and this output has many."""
    board = WatchedBoard(KernelDriver.RKNPU)
    check_a_run(Device(board), program_for(KernelDriver.RKNPU, "nearest resize by 3"))
    assert board.log == []


def test_a_loaded_program_holds_no_descriptor():
    device, before = Device(WatchedBoard(KernelDriver.RKNPU)), open_descriptors()
    device.load(program_for(KernelDriver.RKNPU))
    assert open_descriptors() <= before


def test_a_ports_handles_are_never_closed_as_descriptors(monkeypatch):
    device, program, closed = (
        Device(WatchedBoard(KernelDriver.RKNPU, build=RknpuBuild.PORT)),
        program_for(KernelDriver.RKNPU),
        [],
    )
    monkeypatch.setattr("pydelegate.driver.rknpu.os", type("os", (), {"close": closed.append}))
    check_a_run(device, program)
    assert closed == []


def test_a_forked_child_leaves_alone_what_it_has_put_in_the_parents_ranges():
    result = run_python(FORKING_HOST, "sim")
    assert (result.stdout, result.stderr) == (FORKING_HOST_OUTPUT, "")
