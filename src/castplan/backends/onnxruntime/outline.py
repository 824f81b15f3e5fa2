"""A converted module with its layers cut out, so that plans which differ only in their layers share one export.

The exporter sees a marker in the place of each layer. `filling` then writes the layers of any such plan in.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from castplan.backends.writing.indices import beyond_if_negative, is_counted_up
from castplan.fx import nodes
from castplan.fx.module import new_module, parts_of
from castplan.fx.portable import Exportable
from castplan.fx.simplify import is_cast, untouchable
from castplan.onnxlib.integers import DOMAIN
from castplan.ops.layers import Geometry, layer_of
from castplan.weights.layers import integer_convolution, integer_linear, integer_lookup, integers_of
from castplan.weights.store import Weight

aten = torch.ops.aten

MARKER = "Layer"
TRANSPOSES = (aten.t.default, aten.numpy_T.default)
_SHAPED_AS = (aten.view_as.default, aten.reshape_as.default, aten.expand_as.default)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LINEAR, _FILTER, _LOOKUP, _CHECKED_LOOKUP = "linear", "filter", "lookup", "checked lookup"


class Cut(NamedTuple):
    """One layer, with the shaping of its input and the casts of its weights."""

    layer: fx.Node  # The marker takes its place.
    end: fx.Node  # The marker gives what this does: the layer, or a cast or shaping of its result.
    inputs: Sequence[fx.Node]  # What it reads from outside. The first is its activation.
    kind: str
    shape: tuple[int, ...]  # Its weight's, as (outputs, inputs, ...). A table's is (rows, channels).
    geometry: Geometry = ()
    dtype: torch.dtype = torch.float32


class Outline:
    def __init__(self, source: Exportable) -> None:
        self._source, self._parts = source, parts_of(source.module)
        graph = self._parts.code.graph
        self.weights = dict(zip(graph.find_nodes(op="placeholder"), self._parts.weights, strict=False))
        self._constants = _constants_in(graph, self.weights)
        integers = filter(None, map(self._integer_layer, graph.nodes))
        floats = list(filter(None, map(self._float_layer, graph.nodes)))
        # Low arithmetic needs the passes that run on an exported program, so such a plan has an export of its own.
        is_fp32 = all(cut.dtype == torch.float32 or cut.kind in (_LOOKUP, _CHECKED_LOOKUP) for cut in floats)
        self.cuts = sorted((*integers, *(floats if is_fp32 else ())), key=lambda cut: cut.layer)
        self._graph, kept = self._without_layers()
        self.kept = {f"kept_weight{number}": node for number, node in enumerate(kept)}  # By their names in the export.

    @property
    def key(self) -> Hashable:
        """Two outlines have the same key if their exports differ only in the values of their float weights."""
        places = {node: f"%{place}" for place, node in enumerate(self._graph.nodes)}
        body = (node for node in places if node.op != "placeholder")
        steps = ((node.target, repr(fx.map_arg((node.args, node.kwargs), places.get))) for node in body)
        branches = (child.code for child in self._parts.code.modules() if isinstance(child, fx.GraphModule))
        weights = (self.weights[node].tensor for node in self.kept.values())
        return (
            tuple(steps),
            tuple(branches)[1:],
            tuple((weight.dtype, weight.shape, weight.stride()) for weight in weights),
            tuple((slot.name, slot.dtype) for slot in self._source.interface.slots),
        )

    def source(self) -> Exportable:
        weights = [replace(self.weights[node], names=(name,)) for name, node in self.kept.items()]
        code = fx.GraphModule(self._parts.code, self._graph)
        return replace(self._source, module=new_module(*self._parts._replace(code=code, weights=weights)))

    def _without_layers(self) -> tuple[fx.Graph, list[fx.Node]]:
        """The graph, and the weights that it still takes, in the order in which it reads them."""
        old, cuts = self._parts.code.graph, {cut.layer: (number, cut) for number, cut in enumerate(self.cuts)}
        inside = {part for cut in self.cuts for part in _parts_of(cut.end, cut.inputs)}
        ends, needed = {cut.end: cut.layer for cut in self.cuts}, set[fx.Node]()
        body: list[fx.Node] = []
        for node in reversed(old.nodes):
            if node in needed and ends.get(node, node) is not node:
                needed.add(ends[node])
            elif node.op != "placeholder" and (node in needed or node not in inside):
                needed.update(cuts[node][1].inputs if node in cuts else node.all_input_nodes)
                body.append(node)
        body.reverse()
        reads = (cuts[node][1].inputs if node in cuts else node.all_input_nodes for node in body)
        kept = list(dict.fromkeys(read for operands in reads for read in operands if read in self.weights))
        inputs = [node for node in old.find_nodes(op="placeholder") if node not in self.weights]
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in (*kept, *inputs, *body):
            if node in cuts:
                number, cut = cuts[node]
                copies[node] = graph.call_function(_marker, (number, *cut[3:], *map(copies.__getitem__, cut.inputs)))
                copies[cut.end] = copies[node]
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        return graph, kept

    def _integer_layer(self, node: fx.Node) -> Cut | None:
        if node.target not in (integer_linear, integer_convolution, integer_lookup):
            return None
        args: Any = node.args
        outputs, stored_width, *taps = self._constants[args[1]].shape
        scheme = args[3] if node.target is integer_lookup else args[4]
        shape = outputs, stored_width * 8 // integers_of(scheme).bits, *taps
        if node.target is integer_lookup:
            return _lookup(node, args[0], shape, torch.float32)
        x, geometry = args[0], args[5] if node.target is integer_convolution else ()
        while x.meta.get(nodes.SHAPES_INPUT):
            if x.target is aten.constant_pad_nd.default:
                geometry = ((x.args[1][2], x.args[1][0]), *geometry[1:])
            has_input_second = x.target in (aten.reshape_as.default, aten.addcmul.default)
            x = x.args[1 if has_input_second else 0]
        return Cut(node, node, self._from_outside(x, args[3]), _FILTER if geometry else _LINEAR, shape, geometry)

    def _float_layer(self, node: fx.Node) -> Cut | None:
        args: Any = node.args
        if node.target is aten.embedding.default and (table := self._constants.get(args[0])) is not None:
            return _lookup(node, args[1], tuple(table.shape), table.dtype) if table.dtype in _FLOATS else None
        is_shaping = node.meta.get(nodes.SHAPES_INPUT) or node.meta.get(nodes.SHAPES_ROWS)
        layer = None if is_shaping else layer_of(nodes.name_of(node), args, node.kwargs)
        weight = self._constants.get(layer.weight) if layer else None
        if layer is None or weight is None or weight.dim() != (4 if layer.geometry else 2):
            return None
        shape = tuple(weight.t().shape if layer.is_transposed else weight.shape)
        inputs, kind = self._from_outside(layer.activation, layer.bias), _FILTER if layer.geometry else _LINEAR
        if weight.dtype == torch.bfloat16 and is_cast(inputs[0]) and (end := _cast_to_fp32(node)):
            return Cut(node, end, [nodes.first_input(inputs[0]), *inputs[1:]], kind, shape, layer.geometry)
        return Cut(node, node, inputs, kind, shape, layer.geometry, weight.dtype) if weight.dtype in _FLOATS else None

    def _from_outside(self, x: fx.Node, bias: fx.Node | None) -> list[fx.Node]:
        return [x] if bias is None or bias in self._constants else [x, bias]


def has_markers(graph: fx.Graph) -> bool:
    """Whether this is the graph of an exported outline, which cannot be run because a marker computes nothing."""
    return any(nodes.name_of(node).startswith("onnx_symbolic::") for node in graph.nodes)


def _constants_in(graph: fx.Graph, weights: dict[fx.Node, Weight]) -> dict[fx.Node, Tensor]:
    """The weights that nothing writes to, with their casts and transposes. Each is a tensor with no data."""
    written = untouchable(graph)
    found = {
        node: torch.empty(weight.tensor.shape, dtype=weight.tensor.dtype, device="meta")
        for node, weight in weights.items()
        if node not in written
    }
    for node in graph.nodes:
        is_transpose = node.target in TRANSPOSES and getattr(found.get(node.args[0]), "ndim", None) == 2
        is_shaping = node.meta.get(nodes.SHAPES_INPUT) and node.target is aten.reshape.default
        if (is_cast(node) or is_transpose or is_shaping) and node.args[0] in found and node not in written:
            found[node] = node.target(found[node.args[0]], *node.args[1:])
    return found


def _parts_of(node: fx.Node, inputs: Sequence[fx.Node]) -> set[fx.Node]:
    inner = (source for source in node.all_input_nodes if source not in inputs)
    return {node}.union(*(_parts_of(source, inputs) for source in inner))


def _lookup(node: Any, indices: fx.Node, shape: tuple[int, ...], dtype: torch.dtype) -> Cut:
    """The cut for a table, with the shaping and the cast that turn its stored rows into the model's own."""
    end = node
    while shaping := [user for user in end.users if user.meta.get(nodes.SHAPES_ROWS)]:
        end = max(shaping)
    if cast := _cast_to_fp32(end):
        end, dtype = cast, torch.float32
    return Cut(node, end, [indices], _LOOKUP if is_counted_up(indices) else _CHECKED_LOOKUP, shape, dtype=dtype)


