"""Builds the neutral graph from an ONNX one. Each node and value keeps its number in its meta, and so does a copy."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from castplan.capture.onnx import kinds
from castplan.core.graph import Graph, Op, Operand, OpKey, Origin, Trait, Value
from castplan.core.rules import Kind, Role
from castplan.onnxlib.kernels import LOW
from castplan.onnxlib.nodes import subgraphs_of

OP, VALUE, VIEW = "castplan_op", "castplan_value", "castplan_view"

# For each op that takes sizes, the positions of those inputs.
_TAKES_SIZES = {"Range": (0, 1, 2), "Reshape": (1,), "Expand": (1,), "Tile": (1,), "ConstantOfShape": (0,)}
_OTHER_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_LEAST_SAFE_VARIANCE = 5e-6  # float16 rounds a tiny number by up to 3e-8, which is under 1% of this.


def describe(model: ir.Model) -> Graph:
    builder = _Builder(model)
    for value in model.graph.inputs:
        builder.add_root(value, Origin.INPUT)
    builder.walk(model.graph)
    outputs = tuple(value.meta[VALUE] for value in model.graph.outputs if VALUE in value.meta)
    return Graph(tuple(builder.values), tuple(builder.ops), outputs, builder.classes)


def is_fp32(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT


def is_number(value: ir.Value | None) -> bool:
    """Whether it is an FP32 constant of one element. Like a Python number in torch, that is part of its readers."""
    if value is None or not is_fp32(value) or value.const_value is None or value.is_graph_input():
        return False
    return value.const_value.size == 1


class _Builder:
    def __init__(self, model: ir.Model) -> None:
        self.values: list[Value] = []
        self.ops: list[Op] = []
        self.classes: dict[str, tuple[str, ...]] = {}
        self._opsets, self._sizing = model.opset_imports, _nodes_that_set_sizes(model.graph)
        # Inference also makes up names, for sizes that are fixed but that it cannot work out.
        sizes = (size for value in model.graph.inputs for size in value.shape or ())
        self._free_sizes = {size for size in sizes if isinstance(size, ir.SymbolicDim) and size.value is not None}
        self._ordinals: Counter[tuple[str, str]] = Counter()
        self._weight_names: Counter[str] = Counter()

    def add_root(self, value: ir.Value, origin: Origin = Origin.COMPUTED) -> None:
        if not is_fp32(value) or is_number(value) or VALUE in value.meta:
            return
        name = str(value.name)
        if origin is Origin.WEIGHT:  # Two branches may each have a weight of one name.
            self._weight_names[name] += 1
            name += f" #{self._weight_names[name]}" if self._weight_names[name] > 1 else ""
        value.meta[VALUE] = len(self.values)
        self.values.append(Value(name, origin, len(self.values)))

    def walk(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            self.add_root(value, Origin.WEIGHT)
        for node in graph:
            for inner in subgraphs_of(node):
                for value in inner.inputs:
                    self.add_root(value)
                self.walk(inner)
            if _is_view(node):
                self._view(node)
            elif node.domain or node.op_type not in kinds.SIZE_QUERIES:
                self._op(node)

    def _view(self, node: ir.Node) -> None:
        assert node.inputs[0] is not None
        node.meta[VIEW], root = True, self.values[node.inputs[0].meta[VALUE]].root
        for value in node.outputs:
            value.type, value.meta[VALUE] = ir.TensorType(ir.DataType.FLOAT), len(self.values)
            self.values.append(Value(str(value.name), Origin.COMPUTED, root))

    def _op(self, node: ir.Node) -> None:
        signature, inner = kinds.signature_of(node, self._opsets[node.domain]), subgraphs_of(node)
        given = zip(node.inputs, signature.arguments, signature.roles, strict=True)
        operands = [
            Operand(value.meta[VALUE], name, role) for value, name, role in given if value and VALUE in value.meta
        ]
        operands += [
            Operand(output.meta[VALUE], "result") for graph in inner for output in graph.outputs if VALUE in output.meta
        ]
        for value in node.outputs:
            self.add_root(value)
        results = tuple(value.meta[VALUE] for value in node.outputs if VALUE in value.meta)
        if not operands and not results:
            return

        name = kinds.name_of(node)
        path = node.name or str(next((output.name for output in node.outputs if output.name), ""))
        key = OpKey(path, name, self._ordinals[path, name])
        self._ordinals[path, name] += 1
        scopes = {"/".join(path.split("/")[:length]) for length in range(1, path.count("/") + 1)} - {""}
        self.classes |= {scope: self.classes.get(scope, ()) for scope in scopes} | {path: (node.op_type,)}
        op = Op(
            key,
            tuple(operands),
            results,
            "",
            frozenset({path, *scopes}),
            (),
            tuple(_constants(node)),
            self._traits(node),
        )
        node.meta[OP] = len(self.ops)
        self.ops.append(replace(op, kind=Kind.BOUNDARY if inner else self._kind(node, signature.kind, op)))

    def _kind(self, node: ir.Node, kind: Kind, op: Op) -> Kind:
        """Some ops are stricter or looser than their type, by what they read."""
        origins = [self.values[self.values[operand.value].root].origin for operand in op.operands]
        match node.op_type if node.domain == "" and kind is not Kind.NO_KERNEL else "":
            case "Gather" if origins == [Origin.WEIGHT]:
                return Kind.LOOKUP
            case "Div" if not is_number(node.inputs[1]):
                return Kind.DIVISION
            case "Mul" if node.inputs[0] is node.inputs[1]:  # It is the square in a norm that is written out.
                return Kind.EXPONENTIAL
            case "Attention" if any(self._is_given_mask(operand) for operand in op.operands):
                return Kind.SOFTMAX  # A low one would weigh a row that is masked throughout in another way.
            case "Resize" | "Upsample" if node.attributes.get_string("mode", "nearest") == "nearest":
                return Kind.MOVEMENT
        return kind

    def _is_given_mask(self, operand: Operand) -> bool:
        return operand.role is Role.MASK and self.values[self.values[operand.value].root].origin is not Origin.WEIGHT

    def _traits(self, node: ir.Node) -> Trait:
        traits, inputs = kinds.traits_of(node), [value for value in node.inputs if value is not None]
        results = [value.dtype for value in node.outputs if value.name and value.dtype is not None]
        if any(not dtype.is_floating_point() for dtype in results) and node.op_type != "MaxPool":
            traits |= Trait.DISCRETE
        # Between quantised values, a runtime fuses the op into an integer kernel, which a cast would prevent.
        is_quantised = any(getattr(value.producer(), "op_type", "") == "DequantizeLinear" for value in inputs)
        if is_quantised or any(value.dtype in _OTHER_FLOATS for value in (*inputs, *node.outputs)):
            traits |= Trait.OTHER_PRECISION
        if node.attributes.get_string("reduction", "none") != "none" or node.attributes.get_int("training_mode"):
            traits |= Trait.REDUCES
        if node.op_type in ("ReduceSum", "CumSum") and _sums_a_free_axis(node):
            traits |= Trait.SUMS_FREE_LENGTH
        if node.op_type == "MatMul" and not self._free_sizes.isdisjoint(_inner_sizes(node)):
            traits |= Trait.SUMS_FREE_LENGTH
        return traits | (Trait.SETS_SIZES if node in self._sizing else Trait.NONE)


def _is_view(node: ir.Node) -> bool:
    is_idle_cast = node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT
    source = node.inputs[0] if node.domain == "" and (node.op_type in kinds.VIEWS or is_idle_cast) else None
    return source is not None and VALUE in source.meta


def _constants(node: ir.Node) -> Iterator[float]:
    for value in node.inputs:
        if value is not None and value.const_value is not None and is_number(value):
            yield value.const_value.numpy().item()
    if node.op_type == "ConstantOfShape" and (filling := node.attributes.get_tensor("value")) is not None:
        yield float(filling.numpy().item())
    for name, attribute in node.attributes.items():
        if attribute.type is ir.AttributeType.FLOAT and not (name == "epsilon" and _is_safe_norm(node)):
            yield attribute.as_float()


def _is_safe_norm(node: ir.Node) -> bool:
    """Whether the node's epsilon does its job when the node's input is low."""
    if node.op_type == "BatchNormalization":  # Older opsets store its variance in the dtype of its input.
        variance = None if node.inputs[-1] is None else node.inputs[-1].const_value
        least = 0.0 if variance is None else variance.numpy().min(initial=math.inf)
        return bool(least + node.attributes["epsilon"].as_float() >= _LEAST_SAFE_VARIANCE)
    return node.attributes.get_int("stash_type", ir.DataType.FLOAT) not in LOW


def _sums_a_free_axis(node: ir.Node) -> bool:
    source, given = node.inputs[0], node.inputs[1] if len(node.inputs) > 1 else None
    constant = None if given is None else given.const_value
    axes = node.attributes.get_ints("axes") or (constant.numpy().flatten().tolist() if constant is not None else None)
    if source is None or source.shape is None:
        return False
    return any(not isinstance(source.shape[axis], int) for axis in axes or range(len(source.shape)))


def _inner_sizes(product: ir.Node) -> Iterator[int | ir.SymbolicDim]:
    """What each factor says of the number of terms. Against a weight it is fixed, whatever they say."""
    if not any(factor is None or factor.const_value is not None for factor in product.inputs):
        for factor, axis in zip(product.inputs, (-1, -2), strict=True):
            if factor is not None and factor.shape:
                yield factor.shape[max(axis, -len(factor.shape))]


def _nodes_that_set_sizes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose results decide a size, such as a network that predicts how long each sound of a word is."""
    sizes = ((node, _TAKES_SIZES.get(node.op_type, ())) for node in graph.all_nodes())
    pending = [node.inputs[position] for node, positions in sizes for position in positions]
    found: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is not None and node not in found and node.op_type not in kinds.SIZE_QUERIES:
            found.add(node)
            pending += node.inputs
    return found
