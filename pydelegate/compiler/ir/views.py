"""Windows on memory that has no address yet."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.elements import ATOM_BYTES, Element
from pydelegate.program import Region

Pair = tuple[int, int]  # rows, columns


def surface_pixels(pixels: int) -> int:
    """Return the pitch of a tensor's surfaces, padded as the vendor pads them."""
    return 1 if pixels == 1 else round_up(pixels, 4)


@dataclass(eq=False)
class Storage:
    """A block of memory. Allocation grows it to all that tasks touch, and gives it a place."""

    size: int
    region: Region = Region.SCRATCH
    data: NDArray[np.uint8] | None = None


class View(NamedTuple):
    """A window of features. `line` and `surface` are pitches in pixels."""

    storage: Storage
    offset: int
    height: int
    width: int
    channels: int
    line: int
    surface: int
    element: Element
    packed: bool = False  # a plain image of `channels` bytes a pixel, in place of surfaces
    blocks: bool = False  # each pixel is a 2x2 block of an image's
    column_pitch: int = 1  # pixels from one column to the next

    @property
    def lanes(self) -> int:
        return self.element.lanes

    @property
    def atoms(self) -> int:
        return -(-self.channels // self.element.lanes)

    @property
    def size(self) -> Pair:
        return self.height, self.width

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def is_dense(self) -> bool:
        """Whether a surface's pixels lie back to back."""
        return self.column_pitch == 1 and (self.line == self.width or self.height == 1)

    @property
    def pixel_bytes(self) -> int:
        return self.channels if self.packed else ATOM_BYTES

    def end(self, atoms: int) -> int:
        """Return the offset past the last byte of so many surfaces."""
        last = (atoms - 1) * self.surface + (self.height - 1) * self.line + (self.width - 1) * self.column_pitch
        return self.offset + (last + 1) * self.pixel_bytes

    def extent(self, axis: int) -> int:
        """Return the number of rows, for axis 0, or of columns."""
        return self.width if axis else self.height

    def window(self, top: int, left: int, height: int, width: int) -> "View":
        offset = self.offset + (top * self.line + left * self.column_pitch) * self.pixel_bytes
        return self._replace(offset=offset, height=height, width=width)

    def rows(self, top: int, height: int) -> "View":
        return self.window(top, 0, height, self.width)

    def every_nth_row(self, first: int, n: int) -> "View":
        return self.rows(first, ceil_div(self.height - first, n))._replace(line=n * self.line)

    def channel_range(self, first: int, count: int) -> "View":
        assert first % self.lanes == 0
        offset = self.offset + first // self.lanes * self.surface * ATOM_BYTES
        return self._replace(offset=offset, channels=count)

    def reshaped(self, height: int, width: int) -> "View":
        """Return the same pixels, which must lie back to back, in other rows."""
        assert self.pixels == height * width and self.is_dense
        return self._replace(height=height, width=width, line=width)

    def items(self, batch: int) -> list["View"]:
        """Return a batch's images, which lie one below the other."""
        height = self.height // batch
        return [self.rows(index * height, height) for index in range(batch)]

    def as_type(self, element: Element) -> "View":
        """Return the same atoms, whole, taken for numbers of another type."""
        return self._replace(channels=self.atoms * element.lanes, element=element)


def new_view(height: int, width: int, channels: int, element: Element) -> View:
    surface = surface_pixels(height * width)
    storage = Storage(ceil_div(channels, element.lanes) * surface * ATOM_BYTES)
    return View(storage, 0, height, width, channels, width, surface, element)


def like(view: View) -> View:
    return new_view(view.height, view.width, view.channels, view.element)


def constant_view(values: NDArray[Any], element: Element) -> View:
    """Lay a constant of [rows, columns, channels] out as features."""
    height, width, channels = values.shape
    view = new_view(height, width, channels, element)
    padded = np.zeros((view.surface, view.atoms * view.lanes), element.dtype)
    padded[: height * width, :channels] = values.reshape(-1, channels)
    surfaces = padded.reshape(view.surface, view.atoms, view.lanes).transpose(1, 0, 2)
    view.storage.region, view.storage.data = Region.CONSTANTS, surfaces.ravel().view(np.uint8)
    return view
