"""Writes the report that the owner of a board that failed can send to the project. Nothing is sent by itself."""

import platform
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from pydelegate.driver.device import Device
from pydelegate.driver.dump import allow_ties
from pydelegate.errors import InputError
from pydelegate.npu.access import bytes_read
from pydelegate.npu.commands import WORD_BYTES
from pydelegate.npu.description import Description
from pydelegate.simulator.recorder import recorded_outputs
from pydelegate.streams.capture import Capture, CapturedBuffer, CaptureFolder
from pydelegate.verify.layers import LayerJob
from pydelegate.verify.shadow import ShadowMemory
from pydelegate.verify.verdicts import Failure, Verdicts, VerdictStore, Workaround

FORMAT = 1
DOCTORS_REPORT = "doctor"
WEIGHTS_WARNING = "each capture holds its layer's weights"
MAX_REPORTS = 8  # in the whole cache, where each kernel and each release has left its own
MAX_REPORT_BYTES = 16 << 20  # for the captures of one


def layer_capture(
    shadow: ShadowMemory, layer: LayerJob, device: Device, note: str, task: Description | None = None
) -> Capture:
    """Capture the layer's commands, the bytes that it reads, and what the board wrote for `task`. The rest is zero."""
    streams = shadow.streams(layer)
    copies = {buffer: np.zeros(buffer.data.size, np.uint8) for buffer in shadow.buffers.values()}
    ranges = [(stream.address, stream.address + stream.words * WORD_BYTES) for stream in streams]
    for start, stop in [*ranges, *bytes_read(shadow.describe(layer)).ranges.tolist()]:
        while start < stop:  # a range may run on into the next buffer
            buffer, offset = shadow.memory.locate(start, 1)
            size = min(stop, buffer.end) - start
            copies[buffer][offset : offset + size] = buffer.data[offset : offset + size]
            start += size
    return Capture(
        producer="pydelegate",
        model=f"nodes {' '.join(map(str, layer.nodes))}",
        note=f"{note}; strategies: {', '.join(sorted(layer.strategies))}; it holds this layer's weights",
        expected_from="nothing" if task is None else "simulator" if device.simulated else "silicon",
        buffers=tuple(CapturedBuffer(region.value, b.address, copies[b]) for region, b in shadow.buffers.items()),
        jobs=(streams,),
        outputs=tuple(map(allow_ties, recorded_outputs(shadow.board.view, [task] if task else []))),
        target=device.target,
        chip=device.chip,
    )


class FaultReport:
    """The report's folder for one plan, or for `doctor`."""

    def __init__(self, store: VerdictStore, name: str) -> None:
        self._store, self.folder = store, store.folder / f"report-{name}"
        self.file = self.folder / "report.json"

    def with_capture(self, failure: Failure, capture: Capture | None) -> Failure:
        """Save the capture, and return the failure with that file's name. One that does not fit is dropped."""
        with self._store.tolerant(), suppress(InputError):
            if capture:
                path = CaptureFolder(self._made(), "layer").add(capture)
                if sum(each.stat().st_size for each in self.folder.glob("*.npz")) <= MAX_REPORT_BYTES:
                    return msgspec.structs.replace(failure, capture=path.name)
                path.unlink()
        return failure

    def write(self, workaround: Workaround, verdicts: Verdicts) -> None:
        content = {
            "version": FORMAT,
            "note": f"Please send this folder to the pydelegate project, if you may: {WEIGHTS_WARNING}.",
            "machine": msgspec.structs.asdict(verdicts.machine) | {"architecture": platform.machine()},
            "failures": workaround.failures,
            "turned_off": {
                "strategies": workaround.strategies,
                "cores": workaround.cores,
                "ping_pong": workaround.ping_pong,
            },
            "nodes_on_cpu": workaround.nodes,
            "hangs": [{"count": hang.count, "suspects": sorted(hang.suspects)} for hang in verdicts.hangs],
        }
        with self._store.tolerant():
            self._made()
            self.file.write_bytes(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
        self._delete_the_oldest()

    def _delete_the_oldest(self) -> None:
        with suppress(OSError):
            others = set(self._store.folder.parent.glob("board-*/report-*")) - {self.folder}
            for folder in sorted(others, key=lambda folder: -folder.stat().st_mtime_ns)[MAX_REPORTS - 1 :]:
                shutil.rmtree(folder, ignore_errors=True)

    def _made(self) -> Path:
        self.folder.mkdir(mode=0o700, exist_ok=True)  # the model may not be for other users to read
        return self.folder
