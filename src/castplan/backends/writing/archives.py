"""Torch's three formats are zip archives, whose members can be changed without torch."""

import shutil
import zipfile
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

Change = Callable[[bytes], bytes | None]  # None leaves the member out.


def copy_archive(source: Path | IO[bytes], target: Path, changes: Mapping[str, Change]) -> None:
    """Each change is for the members whose names match its glob. The others, which hold the weights, are streamed."""
    with zipfile.ZipFile(source) as reading, zipfile.ZipFile(target, "w") as writing:
        for name in reading.namelist():
            change = next((change for pattern, change in changes.items() if fnmatchcase(name, pattern)), None)
            if change is None:
                with reading.open(name) as member, writing.open(name, "w", force_zip64=True) as copy:
                    shutil.copyfileobj(member, copy)
            elif (content := change(reading.read(name))) is not None:
                writing.writestr(zipfile.ZipInfo(name), content)
