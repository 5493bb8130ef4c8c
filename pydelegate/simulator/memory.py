"""Holds the buffers of one address space, as the NPU sees them."""

import bisect
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import StreamError
from pydelegate.npu.description import Cube
from pydelegate.npu.elements import INT4, Element

_ADDRESS = attrgetter("address")


@dataclass(frozen=True, eq=False)
class Buffer:
    address: int
    data: NDArray[np.uint8]

    @property
    def end(self) -> int:
        return self.address + self.data.size


class Memory:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []  # by address

    def add(self, buffer: Buffer) -> None:
        position = bisect.bisect(self.buffers, buffer.address, key=_ADDRESS)
        for other in self.buffers[max(position - 1, 0) : position + 1]:
            if other.address < buffer.end and buffer.address < other.end:
                raise StreamError(f"the buffer at {buffer.address:#x} overlaps the one at {other.address:#x}")
        self.buffers.insert(position, buffer)

    def remove(self, buffer: Buffer) -> None:
        del self.buffers[bisect.bisect_left(self.buffers, buffer.address, key=_ADDRESS)]

    def locate(self, address: int, size: int) -> tuple[Buffer, int]:
        """Find the one buffer that holds all these bytes, and their offset in it."""
        position = bisect.bisect(self.buffers, address, key=_ADDRESS) - 1
        if position < 0 or address + size > self.buffers[position].end:
            raise StreamError(f"the {size} bytes at {address:#x} lie in no buffer")
        return self.buffers[position], address - self.buffers[position].address

    def locate_cube(self, cube: Cube) -> Buffer:
        """Find the one buffer that holds every surface of the cube."""
        return self.locate(cube.start, cube.stop - cube.start)[0]

    def view(self, address: int, size: int) -> NDArray[np.uint8]:
        buffer, offset = self.locate(address, size)
        return buffer.data[offset : offset + size]

    def gather(self, cube: Cube) -> NDArray[np.uint8]:
        """Copy a cube's bytes out, as [surface, row, column, byte]."""
        pixels, starts = self._pixels(cube)
        copy: NDArray[np.uint8] = np.ascontiguousarray(pixels[starts]).view(np.uint8)
        return copy.reshape(len(starts), cube.height, cube.width, cube.pixel_bytes)

    def scatter(self, cube: Cube, data: NDArray[np.uint8]) -> None:
        """Copy bytes into a cube, as the reverse of `gather`."""
        pixels, starts = self._pixels(cube)
        pixels[starts] = np.ascontiguousarray(data).view(pixels.dtype).reshape(len(starts), cube.height, cube.width)

    def _pixels(self, cube: Cube) -> tuple[NDArray[np.void], NDArray[np.intp]]:
        """Return a view of the surface that would start at each byte of the cube, and the indices of the real ones."""
        buffer, starts = self.locate_cube(cube), np.array(cube.surfaces, np.intp)
        first = cube.start
        shape, strides = (starts.max() - first + 1, cube.height, cube.width), (1, cube.line_stride, cube.pixel_stride)
        view = np.ndarray(shape, f"V{cube.pixel_bytes}", buffer.data.data, first - buffer.address, strides)
        return view, starts - first


def as_stored(data: NDArray[np.uint8], element: Element) -> NDArray[Any]:
    """View bytes as values, along the last axis. Of two int4 values, the low nibble comes first."""
    if element is not INT4:
        return data.view(element.dtype)
    nibbles: NDArray[np.int8] = np.stack([data << 4, data], axis=-1).view(np.int8) >> 4
    return nibbles.reshape(*data.shape[:-1], -1)
