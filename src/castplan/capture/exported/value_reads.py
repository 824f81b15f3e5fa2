"""Watches where the model's Python reads a tensor's values."""

import sys
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import numpy
import torch
from torch.overrides import TorchFunctionMode

from castplan.models.python_model import is_library_file
from castplan.process._compat import pytree

HUGE_COUNT = 1 << 24  # It is above any likely threshold, and a Python loop still gets through it.

_TESTS = frozenset(["__bool__", "is_nonzero", "equal", "allclose", "__contains__"])
_READS = _TESTS | {"item", "tolist", "numpy", "__array__", "__int__", "__float__", "__index__", "__len__"}
_COPIES = ("contiguous", "clone", "detach", "__get__")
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


def own_site(frame: FrameType | None) -> Site | None:
    """The innermost place outside torch, if that is in the user's code.

    transformers skips much while it is exported, and tests for itself that this changes nothing.
    """
    while frame and _is_passed_over(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__", "").partition(".")[0] in ("castplan", "transformers"):
        return None
    return Site.of(frame)


@cache
def _is_passed_over(filename: str) -> bool:
    return is_library_file(filename) or filename.startswith("<eval_with_key>")


class ValueReads(TorchFunctionMode):
    """The first read at the site `flipped` gets a wrong answer, which shows what its other branch does.

    A test gets the opposite answer, and a read of numbers gets `number` for each.
    """

    def __init__(self, flipped: Site | None = None, number: float = 0) -> None:
        super().__init__()
        self.answers: dict[Site, set[bool]] = {}  # The set is empty where the model reads numbers.
        self.numbers: dict[Site, type] = {}  # Where the user's own code reads numbers, and whether int or float.
        self.calls: dict[Site, None] = {}  # Where that code calls torch, in order.
        self.steps: set[Site] = set()  # Those of the calls that compute a tensor.
        self.stopped_a_count = False  # Whether the run was ended because torch was given a made-up count.
        self._flipped, self._number = flipped, number
        self.has_wrong_count = False

    def given_to_the_model(self, function: Any, args: Any, result: Any) -> Any:
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        name, frame = getattr(function, "__name__", ""), sys._getframe(1)
        while frame.f_back and frame.f_code.co_name in (*_MODE_FRAMES, *([name] if name in _READS else [])):
            frame = frame.f_back
        if own := own_site(frame):
            self.calls[own] = None
        if self.has_wrong_count and any(map(_is_huge_count, pytree.tree_leaves((args, kwargs)))):
            self.stopped_a_count = True
            raise RuntimeError("A made-up count has reached torch, which might fill the memory with it.")
        result = function(*args, **(kwargs or {}))
        computes = isinstance(result, torch.Tensor | tuple) or name == "__setitem__"
        if own and computes and name not in _COPIES and not isinstance(result, torch.Size):
            self.steps.add(own)
        if name not in _READS or is_library_file(frame.f_code.co_filename) or (name == "__len__" and not own):
            return self.given_to_the_model(function, args, result)
        site = Site.of(frame)
        is_first, answers = site not in self.answers, self.answers.setdefault(site, set())
        if isinstance(result, bool):
            answers.add(result)
            return not result if is_first and site == self._flipped else result
        if own and name != "__index__":
            self.numbers[site] = float if name != "__len__" and args[0].is_floating_point() else int
        if not is_first or site != self._flipped:
            return result
        self.has_wrong_count = _is_huge_count(self._number)
        if isinstance(result, numpy.ndarray):
            return numpy.full_like(result, self._number)
        return pytree.tree_map(lambda number: type(number)(self._number), result)


def _is_huge_count(value: Any) -> bool:
    """The range is wide, since the model may divide or multiply the count before torch gets it."""
    return isinstance(value, int) and HUGE_COUNT >> 8 <= abs(value) <= HUGE_COUNT << 24
