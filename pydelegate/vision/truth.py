"""Reads the table that gives each photo's true class."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pydelegate.errors import InputError
from pydelegate.vision.photos import some_names
from pydelegate.vision.tables import Column, columns_of, splittings, text_of, whole_number

_CLASS_HEADING = re.compile(r"label|class|categor|target|truth|^y$|^gt$", re.IGNORECASE)


class Truth(NamedTuple):
    numbers: dict[Path, int]  # as the file has them, in its order
    lines: dict[Path, int]
    classes: int | None  # how many the numbers count, where a heading such as "label_1001" says so
    unmatched: list[str]  # the rows that name none of the photos


class _Entry(NamedTuple):
    line: int
    file: str
    answer: str


def read_truth(path: Path, photos: list[Path], classes: int) -> Truth:
    # Class folders may all use the same file names, so each photo is listed under every ending of its path.
    index: dict[str, list[Path]] = {}
    for photo in photos:
        for ending in {*_endings(str(photo.absolute())), *_endings(str(photo.absolute().with_suffix("")))}:
            index.setdefault(ending, []).append(photo)

    def weight(
        column: Iterable[str],
    ) -> int:  # a suffix counts, since a row's own number could pass for a name without one
        return sum(1 + ("." in cell) for cell in column if _endings(cell)[0] in index)

    with text_of(path, "truth") as text:
        tables = [rows for rows in splittings(text, spaced=r"(.*\S)\s+(\S+)") if len(columns_of(rows.values())) > 1]
        rows = max(tables, key=lambda rows: max(map(weight, columns_of(rows.values()))), default={})
        columns = columns_of(rows.values())
        if not weight(files := max(columns, key=weight, default=())):
            raise InputError(f"has no row with one of the photos' names and a class, such as '{photos[0].name},7'")
        first = next(n for n, cell in enumerate(files) if weight([cell]) or re.search(r"\.[a-zA-Z]{3,4}$", cell))
        heading, cells = _class_column([each for each in columns if each is not files], first, classes)
        entries = list(map(_Entry, list(rows)[first:], files[first:], cells))
        chosen = _pair([entry for entry in entries if weight([entry.file])], index)
    used = {entry.file for entry in chosen.values()}
    return Truth(
        numbers={photo: whole_number(entry.answer) or 0 for photo, entry in chosen.items()},
        lines={photo: entry.line for photo, entry in chosen.items()},
        classes=whole_number(re.sub(r"(?i)^(label|class)[\s_-]*", "", heading)),
        unmatched=[f"line {line} ({file})" for line, file, _ in entries if file not in used],
    )


def _endings(path: str) -> list[str]:
    """List a path's endings, shortest first. Windows ignores case, and macOS keeps accents apart from letters."""
    path = path.encode(errors="surrogateescape").decode(errors="replace")  # under an ASCII locale, names are raw bytes
    parts = re.split(r"[/\\]+", " ".join(unicodedata.normalize("NFC", path).casefold().split()))
    return ["/".join(parts[start:]) for start in reversed(range(len(parts)))]


def _class_column(columns: list[Column], first: int, classes: int) -> tuple[str, Column]:
    """Return the heading and the cells of the column that holds the classes. The cells start at row `first`."""
    headed = [(next(filter(None, reversed(column[:first])), ""), column[first:]) for column in columns]

    def rank(heading: str, cells: Column) -> tuple[bool, ...]:
        is_numeric = 2 * sum(whole_number(cell) is not None for cell in cells) >= len(cells)
        return (
            bool(_CLASS_HEADING.search(heading)),
            is_numeric,
            heading.endswith(str(classes)),
            any(cells),
            bool(heading),
        )

    highest = max(rank(*each) for each in headed)
    best = [each for each in headed if rank(*each) == highest]
    if len(best) > 1:
        raise InputError(f"has {len(best)} columns that may hold the classes; give only one the heading 'label'")
    return best[0]


def _pair(entries: list[_Entry], index: dict[str, list[Path]]) -> dict[Path, _Entry]:
    """Give each photo the entry that agrees with most of its path."""
    claims: dict[Path, dict[int, _Entry]] = {}  # by the length that agrees
    for line, file, answer in entries:
        ending = max(filter(index.__contains__, _endings(file)), key=len)
        photo, *others = [each for each in index[ending] if file.endswith(each.name)] or index[ending]
        if others:
            raise InputError(f"has {file} in line {line}, which may be any of {some_names([photo, *others])}")
        if whole_number(answer) is None:
            raise InputError(f"has {answer!r} for {file} in line {line}, where a class number belongs")
        earlier = claims.setdefault(photo, {}).setdefault(len(ending), _Entry(line, file, answer))
        if whole_number(earlier.answer) != whole_number(answer):
            raise InputError(f"has two classes for {photo.name}, in lines {earlier.line} and {line}")
    return {photo: claimed[max(claimed)] for photo, claimed in claims.items()}
