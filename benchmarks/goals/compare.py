"""`compare` on ten times the nodes takes at most 15 times as long."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.goals import Row, Setup
from pydelegate.tools.compare import compare
from synthetic.nets import Net

FEW, MANY, LIMIT = 48, 480, 15
TURNS = 3


def _chain(layers: int) -> bytes:
    net = Net(0, "int8")
    x = net.input((1, 8, 8, 16), zero=0)
    for _ in range(layers):
        x = net.conv(x, 16, spread=4, zero=0)
    return bytes(net.build(x))


def _ms(model: Path) -> float:
    started = time.process_time()
    assert compare(model, options={"device": "sim", "policy": "all", "threads": "1"}).passed
    return 1000 * (time.process_time() - started)


def measure(setup: Setup) -> Iterator[Row]:
    models = [setup.saved(f"chain{count}", _chain(count)) for count in (MANY, FEW)]
    many, few = map(min, zip(*([_ms(model) for model in models] for _ in range(TURNS)), strict=True))
    yield Row(f"compare on {MANY} nodes", many, f"{FEW} nodes", few, "ms", LIMIT)
