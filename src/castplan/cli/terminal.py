"""What the commands print, and where it goes."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from castplan.base.characters import one_line, printable


def show(text: str, stream: TextIO | None = None) -> None:
    """A name that the terminal's encoding lacks is escaped."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def note(text: str) -> None:
    """Tells the user of a choice that was made for them."""
    show(f"Note: {one_line(text)}", sys.stderr)


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send to standard error whatever the user's code prints, from Python, from C++ or from a child process."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)  # C keeps a buffer of its own
        os.dup2(saved, 1)
        os.close(saved)
