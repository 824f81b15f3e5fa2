"""Writes the layers that have integer weights into a rewritten graph, with the shaping of their inputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import fx

from castplan.core.edits import Edits
from castplan.core.graph import Graph
from castplan.core.precisions import ROTATION
from castplan.core.rules import Kind
from castplan.fx import nodes
from castplan.fx.clean import Cleaned
from castplan.fx.describe import Index
from castplan.ops.layers import Layer, layer_of
from castplan.weights import store
from castplan.weights.encoder import Encoded, part_names
from castplan.weights.layers import integer_convolution, integer_linear, integer_lookup

aten = torch.ops.aten
_KEEP_CHANNELS = (aten.reshape.default, aten.view.default, aten.contiguous.default, aten.alias.default)


class IntegerLayers:
    def __init__(self, cleaned: Cleaned, graph: Graph, index: Index, edits: Edits, target: fx.Graph) -> None:
        self.weights: dict[fx.Node, store.Weight] = {}  # The placeholders that it has added.
        self._cleaned, self._graph, self._index, self._edits, self._target = cleaned, graph, index, edits, target
        self._placeholders: dict[int, fx.Node] = {}
        ops = {node: op for node, op in index.ops.items() if op in edits.encoded}
        self._norms = {op: norm for node, op in ops.items() if (norm := self._norm_before(node, op))}
        self.shaping_norms = {norm: op for op, norm in self._norms.items()}  # Each with one of the layers that read it.

    def emit(self, node: fx.Node, op: int, read: Callable[[fx.Node], fx.Node]) -> fx.Node:
        """`read` gives an operand of the node in the new graph, in FP32."""
        encoded, decision = self._parts(op), self._edits.plan.ops[op]
        if self._graph.ops[op].rule is Kind.LOOKUP:
            indices: Any = node.args[1]
            rows = self._call(integer_lookup, read(indices), encoded.stored, encoded.scales, decision.scheme)
            with self._marking(nodes.SHAPES_ROWS):
                return self._shaped(self._rotated(rows, encoded.rotation), encoded.gain, None)
        layer = _layer_at(node)
        x, bias = read(layer.activation), encoded.offset
        if layer.bias is not None:
            bias = read(layer.bias) if bias is None else self._call(aten.add.Tensor, read(layer.bias), bias)
        if layer.geometry:
            with self._marking(nodes.SHAPES_INPUT):
                x, geometry = self._shaped_image(x, encoded, layer)
            return self._call(integer_convolution, x, encoded.stored, encoded.scales, bias, decision.scheme, geometry)
        if norm := self._norms.get(op):
            encoded = encoded._replace(gain=None, shift=None if _is_layer_norm(norm) else encoded.shift)
        with self._marking(nodes.SHAPES_INPUT):
            x = self._rotated(self._shaped(x, encoded.gain, encoded.shift), encoded.rotation)
        return self._call(integer_linear, x, encoded.stored, encoded.scales, bias, decision.scheme, decision.kernel)

    def with_shaping(self, norm: fx.Node, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments with which a norm also does the shaping for its readers. The arithmetic is folded later."""
        encoded = self._parts(self.shaping_norms[norm])
        if not _is_layer_norm(norm):
            pairs = zip(norm.args, args, strict=True)
            return tuple(self._shaped(new, encoded.gain, None) if self._is_vector(old) else new for old, new in pairs)
        x, shape, weight, bias, *rest = (*args, None) if len(args) == 3 else args
        bias = encoded.shift if bias is None else self._shaped(bias, encoded.gain, encoded.shift)
        return x, shape, self._shaped(weight, encoded.gain, None), bias, *rest

    @contextmanager
    def _marking(self, mark: str) -> Iterator[None]:
        """Marks the nodes that are added in this block, so that an exporter can tell them from the model's own."""
        last = next(iter(reversed(self._target.nodes)))
        yield
        for node in takewhile(lambda added: added is not last, reversed(self._target.nodes)):
            node.meta[mark] = True

    def _norm_before(self, node: fx.Node, op: int) -> fx.Node | None:
        """The op that makes this layer's input, if it has a weight for each channel and only such layers read it."""
        graph, encoded = self._graph, self._edits.encoded
        if graph.ops[op].rule is Kind.LOOKUP or (layer := _layer_at(node)).geometry:
            return None
        norm = nodes.base_of(layer.activation)
        if norm not in self._index.ops or norm.kwargs or self._edits.plan.ops[self._index.ops[norm]].lowered:
            return None
        root, width = graph.values[self._index.values[norm]].root, nodes.example_of(layer.activation).shape[-1]
        is_scaling = norm.target is aten.mul.Tensor and sum(self._is_vector(arg, width) for arg in norm.args) == 1
        if not is_scaling and not (_is_layer_norm(norm) and self._is_vector([*norm.args, None][2], width)):
            return None
        readers = (encoded.get(reader) for reader, _ in graph.reads_of(root))
        own = encoded[op]
        are_alike = all(other and other.gain is own.gain and other.shift is own.shift for other in readers)
        is_private = root not in graph.writers and set(graph.outputs).isdisjoint(graph.aliases[root])
        return norm if are_alike and is_private and _views_keep_channels(norm, width) else None

    def _is_vector(self, node: Any, width: int | None = None) -> bool:
        weight = self._cleaned.weights.get(node) if isinstance(node, fx.Node) else None
        return weight is not None and weight.tensor.dim() == 1 and width in (None, len(weight.tensor))

    def _shaped(self, x: Any, gain: Any, shift: Any) -> Any:
        if gain is not None and shift is not None and self._edits.plan.policy.goal.has_kernels:
            return self._call(aten.addcmul.default, shift, x, gain)  # No compiler will fuse the two.
        x = x if gain is None else self._call(aten.mul.Tensor, x, gain)
        return x if shift is None else self._call(aten.add.Tensor, x, shift)

    def _rotated(self, x: fx.Node, rotation: fx.Node | None) -> fx.Node:
        if rotation is None:
            return x
        blocks = self._call(aten.reshape.default, x, [-1, ROTATION])
        return self._call(aten.reshape_as.default, self._call(aten.mm.default, blocks, rotation), x)

    def _shaped_image(self, x: fx.Node, encoded: Any, layer: Layer) -> tuple[fx.Node, tuple[Any, ...]]:
        """A shift moves the zeros of the padding too, so they must be there before it."""
        (rows, columns), *others = layer.geometry
        if encoded.shift is not None and (rows or columns):
            x, rows, columns = self._call(aten.constant_pad_nd.default, x, [columns, columns, rows, rows]), 0, 0
        parts = encoded.gain, encoded.shift
        gain, shift = (part and self._call(aten.reshape.default, part, [-1, 1, 1]) for part in parts)
        return self._shaped(x, gain, shift), ((rows, columns), *others)

    def _parts(self, op: int) -> Any:
        """The op's `Encoded`, with a placeholder for each tensor."""
        graph, encoded = self._graph, self._edits.encoded[op]
        name = graph.values[graph.matrices_of(graph.ops[op])[0]].name
        names = part_names(name, self._edits.plan.ops[op].scheme)
        pairs = zip(names, encoded, strict=True)
        return Encoded(*(None if part is None else self._placeholder(name, part) for name, part in pairs))  # type: ignore[arg-type]

    def _placeholder(self, name: str, tensor: torch.Tensor) -> fx.Node:
        if id(tensor) not in self._placeholders:
            with self._target.inserting_before(next(iter(self._target.nodes))):
                node = self._placeholders[id(tensor)] = self._target.placeholder(f"weight_encoded_{len(self.weights)}")
            device = next(iter(self._cleaned.weights.values())).tensor.device
            self.weights[node] = store.Weight((name,), tensor.to(device), store.Kind.PARAMETER)
        return self._placeholders[id(tensor)]

    def _call(self, function: Any, *args: Any) -> fx.Node:
        node = self._target.call_function(function, args)
        node.meta["is_wrapped"] = not nodes.name_of(node)  # Otherwise unpickling would trace into the function.
        return node


def _layer_at(node: fx.Node) -> Layer:
    layer = layer_of(nodes.name_of(node), node.args, node.kwargs)
    assert layer is not None
    return layer


def _is_layer_norm(node: fx.Node) -> bool:
    return node.target is aten.layer_norm.default


def _views_keep_channels(node: fx.Node, width: int) -> bool:
    views = [user for user in node.users if nodes.shares_memory(user)]
    return all(
        view.target in _KEEP_CHANNELS
        and str(nodes.example_of(view).shape[-1]) == str(width)
        and _views_keep_channels(view, width)
        for view in views
    )
