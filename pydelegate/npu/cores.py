"""Groups jobs into the submits in which several cores start together.

A list of jobs says which start together by a core number for each. A job on core 0 opens a submit, and those after it
on cores 1 and 2 join it. The end of the submit is the only barrier.
"""

import itertools
from collections.abc import Sequence


def submits(cores: Sequence[int]) -> list[range]:
    """Return the indices of the jobs in each submit, given each job's core."""
    starts = [index for index, core in enumerate(cores) if not core]
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, len(cores)])]
