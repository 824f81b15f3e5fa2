"""Convolutions and linear layers over weights laid out once for oneDNN, with what follows them fused in.

Convolutions then work in the channels-last layout, which the ops between them keep.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import torch
from torch import fx

from castplan.fx import nodes
from castplan.fx._compat import arguments_with_defaults
from castplan.fx.clean import Cleaned, remove_dead_code
from castplan.fx.describe import Index
from castplan.kernels.packed import LAYOUTS, Packable, PackedWeight
from castplan.planning.rules import plain_name
from castplan.torchlib.program import Call

onednn = torch.ops.mkldnn

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "swish", "hardswish": "hardswish", "sigmoid": "sigmoid"}
_NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")
_GEOMETRY = ("padding", "stride", "dilation")


class PrepackedWeight(PackedWeight):
    def __init__(self, weight: torch.Tensor, geometry: tuple[Any, ...] = ()) -> None:
        """`geometry` is a convolution's padding, stride, dilation and groups, or nothing for a linear layer."""
        self.geometry = geometry
        super().__init__(weight, None)

    def _bytes_for(self, matrix: torch.Tensor) -> int:
        return matrix.nbytes

    def _pack(self, matrix: torch.Tensor, bias: torch.Tensor | None) -> None:
        if self.geometry:
            weight = matrix.contiguous(memory_format=torch.channels_last)
            self.packed = onednn._reorder_convolution_weight(weight, *self.geometry)
        else:
            self.packed = onednn._reorder_linear_weight(matrix.contiguous())

    def _unpack(self) -> tuple[torch.Tensor, None]:
        return self.packed.to_dense(), None

    def __reduce__(self) -> Any:
        return PrepackedWeight, (self._unpack()[0], self.geometry)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return _kernel(())(x, weight, bias, *_NO_ACTIVATION)


def find_prepackable(
    cleaned: Cleaned, index: Index, packable: Mapping[int, Packable], device: torch.device
) -> set[int]:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return set()
    constant = cleaned.weights.keys() - nodes.written_placeholders(cleaned.graph)
    convolutions = cleaned.graph.find_nodes(op="call_function", target=torch.ops.aten.conv2d.default)
    return {
        *packable,
        *(
            index.ops[node]
            for node in convolutions
            if node in index.ops and node.args[1] in constant and nodes.example_of(node).dim() == 4
        ),
    }


def same_shape_sums(cleaned: Cleaned, index: Index) -> set[int]:
    """The additions that broadcast nothing, at any size."""
    sums = (node for node in cleaned.graph.nodes if node in index.ops and _is_sum(node))
    return {index.ops[node] for node in sums if len({str(nodes.example_of(each).shape) for each in node.args}) == 1}


def prepacked_kernel(call: Call, dtype: torch.dtype) -> Callable[[], Any]:
    """The same call, for timing. Raises RuntimeError if this CPU has no such kernel."""
    x, weight, bias, is_transposed, geometry = _operands(call.function, call.args, call.kwargs)
    x = x.to(dtype, memory_format=torch.channels_last if geometry else torch.preserve_format)
    packed = PrepackedWeight((weight.t() if is_transposed else weight).to(dtype), geometry).packed
    arguments = x, packed, None if bias is None else bias.to(dtype), *geometry, *_NO_ACTIVATION
    return lambda: _kernel(geometry)(*arguments)


