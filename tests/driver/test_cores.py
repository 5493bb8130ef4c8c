"""How a program for several cores is handed to rknpu, and what a core that fails does to it."""

import errno
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from pydelegate.compiler import compile_nodes
from pydelegate.compiler.plan import Settings
from pydelegate.compiler.target import Target
from pydelegate.driver.base import RefusedJobError, UnfinishedJobError
from pydelegate.driver.device import Device
from pydelegate.npu import abi
from pydelegate.npu.commands import WORD_BYTES, KernelDriver
from pydelegate.npu.registers import DPU_RDMA
from pydelegate.simulator.kernel.base import fail
from pydelegate.verify.cases.builder import GraphBuilder
from tests.support.boards import WatchedBoard, run, with_fields

ALL = (0, 1, 2)


@cache
def program_on(cores):
    """A layer that is shared by kernels, and then a small one."""
    builder = GraphBuilder()
    graph = builder.graph(builder.convolve(builder.convolve(builder.value((1, 1, 1, 2048)), 1536, 1), 16, 1))
    return compile_nodes(graph, range(2), Settings(Target.of(KernelDriver.RKNPU), "all", cores=cores))


def result(program, board, cores):
    with closing(Device(board)) as device:
        return run(device.load(program, cores=cores), program)


@cache
def expected():
    return result(program_on(1), WatchedBoard(KernelDriver.RKNPU), ())


@pytest.mark.parametrize(
    ("compiled_for", "cores", "masks"),
    [(3, ALL, [7, 1]), (2, (0, 1), [3, 1]), (3, (0, 1), [3, 1, 1]), (3, (2,), [4] * 4)],
)
def test_each_stage_is_one_submit_and_too_few_cores_take_turns(compiled_for, cores, masks):
    board = WatchedBoard(KernelDriver.RKNPU)
    np.testing.assert_array_equal(result(program_on(compiled_for), board, cores), expected())
    assert ([submit.core_mask for submit in board.submits], board.log) == (masks, [])


@pytest.mark.parametrize("core", ALL)
def test_a_core_that_does_not_copy_the_token_is_noticed(core):
    program = program_on(3)
    commands, receipt = program.commands.copy(), program.jobs[core].tasks[-1]
    words = commands[receipt.offset // WORD_BYTES :][: receipt.words]
    words[:] = with_fields(words.tolist(), DPU_RDMA.SRC_BASE_ADDR, src_base_addr=0)
    with pytest.raises(UnfinishedJobError, match=f"did not finish job {core + 1} of 4"):
        result(replace(program, commands=commands), WatchedBoard(KernelDriver.RKNPU), ALL)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ({"dead_cores": (2,)}, UnfinishedJobError, "a job on cores 0,1,2: it timed out"),
        ({"two_cores": True}, RefusedJobError, "a job on cores 0,1,2.*the chip has only cores 0 and 1"),
    ],
)
def test_a_core_that_is_broken_or_missing_is_an_error_and_the_other_two_serve(fault, error, message):
    with pytest.raises(error, match=message):
        result(program_on(3), WatchedBoard(KernelDriver.RKNPU, **fault), ALL)
    np.testing.assert_array_equal(result(program_on(2), WatchedBoard(KernelDriver.RKNPU, **fault), (0, 1)), expected())


def test_after_a_signal_all_cores_of_the_abandoned_submit_are_waited_for():
    board = WatchedBoard(KernelDriver.RKNPU)

    def interrupt_the_first(request, proceed):
        proceed()
        if request == abi.Rknpu.SUBMIT and len(board.submits) == 1:
            raise fail(errno.EINTR)

    board.intercept = interrupt_the_first
    np.testing.assert_array_equal(result(program_on(3), board, ALL), expected())
    assert [submit.core_mask for submit in board.submits] == [7, 7, 7, 1]
