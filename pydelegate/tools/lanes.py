"""Lays a graph out as a railway: one node a row, in order, and a lane for each result until its last reader."""

from collections.abc import Sequence


def assign_lanes(sources: Sequence[Sequence[int]]) -> list[int]:
    """Give each row a lane, from the earlier rows that it reads. A lane passes only through nodes that it feeds."""
    last_reader = list(range(len(sources)))
    for row, reads in enumerate(sources):
        for source in reads:
            last_reader[source] = row
    lanes: list[int] = []
    busy_until: list[int] = []  # for each lane, the last row that it must reach
    for row, reads in enumerate(sources):
        # Going on in a lane that ends here keeps chains straight.
        ending = [lanes[source] for source in reads if last_reader[source] == row]
        free = (lane for lane, until in enumerate(busy_until) if until < row)
        lane = min(ending) if ending else next(free, len(busy_until))
        busy_until[lane : lane + 1] = [last_reader[row]]
        lanes.append(lane)
    return lanes
