"""Calls a kernel model with packed bytes, as a program that is not our driver would."""

import struct

import pytest

from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.registers import DPU, DPU_RDMA
from pydelegate.simulator.board import Board
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.faults import Faults
from pydelegate.simulator.kernel.base import Environment
from pydelegate.simulator.kernel.rknpu import CURRENT_RELEASE
from tests.support.boards import program_for, task_words, with_fields


def logging_board(target, release=CURRENT_RELEASE, **faults):
    """A board, and its kernel's log."""
    log = []
    return Board(target, Environment(EngineChoice("reference"), Faults(**faults), log=log.append), release), log


def open_node(target, path, release=CURRENT_RELEASE, **faults):
    """A file of a new board, and the kernel's log."""
    board, log = logging_board(target, release, **faults)
    return board.open(path), log


def ioctl(file, request, layout, *fields):
    argument = bytearray(struct.pack(f"<{layout}", *fields))
    file.ioctl(request, argument)
    return struct.unpack(f"<{layout}", argument)


def error_of(function, *arguments, **keywords):
    with pytest.raises(OSError) as raised:
        function(*arguments, **keywords)
    return raised.value.errno


def copy_task(source, destination):
    """Commands that copy 16 bytes: the task that ends each of our jobs."""
    words = task_words(program_for(KernelDriver.ROCKET))[-1]
    words = with_fields(words, DPU_RDMA.SRC_BASE_ADDR, src_base_addr=source)
    return with_fields(words, DPU.DST_BASE_ADDR, dst_base_addr=destination)
