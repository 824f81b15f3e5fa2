"""A frozen copy of a ScriptModule: one flat graph for each method, with its weights and its state named."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch

from castplan.base.errors import CaptureError, summary
from castplan.capture.torchscript import _compat, ir
from castplan.capture.torchscript._compat import Graph, Object, Value
from castplan.core.graph import plain_name
from castplan.weights.store import Kind, Weight, identity

Path = tuple[str, ...]


class Frozen:
    def __init__(self, module: torch.jit.ScriptModule) -> None:
        try:
            self.module = _compat.frozen(module)
        except RuntimeError as error:
            raise CaptureError(
                f"torch.jit.freeze fails on this module ({summary(error)}). Convert the nn.Module that it was "
                "made from."
            ) from error
        self.methods = _compat.methods_of(self.module)
        self.graphs: dict[str, Graph] = {name: method.graph for name, method in self.methods.items()}
        for graph in self.graphs.values():
            _spell_out_lists(graph)
            _unwrap_numbers(graph)
        self.weights = _weights(self.graphs.values(), module)
        paths = {path for graph in self.graphs.values() for path in attribute_paths(graph, self.module).values()}
        attributes = {path: attribute_at(self.module, path) for path in sorted(paths) if path}
        # What freezing leaves as an attribute is what the methods may change.
        self.state = {path: _copied(value) for path, value in attributes.items() if not _compat.is_module(value)}
        restore(self.module, self.state)
        self._is_in_turn = False

    def start_run(self) -> None:
        if not self._is_in_turn:
            restore(self.module, self.state)

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """The runs in this block start from the saved state only once."""
        self.start_run()
        self._is_in_turn = True
        try:
            yield
        finally:
            self._is_in_turn = False


def restore(module: Object, state: Mapping[Path, Any]) -> None:
    for path, value in state.items():
        attribute_at(module, path[:-1]).setattr(path[-1], _copied(value))


def attribute_at(module: Object, path: Path) -> Any:
    return reduce(lambda owner, name: owner.getattr(name), path, module)


def attribute_paths(graph: Graph, module: Object) -> dict[Any, Path]:
    """For `self`, each value read from one of its modules, and each node that sets an attribute of one."""
    paths: dict[Any, Path] = {next(graph.inputs()): ()}
    for node in ir.nodes_of(graph):
        owner = paths.get(node.inputsAt(0)) if node.kind() in ("prim::GetAttr", "prim::SetAttr") else None
        if owner is not None and _compat.is_module(attribute_at(module, owner)):
            paths[next(node.outputs(), node)] = (*owner, node.s("name"))
    return paths


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def _spell_out_lists(graph: Graph) -> None:
    """An RNN's weights arrive as one constant list."""
    for node in graph.findAllNodes(ir.CONSTANT):
        if str(node.output().type()) == "List[Tensor]":
            items = [ir.insert_constant(graph, node, tensor.detach()) for tensor in node.output().toIValue()]
            node.output().replaceAllUsesWith(ir.insert_node(graph, node, ir.LIST, items, node.output().type()))
            node.destroy()


def _unwrap_numbers(graph: Graph) -> None:
    """Tracing wraps `x * 0.5`'s number in a special tensor, which saving turns into an ordinary float64 one."""
    for node in graph.findAllNodes(ir.CONSTANT):
        if ir.is_tensor(node.output()) and isinstance(number := node.output().toIValue(), int | float):
            for use in node.output().uses():
                takes_number = use.offset == 1 and plain_name(use.user.kind()) in ir.TAKE_NUMBERS
                plain = number if takes_number else torch.tensor(number)
                use.user.replaceInput(use.offset, ir.insert_constant(graph, node, plain))
            node.destroy()


def _weights(graphs: Iterable[Graph], module: torch.jit.ScriptModule) -> dict[Value, Weight]:
    buffers = {tensor.data_ptr() for tensor in module.buffers()}
    names: dict[int, str] = {}
    for name, named in (*module.named_parameters(), *module.named_buffers()):
        names.setdefault(named.data_ptr(), name)

    distinct: dict[Hashable, Weight] = {}
    taken: set[str] = set()
    found = {}
    for value in (node.output() for graph in graphs for node in graph.findAllNodes(ir.CONSTANT)):
        tensor = value.toIValue() if ir.is_tensor(value) else None
        # Tracing turns a Python number into a tensor with no dimensions that is not float32.
        if not isinstance(tensor, torch.Tensor) or (tensor.dim() == 0 and tensor.dtype != torch.float32):
            continue
        if identity(tensor) not in distinct:
            name = stem = names.get(tensor.data_ptr(), "constant")
            while name in taken:
                name = f"{stem}_{len(taken)}" if name == stem else f"{name}_"
            taken.add(name)
            is_parameter = tensor.data_ptr() in names.keys() - buffers and tensor.is_floating_point()
            distinct[identity(tensor)] = Weight((name,), tensor, Kind.PARAMETER if is_parameter else Kind.BUFFER)
        found[value] = distinct[identity(tensor)]
    return found
