"""Tasks that move whole atoms, or transpose squares of them."""

import itertools
import math
from collections.abc import Sequence

from pydelegate.axes import Axis, merged_axes
from pydelegate.compiler.ir.layers import BlockTranspose, Elementwise
from pydelegate.compiler.ir.views import View, new_view
from pydelegate.compiler.lower.basics import COPY
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Target
from pydelegate.npu.alignment import round_up
from pydelegate.npu.elements import ATOM_BYTES, INT8

_MOST_SQUARES = 512  # a task declares 8 channels for each, and stays below hazard 8's limit

GATHER = Strategy(
    "gather",
    "A copy whose source's surfaces lie closer together than its rows, so that it reorders atoms.",
    Proof.VENDOR,
    "The vendor swaps rows and columns so, with the atoms declared as 16-bit values.",
    otherwise="More copies, each of less",
)
BLOCK_TRANSPOSE = Strategy(
    "block-transpose",
    "The DPU transposes squares of 16 by 16 bytes, or of 8 by 8 float16 values.",
    Proof.VENDOR,
    "The vendor's transposes.",
    otherwise="select",
)
STRATEGIES = (GATHER, BLOCK_TRANSPOSE)


def transposed_blocks(layers: LayerList, source: View) -> View:
    """Turn pixels into channels and channels into pixels. Both are padded to 16 with whatever follows them."""
    lanes, element = source.lanes, source.element
    output = new_view(1, round_up(source.channels, INT8.lanes), round_up(source.pixels, INT8.lanes), element)
    # One task takes a row of squares or a column of them. The longer makes fewer tasks.
    across, down = Axis(output.atoms, lanes, output.surface), Axis(output.width // lanes, source.surface, lanes)
    by_rows = across.size > down.size and output.surface <= layers.chip.max_notch
    squares, others = (across, down) if by_rows else (down, across)
    layers.expect(others.size)
    for index, first in itertools.product(range(others.size), range(0, squares.size, _MOST_SQUARES)):
        shape = (1, lanes, min(_MOST_SQUARES, squares.size - first) * lanes, lanes)
        read = source.offset + (index * others.source + first * squares.source) * ATOM_BYTES
        written = (index * others.destination + first * squares.destination) * ATOM_BYTES
        part = View(source.storage, read, *shape, squares.source, element)
        layers.add(
            BlockTranspose(part, View(output.storage, written, *shape, squares.destination, element)), BLOCK_TRANSPOSE
        )
    return output


def move_atoms(layers: LayerList, source: View, output: View, loops: Sequence[Axis]) -> None:
    """Copy the atoms that the loops reach from each view's start. One task takes three loops."""
    loops = merged_axes(loops)
    columns = loops.pop() if loops and loops[-1].source == loops[-1].destination == 1 else Axis(1, 1, 1)
    rows, surfaces = _largest_task(loops, columns.size, layers.target)
    others = [loop for loop in loops if loop not in (rows, surfaces)]
    layers.expect(math.prod(loop.size for loop in others))
    shape = (rows.size, columns.size, surfaces.size * INT8.lanes)
    strategies = (COPY, GATHER) if _gathers(rows, surfaces, columns.size) else (COPY,)
    for indices in itertools.product(*(range(loop.size) for loop in others)):
        read = source.offset + ATOM_BYTES * sum(i * loop.source for i, loop in zip(indices, others, strict=True))
        written = output.offset + ATOM_BYTES * sum(
            i * loop.destination for i, loop in zip(indices, others, strict=True)
        )
        part = View(source.storage, read, *shape, rows.source, surfaces.source, INT8)
        layers.add(
            Elementwise.copy(part, View(output.storage, written, *shape, rows.destination, surfaces.destination, INT8)),
            *strategies,
        )


def _gathers(rows: Axis, surfaces: Axis, width: int) -> bool:
    return surfaces.size > 1 and surfaces.source < (rows.size - 1) * rows.source + width


def _largest_task(loops: Sequence[Axis], width: int, target: Target) -> tuple[Axis, Axis]:
    """Choose the loops for a task's rows and surfaces. Writes keep their usual order, as in all captures."""
    one_row, choices, may_gather = Axis(1, width, width), [], target.allows(GATHER)
    for index, rows in enumerate([*loops, one_row]):
        if rows.source >= width and max(rows.source, rows.destination) - width <= target.chip.max_notch:
            one_surface = Axis(1, rows.size * rows.source, rows.size * rows.destination)
            outer = [loop for loop in loops[:index] if may_gather or not _gathers(rows, loop, width)]
            choices += [(rows, surfaces) for surfaces in [one_surface, *outer]]
    return max(choices, key=lambda choice: (choice[0].size * choice[1].size, choice[0].size))
