"""Names come from models and files, and must not be able to drive a terminal."""

import re

# Control characters but the newline, the marks that reorder text, and halves of pairs that no encoding can write.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("?", text)


def one_line(text: str) -> str:
    """Like `printable`, for text in which a line break could only come from a name."""
    return printable(text).replace("\n", "?")
