"""Names come from models and files, and must not be able to drive a terminal."""

import re

# Control characters but the newline, the marks that reorder text, and halves of pairs that no encoding can write.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN = frozenset(range(0x20, 0x7F)) - frozenset(b'"\\?')


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("?", text)


def quoted_as_bytes(text: str) -> str:
    """A string literal for C++ or TorchScript. All but plain ASCII is in octal, which both read as bytes."""
    spelled = (chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in text.encode(errors="replace"))
    return f'"{"".join(spelled)}"'


def one_line(text: str) -> str:
    """Like `printable`, for text in which a line break could only come from a name."""
    return printable(text).replace("\n", "?")
