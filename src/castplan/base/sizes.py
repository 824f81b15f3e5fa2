"""Numbers of bytes, as people read and write them."""

import math
import re
from numbers import Real

from castplan.base.errors import CastplanError

_WRITTEN = re.compile(r"\s*(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.4g} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def bytes_in(max_size: object) -> float:
    """A user's `max_size` as a number of bytes. None means no limit."""
    count = math.inf if max_size is None else math.nan
    if isinstance(max_size, Real) and not isinstance(max_size, bool):
        count = float(max_size)
    elif isinstance(max_size, str) and (found := _WRITTEN.fullmatch(max_size)):
        count = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index((found[2] or " ").lower())
    if not count > 0:
        raise CastplanError(
            f'max_size must be a number of bytes, or text such as "90MB" or "1.5GiB", not {max_size!r}.'
        )
    return count
