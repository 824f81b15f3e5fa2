"""Finds the models in a folder that is given to `check`. Nothing here imports torch."""

from pathlib import Path
from typing import NamedTuple

from castplan.base.generation import FILE_NAMES

# Repositories on the hub keep each runtime's files in a subfolder of its name, often in several precisions.
_PATTERNS = {"onnx": "*.onnx", "openvino": "openvino*.xml"}


class Found(NamedTuple):
    path: Path  # A file, or a folder whose files have their usual names.
    library: Path | None  # The folder in which its library would look for the config.


def models_in(path: Path) -> list[Found]:
    """A folder with no model comes back as it is, for the caller to refuse."""
    if not path.is_dir():
        return [Found(path, None)]
    found = [model for folder in (path, *(path / name for name in _PATTERNS)) for model in _directly_in(folder)]
    library = path if (path / "config.json").is_file() else None
    return [Found(model, library) for model in found or [path]]


def _directly_in(folder: Path) -> list[Path]:
    """A library loads a file of another name only when asked to, so those count only where there is no usual one."""
    usual = (name for names in FILE_NAMES.values() for name in (names.alone, names.decoder, names.merged_decoder))
    if any((folder / name).is_file() for name in usual if name):
        return [folder]
    others = (file for pattern in _PATTERNS.values() for file in sorted(folder.glob(pattern)))
    return [file for file in others if "tokenizer" not in file.name]
