"""Puts a computed tensor in the order in which a convolution fetches its weights."""

from pydelegate.axes import Axis
from pydelegate.compiler.ir.layers import Elementwise, PostOps, Weights
from pydelegate.compiler.ir.views import Pair, Storage, View
from pydelegate.compiler.lower.basics import fill
from pydelegate.compiler.lower.float16 import WIDENING
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.lower.moves import move_atoms
from pydelegate.npu.alignment import round_up
from pydelegate.npu.elements import ATOM_BYTES, FLOAT16, INT8
from pydelegate.npu.groups import CHANNEL_GROUP, DENSE_GROUP_ATOMS


def _atoms(count: int) -> View:
    return View(Storage(count * ATOM_BYTES), 0, 1, count, INT8.lanes, count, count, INT8)


def as_weights(layers: LayerList, matrices: list[View], zero: int) -> list[Weights]:
    """Turn each pixel into a kernel. The matrices lie evenly spaced, and their spare lanes hold `zero`.

    Kernels are padded to whole groups with whatever follows them, which spoils only channels past the result's last.
    """
    first = matrices[0]
    group, chunk = DENSE_GROUP_ATOMS * first.lanes, CHANNEL_GROUP // first.lanes
    kernels = round_up(first.pixels, group)
    rows = _atoms(len(matrices) * kernels * first.atoms)
    _side_by_side(layers, matrices, kernels, rows)
    padding = 0 if first.atoms % chunk == 3 else None  # in float16, a last chunk of three atoms is padded to four
    packed = _in_groups(layers, rows, first.atoms, (group, chunk), padding)
    return _each(packed, len(matrices), (kernels, 1, 1, first.channels), zero)


def as_float16_weights(
    layers: LayerList, matrices: list[View], further_kernels: int | None = None, further_channels: int | None = None
) -> list[Weights]:
    """Return 8-bit matrices as float16 weights that hold their stored integers, with both sides padded to 16.

    After the padding may come 16 further kernels, or 16 further channels, whose weights are all the number given.
    """
    first, count, group = matrices[0], len(matrices), DENSE_GROUP_ATOMS * FLOAT16.lanes
    own_kernels, atoms = round_up(first.pixels, group), first.atoms
    kernels = own_kernels + (0 if further_kernels is None else group)
    rows = _atoms(count * kernels * atoms)
    if further_kernels is not None:  # first, or each core would have to copy all the matrices that the fill spans
        last_groups = rows.reshaped(count, kernels * atoms).window(0, own_kernels * atoms, count, group * atoms)
        fill(layers, last_groups, further_kernels)
    _side_by_side(layers, matrices, own_kernels, rows)

    # They are put in order while they are half the size. Widening a column of atoms then keeps that order.
    narrow = _in_groups(layers, rows, atoms, (group, CHANNEL_GROUP // INT8.lanes), further_channels)
    packed = _atoms(2 * narrow.width)
    pairs = View(packed.storage, 0, narrow.width, 1, INT8.lanes, 2, 1, FLOAT16)
    layers.add(Elementwise(narrow.reshaped(narrow.width, 1), pairs, PostOps(INT8)), WIDENING)
    return _each(packed, count, (kernels, 1, 1, narrow.width // (count * kernels) * INT8.lanes), 0)


def _side_by_side(layers: LayerList, matrices: list[View], pixels: int, rows: View) -> None:
    """Copy so many pixels of each matrix, each with its atoms next to each other, to equal parts of `rows`."""
    first, count, atoms = matrices[0], len(matrices), matrices[0].atoms
    spacing = (matrices[-1].offset - first.offset) // ATOM_BYTES // max(count - 1, 1)
    loops = [Axis(count, spacing, rows.width // count), Axis(pixels, 1, atoms), Axis(atoms, first.surface, 1)]
    move_atoms(layers, first, rows, loops)


def _in_groups(layers: LayerList, rows: View, atoms: int, block: Pair, further: int | None) -> View:
    """Reorder kernels of so many atoms as [group of kernels][chunk of atoms][kernel][atom].

    `block` is the size of a group and of a chunk. With `further`, each kernel ends in one more atom of that byte.
    """
    (group, chunk), stored = block, atoms + (further is not None)
    if stored == atoms <= chunk:
        return rows
    whole, rest = divmod(atoms, chunk)
    groups = Axis(rows.width // atoms // group, group * atoms, group * stored)
    packed, last = _atoms(groups.size * groups.destination), whole * chunk
    if further is not None:
        by_group = packed.reshaped(groups.size, groups.destination)
        fill(layers, by_group.window(0, group * last, groups.size, group * (stored - last)), further)
    for chunks, start, size, room in ((whole, 0, chunk, chunk), (1, last, rest, stored - last)):
        if chunks and size:
            loops = [groups, Axis(chunks, chunk, group * chunk), Axis(group, atoms, room), Axis(size, 1, 1)]
            move_atoms(layers, rows.window(0, start, 1, 1), packed.window(0, group * start, 1, 1), loops)
    return packed


def _each(packed: View, count: int, shape: tuple[int, int, int, int], zero: int) -> list[Weights]:
    size = packed.width // count
    return [Weights(shape, packed.window(0, index * size, 1, size), zero) for index in range(count)]
