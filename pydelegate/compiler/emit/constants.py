"""Places weights and per-channel operands, once for all the tasks that share them."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.emit.weights import pack_operands, pack_weights
from pydelegate.compiler.ir.layers import Conv
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.ir.weights import kernel_bytes
from pydelegate.compiler.passes.allocate import Address, MemoryMap
from pydelegate.npu.modes import DataUse
from pydelegate.program import Region


class Constants:
    def __init__(self, memory: MemoryMap) -> None:
        self.memory = memory
        self._placed: dict[Hashable, Address] = {}

    def weights(self, conv: Conv, pack: Callable[[Conv], NDArray[np.uint8]] = pack_weights) -> Address:
        if isinstance(source := conv.weights.source, View):
            address = self.memory.address(source)
            return address._replace(
                offset=address.offset + conv.first_channel * kernel_bytes(conv, conv.output.channels)
            )
        # Layers may share a tensor of weights. The tasks keep their arrays alive, so where they lie is a safe key.
        values = (source.ctypes.data, source.shape, source.strides, conv.weights.zero)
        return self._place((values, conv.first_channel, conv.output.channels), lambda: pack(conv))

    def operands(self, arrays: Mapping[DataUse, NDArray[Any]], channels: int) -> Address:
        return self.verbatim(pack_operands(arrays, channels))

    def verbatim(self, packed: NDArray[np.uint8]) -> Address:
        return self._place(packed.tobytes(), lambda: packed)

    def _place(self, key: Hashable, pack: Callable[[], NDArray[np.uint8]]) -> Address:
        if key not in self._placed:
            data = pack()
            self._placed[key] = self.memory.reserve(Region.CONSTANTS, data.size, data)
        return self._placed[key]
