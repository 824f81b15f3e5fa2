"""Reads the rows of CSV, TSV, JSON Lines, JSON and Parquet files, one at a time."""

import csv
import json
from collections.abc import Iterator, Mapping
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from castplan.base.errors import CastplanError
from castplan.cli.text_files import LARGEST_TEXT

LONGEST_ROW = 16 << 20  # In characters.
_SEPARATORS = ",\t;|"
_UNNAMED = "text"  # The column of a row that is a bare value.


class Row(NamedTuple):
    number: int  # As a spreadsheet or an editor shows it.
    cells: Mapping[str, Any]


def rows_in(path: Path) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _parquet_rows(path)
        return
    read = {".csv": _separated_rows, ".tsv": _separated_rows, ".json": _json_rows}.get(suffix, _json_lines)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from read(file, path)
    except UnicodeDecodeError:
        raise CastplanError(f"{path} is not in UTF-8. Save it as UTF-8.") from None


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for line in iter(lambda: file.readline(LONGEST_ROW + 1), ""):
        if len(line) > LONGEST_ROW:
            raise CastplanError(f"{path} has a line of over {LONGEST_ROW:,} characters, the limit. Shorten it.")
        yield line


def _separated_rows(file: TextIO, path: Path) -> Iterator[Row]:
    records = _records(_lines(file, path), path)
    _, header = next(records, (0, []))
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise CastplanError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    named = max((number for number, name in enumerate(header, 1) if name.strip()), default=0)
    for number, cells in records:
        if any(cell.strip() for cell in cells[named:]):
            raise CastplanError(
                f"Row {number} of {path} has more cells than the header, which has {named}. Delete any title above "
                "the header, and put quotes around a text that holds the separator."
            )
        yield Row(number, dict(zip(names, cells, strict=False)))


def _records(lines: Iterator[str], path: Path) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty. The separator is a tab if the header has one, or else what it has most of."""
    number, header = next(((at, line) for at, line in enumerate(lines) if line.strip(f"{_SEPARATORS} \r\n")), (0, ""))
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    separator = "\t" if "\t" in header.strip() else max(usual + _SEPARATORS, key=header.count)
    csv.field_size_limit(LONGEST_ROW)
    records = csv.reader(chain([header], lines), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for number, cells in enumerate(records, number + 1):  # noqa: B020
            if any(cell.strip() for cell in cells):
                yield number, cells
    except csv.Error as error:
        raise CastplanError(
            f"Row {number + 1} of {path} has a quote that does not enclose a whole cell ({error}). Put quotes around "
            "that cell, and double those inside it."
        ) from None


def _json_lines(file: TextIO, path: Path) -> Iterator[Row]:
    for number, line in enumerate(_lines(file, path), 1):
        try:
            yield from [_row(number, json.loads(line.lstrip("\ufeff")))] if line.strip() else ()
        except json.JSONDecodeError as error:
            raise CastplanError(
                f"Line {number} of {path} is not JSON ({error.msg}). Write one whole object on each line."
            ) from None


def _json_rows(file: TextIO, path: Path) -> Iterator[Row]:
    if path.stat().st_size > LARGEST_TEXT:
        raise CastplanError(f"{path} is larger than {LARGEST_TEXT >> 20} MiB, the limit for JSON. Save it as .jsonl.")
    try:
        content = json.load(file)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise CastplanError(f"Line {error.lineno} of {path} is not JSON ({error.msg}). Mend it.") from None
        file.seek(0)  # The datasets library gives JSON Lines this suffix.
        yield from _json_lines(file, path)
        return
    yield from (_row(number, value) for number, value in enumerate(_as_list(content), 1))


def _as_list(content: Any) -> list[Any]:
    """An object may wrap the rows, hold the columns as pandas writes them, or be the only row."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    lists = [value for value in content.values() if isinstance(value, list)]
    if len(lists) == 1 and all(isinstance(row, dict) and "role" not in row for row in lists[0]):
        return lists[0]
    if "messages" in content or not all(isinstance(value, list | dict) for value in content.values()):
        return [content]
    columns = (value.values() if isinstance(value, dict) else value for value in content.values())
    return [dict(zip(content, cells, strict=True)) for cells in zip_longest(*columns)]


def _row(number: int, value: Any) -> Row:
    return Row(number, value if isinstance(value, dict) else {_UNNAMED: value})


def _parquet_rows(path: Path) -> Iterator[Row]:
    try:
        from pyarrow import parquet
    except ImportError:
        raise CastplanError(f'Reading {path} needs pyarrow. Install the extra: pip install ".[parquet]"') from None

    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        rows = (cells for batch in file.iter_batches(batch_size=256) for cells in batch.to_pylist())
        yield from (Row(number, cells) for number, cells in enumerate(rows, 1))
