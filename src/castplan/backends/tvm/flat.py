"""Reduces an exported program to what TVM takes: straight-line, functional ops on tensors."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sympy import Integer
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from castplan.backends.tvm.decompositions import decompositions
from castplan.backends.writing.indices import checked_classes
from castplan.base.errors import CastplanError, summary
from castplan.fx import nodes
from castplan.fx._compat import current_guards
from castplan.fx.portable import Exportable
from castplan.fx.replacing import with_ops_replaced
from castplan.inputs.conditions import Condition, parts_of
from castplan.inputs.samples import Batch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OTHER_FORMAT = 'save in another format, such as "pt2".'
_ALWAYS_FOLDED_BYTES = 4096  # A result this small is computed in advance, even if it is larger than its operands.


@dataclass(frozen=True)
class FlatProgram:
    graph: fx.Graph
    constants: Mapping[fx.Node, Any]  # Weights, arguments that are not tensors, and what follows from them alone.
    inputs: Sequence[fx.Node]
    outputs: Sequence[Any]  # A node for each tensor; anything else is itself.
    sample: Batch
    assumed: Sequence[Condition] | None  # What the exporter added to the conditions on sizes. None if they are fixed.

    @property
    def ops(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "call_function" and node not in self.constants]

    def with_fixed_outputs(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The model's outputs, given the tensors among them."""
        remaining = iter(tensors)
        return [next(remaining) if isinstance(output, fx.Node) else output for output in self.outputs]


def flatten(source: Exportable, batch: Batch, is_free: bool = False) -> FlatProgram:
    """The program gets the sizes of `batch`, unless they are to stay free."""
    program = with_ops_replaced(source, checked_classes).exported(None if is_free else batch)
    _check_ops(program.graph)
    known = set(current_guards(program))
    program = _decomposed(program)
    assumed = (
        [condition for condition in source.assumed_since(program, known) if not _is_about_layout(condition)]
        if is_free
        else None
    )
    signature = program.graph_signature
    if changed := [spec.target for spec in signature.output_specs if spec.target]:
        raise CastplanError(
            f"The model changes {', '.join(changed)} in place, and a TVM library leaves its inputs "
            f"alone. Return the new value instead, or {_OTHER_FORMAT}"
        )

    weights = {**program.state_dict, **program.constants}
    constants, inputs = {}, []
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind is not InputKind.USER_INPUT:
            constants[node] = weights[str(spec.target)].detach().cpu()
        elif isinstance(nodes.example_of(node), torch.Tensor):
            inputs.append(node)
        elif isinstance(nodes.example_of(node), SYMBOLIC):
            raise cannot_import(node, "it is a number that may vary")
        else:
            constants[node] = nodes.example_of(node)

    for node in program.graph.nodes:
        if node.op == "call_function":
            if "device" in node.kwargs:
                node.update_kwarg("device", torch.device("cpu"))
            _fold(node, constants)
    outputs: Any = program.graph.output_node().args[0]
    ends = (*inputs, *nodes.nodes_in(outputs))
    if any(tensor.dtype == torch.bfloat16 for end in ends for tensor in nodes.tensors_of(end)):
        raise CastplanError('A TVM library takes and gives no bfloat16 tensors. Convert with io="keep".')
    return FlatProgram(program.graph, constants, inputs, outputs, batch, assumed)


def cannot_import(node: fx.Node, why: str) -> CastplanError:
    where = f" at {line}" if (line := nodes.source_of(node)) else ""
    return CastplanError(
        f"TVM cannot import {nodes.name_of(node) or node.name}{where}: {why}. Write that step with other ops, or "
        f"{_OTHER_FORMAT}"
    )


def run_node(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    assert callable(node.target)
    return node.target(*args, **kwargs)


def _is_about_layout(condition: Condition) -> bool:
    """Torch orders strides by asking how one compares with a multiple of it. A library's tensors are all contiguous."""
    match parts_of(condition):
        case ("Lt", smaller, larger) | ("Gt", larger, smaller):
            return not _factors(smaller) - _factors(larger)
        case "NotEq", remainder, Integer(p=0) if parts_of(remainder)[0] == "Mod":
            return not _factors(parts_of(remainder)[1]) - _factors(parts_of(remainder)[2])
        case "NotEq", first, second:
            return not (_factors(first) - _factors(second) and _factors(second) - _factors(first))
    return False


def _factors(size: Condition) -> Counter[Condition]:
    match parts_of(size):
        case "Mult", *parts:
            return sum(map(_factors, parts), Counter())
    return Counter([size])


def _check_ops(graph: fx.Graph) -> None:
    for node in graph.nodes:
        name, tensors = nodes.name_of(node), nodes.tensors_of(node)
        if name and not name.startswith(("aten::", "prims::", "higher_order::")):
            raise cannot_import(node, "it is a custom operator")
        if name in (nodes.COND, nodes.WHILE_LOOP):
            raise cannot_import(node, "a library holds no control flow")
        if any(map(has_free_unbacked_symbols, tensors)):
            raise cannot_import(node, "the size of its result depends on the data")


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # Torch warns about its own code.
            program = program.run_decompositions(decompositions())
    except Exception as error:  # Torch traces the user's graph again, and may raise anything.
        raise CastplanError(
            f"torch cannot decompose the converted graph for TVM ({summary(error)}). Please {_OTHER_FORMAT}"
        ) from error
    for node in list(program.graph.nodes):
        is_on_sizes = nodes.name_of(node) == "aten::_assert_scalar" and not has_free_unbacked_symbols(
            [nodes.example_of(operand) for operand in node.all_input_nodes]
        )
        if is_on_sizes or nodes.name_of(node) == "aten::_assert_tensor_metadata":  # The library's guards cover these.
            program.graph.erase_node(node)
        elif torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise cannot_import(node, "it draws random numbers")
        elif nodes.name_of(node) == "higher_order::with_effects":
            raise cannot_import(node, "it has side effects")
    return program


def _fold(node: fx.Node, constants: dict[fx.Node, Any]) -> None:
    """Computes an op on constants now, unless its result would make the library larger."""
    if all(source in constants for source in node.all_input_nodes):
        read = sum(_bytes(source) for source in node.all_input_nodes)
        if _bytes(node) <= max(read, _ALWAYS_FOLDED_BYTES):
            constants[node] = run_node(node, constants)


def _bytes(node: fx.Node) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in nodes.tensors_of(node))
