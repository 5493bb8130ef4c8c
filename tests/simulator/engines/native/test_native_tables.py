"""A table after integer sums, at every index."""

from dataclasses import replace

import numpy as np
import pytest

from pydelegate.npu.description import TABLE_ENTRIES, TABLE_LIMIT, Combine, ElementwiseOp, Fetch, Table
from pydelegate.simulator.engines.native import NativeEngine
from pydelegate.simulator.engines.native._kernels import lib
from pydelegate.simulator.engines.native.instruction_sets import AMX, AVX512
from tests.support.native import (
    LAYER_DATA,
    RandomLayers,
    assert_like_the_reference,
    dense_cube,
    every_instruction_set,
    memory_of,
    plain_task,
    stage,
)
from tests.support.random_tasks import DATA

CHANNELS = 128
INDICES = np.arange(-TABLE_LIMIT, TABLE_LIMIT + 1, TABLE_LIMIT // (TABLE_ENTRIES - 1))
RAGGED = np.random.default_rng(0).integers(-8000, 8000, INDICES.size)


def table_of(entries, below=(0, 0), above=(0, 0)):
    entries = tuple(entries.astype(int).tolist())
    return Table(entries[:TABLE_ENTRIES], entries[-TABLE_ENTRIES:], below, above)


def between(low, high, entries=RAGGED):
    """Flat outside these indices."""
    return np.interp(INDICES.clip(low, high), INDICES, entries)


def sweep(centre, bs_relu=False, **fields):
    """Each channel sees every byte, and their addends lie 256 apart. The last block of pixels is a short one."""
    random = RandomLayers(0)
    random.memory[DATA][: 260 * 16] = np.arange(260).repeat(16).astype(np.uint8)
    addends, _ = random._per_channel_values((np.arange(CHANNELS) - CHANNELS // 2) * 256 + centre, np.ones(CHANNELS))
    source = replace(dense_cube(DATA, 1, 1, 260), surfaces=(DATA,) * (CHANNELS // 16))
    output = dense_cube(LAYER_DATA, CHANNELS // 16, 1, 260)
    fields = {"out_scale": 1, "out_shift": 6, **fields}
    return random.memory, plain_task(Fetch(source), output, bs=stage(addends, relu=bs_relu), **fields)


INTERPOLATED = {
    "one interval": {"table": table_of(between(64, 96))},
    "one whole chunk": {"table": table_of(between(0, 2016))},
    "both halves": {"table": table_of(between(-9000, 7000))},
    "from the first entry": {"table": table_of(between(-TABLE_LIMIT, 0))},
    "to the last entry": {"table": table_of(between(0, TABLE_LIMIT))},
    "clamped inside an interval": {"table": table_of(RAGGED), "bn": stage(relu=True, limit=5003)},
    "scaled index": {"table": table_of(between(-500, 9000)), "bn": stage(300 << 14, -11111, 14)},
    "scaled result": {"table": table_of(between(0, 9000)), "out_scale": -23456, "out_shift": 20, "out_offset": 17},
    "with ReLU": {"table": table_of(between(0, 9000)), "relu": True, "out_offset": -100},
    "slopes that change no byte": {"table": table_of(INDICES, (3, 1), (1, 0))},
}
GATHERED = {
    "over 15 bits of index": {"table": table_of(RAGGED)},
    "over 15 bits of rise": {"table": table_of(between(0, 9000, RAGGED * 4)), "out_shift": 8},
    "a slope below": {"table": table_of(between(-TABLE_LIMIT, 0) / 8, below=(1, 0))},
    "a slope above": {"table": table_of(between(0, TABLE_LIMIT) / 8, above=(1, 0))},
    "a clamp in BS": {"table": table_of(between(-9000, 7000)), "bs_relu": True},
    "an operand": {"table": table_of(between(0, 9000)), "elementwise": ElementwiseOp(Combine.MAX, 500, 0, 1, 0)},
    "constant": {"table": table_of(between(64, 64))},
    "a huge scale": {"table": table_of(between(0, 9000)), "out_scale": 30000, "out_shift": 0},
}


@pytest.mark.parametrize("name", INTERPOLATED | GATHERED)
def test_every_index_gives_the_references_byte(name):
    for centre in (-1000, 1000):
        contents, task = sweep(centre, **(INTERPOLATED | GATHERED)[name])
        assert_like_the_reference(contents, [task], *every_instruction_set())
    endings = [
        NativeEngine(memory_of(contents), 1, each).lower([task])[0].operations[0].finish for each in (AVX512, AMX)
    ]
    assert endings == [
        lib.SCALE_AND_INTERPOLATE if name in INTERPOLATED else lib.SCALE_AND_LOOK_UP,
        lib.SCALE_AND_LOOK_UP,
    ]