def _cast_to_fp32(node: fx.Node) -> fx.Node | None:
    """The cast of this node to FP32, if nothing else reads its values."""
    readers = [user for user in node.users if not _reads_only_sizes(user, node)]
    is_alone = [(reader.target, reader.args[1:]) for reader in readers] == [(aten.to.dtype, (torch.float32,))]
    return readers[0] if is_alone else None


def _reads_only_sizes(reader: fx.Node, tensor: fx.Node) -> bool:
    return reader.target is aten.sym_size.int or (reader.target in _SHAPED_AS and reader.args[0] is not tensor)


def _marker(
    number: int, kind: str, shape: Sequence[int], geometry: Geometry, dtype: torch.dtype, x: Tensor, *bias: Tensor
) -> Tensor:
    if kind == _FILTER and x.dim() == 3:  # An image with no batch.
        return _marker(number, kind, shape, geometry, dtype, x[None], *bias)[0]
    if kind == _FILTER:
        sides = zip(x.shape[2:], shape[2:], *geometry[:3], strict=True)
        pixels = [(side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, pad, step, gap in sides]
        sizes = [x.shape[0], shape[0], *pixels]
    else:
        sizes = [*x.shape[:-1], shape[0]] if kind == _LINEAR else [*x.shape, shape[1]]
    inputs = [beyond_if_negative(x, shape[0]) if kind == _CHECKED_LOOKUP else x, *bias]
    attributes: Any = {"number": number, "rank": len(sizes)}
    return torch.onnx.ops.symbolic(f"{DOMAIN}::{MARKER}", inputs, attributes, dtype=dtype, shape=sizes, version=1)
