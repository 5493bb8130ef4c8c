"""Puts a computed tensor in the order in which a convolution fetches its weights."""

from pydelegate.axes import Axis
from pydelegate.compiler.ir.layers import Weights
from pydelegate.compiler.ir.views import Storage, View
from pydelegate.compiler.lower.basics import fill
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.lower.moves import move_atoms
from pydelegate.npu.alignment import round_up
from pydelegate.npu.elements import ATOM_BYTES, INT8
from pydelegate.npu.groups import CHANNEL_GROUP, DENSE_GROUP_ATOMS


def _atoms(count: int) -> View:
    return View(Storage(count * ATOM_BYTES), 0, 1, count, INT8.lanes, count, count, INT8)


def as_weights(layers: LayerList, matrices: list[View], zero: int) -> list[Weights]:
    """Turn each pixel into a kernel. The matrices lie evenly spaced, and their spare lanes hold `zero`.

    Kernels are padded to whole groups with whatever follows them, which spoils only channels past the result's last.
    """
    first, count = matrices[0], len(matrices)
    spacing = (matrices[-1].offset - first.offset) // ATOM_BYTES // max(count - 1, 1)
    group, chunk = DENSE_GROUP_ATOMS * first.lanes, CHANNEL_GROUP // first.lanes
    kernels, atoms = round_up(first.pixels, group), first.atoms

    # First each kernel's atoms side by side, and then [group of kernels][chunk of channels][kernel][channel].
    packed = rows = _atoms(count * kernels * atoms)
    move_atoms(
        layers,
        first,
        rows,
        [Axis(count, spacing, kernels * atoms), Axis(kernels, 1, atoms), Axis(atoms, first.surface, 1)],
    )
    whole, rest = divmod(atoms, chunk)
    stored = atoms + (rest == 3)  # in float16, a last chunk of three atoms is padded to four
    if atoms > chunk or stored > atoms:
        packed, groups = _atoms(count * kernels * stored), Axis(count * kernels // group, group * atoms, group * stored)
        if stored > atoms:
            fill(layers, packed, 0)
        for chunks, start, size, room in ((whole, 0, chunk, chunk), (1, whole * chunk, rest, stored - whole * chunk)):
            if chunks and size:
                loops = [groups, Axis(chunks, chunk, group * chunk), Axis(group, atoms, room), Axis(size, 1, 1)]
                move_atoms(layers, rows.window(0, start, 1, 1), packed.window(0, group * start, 1, 1), loops)
    parts = (packed.window(0, index * kernels * stored, 1, kernels * stored) for index in range(count))
    return [Weights((kernels, 1, 1, first.channels), part, zero) for part in parts]
