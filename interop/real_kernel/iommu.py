"""Models Rockchip's IOMMU: its registers, and the view of the guest's memory that its page tables give a core."""

import ctypes
import mmap

import numpy as np

from pydelegate.npu.abi import PAGE_BYTES
from pydelegate.simulator.engines import EngineChoice, create_engine
from pydelegate.simulator.memory import Buffer, Memory

RAM_ADDRESS = 0x4000_0000
_ENTRIES, _VALID = 1024, 1
_DIRECTORY, _STATUS, _COMMAND, _INTERRUPT_STATUS = 0x0, 0x4, 0x8, 0x20
_PAGING, _STALLED, _IDLE = 0x1, 0x4, 0x18
_SWITCHES = {0: (_PAGING, True), 1: (_PAGING, False), 2: (_STALLED, True), 3: (_STALLED, False)}  # by command
_RESET = 6
_MAP_FIXED = 0x10

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]


class IommuBank:
    def __init__(self) -> None:
        self._values: dict[int, int] = {}

    @property
    def directory(self) -> int:
        """The entry that points to the page directory, or 0 while no address space is attached."""
        return self._values.get(_DIRECTORY, 0)

    def read(self, offset: int) -> int:
        if offset == _INTERRUPT_STATUS:
            return 0
        return self._values.get(offset, 0) | (_IDLE if offset == _STATUS else 0)

    def write(self, offset: int, value: int) -> None:
        if offset != _COMMAND:
            self._values[offset] = value
        elif value == _RESET:
            self._values.clear()
        elif value in _SWITCHES:
            bit, on = _SWITCHES[value]
            self._values[_STATUS] = self._values.get(_STATUS, 0) & ~bit | (bit if on else 0)


class MappedSpace:
    """One address space's pages, mapped in order into this process, and an engine that runs tasks on them."""

    def __init__(self, descriptor: int, pages: np.ndarray) -> None:
        self.pages, self.memory = pages, Memory()
        for run in _consecutive(pages, 0):
            block = np.frombuffer(mmap.mmap(-1, len(run) * PAGE_BYTES), np.uint8)
            for piece in _consecutive(run, 1):
                address, size = block.ctypes.data + int(piece[0, 0] - run[0, 0]), len(piece) * PAGE_BYTES
                access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
                if _mmap(address, size, access, flags, descriptor, int(piece[0, 1])) != address:
                    raise OSError(ctypes.get_errno(), "cannot map the guest's memory")
            self.memory.add(Buffer(int(run[0, 0]), block))
        self.engine = create_engine(EngineChoice(), self.memory)


class GuestMemory:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._tables = np.frombuffer(mmap.mmap(descriptor, 0), "<u4").reshape(-1, _ENTRIES)  # each page as one
        self._spaces: dict[int, MappedSpace] = {}

    def space(self, directory: int) -> MappedSpace:
        """Return what a page directory maps now."""
        pages, known = self._walk(directory), self._spaces.get(directory)
        if known is None or not np.array_equal(known.pages, pages):
            known = self._spaces[directory] = MappedSpace(self._descriptor, pages)
        return known

    def _walk(self, directory: int) -> np.ndarray:
        """List each mapped page's NPU address and its offset in the guest's memory."""
        entries = self._tables[_page_number(directory)]
        (present,) = np.nonzero(entries & _VALID)
        tables = self._tables[_page_number(entries[present])]
        rows, columns = np.nonzero(tables & _VALID)
        return np.stack([present[rows] * _ENTRIES + columns, _page_number(tables[rows, columns])], 1) * PAGE_BYTES


def _page_number(entries: int | np.ndarray) -> np.ndarray:
    return (np.asarray(entries, np.int64) - RAM_ADDRESS) // PAGE_BYTES


def _consecutive(pages: np.ndarray, column: int) -> list[np.ndarray]:
    """Split the pages wherever this column does not go on by one page."""
    return np.split(pages, np.flatnonzero(np.diff(pages[:, column]) != PAGE_BYTES) + 1) if len(pages) else []