def use_prepacked(
    graph: fx.Graph,
    ops: Collection[int],
    sums: Collection[int],
    pack: Callable[[fx.Node, bool, tuple[Any, ...]], tuple[str, PrepackedWeight]],
) -> list[tuple[str, PrepackedWeight]]:
    """Returns the packed weights, which the graph now takes just before its inputs."""
    first_input = next(node for node in graph.find_nodes(op="placeholder") if node.name.startswith("input_"))
    placeholders: dict[Hashable, fx.Node] = {}
    packs: list[tuple[str, PrepackedWeight]] = []
    for node in [node for node in graph.nodes if node.meta.get(nodes.OP) in ops and _is_layer(node)]:
        x, weight, bias, is_transposed, geometry = _operands(node.target, node.args, node.kwargs)
        named = pack(weight, is_transposed, geometry)
        if named not in placeholders:
            with graph.inserting_before(first_input):
                placeholders[named] = graph.placeholder(f"prepacked_{len(packs)}")
            packs.append(named)

        chain = [node]
        other = _addend(node, sums) if geometry[3:] == (1,) else None  # oneDNN fuses no sum into groups
        chain += list(node.users) if other else []
        activation = _activation_after(chain[-1], only_relu=bool(other))
        chain += list(chain[-1].users) if activation != _NO_ACTIVATION else []
        with graph.inserting_before(chain[-1]):
            if other:
                unary = (None, [], None) if activation == _NO_ACTIVATION else activation
                arguments = x, other, placeholders[named], bias, *geometry, "add", 1.0, *unary
                fused = graph.call_function(onednn._convolution_pointwise.binary, arguments)
            else:
                fused = graph.call_function(_kernel(geometry), (x, placeholders[named], bias, *geometry, *activation))
        fused.meta = {**chain[-1].meta, nodes.OP: node.meta[nodes.OP]}
        chain[-1].replace_all_uses_with(fused)
        for each in reversed(chain):
            graph.erase_node(each)
    remove_dead_code(graph)
    return packs


def keep_output_layouts(graph: fx.Graph, examples: list[Any]) -> None:
    """The caller may call `.view()` on an output that was contiguous."""
    output = graph.output_node()
    with graph.inserting_before(output):
        results = [
            graph.call_function(torch.ops.aten.contiguous.default, (result,))
            if isinstance(example, torch.Tensor) and example.dim() > 2
            else result
            for result, example in zip(nodes.arguments_of(output)["0"], examples, strict=True)
        ]
    output.args = (tuple(results),)


def _kernel(geometry: tuple[Any, ...]) -> Any:
    return (onednn._convolution_pointwise if geometry else onednn._linear_pointwise).default


def _is_layer(node: fx.Node) -> bool:
    return nodes.name_of(node) in (*LAYOUTS, "aten::conv2d")


def _operands(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any, bool, tuple[Any, ...]]:
    """The activation, the weight, the bias, whether the weight is stored (in, out), and the geometry."""
    given = arguments_with_defaults(function, args, kwargs)
    if "groups" not in given:
        x, weight, bias, is_transposed = LAYOUTS[function.name()]
        return given[x], given[weight], given.get(bias), is_transposed, ()
    pairs = (tuple(given[name]) * (2 // len(given[name])) for name in _GEOMETRY)
    return given["input"], given["weight"], given["bias"], False, (*pairs, given["groups"])


def _is_sum(node: fx.Node) -> bool:
    is_add = nodes.name_of(node) in ("aten::add", "aten::add_")
    return is_add and not node.kwargs and len(node.args) == 2 and all(map(nodes.is_fp32, node.args))


def _next(node: fx.Node) -> fx.Node | None:
    """The only reader, if nothing is written in place before it. The fused op runs in the reader's place."""
    reader = next(iter(node.users)) if len(node.users) == 1 else None
    between = node.next
    while reader and between is not reader and not nodes.written_by(between):
        between = between.next
    return reader if between is reader else None


def _addend(node: fx.Node, sums: Collection[int]) -> fx.Node | None:
    reader = _next(node)
    if not reader or reader.meta.get(nodes.OP) not in sums or len(reader.all_input_nodes) != 2:
        return None
    first, second = reader.all_input_nodes
    return second if first is node else None if nodes.written_by(reader) else first


def _activation_after(node: fx.Node, only_relu: bool) -> tuple[Any, ...]:
    reader = _next(node)
    name = plain_name(nodes.name_of(reader)) if reader else ""
    if reader is None or name not in _ACTIVATIONS or (only_relu and name != "relu"):
        return _NO_ACTIVATION
    return _ACTIVATIONS[name], [], reader.kwargs.get("approximate", "none") if name == "gelu" else ""
