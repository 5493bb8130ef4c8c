import random

import pytest

from pydelegate.npu.abi import PAGE_BYTES
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.kernel.address_space import AddressSpace
from pydelegate.simulator.kernel.base import Environment

PAGES = 24


def gap_around(page, taken):
    start = max((other + 1 for other in taken if other < page), default=0)
    return min((other for other in taken if other > page), default=PAGES) - start


@pytest.mark.parametrize("from_top", [False, True])
def test_pages_go_to_the_highest_or_the_best_fit_and_freed_neighbours_join(from_top):
    space = AddressSpace(Environment(EngineChoice("reference")), 0, PAGES * PAGE_BYTES, from_top)
    rng, live, refusals = random.Random(0), [], 0
    for _ in range(400):
        if live and rng.random() < 0.4:
            space.free(live.pop(rng.randrange(len(live))))
            continue
        taken = {
            address // PAGE_BYTES for each in live for address in range(each.npu.address, each.npu.end, PAGE_BYTES)
        }
        pages = rng.randint(1, 5)
        fits = [first for first in range(PAGES - pages + 1) if taken.isdisjoint(range(first, first + pages))]
        if fits:
            live.append(space.allocate(pages * PAGE_BYTES - 1, shared=False))
            best = min((gap_around(first, taken), first) for first in fits)[1]
            assert live[-1].npu.address == (fits[-1] if from_top else best) * PAGE_BYTES
        else:
            refusals += 1
            with pytest.raises(OSError):
                space.allocate(pages * PAGE_BYTES, shared=False)
    assert refusals
