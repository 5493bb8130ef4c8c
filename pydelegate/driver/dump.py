"""Writes each program's first run as a capture. On a board, that records what silicon computed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.binding import Features
from pydelegate.driver.base import Dispatch, UnfinishedJobError
from pydelegate.driver.device import Device, LoadedProgram
from pydelegate.driver.packing import Port, fill_gaps
from pydelegate.driver.system import System
from pydelegate.npu.commands import Stream
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.program import Program, Region
from pydelegate.streams.capture import Capture, CapturedBuffer, CaptureFolder, ExpectedOutput, recorded_output


class DumpingDevice(Device):
    def __init__(
        self, folder: CaptureFolder, system: System, clock: Callable[[], float], cores: tuple[int, ...]
    ) -> None:
        super().__init__(system, clock, cores)
        self.folder = folder

    def _create(self, program: Program, dispatch: Dispatch) -> LoadedProgram:
        return _DumpingProgram(self, program, dispatch)


class _DumpingProgram(LoadedProgram):
    def __init__(self, device: DumpingDevice, program: Program, dispatch: Dispatch) -> None:
        super().__init__(device, program, dispatch)
        self._folder = device.folder
        self._undumped = program if any(task.nodes for task in program.tasks) else None  # not a mere token copy
        self._expected: tuple[ExpectedOutput, ...] = ()

    def run(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]) -> None:
        program = self._undumped
        if program is None:
            return super().run(inputs, outputs)
        kept = [array.copy() for array in inputs]  # an output may share an input's memory
        try:
            super().run(inputs, outputs)
        except UnfinishedJobError as error:
            self._dump(program, kept, (), "nothing", str(error))
            raise
        expected = self._expected
        if self._device.simulated:
            return self._dump(program, kept, expected, "simulator", "the expected outputs are the simulator's own")
        # Boards disagree on how ties round.
        expected = tuple(allow_ties(output) for output in expected)
        return self._dump(program, kept, expected, "silicon", f"recorded on {self._device.node.path}")

    def _fetch(self) -> None:
        """Fetch the outputs, and keep them for the capture as the NPU wrote them, before the host converts them."""
        super()._fetch()
        if self._undumped:
            self._expected = tuple(
                _expected(f"tensor{binding.tensor}" + f".{n}" * bool(n), features, self._output.address, self._results)
                for binding in self._undumped.without_head.outputs
                for n, features in enumerate(binding.features)
            )

    def _dump(
        self,
        program: Program,
        inputs: Sequence[NDArray[Any]],
        expected: tuple[ExpectedOutput, ...],
        source: str,
        note: str,
    ) -> None:
        self._undumped = None
        addresses = {region: buffer.address for region, buffer in self._buffers.items()}
        contents = {region: np.zeros(size, np.uint8) for region, size in program.sizes.items()}
        commands = program.linked_commands(addresses).view(np.uint8)
        contents[Region.COMMANDS][: commands.size] = commands
        contents[Region.CONSTANTS][: program.constants.size] = program.constants
        fill_gaps(program.inputs, program.token_offset, contents[Region.INPUT])
        for binding, host in zip(program.inputs, inputs, strict=True):
            port = Port(binding, contents[Region.INPUT], storing=True)
            port.attach(host)
            port.copy()
        base = addresses[Region.COMMANDS]
        self._folder.add(
            Capture(
                producer="pydelegate",
                model=f"nodes {' '.join(map(str, program.nodes))}",
                note=note,
                expected_from=source,
                buffers=tuple(CapturedBuffer(region.value, addresses[region], contents[region]) for region in Region),
                jobs=tuple(tuple(Stream(base + task.offset, task.words) for task in job.tasks) for job in program.jobs),
                outputs=expected,
                target=program.target,
                cores=program.job_cores,
                chip=program.chip,
            )
        )


def _expected(name: str, features: Features, base: int, memory: NDArray[np.uint8]) -> ExpectedOutput:
    element = features.element
    surfaces, lanes = np.divmod(np.arange(features.channels), element.lanes)
    pixels = np.arange(features.rows * features.columns).reshape(features.rows, features.columns, 1)
    offsets = features.offset + surfaces * features.surface_stride + pixels * ATOM_BYTES
    values = memory.view(element.dtype)[offsets // element.bytes + lanes]
    return recorded_output(name, base + features.offset, features.surface_stride, values)


def allow_ties(output: ExpectedOutput) -> ExpectedOutput:
    return replace(output, tolerance=1, mean_tolerance=1) if output.values.dtype == np.int8 else output
