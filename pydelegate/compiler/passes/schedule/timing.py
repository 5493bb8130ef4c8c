"""The latency model, for pieces of layers that are not yet tasks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydelegate.compiler.cost import conv_cycles
from pydelegate.compiler.ir.layers import Conv, Elementwise
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.ir.weights import kernel_bytes, stored_kernels
from pydelegate.compiler.passes.schedule.footprints import Boxes
from pydelegate.compiler.passes.schedule.pieces import Grid
from pydelegate.compiler.target import Target
from pydelegate.npu.cycles import PIXEL_BATCH, pass_cycles
from pydelegate.npu.elements import ATOM_BYTES

# The commands of each kind of task, as emitted.
_CONVOLUTION_BYTES, _OTHER_BYTES, _TABLE_BYTES = 1056, 592, 8800


class Cost(NamedTuple):
    """Of a piece of some groups and lines."""

    fixed_bytes: float
    line_bytes: float
    group_bytes: float
    unit_bytes: float
    line_batches: float  # of pixels
    batch_ms: float  # for each group
    byte_ms: float
    task_ms: float
    line_ms: float  # a line's share of the further tasks that a tall piece takes

    def ms(self, groups: Boxes | int, lines: Boxes | int, bytes_per_ms: Boxes | float) -> Boxes:
        traffic = (self.unit_bytes * lines + self.group_bytes) * groups + (self.line_bytes * lines + self.fixed_bytes)
        busy = np.ceil(lines * self.line_batches) * groups * self.batch_ms + traffic * self.byte_ms
        result: Boxes = np.maximum(busy, traffic / bytes_per_ms) + (lines * self.line_ms + self.task_ms)
        return result


class Timing(NamedTuple):
    cost: Cost
    whole_ms: float  # on one core; 0 for a copy that allocation will most likely drop
    table: int | None  # the same number for equal lookup tables


def timings(grids: Sequence[Grid], target: Target) -> list[Timing]:
    tables: dict[bytes, int] = {}
    found = []
    for grid in grids:
        layer, cost = grid.layer, _cost(grid, target)
        is_dropped = isinstance(layer, Elementwise) and layer.merge is not None
        table = layer.post.table if isinstance(layer, Conv | Elementwise) else None
        number = None if table is None else tables.setdefault(table.tobytes(), len(tables))
        found.append(
            Timing(
                cost,
                0 if is_dropped else float(cost.ms(grid.groups, grid.lines, target.timing.bytes_per_ms(1))),
                number,
            )
        )
    return found


def _cost(grid: Grid, target: Target) -> Cost:
    layer, source, output = grid.layer, grid.layer.source, grid.layer.output
    traffic = [[0.0, 0.0], [0.0, 0.0]]  # by whether it grows with the groups, and with the lines
    for view, surfaces, lines in (grid.output._replace(view=output), *grid.inputs):
        size = view.pixels * view.atoms * view.pixel_bytes / (grid.groups if surfaces.scale else 1)
        overlap = min((lines.tail - lines.lead) / grid.extent(view), 1)
        traffic[bool(surfaces.scale)][0] += size * overlap
        traffic[bool(surfaces.scale)][1] += size * (1 - overlap) / grid.lines
    if isinstance(layer, Conv):
        tile_atoms = (target.chip.banks - 2) * target.chip.bank_bytes // ATOM_BYTES
        cycles, more_tasks = conv_cycles(layer, PIXEL_BATCH, output.atoms), source.pixels * source.atoms // tile_atoms
        traffic[0][0] += _CONVOLUTION_BYTES
        if not isinstance(layer.weights.source, View):
            traffic[1][0] += kernel_bytes(layer, output.channels) * stored_kernels(layer, output.channels) / grid.groups
    else:
        atoms = max(source.pixels * source.atoms, output.pixels * output.atoms)
        cycles, more_tasks = pass_cycles(atoms * PIXEL_BATCH) // output.pixels, 0
        traffic[0][0] += _OTHER_BYTES
    cycle_ms = 1e-3 / target.timing.clock_mhz
    return Cost(
        *(traffic[0][0], traffic[0][1], traffic[1][0], traffic[1][1]),
        line_batches=output.pixels / grid.lines / PIXEL_BATCH,
        batch_ms=cycles / grid.groups * cycle_ms,
        byte_ms=cycle_ms / target.timing.bus_bytes_per_cycle,
        task_ms=target.timing.task_ms,
        line_ms=more_tasks * target.timing.task_ms / grid.lines,
    )


def stage_ms(target: Target, cores: int) -> float:
    """Its submit, and the copy of the completion token."""
    return target.timing.barrier_ms(cores) + target.timing.task_ms


def upload_ms(target: Target) -> float:
    return target.timing.table_upload_ms + target.timing.task_ms + _TABLE_BYTES / target.timing.bytes_per_ms(1)


def copy_ms(atoms: float, target: Target, cores: int) -> float:
    return target.timing.task_ms + 2 * atoms * ATOM_BYTES / target.timing.bytes_per_ms(cores)
