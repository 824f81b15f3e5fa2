"""The file formats, and which one a path asks for."""

from pathlib import Path

from castplan.errors import CastplanError

SUFFIXES = {".pt2": "pt2"}


def format_for(path: Path, format: str | None) -> str:
    known = ", ".join(f'"{name}" ({suffix})' for suffix, name in SUFFIXES.items())
    if format is None and path.suffix.lower() not in SUFFIXES:
        raise CastplanError(f"Cannot tell a format from the name {path}. The formats are: {known}.")
    if format is not None and format not in SUFFIXES.values():
        raise CastplanError(f"There is no format {format!r}. The formats are: {known}.")
    return format or SUFFIXES[path.suffix.lower()]
