"""A condition on the sizes of inputs, as a sympy expression: reading one, evaluating it and writing it out.

Each operation is an undefined sympy function, named after its node in Python's `ast` ("Mod") or after the function
that is called ("math.ceil"). So sympy simplifies nothing, and a condition rounds, divides by zero and short-circuits
exactly as it does in Python.
"""

import ast
import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import sympy
import torch

from castplan.base.errors import CastplanError
from castplan.base.log import tolerating

Condition: TypeAlias = sympy.Basic
Shapes = Sequence[Any]  # One entry for each flat input: a tensor's shape, or the input itself.
Axis = tuple[int, int]  # (input, dimension)

# SIZE[1, 0] is the first dimension of the second input, and SIZE[1] is that input if it is a number.
SIZE = sympy.IndexedBase("s")

_FUNCTIONS = re.compile(r"abs|min|max|round|int|float|math\.\w+|torch\._?sym_\w+")
_SYMPY_NAMES = {"Max": "max", "Min": "min"}


def operation(name: str, *operands: Any) -> Condition:
    return sympy.Function(name)(*operands, evaluate=False)


def parts_of(condition: Condition) -> tuple[Any, ...]:
    """The name of its outermost operation and then the operands, for `match`. Sizes and numbers have no parts."""
    return (condition.name, *condition.args) if condition.is_Function else ()


def joined(name: str, conditions: Sequence[Condition]) -> Condition:
    """`name` is "And" or "Or". No conditions at all are true."""
    return operation(name, *conditions) if len(conditions) > 1 else next(iter(conditions), sympy.true)


def conjuncts(condition: Condition) -> list[Condition]:
    """The parts that must all hold."""
    match parts_of(condition):
        case "And", *parts:
            return [conjunct for part in parts for conjunct in conjuncts(part)]
    return [condition]


def axes_in(condition: Condition) -> list[Axis]:
    return sorted(position_of(size) for size in condition.atoms(sympy.Indexed) if size.rank == 2)


def position_of(size: sympy.Indexed) -> Any:
    return tuple(map(int, size.indices))


def parse(text: str, inputs: Any = range(sys.maxsize)) -> Condition:
    """Read a guard of torch, `L['x'].size()[1] <= 512`, or what `spell` writes by default, `s[0][1] <= 512`.

    `inputs` is what the variable stands for: the arguments, with each one's flat position in its place.
    """

    def follow(node: ast.expr) -> Any:
        match node:
            case ast.Name(id="L" | "s"):
                return inputs
            case ast.Call(ast.Attribute(path, "size"), []):
                return follow(path)
            case ast.Attribute(path, name):
                return getattr(follow(path), name)
            case ast.Subscript(path, ast.Constant(key)):
                owner = follow(path)
                return SIZE[owner, key] if isinstance(owner, int) else owner[key]
        raise LookupError(ast.unparse(node))

    def read(node: ast.expr) -> Condition:
        match node:
            case ast.Constant(int(number) | float(number)):
                return sympy.sympify(number, strict=True)
            case ast.Name(id="inf") | ast.Attribute(ast.Name(id="math"), "inf"):
                return sympy.oo
            case ast.BinOp(left, sign, right):
                return operation(type(sign).__name__, read(left), read(right))
            case ast.UnaryOp(sign, operand):
                return operation(type(sign).__name__, read(operand))
            case ast.BoolOp(sign, operands):
                return operation(type(sign).__name__, *map(read, operands))
            case ast.Compare(left, signs, rights):
                links = zip(signs, [left, *rights], rights, strict=False)
                return joined("And", [operation(type(sign).__name__, read(a), read(b)) for sign, a, b in links])
            case ast.IfExp(test, body, otherwise):
                return operation("IfExp", read(test), read(body), read(otherwise))
            case ast.Call(function, operands, []):
                name = _SYMPY_NAMES.get(ast.unparse(function), ast.unparse(function))
                if _FUNCTIONS.fullmatch(name):
                    return operation(name, *map(read, operands))
        found = follow(node)
        return found if isinstance(found, sympy.Indexed) else SIZE[int(found)]

    try:
        match tree := ast.parse(text, mode="eval").body:
            case ast.BoolOp(ast.And(), [ast.Constant(str()), *conditions]):  # It was written by `with_message`.
                return joined("And", list(map(read, conditions)))
        return read(tree)
    except (SyntaxError, LookupError, AttributeError, TypeError, ValueError) as error:
        raise CastplanError(
            f"The program relies on a condition that is not one on the sizes of its inputs: {text}. Convert the "
            "nn.Module instead, or export it with fixed sizes."
        ) from error


def spell(condition: Condition, names: Sequence[str] = (), axis: str = "{name}.shape[{axis}]") -> str:
    """Write a condition as Python, with the inputs' names. With none, it is written over `s`, a list of shapes."""

    def tree(part: Condition) -> Any:
        if isinstance(part, sympy.Indexed):
            index, *axes = position_of(part)
            name, form = (names[index], axis) if names else (f"s[{index}]", "{name}[{axis}]")
            return ast.Name(form.format(name=name, axis=axes[0]) if axes else name)
        if not part.is_Function:
            return ast.Name("math.inf" if part is sympy.oo else str(float(part) if part.is_Float else part))
        operands = list(map(tree, part.args))
        if part.name == "IfExp":
            return ast.IfExp(*operands)
        match sign := getattr(ast, part.name, object)():
            case ast.operator():
                return ast.BinOp(operands[0], sign, operands[1])
            case ast.unaryop():
                return ast.UnaryOp(sign, *operands)
            case ast.boolop():
                return ast.BoolOp(sign, operands)
            case ast.cmpop():
                return ast.Compare(operands[0], [sign], operands[1:])
        return ast.Call(ast.Name(part.name), operands, [])

    return ast.unparse(tree(condition))


def with_message(guard: str, message: str) -> str:
    """torch's loader prints a failed guard's code, so the message becomes a part of it that is always true.

    The loader pastes that code between quotes, so the message keeps only characters that mean nothing there.
    """
    plain = re.sub(r"[^\w :,.()\[\]*/%+<>=-]", "", message.replace("'s dimension", " dimension"))
    return f"'{plain}' and ({guard})"


@lru_cache(maxsize=1024)
def compiled(condition: Condition) -> Callable[[Shapes], Any]:
    """A plain Python function, which is fast and which torch can trace."""
    scope = {"math": math, "torch": torch}
    return sympy.lambdify([SIZE.label], condition, [scope], printer=spell, use_imps=False, docstring_limit=0)


def holds(condition: Condition, shapes: Shapes) -> bool:
    with tolerating("A condition divides by a size of 0, so it does not hold.", ZeroDivisionError):
        return bool(compiled(condition)(shapes))
    return False
