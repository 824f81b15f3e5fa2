"""Chooses the texts, pairs or chats among a table's rows."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from castplan.base.errors import CastplanError
from castplan.cli.table_files import Row, rows_in
from castplan.cli.terminal import note

Chat = list[dict[str, Any]]
Example = str | tuple[str, str] | Chat

ROWS = 128
_ROWS_THAT_SHOW_THE_COLUMNS = 1000
_MOST_COLUMNS_LISTED = 30
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/+\-%$€£eETZ]*")


@dataclass(frozen=True)
class TextOptions:
    columns: Sequence[str] = ()
    is_chat: bool = False  # Whether a plain text is a user's message.
    most_rows: int = ROWS


class Numbered(NamedTuple):
    number: int
    example: Example


def examples_in(path: Path, options: TextOptions) -> list[Numbered]:
    """An even sample of the rows, which is the same each time."""
    rows = rows_in(path)
    first = list(islice(rows, _ROWS_THAT_SHOW_THE_COLUMNS))
    if not first:
        raise CastplanError(f"No samples: {path} has no rows. Give it a header, and one sample in each row.")
    columns = [_column_named(name, first, path) for name in options.columns] or [_only_text_column(first, path)]
    chosen, count = _sampled(_examples(chain(first, rows), columns, path), options.most_rows)
    if not chosen:
        raise CastplanError(f"No samples: no row of {path} has text in {_listed(columns)}. Choose another --column.")
    if count > len(chosen):
        note(f"Of the {count:,} rows of {path}, {len(chosen):,} are used. --rows sets how many.")
    # A repeat could be among the samples that are kept out of the search, where it would not be unseen.
    distinct = sorted({repr(row.example): row for row in reversed(chosen)}.values(), key=lambda row: row.number)
    if len(distinct) < len(chosen):
        note(
            f"In {path}, {len(chosen) - len(distinct):,} of the rows that were taken repeat another, and are left out."
        )
    return distinct


def _column_named(wanted: str, rows: Sequence[Row], path: Path) -> str:
    names = _names(rows)
    alike = [wanted] if wanted in names else [n for n in names if n.strip().casefold() == wanted.strip().casefold()]
    if len(alike) != 1:
        problem = "several columns like" if alike else "no column"
        raise CastplanError(f"{path} has {problem} {wanted!r}. Give --column one of: {_listed(names)}.")
    return alike[0]


def _only_text_column(rows: Sequence[Row], path: Path) -> str:
    def holds_text(cell: Any) -> bool:
        return _is_chat(cell) or _is_pair(cell) or (isinstance(cell, str) and not _NUMBER_OR_DATE.fullmatch(cell))

    names = _names(rows)
    with_text = [name for name in names if any(holds_text(row.cells.get(name)) for row in rows)]
    chats = [name for name in with_text if any(_is_chat(row.cells.get(name)) for row in rows)]
    if len(chats or with_text) != 1:
        raise CastplanError(
            f"{path} has {'several columns' if with_text else 'no column'} of text. Choose with --column, or with two "
            f"for pairs, among: {_listed(with_text or names)}."
        )
    return (chats or with_text)[0]


def _examples(rows: Iterable[Row], columns: Sequence[str], path: Path) -> Iterator[Numbered]:
    for row in rows:
        cells = [row.cells.get(name) for name in columns]
        if len(cells) == 1 and _is_chat(cells[0]):
            yield Numbered(row.number, cells[0])  # type: ignore[arg-type]
            continue
        parts: Any = cells[0] if len(cells) == 1 and _is_pair(cells[0]) else cells
        if any(part and not isinstance(part, str | int | float) for part in parts):
            raise CastplanError(
                f"Row {row.number} of {path} has no text in {_listed(columns)}. A cell holds a text, a list of two, "
                'or a list of messages that each have a "role" and a "content".'
            )
        texts = [_as_text(part) for part in parts]
        if all(texts):
            yield Numbered(row.number, texts[0] if len(texts) == 1 else (texts[0], texts[1]))


def _as_text(cell: Any) -> str:
    is_missing = cell in (None, [], {}) or cell != cell  # pandas marks an empty cell with NaN.
    return "" if is_missing else re.sub(r"\r\n?", "\n", str(cell)).strip()


def _sampled(examples: Iterable[Numbered], most: int) -> tuple[list[Numbered], int]:
    """Reservoir sampling, and how many there were."""
    kept: list[Numbered] = []
    chance, count = random.Random(0), 0
    for count, example in enumerate(examples, 1):
        if count <= most:
            kept.append(example)
        elif (place := chance.randrange(count)) < most:
            kept[place] = example
    return sorted(kept, key=lambda example: example.number), count


def _is_chat(cell: Any) -> bool:
    return (
        isinstance(cell, list)
        and bool(cell)
        and all(isinstance(message, dict) and "role" in message for message in cell)
    )


def _is_pair(cell: Any) -> bool:
    return isinstance(cell, list) and len(cell) == 2 and all(isinstance(text, str) for text in cell)


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.cells))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_COLUMNS_LISTED} more" if len(names) > _MOST_COLUMNS_LISTED else ""
    return ", ".join(repr(name[:60]) for name in names[:_MOST_COLUMNS_LISTED]) + more
