"""Writing files so that a failure leaves nothing half-written."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from castplan.base.errors import CastplanError

PathLike = str | os.PathLike[str]


def check_destination(path: Path) -> None:
    if path.is_dir():
        raise CastplanError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not path.parent.is_dir():
        raise CastplanError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")


class ArchiveFile(io.FileIO):
    """For torch's zip writer, which aborts the process if a write fails. The error is raised on closing instead."""

    _error: BaseException | None = None

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w")

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and self._error is None:
                rest = rest[super().write(rest) :]
        except (OSError, KeyboardInterrupt) as error:
            self._error = error
        return size

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._error is not None:
            raise self._error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft path in a scratch folder beside `path`, and rename it to `path` if all goes well."""
    check_destination(path)
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".castplan-") as scratch:
            draft = Path(scratch, path.name)
            yield draft
            draft.replace(path)
    except OSError as error:
        raise CastplanError(
            f"Cannot write {path}: {error.strerror or error}. Check the folder's permissions and free space."
        ) from error
