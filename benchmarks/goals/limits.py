"""A model past the limit of 65,536 tasks is refused within 2 s."""

import time
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from benchmarks.goals import Row, Setup
from pydelegate.compiler.refusals import PROGRAM_FITS
from pydelegate.tools.session import plan_model
from synthetic.nets import Net

LIMIT_MS = 2000


def _pools(net: Net, count: int, batch: int) -> Any:
    def pool(x: Any, _: int) -> Any:
        return net.pool("MAX_POOL_2D", x, (3, 3), same=True)

    return reduce(pool, range(count), net.input((batch, 5, 5, 16)))


MODELS: dict[str, Callable[[Net], Any]] = {
    "one pool of 70,000 images": lambda net: _pools(net, 1, 70_000),
    "80 pools of 1,000 images": lambda net: _pools(net, 80, 1000),
    "40,000 matrix products": lambda net: net.matmul(*(net.input((40_000, 16, 16), zero=3) for _ in range(2))),
}


def measure(setup: Setup) -> Iterator[Row]:
    for number, (name, build) in enumerate(MODELS.items()):
        net = Net(0, "int8")
        model, started = setup.saved(f"limit{number}", net.build(build(net))), time.process_time()
        (plan,) = plan_model(model, {"device": "sim", "policy": "all", "target": "rknpu"})
        ms = 1000 * (time.process_time() - started)
        assert {refusal.rule for refusal in plan.refusals.values()} == {PROGRAM_FITS.text}
        yield Row(f"Refusing {name}", ms, "allowed", LIMIT_MS, "ms", 1)
