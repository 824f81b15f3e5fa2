"""Folders for work in progress. One that a killed process left behind is removed by the next that is made beside it."""

import errno
import re
import secrets
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock

from castplan.base.errors import CastplanError
from castplan.base.log import tolerating

_NAME = re.compile(r"\.castplan-[0-9a-f]{16}")
_LOCK = ".castplan-lock"  # The system releases it however its process ends.
_IN_USE = ".castplan-in-use"  # A folder that has nothing but its lock may be about to be locked.

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Scratch:
    """A hidden folder in `parent`, or else in the temporary folder. It lasts until it is closed or forgotten."""

    def __init__(self, parent: Path | None = None) -> None:
        parent = parent or Path(tempfile.gettempdir())
        _remove_abandoned(parent)
        self.path = parent / f".castplan-{secrets.token_hex(8)}"
        # On Windows a private folder has an access list of its own, which a file would take along when it is moved out.
        self.path.mkdir(mode=0o777 if sys.platform == "win32" else 0o700)
        lock = FileLock(self.path / _LOCK, thread_local=False)
        self.close = weakref.finalize(self, _remove, self.path, lock)
        with tolerating("This disk has no locks, so no other process can take the folder for abandoned.", OSError):
            lock.acquire()
        (self.path / _IN_USE).touch()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def needing_temporary_room() -> Iterator[None]:
    """Around work that writes nowhere but in the temporary folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise CastplanError(
            f"The temporary folder {tempfile.gettempdir()} has no room for the files that are being tried "
            f"({error.strerror}). Free some space there, or set TMPDIR to a folder that has more."
        ) from error


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(".castplan-*"):
        with tolerating(f"{folder} is in use, or is someone else's.", OSError):
            is_scratch = _NAME.fullmatch(folder.name) and not folder.is_symlink()
            if is_scratch and any(entry.name != _LOCK for entry in folder.iterdir()):
                lock = FileLock(folder / _LOCK)
                lock.acquire(blocking=False)
                _remove(folder, lock)


def _remove(folder: Path, lock: BaseFileLock) -> None:
    lock.release()  # Windows cannot remove a file that is open.
    shutil.rmtree(folder, ignore_errors=True)
