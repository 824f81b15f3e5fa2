"""Writing a folder so that it appears whole or not at all, and takes the place of nothing but an earlier result."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from castplan.base.errors import CastplanError, first_few
from castplan.base.files import check_place, digest_of, drafting, sync, writing
from castplan.base.log import tolerating

MANIFEST = "castplan.json"


class _Manifest(msgspec.Struct):
    files: list[str] = []  # All that was written, from the top of the folder.
    digests: dict[str, str] = {}


def check_folder_destination(path: Path) -> None:
    with writing(path):
        check_place(path)
        target = Path(os.path.realpath(path))
        if not target.exists():
            return
        if not target.is_dir():
            raise CastplanError(f"Cannot write the folder {path}: it is a file. Give another name.")
        if Path.cwd().resolve().is_relative_to(target):
            raise CastplanError(
                f"Cannot write {path}: it is the working folder, and would be replaced. Name a new one."
            )
        if os.path.ismount(target):
            raise CastplanError(f"Cannot write {path}: a disk is mounted there. Name a new folder inside it.")
        manifest, found = _manifest_of(target), _contents(target)
        if others := [name for name in found if name not in manifest.files]:
            raise _would_be_lost(path, "that castplan did not write", others)
        if edited := [name for name in found if _is_edited(target, name, manifest)]:
            raise _would_be_lost(path, "that were changed since they were saved", edited)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty draft beside `path`, and renames it to `path` if all goes well."""
    check_folder_destination(path)
    target = Path(os.path.realpath(path))
    with drafting(target) as place:
        draft, older = place.with_name("newer"), place.with_name("older")
        draft.mkdir()
        yield draft
        names = _contents(draft)
        manifest = _Manifest(names, {name: digest_of(draft / name) for name in names if (draft / name).is_file()})
        (draft / MANIFEST).write_text(json.dumps(msgspec.to_builtins(manifest), indent=2) + "\n", encoding="utf-8")
        for written in (*draft.rglob("*"), draft):
            sync(written)
        check_folder_destination(path)  # Writing took a while.
        try:
            if target.exists():
                shutil.copymode(target, draft)
                target.rename(older)
            draft.rename(target)
        finally:
            if older.exists() and not target.exists():
                older.rename(target)
        sync(target.parent)


def _contents(folder: Path) -> list[str]:
    """The manifest is left out, unless it is some other file of that name."""
    names = {entry.relative_to(folder).as_posix() for entry in folder.rglob("*")}
    return sorted(names - {MANIFEST} if _manifest_of(folder).files else names)


def _manifest_of(folder: Path) -> _Manifest:
    with tolerating("The folder has no list of files that castplan wrote.", OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder / MANIFEST).read_bytes(), type=_Manifest)
    return _Manifest()


def _is_edited(folder: Path, name: str, manifest: _Manifest) -> bool:
    if not (file := folder / name).is_file():
        return False
    if name in manifest.digests:
        return digest_of(file) != manifest.digests[name]
    return file.stat().st_mtime_ns > (folder / MANIFEST).stat().st_mtime_ns  # The manifest is written last.


def _would_be_lost(path: Path, which: str, names: list[str]) -> CastplanError:
    return CastplanError(
        f"Cannot write the folder {path}: it holds files {which} ({first_few(names)}), and they would be lost. Name a "
        "new folder, or move them away."
    )
