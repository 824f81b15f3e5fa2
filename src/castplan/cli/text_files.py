"""Reads a text file with one sample on each line."""

import codecs
import re
from pathlib import Path

from castplan.base.errors import CastplanError

LARGEST_TEXT = 64 << 20  # In bytes. That is some ten million words.

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, by their numbers in an editor."""
    with path.open("rb") as file:
        content = file.read(LARGEST_TEXT + 1)
    if len(content) > LARGEST_TEXT:
        raise CastplanError(
            f"{path} is larger than {LARGEST_TEXT >> 20} MiB, the limit for text. Give fewer of its lines."
        )
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise CastplanError(f"Line {line} of {path} is not valid {error.encoding}. Save the file as UTF-8.") from None
    if "\0" in text:
        raise CastplanError(f"{path} is binary, or UTF-16 with no byte order mark. Save it as UTF-8 text.")
    text = text.replace("\ufeff", "")  # Joining files leaves their marks inside.
    lines = {number: line.strip() for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()}
    if not lines:
        raise CastplanError(f"No samples: {path} is empty. Write one sample on each line.")
    return lines
