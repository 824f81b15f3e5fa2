"""Builds a ScriptModule from generated source. Tracing would drop the size guards and the control flow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from castplan.backends.torch.script.prepared import attribute_name, prepared_module
from castplan.backends.torch.script.stand_ins import STAND_IN, StandIns
from castplan.backends.torch.script.statements import Writer, literal
from castplan.backends.writing import guards
from castplan.backends.writing._compat import define
from castplan.backends.writing.unsupported import unsupported
from castplan.base.errors import CastplanError, summary
from castplan.fx import nodes
from castplan.fx.clean import clean
from castplan.fx.names import spellable
from castplan.fx.portable import Exportable, custom_operators
from castplan.inputs.interface import Interface
from castplan.kernels.registry import PreparedWeight
from castplan.process.no_autocast import AUTOCAST_REFUSAL, autocast_is_off
from castplan.weights.store import weight_tree, weights_of

GUARD_TEMPLATES = {
    **{name: f"({{}} {sign} {{}})" for name, sign in {"pow": "**", "and": "and", "or": "or"}.items()},
    **{name: f"{name}({{}}, {{}})" for name in ("min", "max")},
    "floor": "({} // 1.0)",
    "round": "float(round({}))",
    "not": "(not {})",
    "where": "({1} if {0} else {2})",
}


def script(source: Exportable) -> tuple[torch.jit.ScriptModule, list[str]]:
    """The module, and the custom operators that it calls."""
    stand_ins = StandIns(source)
    program = stand_ins.source.exported()
    cleaned, interface = clean(program, weights_of(program)), source.plain_interface()
    stand_ins.swap_back(cleaned.graph)
    renamed = spellable([weight.names[0] for weight in cleaned.weights.values()], in_ascii=True)
    stored = [
        replace(weight, names=(renamed.get(weight.names[0], weight.names[0]),)) for weight in cleaned.weights.values()
    ]
    tree = weight_tree(stored)
    writer = Writer(source.device, taken=set(interface.arguments))
    examples = [nodes.example_of(node) for node in cleaned.inputs]
    parameters, inputs = _take_arguments(writer, interface, examples)
    _check_inputs(writer, source.interface, inputs)
    for one, other, message in source.separate_inputs():
        writer.check(f"{inputs[one]} is not {inputs[other]}", message)

    weights = [writer.assign(_attribute(weight.names[0])) for weight in stored]
    tensors = [name for name, slot in zip(inputs, interface.slots, strict=True) if slot.dtype]
    writer.line(f"{writer.device_name} = {[*weights, *tensors][0]}.device")
    writer.check(autocast_is_off(writer.device_name), AUTOCAST_REFUSAL)
    prepared = [writer.assign(_attribute(path)) for path in _add_prepared(tree, stand_ins.weights)]
    results = writer.block(cleaned.graph, [*prepared, *weights, *inputs])
    types = map(_type_of, map(nodes.example_of, cleaned.graph.output_node().args[0]))  # type: ignore[arg-type]
    structure = interface.output_structure.unflatten([_Leaf(*leaf) for leaf in zip(results, types, strict=True)])
    writer.line(f"return {_built(structure)}")

    header = f"def forward(self, {', '.join(parameters)}) -> {_type_of(structure)}:"
    try:
        module = define(tree, "\n".join([header, *writer.lines, ""]))
    except Exception as error:  # TorchScript's compiler raises errors of many kinds
        cause = summary(error)
        if node := writer.blamed_for(str(error)):
            raise unsupported("torchscript", node, cause) from error
        raise CastplanError(
            f"TorchScript cannot hold this model's arguments or results ({cause}). Save a .pt2."
        ) from error
    return module, [name for name in custom_operators(program) if name != STAND_IN]


def _add_prepared(tree: nn.Module, weights: Sequence[PreparedWeight]) -> list[str]:
    """Returns the path of each weight in the tree."""
    name = "prepared"
    while hasattr(tree, name):
        name += "_"
    if weights:
        tree.add_module(name, prepared_module(weights))
    return [f"{name}.{attribute_name(position)}" for position in range(len(weights))]


class _Leaf:
    def __init__(self, code: str, type: str) -> None:
        self.code, self.type = code, type


def _take_arguments(writer: Writer, interface: Interface, examples: list[Any]) -> tuple[list[str], list[str]]:
    """The parameters of `forward`, and a variable for each flat input."""
    trees = interface.by_argument([_Leaf("", _type_of(example)) for example in examples])
    renamed = spellable(trees, in_ascii=True)
    trees = {name if name.isascii() else renamed[name]: tree for name, tree in trees.items()}
    inputs = [leaf for name, tree in trees.items() for leaf in _unpack(writer, name, tree)]

    parameters = [f"{name}: {_type_of(tree)}" for name, tree in trees.items()]
    fixed = {slot.name: slot.fixed for slot in interface.slots if slot.is_fixed}
    for position, name in reversed(list(enumerate(trees))):
        if name not in fixed:
            break
        parameters[position] += f" = {literal(fixed[name])}"
    return parameters, inputs


def _unpack(writer: Writer, name: str, tree: Any) -> Iterator[str]:
    if isinstance(tree, _Leaf):
        yield name
        return
    if not isinstance(tree, tuple):
        writer.check(f"len({name}) == {len(tree)}", f"This file needs {len(tree)} items here, as the samples had")
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        item = writer.assign(f"{name}[{literal(key)}]")
        if not isinstance(tree, tuple) and _item_type(tree) == "Any":
            writer.check(f"isinstance({item}, {_type_of(child)})", f"{key} must be a {_type_of(child)}")
        yield from _unpack(writer, item, child)


def _check_inputs(writer: Writer, interface: Interface, inputs: list[str]) -> None:
    for name, slot in zip(inputs, interface.slots, strict=True):
        if slot.dtype:
            condition = f"{name}.dim() == {slot.rank} and {name}.dtype == {slot.dtype}"
            writer.check(condition, f"This file needs {slot.name} to be a {slot.rank}-D {slot.dtype} tensor")
        elif slot.is_fixed:
            condition = f"{name} {'is' if slot.fixed is None else '=='} {literal(slot.fixed)}"
            writer.check(condition, f"This file needs {slot.name} to be {slot.fixed!r}")

    def size(index: int, axis: int | None = None) -> str:
        return f"float({inputs[index]}{'' if axis is None else f'.size({axis})'})"

    for guard in guards.guards_of(interface):
        writer.check(guards.translate(guard.condition, guards.in_text(GUARD_TEMPLATES, size)), guard.message)


def _attribute(path: str) -> str:
    code = "self"
    for part in path.split("."):
        code = f"getattr({code}, {part!r})"
    return code


def _built(tree: Any) -> str:
    if isinstance(tree, _Leaf):
        return tree.code
    if isinstance(tree, tuple):
        return f"({''.join(f'{_built(child)}, ' for child in tree)})"
    if isinstance(tree, list):
        return f"annotate({_type_of(tree)}, [{', '.join(map(_built, tree))}])"
    items = (f"{literal(key)}: {_built(child)}" for key, child in tree.items())
    return f"annotate({_type_of(tree)}, {{{', '.join(items)}}})"


def _type_of(tree: Any) -> str:
    if isinstance(tree, _Leaf):
        return tree.type
    if isinstance(tree, tuple):
        return f"Tuple[{', '.join(map(_type_of, tree)) or '()'}]"
    if isinstance(tree, list):
        return f"List[{_item_type(tree)}]"
    if isinstance(tree, dict):
        return f"Dict[{_type_of(next(iter(tree), ''))}, {_item_type(tree)}]"
    if tree is None:
        return "Optional[Tensor]"
    symbolic = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}
    plain = {torch.dtype: "int", torch.device: "Device"}
    return "Tensor" if isinstance(tree, torch.Tensor) else (symbolic | plain).get(type(tree), type(tree).__name__)


def _item_type(container: list[Any] | dict[Any, Any]) -> str:
    types = set(map(_type_of, container.values() if isinstance(container, dict) else container))
    return types.pop() if len(types) == 1 else "Any" if types else "Tensor"
