"""Writes a cleaned graph as TorchScript statements."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from castplan.backends.writing.unsupported import unsupported
from castplan.base.characters import quoted_as_bytes
from castplan.core.rules import Kind
from castplan.fx import nodes
from castplan.fx._compat import schema_of
from castplan.ops.aten import kind_of

# Arithmetic on sizes, by the name of the Python function that export records.
_SIGNS = "add + sub - mul * truediv / floordiv // mod % pow ** eq == ne != lt < le <= gt > ge >= lshift << rshift >>"
_SCALAR_CODE = {
    **{name: f"{{}} {sign} {{}}" for name, sign in zip(_SIGNS.split()[::2], _SIGNS.split()[1::2], strict=True)},
    **{name: f"torch.{name}({{}})" for name in ("floor", "ceil", "round", "abs", "neg")},
    **dict.fromkeys(("trunc", "sym_int", "sym_float", "pos"), "{}"),  # the result's type does the work
    "and_": "{} & {}",
    "or_": "{} | {}",
    "not_": "not {}",
    "sym_not": "not {}",
    "sym_max": "max({}, {})",
    "sym_min": "min({}, {})",
    "sym_ite": "{1} if {0} else {2}",
    "sym_sum": "sum({})",
    "_sym_sqrt": "{} ** 0.5",
    "getitem": "{}[{}]",
    "aten::sym_size": "{}.size({})",
    "aten::sym_numel": "{}.numel()",
    "aten::sym_stride": "{}.stride({})",
    "aten::item": "{}",
    "aten::_local_scalar_dense": "{}",
}
_SCALAR_TYPES = {"int": (torch.SymInt, int), "float": (torch.SymFloat, float), "bool": (torch.SymBool, bool)}
_HINTS = ("aten::sym_constrain_range", "aten::sym_constrain_range_for_size")


class Writer:
    def __init__(self, device: torch.device, taken: set[str]) -> None:
        self.lines: list[str] = []
        self._device, self._depth = device, 1
        self._names = (name for number in itertools.count() if (name := f"v{number}") not in taken)
        self.device_name = next(self._names)
        self._origins: dict[str, fx.Node] = {}

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def assign(self, code: str) -> str:
        name = next(self._names)
        self.line(f"{name} = {code}")
        return name

    def check(self, condition: str, message: str) -> None:
        self.line(f"assert {condition}, {literal(message)}")

    def block(self, graph: fx.Graph, inputs: Sequence[str]) -> list[str]:
        """Returns the code for each output."""
        names: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                names[node] = self._call(node, names)
            elif node.op == "call_method":
                names[node] = self.assign(self._method(node, names))
        outputs = graph.output_node().args[0]
        return [self._code(output, names) for output in (outputs if isinstance(outputs, tuple | list) else [outputs])]

    def blamed_for(self, message: str) -> fx.Node | None:
        """The compiler quotes the failing statement just above its marker."""
        statement = re.search(r"^\s*(v\d+) = .*\n.*<--- HERE", message, re.MULTILINE)
        return self._origins.get(statement[1]) if statement else None

    def _call(self, node: fx.Node, names: dict[fx.Node, Any]) -> Any:
        name = nodes.name_of(node) or getattr(node.target, "__name__", "")
        args: Any = node.args
        if name == nodes.COND:
            return self._cond(
                self._code(args[0], names), args[1:3], [self._code(operand, names) for operand in args[3]]
            )
        if name == nodes.WHILE_LOOP:
            return self._loop(*args[:2], *([self._code(operand, names) for operand in group] for group in args[2:]))
        if name == "getitem" and isinstance(names[args[0]], list):
            return names[args[0]][args[1]]
        if name == "aten::_assert_scalar":
            return self.check(self._code(args[0], names), args[1])
        if name in _HINTS:
            return None

        if name in _SCALAR_CODE:
            code = _SCALAR_CODE[name].format(*(self._code(operand, names) for operand in args))
            kind = next((kind for kind, types in _SCALAR_TYPES.items() if type(nodes.example_of(node)) in types), "")
            code = f"{kind}({code})"
        elif node.target is torch.ops.aten.view.dtype:
            raise unsupported("torchscript", node, "a saved view(dtype) is read back as view(size)")
        elif node.target is torch.ops.aten.addmm.default and not node.kwargs:
            # TorchScript's optimiser would split addmm into a product and a sum, which is slower and rounds twice.
            bias, left, right = (self._code(operand, names) for operand in args)
            code = f"torch.ops.aten.linear({left}, {right}.t(), {bias})"
        elif schema_of(node) and not any(source.op == "get_attr" for source in node.all_input_nodes):
            code = self._operator(node, names)
        else:
            raise unsupported("torchscript", node)
        variable = self.assign(code)
        self._origins[variable] = node
        return variable

    def _method(self, node: fx.Node, names: dict[fx.Node, Any]) -> str:
        receiver, *arguments = (self._code(operand, names) for operand in node.args)
        arguments += [f"{name}={self._code(value, names)}" for name, value in node.kwargs.items()]
        return f"{receiver}.{node.target}({', '.join(arguments)})"

    def _operator(self, node: fx.Node, names: dict[fx.Node, Any]) -> str:
        schema, given = schema_of(node), nodes.arguments_of(node)
        if kind_of(schema.name) is Kind.FILL and given.get("dtype") is None and "dtype" in str(schema):
            given["dtype"] = nodes.example_of(node).dtype  # TorchScript would read a fill of True as the integer 1
        arguments = []
        for position, argument in enumerate(schema.arguments):
            if argument.name in given:
                value, code = given[argument.name], self._code(given[argument.name], names)
                if isinstance(value, tuple | list):
                    code = f"annotate({_list_type(str(argument.type))}, {code})"
                arguments.append(code if position < len(node.args) else f"{argument.name}={code}")
        return f"torch.ops.{schema.name.replace('::', '.')}({', '.join(arguments)})"

    def _cond(self, predicate: str, branches: Sequence[fx.Node], operands: list[str]) -> list[str]:
        results: list[str] = []
        for header, branch in zip((f"if bool({predicate}):", "else:"), branches, strict=True):
            with self._indented(header):
                outputs = self.block(branch.meta[nodes.ATTRIBUTE], operands)
                results = results or [next(self._names) for _ in outputs]
                self._set(results, outputs)
        return results

    def _loop(self, condition: fx.Node, body: fx.Node, initial: list[str], constant: list[str]) -> list[str]:
        carried = [self.assign(code) for code in initial]

        def test() -> str:
            return f"bool({self.block(condition.meta[nodes.ATTRIBUTE], carried + constant)[0]})"

        going = self.assign(test())
        with self._indented(f"while {going}:"):
            outputs = self.block(body.meta[nodes.ATTRIBUTE], carried + constant)
            self._set(carried, [self.assign(code) for code in outputs])  # Copied first, since they may swap.
            self._set([going], [test()])
        return carried

    def _set(self, variables: Sequence[str], values: Sequence[str]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.line(f"{variable} = {value}")

    @contextmanager
    def _indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        self.line("pass")
        yield
        self._depth -= 1

    def _code(self, value: Any, names: dict[fx.Node, Any]) -> str:
        if isinstance(value, fx.Node):
            return names[value]
        if isinstance(value, tuple | list):
            return f"[{', '.join(self._code(item, names) for item in value)}]"
        if isinstance(value, torch.device) and value in (self._device, torch.device(self._device.type)):
            return self.device_name  # The file then follows map_location and .to().
        return literal(value)


def literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, str):
        return quoted_as_bytes(value)
    return f"({value!r})" if type(value) in (int, float) and value < 0 else repr(value)


def _list_type(schema_type: str) -> str:
    listed = re.sub(r"^Optional\[(.*)\]$", r"\1", schema_type)
    return listed.replace("SymInt", "int")
