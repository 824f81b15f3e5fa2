"""Translates the conditions on input sizes for formats that cannot run Python.

Everything is computed in float64, which is exact for any real size, so a format needs few primitives:
add, sub, mul, div, pow, min, max, floor, round, eq, lt, and, or, not and where.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import sympy

from castplan.base.errors import CastplanError
from castplan.inputs.conditions import Condition, position_of, spell
from castplan.inputs.interface import Interface


class Guard(NamedTuple):
    condition: Condition
    message: str


class Language(NamedTuple):
    size: Callable[..., Any]  # It takes (input, axis), or the input alone if that is itself a number.
    number: Callable[[float], Any]
    apply: Callable[..., Any]  # It takes (primitive, *operands).


def guards_of(interface: Interface) -> list[Guard]:
    return [Guard(*limit) for limit in interface.sizes.with_messages(interface.names)]


def in_text(templates: Mapping[str, str], size: Callable[..., str]) -> Language:
    """For a language that is written as text. `templates` spell the primitives that are not plain signs."""
    signs = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "lt": "<"}
    templates = {**{name: f"({{}} {sign} {{}})" for name, sign in signs.items()}, **templates}

    def number(value: float) -> str:
        return repr(max(min(value, 1e308), -1e308))

    return Language(size, number, lambda name, *operands: templates[name].format(*operands))


def in_cpp(size: Callable[..., str]) -> Language:
    functions = {"pow": "std::pow({}, {})", "min": "std::fmin({}, {})", "max": "std::fmax({}, {})"}
    functions |= {"floor": "std::floor({})", "round": "std::nearbyint({})"}
    return in_text(
        functions | {"and": "({} && {})", "or": "({} || {})", "not": "(!{})", "where": "({} ? {} : {})"}, size
    )


def translate(condition: Condition, language: Language) -> Any:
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
        "IfExp": lambda *operands: apply("where", *operands),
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

    def visit(part: Condition) -> Any:
        if isinstance(part, sympy.Indexed):
            return language.size(*position_of(part))
        if part.is_Boolean:
            return apply("eq", number(1.0), number(float(bool(part))))
        if part.is_Number:
            return number(float(part))
        if (name := part.name.rpartition(".")[2]) not in steps:
            raise CastplanError(
                f"This format cannot enforce the model's condition on input sizes ({spell(condition)}). Save a .pt2, "
                "or convert with dynamic_shapes that fix those sizes."
            )
        return steps[name](*map(visit, part.args))

    return visit(condition)
