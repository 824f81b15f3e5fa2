"""Finds the layers of a graph that kernels can take over, and puts the kernels in their place."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.proxy import GraphAppendingTracer

from castplan.core.graph import plain_name
from castplan.core.precisions import Inputs
from castplan.fx import nodes
from castplan.fx.clean import Cleaned, remove_dead_code
from castplan.fx.constants import Stored
from castplan.fx.describe import Index
from castplan.fx.simplify import untouchable
from castplan.kernels.kernel import Epilogue, Kernel
from castplan.kernels.onednn_int8 import OneDnnInt8
from castplan.ops.layers import Layer, layer_of
from castplan.weights.layers import integer_convolution, integer_linear, integers_of
from castplan.weights.store import Weight


def find_layers(cleaned: Cleaned, index: Index) -> dict[int, Layer]:
    """The top-level layers, by op. A branch or a loop cannot take a prepared weight as an operand."""
    written = nodes.written_placeholders(cleaned.graph)

    def is_constant(node: fx.Node) -> bool:
        if node in cleaned.weights:
            return node not in written
        return nodes.shares_memory(node) and all(map(is_constant, node.all_input_nodes))

    def fits(layer: Layer) -> bool:
        activation, weight, bias = map(nodes.example_of, layer[:3])
        if not nodes.is_fp32(weight) or not is_constant(layer.weight):
            return False
        if layer.geometry:
            return activation.dim() == 4
        if weight.dim() != 2 or activation.dim() < 2:
            return False
        width = weight.shape[1 if layer.is_transposed else 0]
        return bias is None or (nodes.is_fp32(bias) and is_constant(layer.bias) and bias.shape == (width,))

    layers = ((node, _layer_at(node)) for node in cleaned.graph.nodes if node in index.ops)
    return {index.ops[node]: layer for node, layer in layers if layer and fits(layer)}


def same_shape_sums(cleaned: Cleaned, index: Index) -> set[int]:
    """The additions that broadcast nothing, at any size."""
    sums = (node for node in cleaned.graph.nodes if node in index.ops and _is_sum(node))
    return {index.ops[node] for node in sums if len({str(nodes.example_of(term).shape) for term in node.args}) == 1}


def place_kernels(
    graph: fx.Graph, kernels: Mapping[int, Kernel], sums: Collection[int], prepare: Callable[[int, Layer], Any]
) -> list[Any]:
    """Returns what `prepare` gave for the ops, once each. The graph now takes those just before its inputs."""
    first_input = _first_input(graph)
    placeholders: dict[Any, fx.Node] = {}
    tracer = GraphAppendingTracer(graph)
    for node in [node for node in graph.nodes if node.meta.get(nodes.OP) in kernels]:
        if not (layer := _layer_at(node)):
            continue
        op = node.meta[nodes.OP]
        kernel, prepared = kernels[op], prepare(op, layer)
        if prepared not in placeholders:
            with graph.inserting_before(first_input):
                placeholders[prepared] = graph.placeholder(f"prepared_{len(placeholders)}")
        chain, epilogue = _fusable(node, sums, partial(kernel.fuses, layer.geometry))
        operands = (
            layer.activation,
            placeholders[prepared],
            None if kernel.prepares_bias else layer.bias,
            epilogue.addend,
        )
        x, weight, bias, addend = (operand and fx.Proxy(operand, tracer) for operand in operands)
        with graph.inserting_before(chain[-1]):
            fused = kernel.run(x, weight, bias, layer.geometry, epilogue._replace(addend=addend)).node
        fused.meta = {**chain[-1].meta, nodes.OP: op}
        _replace_chain(chain, fused)
    remove_dead_code(graph)
    return list(placeholders)


def place_integer_kernels(
    graph: fx.Graph, ops: Collection[int], weights: Mapping[fx.Node, Stored], prepare: Callable[[Weight], Any]
) -> list[Any]:
    """Like `place_kernels`, for the ops that multiply bytes. `prepare` is given the stored integers."""
    first_input = _first_input(graph)
    kernel, tracer = OneDnnInt8(), GraphAppendingTracer(graph)
    placeholders: dict[Any, fx.Node] = {}
    rounded: dict[Any, Any] = {}
    private = untouchable(graph)
    layers = (node for node in graph.nodes if node.target in (integer_linear, integer_convolution))
    for node in [node for node in layers if node.meta[nodes.OP] in ops]:
        arguments: Any = node.args
        x, stored, scales, bias, scheme, geometry = arguments
        if (prepared := prepare(weights[stored][0])) not in placeholders:
            with graph.inserting_before(first_input):
                placeholders[prepared] = graph.placeholder(f"prepared_integers_{len(placeholders)}")
        integers = integers_of(scheme)
        fuses = partial(kernel.fuses, ()) if integers.inputs is Inputs.FIXED else lambda _: False
        chain, epilogue = _fusable(node, (), fuses)
        if (x, scheme) not in rounded or nodes.base_of(x) in private:
            with graph.inserting_before(node):
                rounded[x, scheme] = kernel.as_bytes(fx.Proxy(x, tracer), integers)
        weight, scales, bias = (part and fx.Proxy(part, tracer) for part in (placeholders[prepared], scales, bias))
        with graph.inserting_before(chain[-1]):
            if node.target is integer_linear:
                fused = kernel.product(rounded[x, scheme], weight, scales, bias, epilogue).node
            else:
                shape = weights[stored][0].tensor.shape
                fused = kernel.convolution(rounded[x, scheme], shape, geometry, weight, scales, bias, epilogue).node
        fused.meta = {**chain[-1].meta, nodes.OP: node.meta[nodes.OP], "is_wrapped": False}
        _replace_chain(chain, fused)
    remove_dead_code(graph)
    return list(placeholders)


def keep_output_layouts(graph: fx.Graph, examples: list[Any]) -> None:
    """A kernel may change the layout, and the caller may call `.view()` on an output that was contiguous."""
    output = graph.output_node()
    with graph.inserting_before(output):
        results = [
            graph.call_function(torch.ops.aten.contiguous.default, (result,))
            if isinstance(example, torch.Tensor) and example.dim() > 2
            else result
            for result, example in zip(nodes.arguments_of(output)["0"], examples, strict=True)
        ]
    output.args = (tuple(results),)


def _first_input(graph: fx.Graph) -> fx.Node:
    return next(node for node in graph.find_nodes(op="placeholder") if node.name.startswith("input_"))


def _replace_chain(chain: list[fx.Node], fused: fx.Node) -> None:
    chain[-1].replace_all_uses_with(fused)
    for link in reversed(chain):
        link.graph.erase_node(link)


def _layer_at(node: fx.Node) -> Layer | None:
    return layer_of(nodes.name_of(node), node.args, node.kwargs)


def _fusable(node: fx.Node, sums: Collection[int], fuses: Callable[[Epilogue], bool]) -> tuple[list[fx.Node], Epilogue]:
    """The layer with the nodes after it that its kernel can do too, and what they come to."""
    chain, epilogue = [node], Epilogue()
    reader = _only_reader(node)
    if reader and (addend := _addend(node, reader, sums)) and fuses(Epilogue(addend)):
        chain, epilogue = [node, reader], Epilogue(addend)
        reader = _only_reader(reader)
    if reader and nodes.name_of(reader).startswith("aten::"):
        name, approximate = plain_name(nodes.name_of(reader)), str(reader.kwargs.get("approximate", "none"))
        if fuses(longer := Epilogue(epilogue.addend, name, approximate)):
            return [*chain, reader], longer
    return chain, epilogue


def _is_sum(node: fx.Node) -> bool:
    is_add = nodes.name_of(node) in ("aten::add", "aten::add_")
    return is_add and not node.kwargs and len(node.args) == 2 and all(map(nodes.is_fp32, node.args))


def _only_reader(node: fx.Node) -> fx.Node | None:
    """The only reader, if nothing is written in place before it. The fused op runs in the reader's place."""
    reader = next(iter(node.users)) if len(node.users) == 1 else None
    between = node.next
    while reader and between is not reader and not nodes.written_by(between):
        between = between.next
    return reader if between is reader else None


def _addend(node: fx.Node, reader: fx.Node, sums: Collection[int]) -> fx.Node | None:
    if reader.meta.get(nodes.OP) not in sums or len(reader.all_input_nodes) != 2:
        return None
    first, second = reader.all_input_nodes
    if first is node:
        return second
    return None if nodes.written_by(reader) else first
