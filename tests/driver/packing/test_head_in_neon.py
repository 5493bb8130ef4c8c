"""A head's tasks give the same bytes in NEON, under qemu-user, as here, where other tests hold them to TFLite's."""

import numpy as np
import pytest

from pydelegate.driver.packing._packing import ffi
from pydelegate.driver.packing.head import Unpacker
from pydelegate.head import Arithmetic, Gather, PostProcessing, RowMaximum, SoftmaxSum
from pydelegate.program import Region
from synthetic import heads
from synthetic.nets import Net
from tests.support.running import delegated

KINDS = (Arithmetic, RowMaximum, SoftmaxSum, PostProcessing)  # in the order of run_transfers.c


def yolov10(net):
    return heads.with_best_scores(net, heads.anchor_free(net, classes=37))


def odd_bins(net):
    return [heads.anchor_free(net, bins=17, summed_by="product")]


@pytest.mark.parametrize(
    ("dtype", "build", "kinds"),
    [
        *((dtype, yolov10, KINDS[:3]) for dtype in ("int8", "float32")),
        *((dtype, odd_bins, (Arithmetic, SoftmaxSum)) for dtype in ("int8", "float32")),
        ("float32", lambda net: [heads.anchor_based(net)], (Arithmetic,)),
        ("int8", heads.single_shot, (PostProcessing,)),
        ("uint8", lambda net: heads.single_shot(net, classes=3), (PostProcessing,)),
    ],
)
def test_each_task_gives_the_same_bytes(under_qemu, dtype, build, kinds):
    net = Net(0, dtype)
    program = delegated(net.build(*build(net)), policy="all", fp16=1)[1].partitions[0].program
    random, size = np.random.default_rng(0), program.sizes[Region.OUTPUT]
    stored = random.normal(0, 3, size // 2).astype(np.float16) if dtype == "float32" else random.bytes(size)
    mapping = np.frombuffer(stored, np.uint8).copy()
    unpacker, met = Unpacker(program.outputs, program.head, mapping), set()
    with under_qemu("head") as process:
        for task, call in zip(program.head.tasks, unpacker.calls, strict=False):
            before = unpacker.memory.copy()
            extreme = call()
            if isinstance(task, Gather):
                continue
            struct = ffi.buffer(call.args[1])
            sizes = np.array([KINDS.index(type(task.kernel)), len(struct), before.size, size], np.int64)
            process.stdin.write(b"".join([sizes, struct, before, mapping]))
            process.stdin.flush()
            assert process.stdout.read(1 + before.size) == bytes([extreme]) + unpacker.memory.tobytes()
            assert not np.array_equal(before, unpacker.memory)
            met.add(type(task.kernel))
    assert met == set(kinds)
