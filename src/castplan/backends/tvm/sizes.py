"""Sizes that are fixed or free. A fixed one is an int, and a free one is an expression of TVM's."""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

import sympy
import torch
import tvm_ffi
from tvm import sym, tirx

from castplan.backends.writing._compat import guarded_equalities

Size = Any

_FUNCTIONS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloatPow": tirx.power,
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), lambda a, b: a.astype("float64") / b.astype("float64")),
    "Max": tirx.max,
    "Min": tirx.min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), tirx.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), tirx.floormod),
}


class Symbols:
    """The free sizes of a program's inputs, each with the value that it has in a sample."""

    def __init__(self, examples: Iterable[Any], samples: Iterable[torch.Tensor]) -> None:
        examples = list(examples)
        pairs = (
            zip(example.shape, sample.shape, strict=True) for example, sample in zip(examples, samples, strict=True)
        )
        free = {size.node.expr: usual for pair in pairs for size, usual in pair if isinstance(size, torch.SymInt)}
        self._usual = {str(size): usual for size, usual in free.items() if size.is_Symbol}
        self._variables = {name: tirx.Var(name, "int64") for name in self._usual}
        # Torch keeps the form of a size such as `view(batch, -1)` gives, and only guards that it equals another.
        equal = (pair for example in examples for pair in guarded_equalities(example))
        self._simpler = {derived: symbol for derived, symbol in equal if symbol in free and not derived.is_Atom}
        self._named: list[tuple[Size, tirx.Var]] = []  # Each derived size that a tensor has had, with its variable.

    def size(self, size: Any) -> Size:
        if isinstance(size, int):
            return size
        derived = plain(self._translated(size.node.expr.xreplace(self._simpler)))
        return next((name for known, name in self._named if sym.Analyzer().can_prove_equal(known, derived)), derived)

    def named(self, size: int | torch.SymInt) -> Size:
        """An int or a variable. TVM matches the shapes of fused kernels by their form, so they must be that simple."""
        derived = self.size(size)
        if isinstance(derived, (int, tirx.Var)):
            return derived
        variable = tirx.Var(f"d{len(self._named)}", "int64")
        self._usual[variable.name] = self.usual(derived)
        self._named.append((derived, variable))
        return variable

    def usual(self, size: Size) -> int:
        """The value that a size has in the sample."""
        if isinstance(size, int):
            return size
        constant = tvm_ffi.structural_map(
            size, (tirx.Var, lambda symbol: tirx.const(self._usual[symbol.name], "int64"))
        )
        return int(sym.Analyzer().simplify(constant))

    def _translated(self, part: sympy.Expr) -> Any:
        if part.is_Integer:
            return tirx.const(int(part), "int64")
        if part.is_Number:
            return tirx.const(float(part), "float64")
        if type(part).__name__ == "ToFloat":
            return self._translated(part.args[0]).astype("float64")
        if part.is_Symbol and str(part) in self._variables:
            return self._variables[str(part)]
        if part.is_Pow and part.exp.is_Integer and part.exp > 0:
            return reduce(operator.mul, [self._translated(part.base)] * int(part.exp))
        if type(part).__name__ not in _FUNCTIONS:
            raise ValueError(f"TVM cannot compute the size {part}")
        return reduce(_FUNCTIONS[type(part).__name__], map(self._translated, part.args))


def plain(size: Any) -> Size:
    return int(size) if isinstance(size, tirx.IntImm) else size


def is_fixed(*sizes: Size) -> bool:
    return all(isinstance(plain(size), int) for size in sizes)


def ceil_div(size: Size, step: int) -> Size:
    """In this form TVM can prove that the last element's tile exists."""
    return (size - 1) // step + 1
