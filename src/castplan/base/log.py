"""The one logger. Passes and trials are logged at INFO, and every caught exception at DEBUG with its traceback."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("castplan")


def caught(consequence: str, *arguments: object) -> None:
    """Call this in an `except` block that does not raise again, to say what happens instead."""
    log.debug(consequence, *arguments, exc_info=True, stacklevel=2)


@contextmanager
def tolerating(consequence: str, *errors: type[BaseException]) -> Iterator[None]:
    """Like `contextlib.suppress`, but the exception is logged."""
    try:
        yield
    except errors:
        caught("%s", consequence)
