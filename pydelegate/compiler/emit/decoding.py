"""Decodes a finished program as the simulator does, so that what follows shares no assumption with the passes."""

import itertools

from pydelegate.npu.alignment import round_up
from pydelegate.npu.commands import WORD_BYTES
from pydelegate.npu.decode import CoreState, decode_task, load_job
from pydelegate.npu.description import Description
from pydelegate.program import Job, Program, Region

_REGION_ALIGNMENT = 4096


class DecodedProgram:
    """A program with its regions one after another, at made-up addresses."""

    def __init__(self, program: Program) -> None:
        sizes = [round_up(program.sizes[region], _REGION_ALIGNMENT) for region in Region]
        self.addresses = dict(zip(Region, itertools.accumulate(sizes, initial=_REGION_ALIGNMENT), strict=False))
        self._commands, self._chip = program.linked_commands(self.addresses), program.chip

    def tasks(self, job: Job) -> list[Description]:
        streams = [self._commands[task.offset // WORD_BYTES :][: task.words].tolist() for task in job.tasks]
        return [decode_task(registers) for registers in load_job(streams, CoreState(chip=self._chip))]
