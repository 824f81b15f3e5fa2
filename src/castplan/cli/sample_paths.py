"""Finds the files given to --samples, and tells their kinds from their names. Nothing here imports torch."""

import re
from collections.abc import Sequence
from pathlib import Path

from castplan.base.errors import CastplanError, first_few
from castplan.cli.terminal import note

ARRAYS = (".npz", ".npy", ".safetensors", ".pt", ".pth")
IMAGES = tuple(
    ".jpg .jpeg .jpe .jfif .png .apng .bmp .webp .tif .tiff .gif .avif .heic .heif .jp2 .tga .pbm .pgm .ppm".split()
)
SOUND = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
TEXT = (".txt", ".text", ".md", "")

_KINDS = f"Samples are {', '.join(ARRAYS)} files, or for hf: models .txt, .csv, .jsonl, .parquet, .wav and image files."
_MADE_BY_WINDOWS = ("thumbs.db", "desktop.ini")


def sample_paths(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the sample files in it and below it."""
    found = []
    for path in paths:
        if not path.exists():
            raise CastplanError(f"There is no samples file {path}. Check the path.")
        if not path.is_dir() and path.suffix.lower() not in (*ARRAYS, *IMAGES, *SOUND, *TABLES, *TEXT):
            raise CastplanError(f"Cannot tell what {path} holds. {_KINDS}")
        found += _files_in(path) if path.is_dir() else [path]
    return found


def _files_in(folder: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        parts = path.relative_to(folder).parts
        return any(part.startswith(".") for part in parts) or path.name.lower() in _MADE_BY_WINDOWS

    def by_number(path: Path) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.as_posix())]

    def ending_in(*suffixes: str) -> list[Path]:
        return [path for path in entries if path.suffix.lower() in suffixes and path.is_file()]

    visible = (path for path in folder.rglob("*") if not is_hidden(path))
    entries = sorted((path for path in visible if path.is_symlink() or not path.is_dir()), key=by_number)
    # Beside arrays, images or sound, a text file or a table is a README or a list of labels.
    samples = ending_in(*ARRAYS, *IMAGES, *SOUND) or ending_in(".txt") or ending_in(*TABLES)
    others = [str(path.relative_to(folder)) for path in sorted(set(entries) - set(samples), key=by_number)]
    if not samples:
        only = f", only {first_few(others)}" if others else ""
        raise CastplanError(f"No samples: the folder {folder} holds no sample file{only}. {_KINDS}")
    if others:
        note(f"In {folder}, these are not read as samples: {first_few(others)}.")
    return samples
