"""Notices castplan's deprecated calls of transformers, which logs them once or warns where castplan has silenced it.

Other libraries' deprecations are errors through `filterwarnings` in pyproject.toml.
"""

import inspect
import logging
import sys
import warnings
from types import SimpleNamespace

_PLUMBING = ("torch.nn.modules.module", "transformers.utils", __name__)


def _caller():
    """The first frame that is neither a helper of transformers nor torch's way to call a module."""
    frame = inspect.currentframe()
    while frame.f_globals["__name__"].startswith(_PLUMBING):
        frame = frame.f_back
    return frame


def watch_transformers(patch):
    """Gives a list that grows by a line for each such call."""
    found = []

    def note(message):
        frame = _caller()
        # Eager mode only passes on the arguments that the user's code gave.
        is_ours = frame.f_globals["__name__"].startswith("castplan.") and frame.f_code.co_name != "__call__"
        if is_ours and "deprecated" in str(message):
            found.append(f"{frame.f_code.co_filename}:{frame.f_lineno}: {message}")

    def warning_once(logger, message, *args, **kwargs):
        note(message)
        log_once(logger, message, *args, **kwargs)

    def warn(message, category, stacklevel=1):
        note(message)
        warnings.warn(message, category, stacklevel + 1)

    if deprecation := sys.modules.get("transformers.utils.deprecation"):
        log_once = logging.Logger.warning_once
        warning_once.cache_clear = log_once.cache_clear
        patch.setattr(logging.Logger, "warning_once", warning_once)
        patch.setattr(deprecation, "warnings", SimpleNamespace(warn=warn))
    return found
