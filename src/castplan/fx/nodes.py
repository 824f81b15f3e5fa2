"""Questions about single nodes of an exported graph."""

import operator
import re
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

import torch
from torch import fx

from castplan.fx._compat import HigherOrderOperator, schema_of
from castplan.models.python_model import is_library_file
from castplan.process._compat import pytree

# Keys that castplan adds to a node's meta.
ATTRIBUTE = "castplan_attribute"  # What a get_attr node stands for: a nested fx.Graph, or any object.
ASKED_FP32 = "castplan_asked_fp32"
AUTOCAST_OFF = "castplan_autocast_off"
CHANGES = "castplan_changes"  # It marks a weight that another entry of the model writes to.
WIDENS = "castplan_widens"  # It marks the cast up of a low weight, which must not be folded into that weight.
OP = "castplan_op"  # In a rewritten graph, the index of the op.
VALUE = "castplan_value"  # In a rewritten graph, the index of the value that an op gives.
SHAPES_INPUT = "castplan_shapes_input"  # It marks a step that prepares the input of a layer with integer weights.
SHAPES_ROWS = "castplan_shapes_rows"  # It marks a step that turns the rows of an integer table into the model's own.
SOURCE = "castplan_source"  # Among the marks: the `file.py:12` of an op that is being interpreted.

COND = "higher_order::cond"
WHILE_LOOP = "higher_order::while_loop"


def name_of(node: fx.Node) -> str:
    """`aten::linear`, `higher_order::cond`; empty for anything that is not an operator."""
    if isinstance(node.target, HigherOrderOperator):
        return f"higher_order::{node.target.name()}"
    schema = schema_of(node)
    return schema.name if schema else ""


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """The arguments that were given, by their names in the schema."""
    return dict(zip(_argument_names(node), node.args, strict=False)) | dict(node.kwargs)


def map_arguments(node: fx.Node, change: Callable[[fx.Node, str], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The node's args and kwargs, with `change(input, argument name)` in place of each input node."""

    def changed(name: str, argument: Any) -> Any:
        return fx.map_arg(argument, lambda source: change(source, name))

    args = tuple(map(changed, _argument_names(node), node.args))
    return args, {name: changed(name, argument) for name, argument in node.kwargs.items()}


def _argument_names(node: fx.Node) -> list[str]:
    schema = schema_of(node)
    return [argument.name for argument in schema.arguments] if schema else [str(i) for i in range(len(node.args))]


def nodes_in(argument: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(argument, found.append)
    return found


def example_of(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(example_of(node)) if isinstance(leaf, torch.Tensor)]


def is_fp32(node: Any) -> bool:
    example = example_of(node)
    return isinstance(example, torch.Tensor) and example.dtype == torch.float32


def is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def first_input(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def shares_memory(node: fx.Node) -> bool:
    """True if the result is, or may be, a view of the first argument or that argument itself."""
    if is_item(node):
        return shares_memory(first_input(node))
    schema = schema_of(node)
    if schema is None or not schema.returns or schema.name == "aten::to":  # Casts that change nothing are gone.
        return False
    return schema.returns[0].alias_info is not None and "out" not in node.kwargs


def base_of(node: fx.Node) -> fx.Node:
    while shares_memory(node):
        node = first_input(node)
    return node


def written_by(node: fx.Node) -> list[fx.Node]:
    """The inputs that this node changes in place, itself or inside its subgraphs."""
    if schema := schema_of(node):
        if not schema.is_mutable:
            return []
        given = arguments_of(node)
        written = (a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write)
        return nodes_in([given.get(name) for name in written])
    found = []
    operands = [leaf for leaf in pytree.tree_leaves(node.args) if subgraph_of(leaf) is None]
    for graph in filter(None, map(subgraph_of, node.all_input_nodes)):
        written_inside = written_placeholders(graph)
        pairs = zip(reversed(graph.find_nodes(op="placeholder")), reversed(operands), strict=False)
        found += nodes_in([outer for inner, outer in pairs if inner in written_inside])
    return found


def written_placeholders(graph: fx.Graph) -> set[fx.Node]:
    bases = {base_of(target) for node in graph.nodes for target in written_by(node)}
    return {base for base in bases if base.op == "placeholder"} | written_elsewhere(graph)


def written_elsewhere(graph: fx.Graph) -> set[fx.Node]:
    return {node for node in graph.find_nodes(op="placeholder") if node.meta.get(CHANGES)}


def subgraph_of(node: Any) -> fx.Graph | None:
    attribute = node.meta.get(ATTRIBUTE) if isinstance(node, fx.Node) else None
    if isinstance(attribute, fx.GraphModule):
        return attribute.graph
    return attribute if isinstance(attribute, fx.Graph) else None


def module_stack(node: fx.Node) -> dict[str, str]:
    """Path and class name of each module that was running, outermost first."""
    # Inside cond and while_loop a path is an expression over closures, such as L['args'][1].
    stack = [
        (path, cls)
        for path, cls in (node.meta.get("nn_module_stack") or {}).values()
        if not path.startswith(("L[", "G["))
    ]
    return {re.sub(r"slice\(.*?\)\.(_modules\.)?", "", path): str(cls) for path, cls in stack}


def marks_of(node: fx.Node) -> dict[str, Any]:
    """The pins and contracts that were in force, under the keys in `contracts.regions`."""
    return node.meta.get("custom") or {}


def source_of(node: fx.Node) -> str:
    """`file.py:12`: the innermost line that is not torch's own, if there is one."""
    frames = re.findall(r'File "([^"<][^"]*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not is_library_file(frame[0])]
    if not frames:
        return ""
    filename, line = (own or frames)[-1]
    return f"{PureWindowsPath(filename).name}:{line}"  # That class reads either kind of slash.
