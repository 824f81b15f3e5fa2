"""Watches where the model's Python compares a size with something, and how much work a run is."""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dis import opname
from enum import Enum, auto
from types import FrameType
from typing import Any, NamedTuple

import torch

from castplan.capture.exported.value_reads import HUGE_COUNT, Site, ValueReads, own_site
from castplan.process._compat import operator_name, pytree
from castplan.process.probing import CheckedFirst

_SIZE_GETTERS = (torch.Tensor.size, torch.Tensor.numel, torch.numel)
_MOST_VISITS = 8  # The layers of a model repeat the same comparison, so a run notes no more than this at one site.
_WORK_OF_AN_OP = 1000  # Starting an op takes about as long as writing this many elements.

Visit = tuple[Site, int]  # The nth comparison at a site.


class Use(Enum):
    """What the model does with a size."""

    THRESHOLD = auto()
    EQUALITY = auto()
    REMAINDER = auto()  # The margin is the size less the divisor.
    LIMIT = auto()  # It is `min`, `max` or a slice, which tracing follows without a guard.
    CONVERSION = auto()  # After `int` or `float` it cannot be watched. The margin is the size less `HUGE_COUNT`.


class Compared(NamedTuple):
    use: Use
    margin: float  # The answer changes where this passes zero.
    answer: bool


class SizeReads(ValueReads):
    """The model gets sizes that note what they are compared with. The visit `turned` gets the wrong answer."""

    def __init__(self, turned: Visit | None = None, marks_sizes: bool = True) -> None:
        super().__init__()
        self.comparisons: dict[Visit, Compared] = {}
        self.meter = _Meter()
        self._turned, self._marks_sizes, self._visits = turned, marks_sizes, Counter[Site]()
        self._size = _marked(self._note)
        self._is_active = False  # A cache may keep a marked size after the run.

    def __enter__(self) -> Any:
        self._stack = ExitStack()
        self._stack.enter_context(self.meter)
        self._is_active = True
        return super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        self._is_active = False
        self._stack.close()

    def given_to_the_model(self, function: Any, args: Any, result: Any) -> Any:
        if function is torch.Tensor.__getitem__:
            for size, bound in _slice_bounds(*args):
                self._note(Compared(Use.LIMIT, size - bound, size > bound), sys._getframe(2))
        if self._marks_sizes and isinstance(result, torch.Size):
            return torch.Size(map(self._size, result))
        return self._size(result) if self._marks_sizes and function in _SIZE_GETTERS else result

    def _note(self, compared: Compared, frame: FrameType) -> bool:
        """Records the comparison, and tells whether this is the visit that gets the wrong answer."""
        site = own_site(frame) if self._is_active else None
        is_inside_torch = site != Site.of(frame) and compared.use is not Use.LIMIT
        if site is None or is_inside_torch or self._visits[site] == _MOST_VISITS:
            return False
        visit = site, self._visits[site]
        self._visits[site] += 1
        self.comparisons[visit] = compared
        self.has_wrong_count |= visit == self._turned and compared.use is Use.CONVERSION
        return visit == self._turned


def _slice_bounds(tensor: torch.Tensor, index: Any) -> Iterator[tuple[int, int]]:
    """For each fixed bound of a slice, the size of its axis and the bound's distance from an end."""
    parts = [part for part in (index if isinstance(index, tuple) else [index]) if part is not None]
    ellipsis = next((position for position, part in enumerate(parts) if part is Ellipsis), len(parts))
    for position, part in enumerate(parts):
        for bound in (part.start, part.stop) if isinstance(part, slice) else ():
            if type(bound) is int:
                yield tensor.shape[position if position < ellipsis else position - len(parts)], abs(bound)


def _marked(note: Callable[[Compared, FrameType], bool]) -> Callable[[Any], Any]:
    """A function that marks a number. What is computed from a marked number is marked too."""
    classes: dict[type, type] = {}

    def mark(number: Any) -> Any:
        return classes.get(type(number), lambda same: same)(number)

    def plain(number: Any) -> Any:
        return int.__add__(number, 0) if isinstance(number, int) else float.__add__(number, 0.0)

    def comparing(name: str) -> Callable[[Any, Any], Any]:
        def compare(left: Any, right: Any) -> Any:
            if not isinstance(right, int | float):
                return NotImplemented
            answer = getattr(operator, name)(plain(left), plain(right))
            frame, use = sys._getframe(1), Use.EQUALITY if name in ("eq", "ne") else Use.THRESHOLD
            is_written_out = opname[frame.f_code.co_code[frame.f_lasti]] in ("COMPARE_OP", "CONTAINS_OP")
            compared = Compared(use if is_written_out else Use.LIMIT, plain(left) - plain(right), answer)
            return answer != note(compared, frame)

        return compare

    def converting(kind: type) -> Callable[[Any], Any]:
        def convert(number: Any) -> Any:
            is_turned = note(Compared(Use.CONVERSION, plain(number) - HUGE_COUNT, False), sys._getframe(1))
            return kind(HUGE_COUNT if is_turned else plain(number))

        return convert

    def computing(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
        def compute(own: Any, other: Any) -> Any:
            if not isinstance(other, int | float):
                return NotImplemented
            left, right = map(plain, (other, own) if is_reflected else (own, other))
            if name == "mod":
                note(Compared(Use.REMAINDER, left - right, left % right == 0), sys._getframe(1))
            return mark(getattr(operator, name)(left, right))

        return compute

    methods: dict[str, Any] = {f"__{name}__": comparing(name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
    for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
        methods |= {f"__{name}__": computing(name, False), f"__r{name}__": computing(name, True)}
    methods |= {"__int__": converting(int), "__float__": converting(float)}
    methods["__reduce_ex__"] = lambda number, _: (type(plain(number)), (plain(number),))
    classes |= {kind: type(kind.__name__, (kind,), methods | {"__hash__": kind.__hash__}) for kind in (int, float)}
    return mark


class _Meter(CheckedFirst):
    """Counts the elements that the ops write."""

    work = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(function, types, args, kwargs)
        tensors = (leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.work += _WORK_OF_AN_OP + sum(tensor.numel() for tensor in tensors)
        if "scaled_dot_product" in (operator_name(function) or ""):  # It does not write its scores.
            self.work += args[0].shape[:-1].numel() * args[1].shape[-2]
        return result
