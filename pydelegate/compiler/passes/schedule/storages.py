"""Finds which layers write and read each storage, and how it can be divided into shares."""

from collections.abc import Sequence
from typing import NamedTuple

from pydelegate.compiler.ir.layers import Elementwise
from pydelegate.compiler.ir.views import Storage, View
from pydelegate.compiler.passes.schedule.boxes import Rectangle
from pydelegate.compiler.passes.schedule.footprints import Pattern, footprint, writers
from pydelegate.compiler.passes.schedule.grids import Grid
from pydelegate.npu.elements import ATOM_BYTES, INT8
from pydelegate.program import Region


class Usage(NamedTuple):
    pitch: int  # pixels in each surface
    unit: tuple[int, int]  # the surfaces and pixels that its largest writer makes together; shares are cut at multiples
    size: tuple[int, int]  # past the last surface and pixel that any layer writes
    first_write: int  # each the index of a layer; -1 and the number of layers stand for the host
    last_write: int
    first_use: int
    last_use: int


def storage_usage(grids: Sequence[Grid]) -> dict[Storage, Usage]:
    """Describe each storage that some layer writes. Any core may read the others freely.

    The host counts as a layer before the first, which writes the inputs, and as one after the last.
    """
    writes: dict[Storage, list[int]] = {}
    uses: dict[Storage, list[int]] = {}
    for index, grid in enumerate(grids):
        writes.setdefault(grid.result, []).append(index)
        for access in (grid.output, *grid.inputs):
            uses.setdefault(access.view.storage, []).append(index)
    usage = {}
    for storage, indices in writes.items():
        first_write = indices[0] if storage.region in (Region.SCRATCH, Region.OUTPUT) else -1
        last_use = uses[storage][-1] if storage.region == Region.SCRATCH else len(grids)
        shape = _shape([grids[index] for index in indices])
        usage[storage] = Usage(*shape, first_write, indices[-1], uses[storage][0], last_use)
    return usage


def _shape(grids: Sequence[Grid]) -> tuple[int, tuple[int, int], tuple[int, int]]:
    """Return the pitch, unit and size of the storage that these layers write."""
    largest = max(grids, key=lambda grid: grid.output.view.pixels * grid.output.view.atoms)
    pattern = Pattern.of(largest.output, largest.axis)
    pitch = max(largest.output.view.surface, pattern.surface_atoms)
    surfaces, pixels = writers(pattern, pitch, largest.groups, largest.lines).unit[:2, 0]
    bounds = [footprint(Pattern.of(grid.output, grid.axis), pitch).bounds for grid in grids]
    size = int(-min(box[2, 0] for box in bounds)), int(-min(box[3, 0] for box in bounds))
    return pitch, (int(surfaces), int(pixels)), size


def copy_of_share(private: Storage, common: Storage, share: Rectangle, pitch: int) -> Elementwise:
    """Return the layer that copies a core's share from its private storage to the common one."""
    surfaces, pixels = share
    offset = (surfaces.start * pitch + pixels.start) * ATOM_BYTES
    source = View(private, offset, 1, len(pixels), len(surfaces) * INT8.lanes, len(pixels), pitch, INT8)
    return Elementwise.copy(source, source._replace(storage=common))
