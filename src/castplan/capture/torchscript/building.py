"""Makes the converted ScriptModule: a new frozen copy whose graphs read their weights from a submodule again.

As parameters and buffers they show in the state dict, and follow `.to(device)`.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch

from castplan.capture.torchscript import _compat, ir
from castplan.capture.torchscript._compat import Graph, Value
from castplan.capture.torchscript.frozen import Frozen, attribute_at
from castplan.capture.torchscript.rewrite import Rewriter
from castplan.capture.torchscript.storing import Storing
from castplan.fx.names import spellable
from castplan.process.no_autocast import AUTOCAST_REFUSAL, autocast_is_off
from castplan.weights.store import Copies, Kind, Weight, weight_tree

Load = Callable[[str, torch.Tensor], Value]

_CALLED_BY_TORCH = ("__getstate__", "__setstate__")  # Saving and loading call these.


def load_as_constant(graph: Graph, name: str, tensor: torch.Tensor) -> Value:
    value = ir.insert_constant(graph, next(graph.nodes()), tensor.detach())
    value.node().s_("weight", name)
    return value.setType(_compat.TENSOR)


def weights_read(graph: Graph) -> dict[Value, str]:
    return {node.output(): node.s("weight") for node in graph.nodes() if node.hasAttribute("weight")}


def build(
    fresh: Frozen,
    described: Frozen,
    methods: Collection[str],
    storing: Storing,
    rewriter: Callable[[Graph, Mapping[Any, Any], Load], Rewriter],
    device: torch.device,
) -> torch.jit.ScriptModule:
    """Edits `fresh`, another freezing of the module that was `described`."""
    for method, graph in fresh.graphs.items():
        source, load = described.graphs[method], partial(load_as_constant, graph)
        if method in methods:
            rewriter(graph, ir.pair_up(source, graph), load).rewrite(source)
        else:
            _keep_or_refuse(method, graph, ir.pair_up(source, graph), described.weights, storing, load)
        _compat.remove_dead_code(graph)

    originals = {weight.names[0]: weight for weight in described.weights.values()}
    own = Copies()  # The result shares no memory with the original.

    def weight(name: str, tensor: torch.Tensor) -> Weight:
        original = originals.get(name)
        is_shared = original is not None and original.tensor.dtype == tensor.dtype
        kind = Kind.PARAMETER if original is None else original.kind
        return Weight((renamed.get(name, name),), own.get(tensor, tensor.dtype) if is_shared else tensor, kind)

    tensors = {name: value.toIValue() for graph in fresh.graphs.values() for value, name in weights_read(graph).items()}
    renamed = spellable([name for name in tensors if not name.isascii()], in_ascii=True)
    holder = "weights"
    while fresh.module.hasattr(holder):
        holder += "_"
    _compat.attach(fresh.module, holder, weight_tree(weight(*item) for item in sorted(tensors.items())))
    for method, graph in fresh.graphs.items():
        here = _lift(graph, fresh.module, holder, renamed, device)
        if method in methods:
            _refuse_autocast(graph, here)
        _compat.remove_dead_code(graph)
    return _compat.wrapped(fresh.module)


def _keep_or_refuse(
    method: str, graph: Graph, copies: Mapping[Any, Any], weights: Mapping[Value, Weight], storing: Storing, load: Load
) -> None:
    """A method with no samples computes as it did. If a weight that it reads has been rounded, it raises an error."""
    rounded = []
    for value, weight in weights.items():
        if value in copies and (stored := storing.stored_for(value)):
            replacement, place = load(*stored), copies[value].node()
            if stored.tensor.dtype != weight.tensor.dtype:
                rounded.append(weight.names[0])
                replacement = ir.insert(graph, place, "aten::to", replacement, weight.tensor.dtype)
            if weight in storing.scales:
                replacement = ir.insert(graph, place, "aten::div", replacement, storing.scales[weight])
            copies[value].replaceAllUsesWith(replacement)
    if rounded and method not in _CALLED_BY_TORCH:
        ir.insert_raise(
            graph,
            f"{method} had no samples, so it was not verified, and it reads weights that are no longer FP32. Convert "
            f"the model again with methods={{'{method}': samples}}.",
        )


def _refuse_autocast(graph: Graph, device: Value) -> None:
    source = f"def check(device: Device):\n    assert {autocast_is_off('device')}, {AUTOCAST_REFUSAL!r}\n"
    with graph.insert_point_guard(ir.successors(graph)[device.node()]):
        graph.insertGraph(torch.jit.CompilationUnit(source).check.graph, [device])


def _lift(graph: Graph, module: _compat.Object, holder: str, renamed: Mapping[str, str], device: torch.device) -> Value:
    """Makes the graph read its weights from `holder`, and returns the device that they are on when it runs."""
    start = next(graph.nodes(), graph.return_node())
    reads: dict[tuple[str, ...], Value] = {(): next(graph.inputs())}

    def read(path: tuple[str, ...]) -> Value:
        if path not in reads:
            type = _compat.type_of(attribute_at(module, path))
            reads[path] = ir.insert_node(graph, start, "prim::GetAttr", [read(path[:-1])], type)
            reads[path].node().s_("name", path[-1])
        return reads[path]

    paths = {value: renamed.get(name, name).split(".") for value, name in weights_read(graph).items()}
    weights = [(value, read((holder, *path))) for value, path in paths.items()]
    for value, attribute in weights:
        value.replaceAllUsesWith(attribute)
    if weights:  # Tracing writes the device into `arange`, `zeros` and their like.
        here = ir.insert(graph, start, "prim::device", weights[0][1])
        for node in graph.findAllNodes(ir.CONSTANT):
            if node.output().type().kind() == "DeviceObjType" and node.output().toIValue() == device:
                node.output().replaceAllUsesWith(here)
        return here
    return ir.insert_constant(graph, start, device)
