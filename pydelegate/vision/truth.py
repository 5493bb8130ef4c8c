"""Reads each photo's true class, from a table or from the folder that it is in."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pydelegate.errors import InputError
from pydelegate.vision.class_names import ClassNames
from pydelegate.vision.photos import some_names
from pydelegate.vision.tables import TableColumn, columns_of, splittings, text_of, whole_number

_CLASS_HEADING = re.compile(r"label|class|categor|target|truth|^y$|^gt$", re.IGNORECASE)
_COUNTING_HEADING = re.compile(r"(?:label|class)[\s_-]*(\d{1,9})", re.IGNORECASE)  # as "label_1001"


class Truth(NamedTuple):
    numbers: dict[Path, int]  # as the file has them, in its order
    places: dict[Path, str]  # where each number stands, in words
    classes: int | None  # how many the numbers count, where a heading such as "label_1001" says so
    unmatched: list[str]  # the rows that name none of the photos
    origin: str = ""  # how the classes were found, where they were not given as numbers


class _Entry(NamedTuple):
    line: int
    file: str
    answer: str


def read_truth(path: Path, photos: list[Path], names: ClassNames) -> Truth:
    # Class folders may all use the same file names, so each photo is listed under every ending of its path.
    index: dict[str, list[Path]] = {}
    for photo in photos:
        for ending in {*_endings(str(photo.absolute())), *_endings(str(photo.absolute().with_suffix("")))}:
            index.setdefault(ending, []).append(photo)

    def weight(column: Iterable[str]) -> int:
        """Count the photos named. A suffix adds to that, since a row's own number could pass for a name without one."""
        return sum(1 + ("." in cell) for cell in column if _endings(cell)[0] in index)

    with text_of(path, "truth") as text:
        tables = [rows for rows in splittings(text, spaced=r"(.*\S)\s+(\S+)") if len(columns_of(rows.values())) > 1]
        rows = max(tables, key=lambda rows: max(map(weight, columns_of(rows.values()))), default={})
        columns = columns_of(rows.values())
        if not weight(files := max(columns, key=weight, default=())):
            raise InputError(f"has no row with one of the photos' names and a class, such as '{photos[0].name},7'")
        first = next(n for n, cell in enumerate(files) if weight([cell]) or re.search(r"\.[a-zA-Z]{3,4}$", cell))
        heading, cells = _class_column([each for each in columns if each is not files], first, names)
        entries = list(map(_Entry, list(rows)[first:], files[first:], cells))
        matched = [entry for entry in entries if weight([entry.file])]
        # Among numbers, a word such as "n/a" is a mistake. Among names, a number may be a name too.
        has_names = any(whole_number(answer) is None and names.matches(answer) for _, _, answer in matched)
        numbers = {entry: _number_of(entry, names, has_names) for entry in matched}
        chosen = _pair(numbers, index)
    used = {entry.file for entry in chosen.values()}
    return Truth(
        numbers={photo: numbers[entry] for photo, entry in chosen.items()},
        places={photo: f"line {entry.line}" for photo, entry in chosen.items()},
        classes=names.classes if has_names else whole_number(re.sub(r"(?i)^(label|class)[\s_-]*", "", heading)),
        unmatched=[f"line {line} ({file})" for line, file, _ in entries if file not in used],
        origin="the truth file's names were looked up in the model's labels" if has_names else "",
    )


