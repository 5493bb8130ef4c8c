"""Shares items out between two sides at the least cost, where items that work together pay for being parted."""

import math
from collections.abc import Collection, Iterable, Sequence

_NOTHING = 1e-12  # what rounding leaves of a capacity that is used up


def cheapest_side(gains: Sequence[float], ties: Iterable[tuple[Collection[int], float]]) -> set[int]:
    """Return the smallest set of items whose gains, less the cost of each tie that it parts, are largest.

    It is a minimum cut. Each item with a gain sends it along ties to the nearest items with losses. Those paths are
    short in a network's graph, so the time grows about as the graph does.
    """
    left = list(gains)
    room: list[dict[int, float]] = [{} for _ in left]

    def connect(start: int, end: int, capacity: float) -> None:
        room[start][end] = room[start].get(end, 0) + capacity
        room[end].setdefault(start, 0)

    for items, cost in ties:
        if len(items) == 2:
            one, other = items
            connect(one, other, cost)
            connect(other, one, cost)
        elif len(items) > 2:  # through one narrow link, so that it is paid only once
            inlet, outlet = len(room), len(room) + 1
            room += [{}, {}]
            left += [0, 0]
            connect(inlet, outlet, cost)
            for item in items:
                connect(item, inlet, math.inf)
                connect(outlet, item, math.inf)

    side: set[int] = set()
    for source in range(len(gains)):
        while left[source] > _NOTHING and source not in side:
            _send(source, left, room, side)
    return {item for item in side if item < len(gains)}


def _send(source: int, left: list[float], room: list[dict[int, float]], side: set[int]) -> None:
    """Send flow along the shortest path to a loss. If there is none, all that the source reaches joins the side."""
    came_from, queue = {source: source}, [source]
    for sink in queue:
        if left[sink] < -_NOTHING:
            break
        for neighbour, capacity in room[sink].items():
            if capacity > _NOTHING and neighbour not in came_from and neighbour not in side:
                came_from[neighbour] = sink
                queue.append(neighbour)
    else:
        side.update(queue)
        return
    path, end = [], sink
    while end != source:
        path.append((came_from[end], end))
        end = came_from[end]
    amount = min(left[source], -left[sink], *(room[start][end] for start, end in path))
    left[source] -= amount
    left[sink] += amount
    for start, end in path:
        room[start][end] -= amount
        room[end][start] += amount
