"""Refuses at once the work that this machine has no room for, which would otherwise fail after many minutes."""

import os
import shutil
import tempfile
from pathlib import Path

from castplan.base.errors import CastplanError
from castplan.base.sizes import size

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_disk(needed: float, for_what: str) -> None:
    if needed > (free := shutil.disk_usage(folder := tempfile.gettempdir()).free):
        raise CastplanError(
            f"{for_what} will take about {size(needed)} in the temporary folder {folder}, which has {size(free)} "
            "free. Free some space there, or set TMPDIR to a folder that has more."
        )


def check_memory(needed: float, for_what: str, way_out: str) -> None:
    if needed > (total := memory_here()):
        raise CastplanError(
            f"{for_what} will take at least {size(needed)} of memory, and this machine has {size(total)}. {way_out}"
        )


def memory_here() -> float:
    """The bytes of memory that this process may use. Windows does not say, and lets its swap file grow."""
    if not hasattr(os, "sysconf"):
        return float("inf")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    return min(
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), int(limit) if limit.isdigit() else float("inf")
    )
