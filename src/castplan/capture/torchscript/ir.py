"""Questions about TorchScript's IR, and small edits to it."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Any

import torch

from castplan.capture.torchscript._compat import (
    PROBE,
    Block,
    Graph,
    Node,
    Value,
    register_probe,
    schema_of,
    tuple_type,
)
from castplan.models.python_model import is_torch_file

CONSTANT = "prim::Constant"
IF = "prim::If"
LOOP = "prim::Loop"
LIST = "prim::ListConstruct"
# These take a number in place of their second tensor.
TAKE_NUMBERS = ("add", "sub", "rsub", "mul", "div", "floor_divide", "true_divide")


def nodes_of(block: Block) -> Iterator[Node]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from nodes_of(inner)


def values_of(graph: Graph) -> Iterator[Value]:
    yield from graph.inputs()
    for node in nodes_of(graph):
        yield from node.outputs()
        for block in node.blocks():
            yield from block.inputs()


def copy_of(graph: Graph) -> tuple[Graph, dict[Any, Any]]:
    """A copy of the graph, with the map from each node and value to its copy."""
    copy = graph.copy()
    return copy, pair_up(graph, copy)


def pair_up(graph: Graph, twin: Graph) -> dict[Any, Any]:
    assert [node.kind() for node in nodes_of(graph)] == [node.kind() for node in nodes_of(twin)]
    return {old: new for walk in (nodes_of, values_of) for old, new in zip(walk(graph), walk(twin), strict=True)}


def is_tensor(value: Value) -> bool:
    return value.type().kind() == "TensorType"


def holds_tensors(value: Value) -> bool:
    return is_tensor(value) or "Tensor" in str(value.type())


def constant_of(value: Value) -> Any:
    return value.toIValue() if value.node().kind() == CONSTANT else None


def arguments_of(node: Node) -> dict[str, Value]:
    schema = schema_of(node)
    names = [argument.name for argument in schema.arguments] if schema else map(str, range(node.inputsSize()))
    return dict(zip(names, node.inputs(), strict=False))


def written_by(node: Node) -> list[Value]:
    schema = schema_of(node)
    pairs = zip(schema.arguments if schema else (), node.inputs(), strict=False)
    return [value for argument, value in pairs if argument.alias_info is not None and argument.alias_info.is_write]


def may_alias(node: Node) -> bool:
    """True if a result is, or may be, a view of an argument."""
    schema = schema_of(node)
    return schema is None or any(result.alias_info is not None for result in schema.returns)


def joins_of(node: Node) -> list[tuple[list[tuple[Node, int]], list[Value]]]:
    """For each result of a branch or a loop: where its sides come in, and the values that stand for it."""
    ends = [block.returnNode() for block in node.blocks()]
    if node.kind() == IF:
        return [([(end, position) for end in ends], [result]) for position, result in enumerate(node.outputs())]
    inner = list(next(node.blocks()).inputs())
    return [
        ([(node, position + 2), (ends[0], position + 1)], [result, inner[position + 1]])
        for position, result in enumerate(node.outputs())
    ]


def maybe_unset(graph: Graph) -> set[Value]:
    """Values that an early return or a raise leaves undefined on some paths. Touching them there would crash."""
    found = {node.output() for node in nodes_of(graph) if node.kind() == "prim::Uninitialized"}
    joins = [join for node in nodes_of(graph) if node.kind() in (IF, LOOP) for join in joins_of(node)]
    while True:
        more: set[Value] = set()
        for sides, results in joins:
            if any(end.inputsAt(position) in found for end, position in sides):
                more.update(results)
        if more <= found:
            return found
        found |= more


def module_of(node: Node) -> str:
    names = re.findall(r"(?:^|\.)([^.()]+)\([^)]*\)", node.getModuleHierarchy())
    # TorchScript gives that name to a plain function.
    return ".".join(name for name in names if name != "UNKNOWN_INSTANCE")


def source_of(node: Node) -> str:
    """`file.py:12`. A traced node has a whole stack, a scripted one the line that it was compiled from."""
    text = node.sourceRange()
    frames = re.findall(r'File "([^"]+)", line (\d+)', text) or re.findall(r"^(.+?)\((\d+)\): ", text, re.MULTILINE)
    own = [frame for frame in frames if not is_torch_file(frame[0]) and not frame[0].startswith("code/")]
    # In a traced stack, the frames beyond the last of torch's belong to whoever called the tracer.
    is_inside = own and any(is_torch_file(name) for name, _ in frames[frames.index(own[0]) :])
    filename, line = own[0] if is_inside else frames[0] if frames else ("", "")
    return f"{PureWindowsPath(filename).name}:{line}" if filename else ""


def operator_of(node: Node) -> Callable[..., Any]:
    """The node's operator as a function that takes every argument by position, as the node does."""
    schema = schema_of(node)
    library, name = schema.name.split("::")
    overload = getattr(getattr(getattr(torch.ops, library), name), schema.overload_name or "default")
    keywords = [argument.name for argument in schema.arguments if argument.kwarg_only]
    positional = len(schema.arguments) - len(keywords)
    return lambda *args: overload(*args[:positional], **dict(zip(keywords, args[positional:], strict=True)))


def insert(graph: Graph, before: Node, kind: str, *arguments: Any) -> Value:
    """Arguments that are not values become constants."""
    with graph.insert_point_guard(before):
        return graph.insert(
            kind, [argument if hasattr(argument, "node") else graph.insertConstant(argument) for argument in arguments]
        )


def insert_constant(graph: Graph, before: Node, constant: Any) -> Value:
    with graph.insert_point_guard(before):
        return graph.insertConstant(constant)


def insert_node(graph: Graph, before: Node, kind: str, inputs: Sequence[Value], type: Any) -> Value:
    return graph.create(kind, list(inputs), 1).insertBefore(before).output().setType(type)


def insert_raise(graph: Graph, message: str) -> None:
    """The graph then raises a RuntimeError before it does anything else."""
    start = next(graph.nodes())
    arguments = [insert_constant(graph, start, text) for text in (message, "builtins.RuntimeError")]
    graph.create("prim::RaiseException", arguments, 0).insertBefore(start)


class Probes:
    """Calls back into Python from points in a graph."""

    def __init__(self, graph: Graph) -> None:
        register_probe()
        self.listeners: list[Callable[[Any], None]] = []
        self._graph = graph

    def add(self, before: Node, values: Value | list[Value], listener: Callable[[Any], None]) -> None:
        """The listener gets the value, or a tuple of them."""
        if isinstance(values, list):
            values = insert_node(self._graph, before, "prim::TupleConstruct", values, tuple_type(values))
        number = insert_constant(self._graph, before, len(self.listeners))
        self._graph.create(PROBE, [number, values], 0).insertBefore(before)
        self.listeners.append(listener)


def successors(graph: Graph) -> dict[Any, Node]:
    """For each node, and each value, the first point at which it has been computed."""
    found: dict[Any, Node] = {}
    for block in (graph.block(), *(block for node in nodes_of(graph) for block in node.blocks())):
        nodes = [*block.nodes(), block.returnNode()]
        found |= dict.fromkeys(block.inputs(), nodes[0])
        for node, following in pairwise(nodes):
            found |= dict.fromkeys((node, *node.outputs()), following)
    return found
