"""Writing a file so that a failure, a kill or a power cut leaves the older one or the newer one, whole."""

import errno
import hashlib
import io
import os
import shutil
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from castplan.base.errors import CastplanError
from castplan.base.log import tolerating
from castplan.base.scratch import NO_ROOM, Scratch
from castplan.base.signals import cleaning_up_when_stopped

PathLike = str | os.PathLike[str]

_WAYS_OUT = {
    **dict.fromkeys(NO_ROOM, "Check the free space, or write to another disk."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Check the folder's permissions, or choose another."),
    errno.ENAMETOOLONG: "Give a shorter name.",
}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explains whatever the system refuses while `path` is being written."""
    try:
        yield
    except OSError as error:
        way_out = _WAYS_OUT.get(error.errno or 0, "Check the name, and the folder's permissions and free space.")
        raise CastplanError(f"Cannot write {path}: {error.strerror or error}. {way_out}") from error


def check_destination(path: Path) -> None:
    with writing(path):
        check_place(path)
        if path.is_dir():
            raise CastplanError(f"Cannot write {path}: it is a folder. Give a file name.")
        if path.exists() and not path.is_file():
            raise CastplanError(f"Cannot write {path}: it is a device or a pipe. Give a file name.")


def check_place(path: Path) -> None:
    """Tries the name in its folder, since only the system knows what it allows there."""
    if "\0" in str(path):
        raise CastplanError(f"Cannot write {path}: a name cannot hold a null character. Give another.")
    target = followed(path)
    if target.is_symlink():
        raise CastplanError(f"Cannot write {path}: its links form a loop. Remove it, or give another name.")
    if not target.parent.is_dir():
        raise CastplanError(f"Cannot write {path}: the folder {target.parent} does not exist. Create it first.")
    with Scratch(target.parent) as scratch:
        (scratch / target.name).touch()


def identity_of(path: Path) -> Hashable:
    """A key that is equal for any two names of one file, whether or not that file exists yet."""
    if not os.path.exists(path):
        return os.path.normcase(os.path.realpath(path))
    status = path.stat()
    return status.st_dev, status.st_ino


def followed(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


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
def drafting(path: Path) -> Iterator[Path]:
    """Yields a path of the same name in a scratch folder, on the disk where `path` is to be."""
    with writing(path), cleaning_up_when_stopped(), Scratch(followed(path).parent) as scratch:
        yield scratch / path.name


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft, and renames it to `path` if all goes well."""
    check_destination(path)
    with drafting(path) as draft:
        yield draft
        put_in_place(draft, path)


def put_in_place(draft: Path, path: Path, like: Path | None = None) -> None:
    """If `path` is a link, the file that it leads to is replaced. The older file, or `like`, passes on its rights."""
    target = followed(path)
    sync(draft)
    if (older := like or target).exists():
        _copy_permissions(older, draft)
    draft.replace(target)
    sync(target.parent)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on disk."""
    if path.is_file():
        with path.open("r+b" if os.name == "nt" else "rb") as file:
            os.fsync(file.fileno())
        return
    with tolerating("This system cannot sync a folder.", OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _copy_permissions(older: Path, draft: Path) -> None:
    if os.name == "posix":
        status = older.stat()
        with tolerating("The new file cannot have the older one's group and owner.", OSError):
            os.chown(draft, -1, status.st_gid)
            os.chown(draft, status.st_uid, -1)  # Only root may give a file away.
    shutil.copymode(older, draft)
