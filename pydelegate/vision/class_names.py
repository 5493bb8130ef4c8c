"""Finds the class that a truth file or a folder means by a name."""

import re
import unicodedata
from collections.abc import Sequence

from pydelegate.errors import InputError
from pydelegate.vision.tables import whole_number


class ClassNames:
    """Looks up a model's labels in any letter case, and with `_` or `-` for a space.

    A label such as "n01440764 tench, Tinca tinca" is also found by its first name, and then by any of its parts.
    """

    def __init__(self, labels: Sequence[str] | None, classes: int) -> None:
        self.classes, self._has_labels = classes, labels is not None
        self._indices: list[dict[str, set[int]]] = [{}, {}, {}, {}]  # from the surest match to the loosest
        for number, label in enumerate(labels or ()):
            parts = re.sub(r"^(n\d{8})\s+(.*)", r"\2,\1", label).split(",")
            spellings = [label], [_plain(label)], [_plain(parts[0])], map(_plain, parts)
            for index, keys in zip(self._indices, spellings, strict=True):
                for key in filter(None, keys):
                    index.setdefault(key, set()).add(number)

    def matches(self, name: str) -> list[int]:
        keys = name, *[_plain(name)] * 3
        return sorted(next(filter(None, map(dict.get, self._indices, keys)), ()))

    def number_of(self, name: str) -> int:
        """Return the class with this name, or else with this number. The InputError's text follows the name."""
        found, number = self.matches(name), whole_number(name)
        if len(found) > 1:
            raise InputError(f"which is the name of classes {found[0]} and {found[1]}; write its number instead")
        if found:
            return found[0]
        if number is not None and number < self.classes:
            return number
        known = "nor one of the model's labels" if self._has_labels else "and names need the labels, from -l"
        raise InputError(f"which is no class's number, {known}")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()
