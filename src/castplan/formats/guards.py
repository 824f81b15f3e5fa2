"""Translates the conditions on input sizes for formats that cannot run Python.

Everything is computed in float64, which is exact for any real size, so a format needs few primitives:
add, sub, mul, div, pow, min, max, floor, round, eq, lt, and, or, not and where.
"""

import ast
import math
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

from castplan.base.errors import CastplanError
from castplan.torchlib.interface import Interface
from castplan.torchlib.sizes import spell


class Guard(NamedTuple):
    condition: str
    message: str


class Language(NamedTuple):
    size: Callable[[int, int | None], Any]  # of (input, axis); with no axis, the input is itself a number
    number: Callable[[float], Any]
    apply: Callable[..., Any]  # of (primitive, *operands)


def guards_of(interface: Interface) -> list[Guard]:
    names, sizes = [slot.name for slot in interface.slots], interface.sizes
    guards = [Guard(part, f"This file needs {spell(part, names)}") for part in sizes.limits()]
    if sizes.corners:
        guards.append(Guard(sizes.expression, "This file was not captured for this mix of input sizes"))
    return guards


def infix(**signs: str) -> dict[str, str]:
    return {name: f"({{}} {sign} {{}})" for name, sign in signs.items()}


def in_text(templates: Mapping[str, str], size: Callable[[int, int | None], str]) -> Language:
    def number(value: float) -> str:
        return repr(max(min(value, 1e308), -1e308))

    return Language(size, number, lambda name, *operands: templates[name].format(*operands))


def translate(condition: str, language: Language) -> Any:
    apply, number = language.apply, language.number

    def negated(x: Any) -> Any:
        return apply("sub", number(0.0), x)

    def floor_div(a: Any, b: Any) -> Any:
        return apply("floor", apply("div", a, b))

    def ceil(x: Any) -> Any:
        return negated(apply("floor", negated(x)))

    def trunc(x: Any) -> Any:
        return apply("where", apply("lt", x, number(0.0)), ceil(x), apply("floor", x))

    def folding(name: str) -> Callable[..., Any]:
        return lambda *operands: reduce(lambda a, b: apply(name, a, b), operands)

    steps: dict[str, Callable[..., Any]] = {
        **{name: folding(name.lower()) for name in ("Add", "Sub", "Div", "Pow", "And", "Or", "Eq", "Lt", "min", "max")},
        **{name: folding(primitive) for name, primitive in (("Mult", "mul"), ("BitAnd", "and"), ("BitOr", "or"))},
        **dict.fromkeys(("Not", "sym_not"), lambda x: apply("not", x)),
        **dict.fromkeys(("float", "sym_float", "UAdd"), lambda x: x),
        **dict.fromkeys(("int", "sym_int", "trunc"), trunc),
        "sym_min": folding("min"),
        "sym_max": folding("max"),
        "USub": negated,
        "FloorDiv": floor_div,
        "Mod": lambda a, b: apply("sub", a, apply("mul", b, floor_div(a, b))),
        "NotEq": lambda a, b: apply("not", apply("eq", a, b)),
        "Gt": lambda a, b: apply("lt", b, a),
        "LtE": lambda a, b: apply("not", apply("lt", b, a)),
        "GtE": lambda a, b: apply("not", apply("lt", a, b)),
        "abs": lambda x: apply("max", x, negated(x)),
        "floor": lambda x: apply("floor", x),
        "ceil": ceil,
        "round": lambda x: apply("round", x),
        "sqrt": lambda x: apply("pow", x, number(0.5)),
    }

    def step(name: str, *operands: ast.expr) -> Any:
        if name not in steps:
            raise CastplanError(
                f"This format cannot enforce the model's condition on input sizes ({condition}). Save a .pt2, or "
                "convert with dynamic_shapes that fix those sizes."
            )
        return steps[name](*map(visit, operands))

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=bool(value)):
                return apply("eq", number(1.0), number(float(value)))
            case ast.Constant(value=int(value) | float(value)):
                return number(float(value))
            case ast.Name(id="inf"):
                return number(math.inf)
            case ast.Subscript(ast.Subscript(slice=ast.Constant(int(index))), ast.Constant(int(axis))):
                return language.size(index, axis)
            case ast.Subscript(slice=ast.Constant(int(index))):
                return language.size(index, None)
            case ast.BinOp(left, op, right):
                return step(type(op).__name__, left, right)
            case ast.UnaryOp(op, operand):
                return step(type(op).__name__, operand)
            case ast.BoolOp(op, values):
                return step(type(op).__name__, *values)
            case ast.Compare(left, ops, rights):
                links = zip(ops, [left, *rights], rights, strict=False)
                return folding("and")(*(step(type(op).__name__, a, b) for op, a, b in links))
            case ast.IfExp(test, body, orelse):
                return apply("where", visit(test), visit(body), visit(orelse))
            case ast.Call(ast.Name(id=name) | ast.Attribute(attr=name), arguments):
                return step(name, *arguments)
        return step(type(node).__name__)

    return visit(ast.parse(condition, mode="eval").body)
