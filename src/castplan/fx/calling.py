"""Reads an exported program's calling convention and size guards into an `Interface`."""

import inspect
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.fx.config
from sympy import Basic, Indexed, Integer
from torch import fx, nn
from torch.export import Dim, ExportedProgram

from castplan.fx._compat import recorded_guards, shape_guards
from castplan.fx.nodes import example_of
from castplan.inputs.conditions import SIZE, Condition, operation, parse, parts_of, spell
from castplan.inputs.containers import holds_a_box
from castplan.inputs.interface import Interface, Slot, positional_names
from castplan.inputs.samples import Batch
from castplan.inputs.sizes import Region, Sizes
from castplan.process._compat import pytree

# Strides do not matter, since every view in the cleaned graph may copy. The others are castplan's own, on the call.
_NOT_ON_SIZES = re.compile(r"\.(stride|storage_offset)\(|is_autocast_enabled\(|\] is not L\[")


def interface_of(program: ExportedProgram, signature: inspect.Signature | None) -> Interface:
    """`signature` is the Python model's, where there is one."""
    placeholders = user_placeholders(program)
    # Each input's position stands in for it, so that a path into the arguments leads to that position.
    args, kwargs = pytree.tree_unflatten(range(len(placeholders)), program.call_spec.in_spec)
    signature = signature or _recorded_signature(program, len(args), list(kwargs))
    positional = positional_names(signature, len(args))
    arguments = dict(zip(positional, args, strict=False)) | kwargs

    names = {
        position: name + pytree.keystr(path)
        for name, argument in arguments.items()
        for path, position in pytree.tree_leaves_with_path(argument)
    }
    return Interface(
        signature,
        positional,
        {
            name: None if isinstance(argument, int) else pytree.tree_structure(argument)
            for name, argument in arguments.items()
        },
        by_position=len(args),
        defaults={name: p.default for name, p in signature.parameters.items() if p.default is not p.empty},
        slots=tuple(_slot(names[position], example_of(node)) for position, node in enumerate(placeholders)),
        sizes=Sizes(_conditions(program, placeholders, arguments)),
        output_structure=program.call_spec.out_spec,
        returns_boxes=holds_a_box(program.call_spec.out_spec),
    )


def user_placeholders(program: ExportedProgram) -> list[fx.Node]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is torch.export.graph_signature.InputKind.USER_INPUT]


def _recorded_signature(program: ExportedProgram, positional: int, keywords: list[str]) -> inspect.Signature:
    recorded = program.module_call_graph[0].signature
    names = (recorded and recorded.forward_arg_names) or [f"arg_{index}" for index in range(positional)]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in (*names[:positional], *keywords)])


def _slot(name: str, example: Any) -> Slot:
    if isinstance(example, torch.Tensor):
        return Slot(name, example.dtype, example.dim())
    return Slot(name) if isinstance(example, torch.SymInt) else Slot(name, fixed=example)


def _conditions(program: ExportedProgram, placeholders: Sequence[fx.Node], arguments: dict[str, Any]) -> Region:
    sized = [i for i, node in enumerate(placeholders) if isinstance(example_of(node), torch.Tensor | torch.SymInt)]
    conditions = [parse(guard, sized) for guard in shape_guards(program, [placeholders[i] for i in sized])]
    conditions += conditions_in(recorded_guards(program), arguments)
    return _without_exact_divisions(tuple(dict.fromkeys(map(_canonical, conditions))))


def _without_exact_divisions(conditions: Region) -> Region:
    """`view(rows, -1)` leaves three guards on a quotient, which together say that two products are equal."""
    for condition in conditions:
        match parts_of(condition):
            case "Eq", Basic(name="FloorDiv", args=[total, rows]) as quotient, Indexed() as columns:
                divides = operation("Eq", operation("Mod", total, rows), 0)
                if divides in conditions:
                    implied = (condition, divides, operation("Eq", total, operation("Mult", rows, quotient)))
                    product = operation("Eq", total, operation("Mult", rows, columns))
                    others = (other for other in conditions if other not in implied)
                    return _without_exact_divisions((*others, product))
    return conditions


def conditions_in(guards: Sequence[str], arguments: dict[str, Any]) -> list[Condition]:
    """`arguments` are nested as the program takes them, with each input's flat position in its place."""
    on_sizes = (guard for guard in guards if not _NOT_ON_SIZES.search(guard))
    return [parse(guard, _ByName(arguments)) for guard in on_sizes]


def lower_bounds(program: ExportedProgram) -> Region:
    """Unless told otherwise, export assumes that free sizes are at least 2, and does not check that."""
    return tuple(
        operation("GtE", SIZE[position, axis], 2)
        for position, node in enumerate(user_placeholders(program))
        for axis, size in enumerate(getattr(example_of(node), "shape", ()))
        if isinstance(size, torch.SymInt)
    )


def _canonical(condition: Condition) -> Condition:
    match parts_of(condition):
        case "Eq", Indexed(), Indexed():
            return operation("Eq", *sorted(condition.args, key=spell))
        # A slice such as `positions[:length]` leaves the guard `length == min(512, length)`.
        case "Eq", Indexed() as size, Basic(name="min", args=[Integer() as most, same]) if same == size:
            return operation("LtE", size, most)
    return condition


class _ByName:
    """The arguments as guards reach them: by name, or through `*args` and `**kwargs` under any name."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments

    def __getitem__(self, name: str) -> Any:
        if name in self._arguments:
            return self._arguments[name]
        if name == "flat_args":
            return pytree.tree_leaves(self._arguments)
        starred = {i: self._arguments.get(f"{name}_{i}") for i in range(len(self._arguments))}
        return {**self._arguments, **{i: value for i, value in starred.items() if value is not None}}


def free_sizes(model: nn.Module, example: Batch, fixed: Collection[tuple[int, ...]] = ()) -> Any:
    """All axes are free but the `fixed` ones, each of which is the number of a tensor and one of its axes."""
    sizes = torch.export.ShapesCollection()
    for number, tensor in enumerate(example.tensors()):
        sizes[tensor] = {axis: Dim.AUTO for axis in range(tensor.dim()) if (number, axis) not in fixed}
    return sizes.dynamic_shapes(model, *example)
