"""Cuts a task into items: tiles that fit a core's first cache, and enough of them to share among threads."""

from dataclasses import dataclass

from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.simulator.engines.native._kernels import lib
from pydelegate.simulator.engines.native.fields import StructFields

RowsColumns = tuple[int, int]

QUAD = 4  # kernels compute pixels in fours
# Neither is sharp: from a quarter to four times either, MobileNetV2 and MobileDet took within 4% as long (AVX2).
TILE_BYTES = 24 * 1024  # three quarters of a 32 KiB first cache, leaving the rest to weights
MIN_TILE_PIXELS = 48  # each tile reads all the weights again
# These three are estimates, and were not tuned.
ITEMS_PER_THREAD = 4  # so that a thread that is held up leaves most of its share for the others to take
MIN_ITEM_STEPS = 4096  # some microseconds' work; a smaller item is done sooner than it is handed to another core
_FINISH_STEPS = 4  # post-processing an atom takes about as many instructions as this many dot products


@dataclass(frozen=True)
class PixelCost:
    """What one output pixel costs."""

    steps: int = 1  # dot products, for each surface
    cached_bytes: int = 0  # of scratch memory
    halo: RowsColumns = (0, 0)  # a tile also reads the input of this many more rows and columns
    surface_block: int = 1  # the surfaces that the kernel prefers to take together


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    surfaces: int
    all_surfaces: int

    @property
    def fields(self) -> StructFields:
        sizes = {"tile_rows": self.rows, "tile_columns": self.columns, "group_surfaces": self.surfaces}
        return sizes | {"surfaces": self.all_surfaces}


def choose_tiling(height: int, width: int, surfaces: int, cost: PixelCost, threads: int) -> Tiling:
    pixels = min(max(TILE_BYTES // max(cost.cached_bytes, 1), MIN_TILE_PIXELS), lib.MAX_TILE_PIXELS)
    # A tile should be twice as tall as the rows that it reads again, up to a square one.
    widest = min(2 * pixels, lib.MAX_TILE_PIXELS // min(max(2 * cost.halo[0], 1), 32))
    columns = _even_share(width, widest)
    tallest = min(max(pixels // columns, 2 * cost.halo[0], 1), lib.MAX_TILE_PIXELS // columns)
    across, down = ceil_div(width, columns), ceil_div(height, tallest)

    wanted = _items_wanted(height * width * surfaces * (cost.steps + _FINISH_STEPS), threads)
    if wanted > 1 and height * width >= 2 * MIN_TILE_PIXELS:
        # Splitting every layer by rows keeps most of a thread's input in its own cache.
        down = round_up(down, min(threads, wanted))
    rows = ceil_div(height, down)
    whole_blocks = next(more for more in range(rows, rows + QUAD) if more * columns % QUAD == 0)
    if wanted == 1 and whole_blocks * columns <= min(rows * columns * 3 // 2, lib.MAX_TILE_PIXELS):
        rows = min(whole_blocks, height)
    groups = ceil_div(wanted, across * ceil_div(height, rows))
    return Tiling(rows, columns, round_up(ceil_div(surfaces, groups), cost.surface_block), surfaces)


def atoms_per_item(read: int, written: int, threads: int) -> int:
    """Choose the size of an item for a task that moves atoms. A transpose takes up to 16 at once."""
    return round_up(ceil_div(written, _items_wanted(read * _FINISH_STEPS, threads)), ATOM_BYTES)


def _items_wanted(steps: int, threads: int) -> int:
    return 1 if threads == 1 else max(min(threads * ITEMS_PER_THREAD, steps // MIN_ITEM_STEPS), 1)


def _even_share(size: int, most: int) -> int:
    return size if size <= most else round_up(ceil_div(size, ceil_div(size, most)), QUAD)
