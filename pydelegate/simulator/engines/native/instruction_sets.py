"""Describes the sets of kernels in c/, and what each expects of its data."""

from dataclasses import dataclass, replace

import numpy as np

from pydelegate.simulator.engines.native._kernels import lib


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # float32 values in a vector
    item: type[np.int8 | np.int16]  # what its dot product multiplies
    weight: type[np.int8 | np.int16]  # what a weight must fit
    feature_bias: int = 0  # added to every feature, where the dot product takes them unsigned
    has_matrix_unit: bool = False
    interpolates: bool = False  # tables, with permutes in place of a gather

    @property
    def item_bytes(self) -> int:
        return np.dtype(self.item).itemsize

    @property
    def step_items(self) -> int:
        """The products in one lane of a dot product."""
        return 4 // self.item_bytes


AVX512 = InstructionSet("avx512", 16, np.int8, np.int8, feature_bias=128, interpolates=True)
# Processors with AMX gather quickly. AMD's do not, nor do Intel's earlier ones with the fix for Downfall.
AMX = replace(AVX512, name="amx", has_matrix_unit=True, interpolates=False)
AVX2 = InstructionSet("avx2", 8, np.int16, np.int16)
NEON = InstructionSet("neon", 4, np.int8, np.int8)
PORTABLE = InstructionSet("portable", 4, np.int16, np.int8)


def supported() -> list[InstructionSet]:
    """List the instruction sets that this processor has, the fastest first."""
    return [each for each in (AMX, AVX512, AVX2, NEON, PORTABLE) if lib.find_kernels(each.name.encode())]
