"""Reads a table of file names and class numbers, and pairs its rows with photos."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydelegate.errors import InputError
from pydelegate.vision.photos import some_names
from pydelegate.vision.tables import SEPARATORS, Row, split_rows, text_of, whole_number

_CLASS_HEADING = re.compile(r"label|class|categor|target|truth|^y$|^gt$", re.IGNORECASE)
_COUNTING_HEADING = re.compile(r"(?:label|class)[\s_-]*(\d{1,9})", re.IGNORECASE)
_FILE_AND_NUMBER = re.compile(r"(.*\S)\s+(\S+)")  # as in Caffe's val.txt
_SAMPLED_ROWS = 200  # that a separator is chosen by


@dataclass(frozen=True)
class Truth:
    numbers: dict[Path, int]  # as the file has them, in its order
    lines: dict[Path, int]
    classes: int | None  # that the numbers count, where the heading says so, as "label_1001" does
    unmatched: list[str]  # the rows that name none of the photos


class _Photos:
    """Finds the photo that a cell names, on whichever machine its path was written."""

    def __init__(self, paths: Iterable[Path]) -> None:
        # Each photo is listed under every ending of its path, since class folders may all use the same file names.
        self._by_name: dict[tuple[str, ...], list[Path]] = {}
        self._by_stem: dict[tuple[str, ...], list[Path]] = {}
        for path in paths:
            name, *folders = _parts(str(path.absolute()))
            for index, last in ((self._by_name, name), (self._by_stem, _parts(path.stem)[0])):
                for depth in range(len(folders) + 1):
                    index.setdefault((last, *folders[:depth]), []).append(path)

    def weight(self, cell: str) -> int:
        """A whole name outweighs one without a suffix, which a row's number could pass for."""
        name = _parts(cell)[:1]
        return 2 if name in self._by_name else name in self._by_stem

    def named(self, cell: str) -> tuple[list[Path], tuple[int, bool]]:
        """The photos that agree with most of the cell's path, and how well they do."""
        parts = _parts(cell)
        index = self._by_name if parts[:1] in self._by_name else self._by_stem
        depth = max(depth for depth in range(1, len(parts) + 1) if parts[:depth] in index)
        found = index[parts[:depth]]
        same_case = [path for path in found if cell.endswith(path.name)]
        return same_case or found, (depth, bool(same_case))


def _parts(path: str) -> tuple[str, ...]:
    """The last first. Windows ignores case, and macOS stores accents apart from their letters."""
    path = path.encode(errors="surrogateescape").decode(errors="replace")  # under an ASCII locale, names are raw bytes
    plain = " ".join(unicodedata.normalize("NFC", path).casefold().strip("'").split())
    return tuple(reversed(re.split(r"[/\\]+", plain)))


def read_truth(path: str | os.PathLike[str], photos: Sequence[Path], classes: int) -> Truth:
    known = _Photos(photos)
    with text_of(path, "truth", "truth file") as text:
        rows, names = _best_table(text, known, photos)
        matched = [row for row in rows if known.weight(row.cell(names))]
        first = next(n for n, row in enumerate(rows) if row is matched[0] or _is_file(row.cell(names)))
        headings = next((row for row in reversed(rows[:first]) if sum(map(bool, row.cells)) > 1), None)
        numbers = _class_column(matched, names, headings, classes)
        chosen = _pair(matched, names, numbers, known)
    used = {row.line for row in chosen.values()}
    paired = {row.cell(names) for row in chosen.values()}
    return Truth(
        numbers={photo: whole_number(row.cell(numbers)) or 0 for photo, row in chosen.items()},
        lines={photo: row.line for photo, row in chosen.items()},
        classes=_counted_classes(headings.cell(numbers)) if headings else None,
        unmatched=[
            f"line {row.line} ({row.cell(names)})"
            for row in rows[first:]
            if row.line not in used and row.cell(names) not in paired and not row.cells[0].startswith("#")
        ],
    )


def _is_file(cell: str) -> bool:
    return bool(re.fullmatch(r"[^#].*\.[a-zA-Z]{3,4}", cell))


def _best_table(text: str, known: _Photos, photos: Sequence[Path]) -> tuple[list[Row], int]:
    """The rows, split so that one column names most photos; and that column."""
    lines = enumerate((line.strip() for line in text.split("\n")), 1)
    spaced = [Row(n, list(m.groups())) for n, line in lines if (m := _FILE_AND_NUMBER.fullmatch(line))]
    tables = [*(split_rows(text, separator) for separator in SEPARATORS if separator in text), spaced]
    weight, rows, column = max(
        (
            (sum(known.weight(row.cell(column)) for row in rows if len(row.cells) > 1), rows, column)
            for rows in tables
            for column in range(max((len(row.cells) for row in rows[:_SAMPLED_ROWS]), default=0))
        ),
        key=lambda each: each[0],
        default=(0, [], 0),
    )
    if not weight:
        example = f"{photos[0].name},7"
        raise InputError(f"has no row with one of the photos' names and a class number, such as {example!r}")
    return [row for row in rows if known.weight(row.cell(column)) or not row.cells[0].startswith("#")], column


def _counted_classes(heading: str) -> int | None:
    match = _COUNTING_HEADING.fullmatch(heading)
    return int(match[1]) if match else None


def _class_column(rows: Sequence[Row], names: int, headings: Row | None, classes: int) -> int:
    columns = [column for column in range(max(len(row.cells) for row in rows)) if column != names]
    numeric = [n for n in columns if 2 * sum(whole_number(row.cell(n)) is not None for row in rows) >= len(rows)]
    titles = headings or Row(0, [])
    if headed := [n for n in columns if _CLASS_HEADING.search(titles.cell(n))]:
        # Where none of these has numbers, the first one's first cell is reported.
        numeric = [n for n in headed if n in numeric] or headed[:1]
        numeric = [n for n in numeric if _counted_classes(titles.cell(n)) == classes] or numeric
    elif headings:  # pandas writes its row numbers without a heading
        numeric = [n for n in numeric if titles.cell(n)] or numeric
    if len(numeric) > 1:
        listed = some_names([repr(titles.cell(n)) if titles.cell(n) else n + 1 for n in numeric])
        raise InputError(f"has numbers in the columns {listed}; give only the classes' column the heading 'label'")
    return [*numeric, *columns][0]


def _pair(rows: Sequence[Row], names: int, numbers: int, known: _Photos) -> dict[Path, Row]:
    """Where rows in different folders share a name, a photo gets the one that agrees with most of its path."""
    claims: dict[Path, list[tuple[tuple[int, bool], Row]]] = {}
    for row in rows:
        if whole_number(row.cell(numbers)) is None:
            found = repr(row.cell(numbers)) if row.cell(numbers) else "nothing"
            raise InputError(f"has {found} for {row.cell(names)} in line {row.line}, where a class number belongs")
        photos, agreement = known.named(row.cell(names))
        if len(photos) > 1:
            raise InputError(f"has {row.cell(names)} in line {row.line}, which may be any of {some_names(photos)}")
        claims.setdefault(photos[0], []).append((agreement, row))
    chosen = {}
    for photo, claimed in claims.items():
        best = max(agreement for agreement, _ in claimed)
        chosen[photo], *others = (row for agreement, row in claimed if agreement == best)
        for other in others:
            if whole_number(other.cell(numbers)) != whole_number(chosen[photo].cell(numbers)):
                raise InputError(f"has two classes for {photo.name}, in lines {chosen[photo].line} and {other.line}")
    return chosen
