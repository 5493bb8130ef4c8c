"""Reads the text, rows and numbers of files that people type or save from a spreadsheet."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, zip_longest
from pathlib import Path

from pydelegate.errors import InputError

MAX_BYTES = 16 << 20  # ImageNet-21k's names take 0.5 MB, and the truth for ImageNet's 50,000 photos 2 MB
TableColumn = tuple[str, ...]


@contextmanager
def text_of(path: Path, kind: str) -> Iterator[str]:
    """Give a file's text to a block. An InputError from the block gets the file's name in front."""
    try:
        with path.open("rb") as file:
            yield decoded(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise InputError(f"cannot read the {kind} {path}: {error.strerror}") from None
    except (InputError, csv.Error) as error:
        raise InputError(f"the {kind.removesuffix('s')} file {path} {error}") from None


def decoded(content: bytes) -> str:
    text = content.decode("utf-8-sig", "replace")
    if len(content) > MAX_BYTES or not text.strip():
        raise InputError(f"is larger than {MAX_BYTES >> 20} MiB" if len(content) > MAX_BYTES else "is empty")
    if "\0" in text or "\ufffd" in text:
        raise InputError("is not UTF-8 text; save it as that, or a workbook as CSV in UTF-8")
    text = unicodedata.normalize("NFC", re.sub(r"\r+\n|\r", "\n", text)).replace("\u00a0", " ")
    return re.sub(r"(?m)^(sep=.|```\w*)$", "", text)  # Excel's hint, and a code fence that was copied along


def splittings(text: str, spaced: str) -> Iterator[dict[int, list[str]]]:
    """Yield the filled rows by their lines: as each separator splits them, and last as the pattern `spaced` does."""
    for separator in filter(text.__contains__, ",;\t|"):
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = ((reader.line_num, [" ".join(cell.split()) for cell in cells]) for cells in reader)
        yield {line: cells for line, cells in rows if any(cells)}
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    yield {n: list(match.groups()) if (match := re.fullmatch(spaced, line)) else [line] for n, line in lines if line}


def columns_of(rows: Iterable[list[str]], most: int = 64) -> list[TableColumn]:
    return list(islice(zip_longest(*rows, fillvalue=""), most))


def whole_number(cell: str) -> int | None:
    """Read a class's number, which spreadsheets and NumPy also write as 7.0, 7,00, 7e+00 or 1,000."""
    plain = re.sub(r"^([1-9]\d?)[,. ](\d{3})\b(?!e)", r"\1\2", cell).replace(",", ".")
    is_number = re.fullmatch(r"\d{1,9}(\.\d+)?(e\+?0?\d)?", plain, re.IGNORECASE)
    return int(float(plain)) if is_number and float(plain).is_integer() else None
