"""Says so when capture fails under a transformers that is newer than any that castplan has been tested with."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from castplan.base.errors import CaptureError, CastplanError, DeviceError, summary
from castplan.capture.huggingface import is_pretrained

NEWEST_TRANSFORMERS = (5, 27)  # Raise it once `make test` passes with a newer one.


def transformers_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sys.modules["transformers"].__version__)[:2]))


@contextmanager
def naming_an_untested_transformers(model: object) -> Iterator[None]:
    """Capture reads transformers' caches and masks, which change between releases. A newer one is still tried."""
    try:
        yield
    except (DeviceError, MemoryError, OSError):
        raise
    except Exception as error:  # A changed library can fail in any way.
        if not (advice := _advice_for(model)) or getattr(error, "batch", None) is not None:
            raise
        if not isinstance(error, CastplanError):
            raise CaptureError(f"The model cannot be captured ({summary(error)}). {advice}") from error
        error.args = (f"{error}\n{advice}",)
        raise


def _advice_for(model: object) -> str:
    if not isinstance(model, nn.Module) or not any(map(is_pretrained, model.modules())):
        return ""
    version, (major, minor) = sys.modules["transformers"].__version__, NEWEST_TRANSFORMERS
    if transformers_version() <= NEWEST_TRANSFORMERS:
        return ""
    return (
        f"The cause may be transformers {version}, since this castplan has been tested up to {major}.{minor}. "
        f'Upgrade castplan, or run pip install "transformers<{major}.{minor + 1}".'
    )
