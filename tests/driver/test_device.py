import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from pydelegate.driver.device import Device
from pydelegate.errors import DeviceError, InputError
from pydelegate.npu.commands import KernelDriver
from pydelegate.simulator.kernel.rknpu import RknpuBuild
from tests.support.boards import (
    WatchedBoard,
    arrays_for,
    both_targets,
    open_descriptors,
    program_for,
    run,
    run_without_driver,
)

KERNELS = {
    "rocket": (KernelDriver.ROCKET, {}),
    "rknpu": (KernelDriver.RKNPU, {}),
    "old rknpu": (KernelDriver.RKNPU, {"release": (0, 8, 2)}),
    "rknpu without DRM": (KernelDriver.RKNPU, {"build": RknpuBuild.HEAP}),
    "old rknpu without DRM": (KernelDriver.RKNPU, {"build": RknpuBuild.HEAP, "release": (0, 9, 5)}),
    "a port of rknpu without DRM": (KernelDriver.RKNPU, {"build": RknpuBuild.PORT}),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("case", ["convolution 3x3, odd channels", "packed RGB input, odd width", "subtract"])
def test_each_run_gives_its_own_inputs_result(kernel, case):
    """Images A, B, A: a driver that returned stale or zero bytes would give the same for all three."""
    target, options = KERNELS[kernel]
    program, descriptors = program_for(target, case), open_descriptors()
    board = WatchedBoard(target, **options)
    with closing(Device(board)) as device:
        loaded = device.load(program)
        results = [run(loaded, program, seed) for seed in (0, 1, 0)]
        loaded.close()
        assert board.buffers == 0
    for result, seed in zip(results, (0, 1, 0), strict=True):
        np.testing.assert_array_equal(result, run_without_driver(program, seed))
    assert not np.array_equal(results[0], results[1])
    assert all(file.closed for file in board.opened)
    assert open_descriptors() <= descriptors
    assert board.log == []


@both_targets
def test_a_run_is_one_submit(target):
    board, program = WatchedBoard(target), program_for(target, "convolution split by rows")
    loaded = Device(board).load(program)
    board.requests.clear()
    run(loaded, program)
    assert len(program.tasks) > 2
    assert [request.name for _, request in board.requests].count("SUBMIT") == 1


@both_targets
def test_programs_on_one_device_take_turns_from_any_thread(target):
    device = Device(WatchedBoard(target))
    programs = [program_for(target, case) for case in ("depthwise", "add")]
    loaded = [device.load(program) for program in programs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: run(loaded[seed % 2], programs[seed % 2], seed), range(24)))
    for seed, result in enumerate(results):
        np.testing.assert_array_equal(result, run_without_driver(programs[seed % 2], seed))


def test_device_time_comes_from_the_given_clock():
    board, program = WatchedBoard(KernelDriver.ROCKET), program_for(KernelDriver.ROCKET)
    loaded = Device(board, lambda: board.environment.busy_seconds).load(program)
    run(loaded, program)
    assert 0 < loaded.device_seconds == board.environment.busy_seconds


@both_targets
def test_closing_the_device_unloads_its_programs_in_any_order(target):
    board, program = WatchedBoard(target), program_for(target)
    device = Device(board)
    loaded = device.load(program)
    device.close()
    loaded.close()
    device.close()
    assert [request.name for _, request in board.requests][-1] in ("GEM_CLOSE", "MEM_DESTROY")
    with pytest.raises(DeviceError, match="has been closed"):
        run(loaded, program)


def test_misuse_is_refused():
    device, program = Device(WatchedBoard(KernelDriver.ROCKET)), program_for(KernelDriver.ROCKET)
    with pytest.raises(DeviceError, match="compiled for rknpu"):
        device.load(program_for(KernelDriver.RKNPU))
    loaded, (good,), outputs = device.load(program), arrays_for(program.inputs, 0), arrays_for(program.outputs, 0)
    for inputs in ([], [good[1:]], [good.astype(np.int8)], [good[:, ::-1]]):
        with pytest.raises(InputError):
            loaded.run(inputs, outputs)
    loaded.close()
    with pytest.raises(DeviceError, match="unloaded"):
        loaded.run([good], outputs)


@both_targets
@pytest.mark.parametrize("after", [False, True])
def test_ctrl_c_at_any_ioctl_leaves_the_program_usable(target, after):
    board, program = WatchedBoard(target), program_for(target)
    loaded = Device(board).load(program)
    board.requests.clear()
    run(loaded, program)
    for position in range(len(board.requests)):
        board.requests.clear()

        def interrupt(request, proceed, position=position):
            due = len(board.requests) == position + 1
            if after or not due:
                proceed()
            if due:
                raise KeyboardInterrupt

        board.intercept = interrupt
        with pytest.raises(KeyboardInterrupt):
            run(loaded, program, 1)
        np.testing.assert_array_equal(run(loaded, program, 2 + position), run_without_driver(program, 2 + position))
    cut_off = target == KernelDriver.ROCKET and not after  # between writing the input and its FINI_BO
    assert ["written between two PREP_BOs" in line for line in board.log] == [True] * cut_off


@both_targets
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_fails_at_once_and_frees_nothing(target):
    board, program = WatchedBoard(target), program_for(target)
    device = Device(board)
    loaded = device.load(program)
    holder = threading.Thread(target=device.lock.acquire)  # as if another thread were in the middle of a run
    holder.start()
    holder.join()
    if not (child := os.fork()):
        signal.alarm(5)
        calls = len(board.requests)
        try:
            run(loaded, program)
        except DeviceError as error:
            loaded.close()
            device.close()
            os._exit(0 if "forked" in str(error) and len(board.requests) == calls else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
