"""Reads class names from a file or from the model, and fits them to the model's classes."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydelegate.errors import InputError
from pydelegate.vision.metadata import Metadata, parse_literal, parse_yaml
from pydelegate.vision.tables import MAX_BYTES, columns_of, decoded, splittings, text_of, whole_number

# COCO numbered 91 categories from 1, and labelled 80. YOLOs count those 80; TensorFlow's detectors keep the gaps.
_COCO_USED = [index for index in range(90) if index + 1 not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_NAME_HEADINGS = ("display.?name", "(class.?|label.?)?name", "label", "class", "category")  # the best first
_JSON_OR_YAML = re.compile(r"""^names *:|\A(?:(?:#|//|---).*\n)*\s*(?:- \w|[\[{]\s*(?:["']|\d+ *:))""", re.M)


def read_labels(path: Path, classes: int | None) -> list[str]:
    """Return a name for each of the model's classes. A few detectors do not tell how many those are."""
    with text_of(path, "labels") as text:
        return _parse(text, classes)


def packed_labels(metadata: Metadata, classes: int | None) -> list[str] | None:
    """Return the names in the first file inside the model that names its classes, such as Ultralytics' record."""
    for content in metadata.texts.values():
        with suppress(InputError):
            return _parse(decoded(content), classes)
    return None


def label_of(labels: Sequence[str] | None, index: int) -> str:
    return (labels[index] if labels and 0 <= index < len(labels) else "") or str(index)


def _parse(text: str, classes: int | None) -> list[str]:
    if _JSON_OR_YAML.search(text):
        text = re.sub(r"(?m)^//.*", "", text).expandtabs(2)  # editors allow both, and the parsers neither
    if (value := parse_literal(text)) or _JSON_OR_YAML.search(text):
        return _fit_numbered(_from_value(value or parse_yaml(text)), classes)
    tables = [list(rows.values()) for rows in splittings(text, spaced=r"(\d+)(?: *[:=] *|[.)]? +)(.+)")]
    for table in tables:
        if numbered := _from_table(table, may_be_plain=table is tables[-1] and len(table) == classes):
            return _fit_numbered(numbered, classes)
    # A spreadsheet adds quotes and empty cells. Alone among names, a comma is a class of a model that reads letters.
    lines = [re.sub(r"(?<=.)[,;\s]+$", "", line.strip()) for line in text.rstrip(",; \n").lstrip().split("\n")]
    lines = [re.sub(r"""^(["'])(.+)\1$""", r"\2", line).replace('""', '"') for line in lines]
    names = list(filter(None, lines))
    if _fit(names, classes) and _fit(lines, classes) not in (None, _fit(names, classes)):
        raise InputError(f"has a blank line {lines.index('') + 1} that may be a class; name it or remove it")
    on_one_line = [list(filter(None, table[0])) for table in tables if len(table) == 1]
    for reading in (names, lines, *(names[n + 1 :] for n in _name_columns(names[:6])), *on_one_line):
        if fitted := _fit(reading, classes):
            return fitted
    advice = f"; if {names[0][:40]!r} is a heading, remove it" if 0 < len(names) - (classes or 0) <= 3 else ""
    raise InputError(f"has {len(names)} names, but the model has {classes} classes{advice}")


def _from_value(value: Any) -> dict[int, str]:
    """Number the names in a list or a mapping, which may stand under Ultralytics' or Hugging Face's key."""
    if isinstance(value, dict):
        value = next((value[key] for key in ("names", "id2label", "labels", "classes") if key in value), value)
    entries = dict(enumerate(value)) if isinstance(value, list) else value
    if not (entries and isinstance(entries, dict)):
        raise InputError("has no list of names")
    for key, name in entries.items():
        if not (str(key).isdecimal() and isinstance(name, str | int)):
            raise InputError(f"has the entry {key!r}, which is not one class's number with its name")
    return {int(key): str(name).strip() for key, name in entries.items()}


def _name_columns(cells: list[str]) -> list[int]:
    return [n for heading in _NAME_HEADINGS for n, cell in enumerate(cells) if re.fullmatch(heading, cell, re.I)]


def _from_table(table: list[list[str]], may_be_plain: bool) -> dict[int, str] | None:
    """Number the names in a table that has a heading such as "name", or a column of numbers from 0 or 1."""
    headed = [n for n, cells in enumerate(table[:6]) if _name_columns(cells) and any(cells[1:])]
    headed = [n for n in headed if not any(map(str.isdecimal, table[n]))]
    body = table[headed[-1] + 1 :] if headed else table
    columns = columns_of(body)
    names = columns[_name_columns(table[headed[-1]])[0] :][:1] if headed else []
    for column in columns:
        numbers = [whole_number(cell) for cell in column]
        given = [number for number in numbers if number is not None]
        others = names or [other for other in columns if other is not column and any(other)]
        if 2 * len(given) <= len(body) or min(given) > 1 or not others:
            continue
        # As in "1 euro", "2 euro" and "5 euro". COCO's numbers have gaps too.
        if may_be_plain and max(given) - min(given) + 1 != len(body) and others[0][0].lower() != "person":
            return None
        if len(set(given)) != len(body) - numbers.index(given[0]):
            raise InputError("numbers its names, but a line below the first has no number, or the same as another")
        return {n: ", ".join(filter(None, cells)) for n, *cells in zip(numbers, *others, strict=True) if n is not None}
    if len(body) > 2 and len(columns) == 2 and len(set(columns[1][1:])) == 1 and all(columns[1]) and not may_be_plain:
        names = names or columns[:1]  # beside a column that says the same of each
    return dict(enumerate(names[0])) if names else None


def _fit_numbered(numbered: dict[int, str], classes: int | None) -> list[str]:
    first, last = min(numbered), max(numbered)
    names = [numbered.get(index, "") for index in range(first, min(last + 1, MAX_BYTES))]
    if not any(names):
        raise InputError("has numbers, but no names")
    if first <= (1 if classes else 0) and (fitted := _fit(names, classes)):
        return fitted
    known = f"has {classes} classes" if classes else "does not tell its classes"
    raise InputError(f"numbers its names from {first} to {last}, but the model {known}; number them from 0, as it does")


def _fit(names: list[str], classes: int | None) -> list[str] | None:
    """Add or drop a background class in front, or COCO's gaps, so that there is a name for each class."""
    if not names or classes is None or len(names) == classes:
        return names or None
    if names[0].strip("_").lower() in ("background", "dummy", "???"):
        return names[1:] if len(names) == classes + 1 else _fit_coco(names[1:], classes)
    return ["background", *names] if (len(names), classes) == (1000, 1001) else _fit_coco(names, classes)


def _fit_coco(names: list[str], classes: int) -> list[str] | None:
    by_index = dict(zip(_COCO_USED if len(names) == 80 else range(91), names, strict=False))
    if classes in (80, 90) and (by_index.get(0, "").lower(), by_index.get(89, "").lower()) == ("person", "toothbrush"):
        return [by_index.get(index, "") for index in (range(90) if classes == 90 else _COCO_USED)]
    return None
