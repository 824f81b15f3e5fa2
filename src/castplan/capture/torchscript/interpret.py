"""Runs a ScriptModule's methods from Python, so that `torch.export` can capture it for the other formats.

Sizes must stay symbolic, so arithmetic on them is done with Python's operators. Tracing turns sizes into tensors
with no dimensions; here those are plain numbers again.
"""

import inspect
import math
import operator
import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import nn
from torch.fx.traceback import annotate

from castplan.base.errors import CastplanError
from castplan.capture.torchscript import _compat, ir, packed
from castplan.capture.torchscript._compat import Block, Node, Value
from castplan.capture.torchscript.frozen import attribute_at, attribute_paths
from castplan.core.graph import plain_name
from castplan.fx import nodes

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def _divide(a: Any, b: Any, rounding: str | None = None) -> Any:
    if rounding is None:
        return a / b
    return a // b if rounding == "floor" else math.trunc(a / b)


def _scalar(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: convert(x.item() if isinstance(x, torch.Tensor) else x)


def _dtype(code: int | None) -> torch.dtype | None:
    """TorchScript spells a dtype as a number."""
    return None if code is None else torch.ops.aten.empty([], dtype=code, device="meta").dtype


def _is_instance(value: Any, types: str) -> bool:
    """`types` is TorchScript's own spelling of them, such as `Tensor, int[]`."""
    if isinstance(value, torch.Tensor):
        return re.search(r"\bTensor\b(?![\[,]*[\[)])", types) is not None
    if isinstance(value, list | tuple | dict):
        return {list: "[]", tuple: "(", dict: "Dict("}[type(value)] in types
    name = "NoneType" if value is None else type(value).__name__.removeprefix("Sym").lower()
    return re.search(rf"\b{name}\b(?!\[)", types) is not None


class _Unfilled(str):
    """A text whose blanks are not known while it is traced. It can serve as a message, but not as a key."""

    def __hash__(self) -> int:
        raise TypeError(f'the key "{self}" is made from a size, a float or a tensor')


def _format(template: str, *values: Any) -> str:
    if not all(type(value) in (str, int, bool) for value in values):
        return _Unfilled(template)
    first, *parts = template.split("{}")
    return first + "".join(f"{value}{part}" for value, part in zip(values, parts, strict=False))


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Like `min` and `max`, the result takes one list or several numbers."""
    return lambda *values: reduce(pick, values[0] if len(values) == 1 else values)


def _convolution(x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any) -> Any:
    """Tracing records a private op, which no exporter knows."""
    is_transposed, output_padding, groups = rest[:3] if len(rest) > 1 else (False, None, rest[0])
    if is_transposed:
        function = getattr(torch, f"conv_transpose{weight.dim() - 2}d")
        return function(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(torch, f"conv{weight.dim() - 2}d")(x, weight, bias, stride, padding, dilation, groups)


# For nodes that read no tensor's elements.
_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "mul neg pow eq ne lt le gt ge floordiv getitem contains".split()},
    **dict.fromkeys(("NumToTensor", "unchecked_cast", "detach", "clone"), lambda x, *_: x),
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else b * alpha),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else b * alpha),
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": torch.sym_sqrt,  # type: ignore[attr-defined]
    "and": operator.and_,
    "or": operator.or_,
    "not": torch.sym_not,
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    "slice": lambda items, start, end, step: items[start:end:step],
    "list": list,
}
# For nodes of any arguments.
_STRUCTURE: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    **dict.fromkeys(("prim::ListUnpack", "prim::TupleUnpack", "prim::unchecked_cast"), lambda x: x),
    **dict.fromkeys(("prim::TupleIndex", "aten::__getitem__"), operator.getitem),
    **dict.fromkeys(("prim::Uninitialized", "prim::CreateObject", "prim::Enter", "prim::Exit"), lambda *_: None),
    **dict.fromkeys(("aten::warn", "prim::Print", "aten::get_autocast_dtype"), lambda *_: None),
    **dict.fromkeys(("aten::Int", "aten::IntImplicit"), _scalar(torch.sym_int)),
    **dict.fromkeys(("aten::Float", "aten::FloatImplicit"), _scalar(torch.sym_float)),
    **dict.fromkeys(("aten::ScalarImplicit", "aten::item"), _scalar(lambda x: x)),
    **dict.fromkeys(("aten::_convolution", "aten::_convolution_mode"), _convolution),
    "aten::Bool": bool,
    "aten::tensor": lambda data, dtype, device, _: torch.tensor(data, dtype=_dtype(dtype), device=device),
    "aten::as_tensor": lambda data, dtype, device: torch.as_tensor(data, dtype=_dtype(dtype), device=device),
    "prim::type": lambda device: device.type,
    "aten::append": _append,
    "aten::_set_item": lambda items, key, item: (operator.setitem(items, key, item), items)[1],
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::format": _format,
    "aten::len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x),
    "aten::size": lambda x, dim=None: list(x.shape) if dim is None else x.shape[dim],
    "aten::dim": lambda x: x.dim(),
    "aten::numel": lambda x: x.numel(),
    "prim::device": lambda x: x.device,
    "prim::dtype": lambda x: torch.ops.prim.dtype(torch.empty(0, dtype=x.dtype, device="meta")),
    "prim::is_nested": lambda x: x.is_nested,
    "prim::is_cuda": lambda x: x.is_cuda,
}


class _Interpreter:
    def __init__(self, module: torch.jit.ScriptModule, method: str) -> None:
        self._script = _compat.unwrapped(module)  # Holding it keeps the graph alive.
        methods = _compat.methods_of(self._script)
        self.graph = _compat.inlined(methods[method])
        self.paths = attribute_paths(self.graph, self._script)
        self._assigned = {node.s("name") for node in self.graph.findAllNodes("prim::SetAttr")}
        self.constants = {node: _unwrapped(node.output().toIValue()) for node in self.graph.findAllNodes(ir.CONSTANT)}

    def run(self, owner: nn.Module, *arguments: Any) -> Any:
        return self._block(self.graph, {}, [owner, *arguments])[0]

    def _block(self, block: Block, known: dict[Value, Any], inputs: list[Any]) -> list[Any]:
        known |= dict(zip(block.inputs(), inputs, strict=True))
        for node in block.nodes():
            try:
                with annotate({nodes.SOURCE: ir.source_of(node)}):
                    results = self._node(node, [known[value] for value in node.inputs()], known)
            except CastplanError:
                raise
            except Exception as error:  # The node may be any operator, the user's too.
                needs_values = "DataDependent" in type(error).__name__
                cause = "depends on a tensor's values" if needs_values else f"fails ({error})"
                raise CastplanError(f"Its {node.kind()} ({ir.source_of(node)}) {cause}.") from error
            is_several = node.outputsSize() != 1 or node.kind() in (ir.IF, ir.LOOP) or "Unpack" in node.kind()
            if node.outputsSize():  # Setting an item gives its list back, but not its dict.
                known |= dict(zip(node.outputs(), results if is_several else [results], strict=True))
        return [
            _as_tensor(known[value]) if ir.is_tensor(value) and block is self.graph else known[value]
            for value in block.outputs()
        ]

    def _node(self, node: Node, inputs: list[Any], known: dict[Value, Any]) -> Any:
        kind, blocks = node.kind(), list(node.blocks())
        if kind == ir.CONSTANT:
            return self.constants[node]
        if kind == ir.IF:
            return self._block(blocks[0 if inputs[0] else 1], known, [])
        if kind == ir.LOOP:
            most, going, *carried = inputs
            trip = 0
            while going and trip < most:
                going, *carried = self._block(blocks[0], known, [trip, *carried])
                trip += 1
            return carried
        has_lengths = any(isinstance(operand, packed.Lengths) for operand in inputs)
        if kind in packed.FUNCTIONS and (has_lengths or kind == "aten::_pack_padded_sequence"):
            return packed.FUNCTIONS[kind](*inputs)
        if kind == "prim::isinstance":
            return _is_instance(inputs[0], str(node).partition("types=[")[2].partition("](")[0])
        if kind == "prim::GetAttr" and isinstance(inputs[0], nn.Module):
            held = getattr(inputs[0], node.s("name"), None)
            if isinstance(held, nn.Module | torch.Tensor):
                return held
            is_fixed = node.s("name") not in self._assigned and node.output() in self.paths
            value = attribute_at(self._script, self.paths[node.output()]) if is_fixed else None
            # A list or a dict may be changed in place, unless it only holds weights.
            is_weights = isinstance(value, list) and value and all(isinstance(item, nn.Parameter) for item in value)
            is_constant = is_fixed and (is_weights or not isinstance(value, list | dict))
            return value if is_constant else self._refuse_state(node)
        if kind == "prim::SetAttr":
            is_same = inputs[0] is None or getattr(inputs[0], node.s("name"), None) is inputs[1]
            return None if is_same else self._refuse_state(node)
        if kind == "prim::RaiseException":
            raise RuntimeError(inputs[0])
        if kind in _STRUCTURE:
            return _STRUCTURE[kind](*inputs)
        return _apply(node, inputs)

    def _refuse_state(self, node: Node) -> None:
        raise CastplanError(f'It keeps state in the attribute "{node.s("name")}" ({ir.source_of(node)}).')


def interpreted(module: torch.jit.ScriptModule, *methods: str) -> nn.Module:
    """A Python module with the same tensors, whose methods interpret the graphs."""
    script, interpreters = _compat.unwrapped(module), {name: _Interpreter(module, name) for name in methods}
    schemas = {name: method.schema for name, method in _compat.methods_of(script).items()}
    functions = {name: _as_method(interpreter, schemas[name]) for name, interpreter in interpreters.items()}
    root = type("Interpreted", (nn.Module,), functions)()
    for path in (path for interpreter in interpreters.values() for path in interpreter.paths.values()):
        value, owner = attribute_at(script, path), root
        if isinstance(value, torch.Tensor) or _compat.is_module(value):
            for name in path[:-1] if isinstance(value, torch.Tensor) else path:
                owner = _compat.child_of(owner, name)
        if isinstance(value, torch.Tensor):
            owner.register_buffer(path[-1], value.detach())
    return root.eval()


def _as_method(interpreter: _Interpreter, schema: Any) -> Callable[..., Any]:
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    signature = inspect.Signature(
        [
            inspect.Parameter(
                argument.name, kind, default=argument.default_value if argument.has_default_value() else empty
            )
            for argument in schema.arguments
        ]
    )

    def method(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return interpreter.run(*bound.args)

    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


def _apply(node: Node, inputs: list[Any]) -> Any:
    name, values = plain_name(node.kind()), list(node.inputs())
    has_tensors = any(
        isinstance(item, torch.Tensor) for value in inputs for item in (value if isinstance(value, list) else [value])
    )
    if not has_tensors and name in _PYTHON:
        return _PYTHON[name](*inputs)
    if not has_tensors and name == "to" and ir.is_tensor(values[0]):
        dtype: Any = _dtype(dict(zip(ir.arguments_of(node), inputs, strict=True))["dtype"])
        return torch.sym_float(inputs[0]) if dtype.is_floating_point else torch.sym_int(inputs[0])
    if _compat.schema_of(node) is None:
        raise CastplanError(f"Its {node.kind()} ({ir.source_of(node)}) exists only in TorchScript.")
    arguments = [
        operand if (position == 1 and name in ir.TAKE_NUMBERS) or not ir.holds_tensors(value) else _as_tensor(operand)
        for position, (value, operand) in enumerate(zip(values, inputs, strict=True))
    ]
    return ir.operator_of(node)(*arguments)


def _unwrapped(constant: Any) -> Any:
    is_number = (
        isinstance(constant, torch.Tensor) and constant.dim() == 0 and constant.dtype in (torch.int64, torch.float64)
    )
    return constant.item() if is_number else constant


def _as_tensor(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_tensor, value))
    if not isinstance(value, _NUMBERS):
        return value
    dtypes = {bool: torch.bool, torch.SymBool: torch.bool, int: torch.int64, torch.SymInt: torch.int64}
    return torch.scalar_tensor(value, dtype=dtypes.get(type(value), torch.float32))  # type: ignore[arg-type]
