"""Lists of a model's nodes as users write them: `SOFTMAX,12,40-55`."""

import difflib
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tflite.BuiltinOperator import BuiltinOperator

from pydelegate.graph import DETECTION_POST_PROCESS

_NUMBERS = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")


@dataclass(frozen=True)
class NodeList:
    operations: frozenset[str] = frozenset()
    numbers: tuple[range, ...] = ()


def parse_nodes(text: str) -> NodeList:
    """Raises ValueError."""
    operations, numbers = set(), []
    known = {name.upper(): name for name in (*filter(str.isupper, vars(BuiltinOperator)), DETECTION_POST_PROCESS)}
    for item in filter(None, map(str.strip, text.split(","))):
        if match := _NUMBERS.fullmatch(item):
            first, last = int(match[1]), int(match[2] or match[1])
            if last < first:
                raise ValueError(f"write the range {item} as {last}-{first}")
            numbers.append(range(first, last + 1))
        elif item.upper() in known:
            operations.add(known[item.upper()])
        else:
            (example,) = difflib.get_close_matches(item.upper(), known, 1) or ["SOFTMAX"]
            raise ValueError(f"{item!r} is no built-in operation, node number or range; write as in {example},12,40-55")
    return NodeList(frozenset(operations), tuple(numbers))


def spell_nodes(nodes: Iterable[int], separator: str = ",") -> str:
    groups = itertools.groupby(enumerate(sorted(nodes)), lambda pair: pair[1] - pair[0])
    runs = [[node for _, node in group] for _, group in groups]
    return separator.join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