def truth_from_folders(root: Path, photos: list[Path], names: ClassNames) -> Truth:
    """Give each photo the class that its subfolder of `root` stands for, as in torchvision's ImageFolder."""
    top, folders = Path(os.path.abspath(root)), {}  # noqa: PTH100 (`resolve` would follow links out of the folder)
    for photo in photos:
        if (parent := Path(os.path.abspath(photo.parent))) != top and parent.is_relative_to(top):  # noqa: PTH100
            folders[photo] = parent.relative_to(top).parts[0]
    if not (used := sorted(set(folders.values()))):
        raise InputError(f"none of the photos is in a subfolder of {root}, which should have one for each class")
    places = dict.fromkeys(folders, "a folder's name")
    every = sorted(entry.name for entry in root.iterdir() if entry.is_dir() and not entry.name.startswith("."))
    numbers, classes, origin = {}, names.classes, "the folders' names were looked up in the model's labels"
    if all(whole_number(name) is not None for name in used) and not all(map(names.matches, used)):
        return Truth({photo: whole_number(name) or 0 for photo, name in folders.items()}, places, None, [])
    # ImageNet's folders have WordNet's ids, whose order is that of its classes without the background.
    if not any(map(names.matches, every)) and len(every) == (1000 if classes == 1001 else classes):
        numbers, classes = {name: number for number, name in enumerate(every)}, len(every)
        origin = "no folder has the name of a label, so they count in the order of their names, as in training"
    for name in used:
        try:
            numbers[name] = numbers[name] if name in numbers else names.number_of(name)
        except InputError as error:
            raise InputError(f"the truth folder {root} has the subfolder {name!r}, {error}") from None
    return Truth({photo: numbers[name] for photo, name in folders.items()}, places, classes, [], origin)


def _number_of(entry: _Entry, names: ClassNames, has_names: bool) -> int:
    try:
        number = whole_number(entry.answer)
        return names.number_of(entry.answer) if has_names or number is None else number
    except InputError as error:
        raise InputError(f"has {entry.answer!r} for {entry.file} in line {entry.line}, {error}") from None


def _endings(path: str) -> list[str]:
    """List a path's endings, shortest first. Windows ignores case, and macOS keeps accents apart from letters."""
    path = path.encode(errors="surrogateescape").decode(errors="replace")  # under an ASCII locale, names are raw bytes
    parts = re.split(r"[/\\]+", " ".join(unicodedata.normalize("NFC", path).casefold().split()))
    return ["/".join(parts[start:]) for start in reversed(range(len(parts)))]


def _class_column(columns: list[TableColumn], first: int, names: ClassNames) -> tuple[str, TableColumn]:
    """Return the heading and the cells of the column that holds the classes. The cells start at row `first`."""
    headed = [(_heading(column[:first]), column[first:]) for column in columns]

    def rank(heading: str, cells: TableColumn) -> tuple[bool, ...]:
        has_numbers = 2 * sum(whole_number(cell) is not None for cell in cells) >= len(cells)
        has_names = 2 * sum(bool(names.matches(cell)) for cell in cells) >= len(cells)
        is_headed, counts_as_the_model = bool(_CLASS_HEADING.search(heading)), heading.endswith(str(names.classes))
        return is_headed, has_numbers and bool(heading), has_names, has_numbers, counts_as_the_model, any(cells)

    highest = max(rank(*each) for each in headed)
    best = [each for each in headed if rank(*each) == highest]
    if len(best) > 1:
        raise InputError(f"has {len(best)} columns that may hold the classes; give only one the heading 'label'")
    return best[0]


def _heading(cells: TableColumn) -> str:
    """Return the lowest of the cells above a column's values, unless a higher one counts the classes."""
    return max(filter(None, reversed(cells)), key=lambda cell: bool(_COUNTING_HEADING.fullmatch(cell)), default="")


def _pair(numbers: dict[_Entry, int], index: dict[str, list[Path]]) -> dict[Path, _Entry]:
    """Give each photo the entry that agrees with most of its path."""
    claims: dict[Path, dict[int, _Entry]] = {}  # by the length that agrees
    for entry in numbers:
        line, file, _ = entry
        ending = max(filter(index.__contains__, _endings(file)), key=len)
        photo, *others = [each for each in index[ending] if file.endswith(each.name)] or index[ending]
        if others:
            raise InputError(f"has {file} in line {line}, which may be any of {some_names([photo, *others])}")
        earlier = claims.setdefault(photo, {}).setdefault(len(ending), entry)
        if numbers[earlier] != numbers[entry]:
            raise InputError(f"has two classes for {photo.name}, in lines {earlier.line} and {line}")
    return {photo: claimed[max(claimed)] for photo, claimed in claims.items()}
