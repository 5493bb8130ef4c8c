"""Copies tensors between TFLite's memory and the NPU's, in one pass of the loops in c/."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.binding import Binding, Piece
from pydelegate.driver.packing._packing import ffi, lib
from pydelegate.driver.packing.tiles import cut_into_tiles
from pydelegate.errors import InputError

_SIGN_BIT = 0x80  # flipping it turns a uint8 into the int8 that is 128 less, and back
_INT16 = np.iinfo(np.int16)
_BYTES = np.arange(256, dtype=np.uint8)
_NO_MEMORY = np.empty(0, np.uint8)
# Those that this processor has, the fastest first.
INSTRUCTION_SETS = tuple(name for name in ("avx512", "avx2", "neon", "portable") if lib.find_conversions(name.encode()))


class Port:
    """One binding in its mapped buffer. An input's is `storing`.

    An output's computed pieces lie in `head_memory`.
    """

    def __init__(
        self,
        binding: Binding,
        mapping: NDArray[np.uint8],
        storing: bool,
        instruction_set: str = INSTRUCTION_SETS[0],
        head_memory: NDArray[np.uint8] = _NO_MEMORY,
    ) -> None:
        self.binding, self._storing = binding, storing
        self._dtype, self._size = np.dtype(binding.dtype), binding.size
        # The loops take an int16 tensor's real values, as float32.
        self._reals = np.empty(self._size, np.float32) if self._dtype == np.int16 else None
        self._loop = lib.store if storing else lib.fetch
        self._conversions, self._mapping = lib.find_conversions(instruction_set.encode()), ffi.from_buffer(mapping)
        # The structs only point into these fields' arrays.
        self._fields = [fields for piece in binding.pieces for fields in self._describe(piece, mapping.size)]
        self.transfers = ffi.new("Transfer[]", self._fields)
        self._computed_fields = [each for piece in binding.computed for each in self._describe(piece, head_memory.size)]
        self._computed, self._head_memory = ffi.new("Transfer[]", self._computed_fields), ffi.from_buffer(head_memory)
        self._host: NDArray[Any] | None = None

    def attach(self, host: NDArray[Any]) -> None:
        """Choose the host's array for the next copies. It is usually the same as the last time."""
        if host is self._host:
            return
        if host.size != self._size or host.dtype != self._dtype or not host.flags.c_contiguous:
            raise InputError(
                f"tensor {self.binding.tensor} needs {self._size} contiguous {self._dtype} values, "
                f"not {host.dtype} of shape {host.shape}"
            )
        if not (self._storing or host.flags.writeable):
            raise InputError(f"the array for tensor {self.binding.tensor} is read-only")
        self._host, self._values = host, ffi.from_buffer(host if self._reals is None else self._reals)

    def copy(self) -> bool:
        """Copy the attached tensor. Returns True if a float16 was NaN, or at or past the end of its range."""
        reals, host, scale = self._reals, self._host, np.float32(self.binding.scale)
        assert host is not None, "attach comes first"
        if reals is not None and self._storing:
            np.multiply(host.reshape(-1), scale, out=reals)
        extreme = bool(self._loop(self._conversions, self.transfers, len(self._fields), self._values, self._mapping))
        if self._computed_fields:
            self._loop(self._conversions, self._computed, len(self._computed), self._values, self._head_memory)
        if reals is not None and not self._storing:
            with np.errstate(all="ignore"):  # after an overflow, the CPU computes the values again
                np.rint(np.divide(reals, scale, out=reals), out=reals)
                host.reshape(-1)[:] = reals.clip(_INT16.min, _INT16.max, out=reals)
        return extreme

    def _describe(self, piece: Piece, room: int) -> list[dict[str, Any]]:
        item = piece.element.bytes
        last = piece.start + sum((axis.size - 1) * axis.source for axis in piece.axes)
        last_offset = piece.offset + item * sum((axis.size - 1) * axis.destination for axis in piece.axes)
        if last >= self._size or last_offset + item > room:
            raise InputError(f"a piece of tensor {self.binding.tensor} lies outside the tensor or its buffer")
        common = {
            "host_is_float": self._dtype.itemsize > 1,
            "stored_bytes": item,
            "scale": piece.conversion.scale,
            "zero": piece.conversion.zero,
            **self._recoding(piece.conversion.table),
        }
        if half_table := piece.conversion.half_table:
            common["half_table"] = ffi.from_buffer("float[]", half_table.entries)
        return [
            {**common, "axes": axes, "tiles": len(starts), "starts": ffi.from_buffer("int64_t[]", starts)}
            for axes, starts in cut_into_tiles(piece.axes, piece.start, piece.offset // item)
        ]

    def _recoding(self, signed_table: bytes | None) -> dict[str, Any]:
        flip = _SIGN_BIT * (self._dtype == np.uint8)
        if signed_table is None:
            return {"flip": flip}
        table = np.frombuffer(signed_table, np.uint8)
        return {"table": ffi.from_buffer("uint8_t[]", table[_BYTES ^ flip] if self._storing else table ^ flip)}


def fill_gaps(bindings: Sequence[Binding], token_offset: int, mapping: NDArray[np.uint8]) -> None:
    """Put the fill value of each input that is packed or in blocks in every byte up to whatever follows it."""
    inputs = {features for binding in bindings for features in binding.features}
    starts = [features.offset for features in inputs] + [token_offset, mapping.size]
    for features in inputs:
        if features.packed or features.blocks:
            stop = min(start for start in starts if start > features.offset)
            mapping[features.offset : stop].view(np.int8)[:] = features.fill
