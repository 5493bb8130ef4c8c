"""Lays tasks out as jobs in one command buffer. The compiler links a whole program, and the check each layer alone."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.alignment import round_up
from pydelegate.npu.commands import TASK_ALIGNMENT, TRAILER_WORDS, WORD_BYTES, KernelDriver, Stream, trailer
from pydelegate.program import Region, TaskBody


class Linker:
    def __init__(self, kernel: KernelDriver) -> None:
        self._chains, self._words = kernel.chains_tasks, array("Q")
        self._relocations: dict[Region, list[int]] = {region: [] for region in Region}

    def add_job(self, bodies: Sequence[TaskBody]) -> list[Stream]:
        """Append the tasks, each with a trailer that starts it and may lead to the next. Return where they lie."""
        # PC fetches pairs of words, so a no-op evens out an odd task.
        lengths = [round_up(len(body.words), 2) + TRAILER_WORDS for body in bodies]
        streams = []
        for index, body in enumerate(bodies):
            start, length = len(self._words), lengths[index]
            end = round_up(start + length, TASK_ALIGNMENT // WORD_BYTES)
            chained = self._chains and index + 1 < len(bodies)
            ending = trailer(body.enable, Stream(end * WORD_BYTES, lengths[index + 1]) if chained else None)
            self._words += body.words
            self._words.extend([0] * (len(body.words) % 2) + ending + [0] * (end - start - length))
            for position, region in body.relocations:
                self._relocations[region].append(start + position)
            if chained:
                self._relocations[Region.COMMANDS].append(start + length - TRAILER_WORDS)
            streams.append(Stream(start * WORD_BYTES, length))
        return streams

    def finish(self) -> tuple[NDArray[np.uint64], dict[Region, NDArray[np.intp]]]:
        """Return a program's `commands` and `relocations`."""
        relocations = {region: np.array(indices, np.intp) for region, indices in self._relocations.items()}
        return np.array(self._words, np.uint64), relocations
