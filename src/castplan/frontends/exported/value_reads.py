"""Watches where the model's Python reads a tensor's values."""

import sys
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from castplan.torchlib.python_model import is_library_file

_TESTS = frozenset(["__bool__", "is_nonzero", "equal", "allclose", "__contains__"])
_READS = _TESTS | {"item", "tolist", "numpy", "__array__", "__int__", "__float__", "__index__"}
_MODE_FRAMES = ("__torch_function__", "handle_torch_function")


class Site(NamedTuple):
    """A place in the model's code. One line may hold several."""

    filename: str
    line: int
    instruction: int

    @staticmethod
    def of(frame: FrameType) -> "Site":
        return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"


class ValueReads(TorchFunctionMode):
    """The first test at the site `flipped` gets the wrong answer, which shows what its other branch does."""

    def __init__(self, flipped: Site | None = None) -> None:
        super().__init__()
        self.answers: dict[Site, set[bool]] = {}  # The set is empty where the model reads numbers.
        self._flipped = flipped

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling() or getattr(function, "__name__", "") not in _READS:
            return result
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name in (*_MODE_FRAMES, function.__name__):
            frame = frame.f_back
        if is_library_file(frame.f_code.co_filename):
            return result
        site = Site.of(frame)
        is_first, answers = site not in self.answers, self.answers.setdefault(site, set())
        if not isinstance(result, bool):
            return result
        answers.add(result)
        return not result if is_first and site == self._flipped else result
