"""Copies an exported graph into the plain form that the rest of the frontend reads.

Afterwards the placeholders are the weights and then the inputs; regions are inlined, with their casts written out;
nothing asserts a dtype; and casts and dropouts that do nothing are gone, so that they do not hide which
tensors share memory.

The graph is not functionalised. That takes three times as long as the export, and deletes autocast regions and
`.float()` calls. Instead, views share their root's dtype, ops that write to one tensor are tied, and a tensor that
will be written is cast once, when it is made.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter, ge
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from castplan.base.errors import CastplanError
from castplan.fx import nodes
from castplan.fx._compat import schema_of, unlifted
from castplan.fx.hidden_casts import hidden_casts
from castplan.fx.nodes import arguments_of, example_of, name_of
from castplan.process._compat import is_fake
from castplan.weights.store import Weight

aten = torch.ops.aten

_CASTS = ("aten::to", "aten::_to_copy", "aten::type_as")
_DROPOUTS = tuple(
    f"aten::{name}{suffix}"
    for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    for suffix in ("", "_")
)
_RANDOM_IN_TRAINING = ("aten::rrelu", "aten::rrelu_", "aten::rrelu_with_noise_functional")


@dataclass(frozen=True)
class Cleaned:
    graph: fx.Graph
    weights: dict[fx.Node, Weight]
    inputs: list[fx.Node]


@dataclass(frozen=True)
class _Autocast:
    """What the author's regions say at one point of the graph."""

    is_off: bool = False  # The innermost region is a disabled one, for whichever device.
    devices: frozenset[str] = frozenset()  # The devices for which autocast is enabled.

    def entering(self, device: str, enabled: bool) -> "_Autocast":
        return _Autocast(not enabled, self.devices | {device} if enabled else self.devices - {device})


def clean(program: ExportedProgram, weights: Mapping[str, Weight]) -> Cleaned:
    source, real_names = unlifted(program)
    graph = fx.Graph()
    lifted: dict[Weight, fx.Node] = {}
    known: dict[fx.Node, Any] = {}
    for node in source.graph.find_nodes(op="get_attr"):
        weight = weights.get(real_names.get(str(node.target), str(node.target)))
        if weight is not None and node.users:
            if weight not in lifted:
                lifted[weight] = _placeholder(graph, f"weight_{len(lifted)}", weight.tensor)
            known[node] = lifted[weight]
    placeholders = source.graph.find_nodes(op="placeholder")
    inputs = [_placeholder(graph, f"input_{i}", example_of(node)) for i, node in enumerate(placeholders)]
    graph.output(tuple(_copy(source, graph, iter(inputs), known, _Autocast())))
    remove_dead_code(graph)
    return Cleaned(graph, {node: weight for weight, node in lifted.items() if node.users}, inputs)


def remove_dead_code(graph: fx.Graph) -> None:
    """Removes unused nodes and weights, but keeps every input."""

    def has_effect(node: fx.Node) -> bool:
        if node.op == "placeholder":
            return not node.name.startswith("weight_")
        is_pure = node.op == "get_attr" or nodes.is_item(node)
        if name_of(node).startswith("aten::"):
            is_pure = bool(schema_of(node).returns) and not node.is_impure()
        return not is_pure

    graph.eliminate_dead_code(has_effect)


def _placeholder(graph: fx.Graph, name: str, example: Any) -> fx.Node:
    node = graph.placeholder(name)
    node.meta["val"] = example
    return node


def _copy(
    source: fx.GraphModule,
    graph: fx.Graph,
    inputs: Iterator[Any],
    known: dict[fx.Node, Any],
    autocast: _Autocast,
) -> Any:
    """Append the source's nodes to `graph`, and return its outputs."""
    for node in source.graph.nodes:
        if node in known:
            continue
        if node.op == "placeholder":
            known[node] = next(inputs)
        elif node.op == "get_attr":
            known[node] = _attribute(source, node, graph, autocast)
        elif node.op == "call_function":
            _refuse_training(node)
            known[node] = _call(node, graph, known, autocast)
        elif node.op == "call_module":
            raise CastplanError(f"The program calls the module {node.target}. Export it again, without unflattening.")
    return fx.map_arg(source.graph.output_node().args[0], known.__getitem__)


def _attribute(source: fx.GraphModule, node: fx.Node, graph: fx.Graph, autocast: _Autocast) -> fx.Node:
    value = attrgetter(str(node.target))(source)
    if any(name_of(user) in (nodes.COND, nodes.WHILE_LOOP) for user in node.users) and hasattr(value, "graph"):
        branch = fx.Graph()
        placeholders = value.graph.find_nodes(op="placeholder")
        inputs = [_placeholder(branch, f"input_{i}", example_of(outer)) for i, outer in enumerate(placeholders)]
        branch.output(_copy(value, branch, iter(inputs), {}, autocast))
        remove_dead_code(branch)
        value = branch
    elif isinstance(value, fx.GraphModule) and not any(map(_is_inlined, node.users)):
        value = copy.deepcopy(value)  # Moving the result to another device edits it.
    copied = graph.create_node("get_attr", "attribute")
    copied.meta = {**node.meta, nodes.ATTRIBUTE: value}
    return copied


def _is_inlined(node: fx.Node) -> bool:
    return name_of(node) in ("higher_order::wrap_with_set_grad_enabled", "higher_order::wrap_with_autocast")


def _call(node: fx.Node, graph: fx.Graph, known: dict[fx.Node, Any], autocast: _Autocast) -> Any:
    name = name_of(node)
    args: Any = fx.map_arg(node.args, known.__getitem__)
    kwargs: Any = fx.map_arg(node.kwargs, known.__getitem__)
    target: Any = node.target

    if _is_inlined(node):
        is_autocast = name.endswith("autocast")
        region, *operands = args[4 if is_autocast else 1 :]
        inner = autocast.entering(args[0], args[2]) if is_autocast else autocast
        return _copy(region.meta[nodes.ATTRIBUTE], graph, iter(operands), {}, inner)
    if nodes.is_item(node) and isinstance(args[0], tuple | list):
        return args[0][args[1]]
    if name == "aten::_assert_tensor_metadata" or _repeats_a_guard_against_one(node):
        return None
    if name in _DROPOUTS or name == "aten::detach_":
        return args[0]

    asked_fp32 = name in _CASTS and (node.meta.get("torch_fn") or ("", ""))[1].endswith(".float")
    if name in _CASTS and _changes_nothing(node):
        copies = name == "aten::_to_copy" or arguments_of(node).get("copy")
        if not (copies or asked_fp32):
            return args[0]
        target, args, kwargs = aten.clone.default if copies else aten.alias.default, args[:1], {}
    elif name == "aten::type_as":
        target, args = aten.to.device, (args[0], example_of(node).device, example_of(node).dtype)
    elif target in (aten.view.default, aten._unsafe_view.default):
        # The same where a view is possible. Casts and other devices change strides, and then it may not be.
        target = aten.reshape.default
    elif casts := hidden_casts(node, autocast.devices):
        args, kwargs = nodes.map_arguments(
            node, lambda source, argument: _cast(graph, known[source], casts.get((source, argument)), node)
        )

    copied = graph.call_function(target, args, kwargs)
    copied.meta = {**node.meta, nodes.ASKED_FP32: asked_fp32, nodes.AUTOCAST_OFF: autocast.is_off}
    if source := nodes.marks_of(node).get(nodes.SOURCE):
        copied.meta["stack_trace"] = 'File "{}", line {}'.format(*source.rsplit(":", 1))
    return copied


def _repeats_a_guard_against_one(node: fx.Node) -> bool:
    """Torch 2.11 asserts that `table[:length]` has two rows if the trace guarded `length > 1`.

    The program's own conditions hold that guard, and capture may find that it can lift it.
    """
    comparison = node.args[0] if name_of(node) == "aten::_assert_scalar" else None
    if not isinstance(comparison, fx.Node) or comparison.target is not ge or comparison.args[1] != 2:
        return False
    size: Any = comparison.args[0]
    is_of_a_slice = name_of(size) == "aten::sym_size" and name_of(size.args[0]) == "aten::slice"
    return is_of_a_slice and not has_free_unbacked_symbols([example_of(size)])


def _cast(graph: fx.Graph, source: fx.Node, dtype: torch.dtype | None, reader: fx.Node) -> fx.Node:
    if dtype is None:
        return source
    cast, example = graph.call_function(aten.to.dtype, (source, dtype)), example_of(source)
    cast.meta = {**reader.meta, "val": example.to(dtype) if is_fake(example) else example.to("meta", dtype)}
    return cast


def _changes_nothing(cast: fx.Node) -> bool:
    before, after = example_of(cast.args[0]), example_of(cast)
    keeps_layout = arguments_of(cast).get("memory_format") in (None, torch.preserve_format)
    return keeps_layout and (before.dtype, before.device) == (after.dtype, after.device)


def _refuse_training(node: fx.Node) -> None:
    """Judge by the graph: `module.training` is true of many models that are not training."""
    name, given = name_of(node), arguments_of(node)
    if not name.startswith("aten::"):
        return
    training = any(given.get(flag) for flag in ("train", "training", "use_input_stats"))
    drops = training and (given.get("p") or given.get("dropout") or name in _RANDOM_IN_TRAINING)
    if drops or given.get("dropout_p"):
        problem = "Dropout is active"
    elif (training or "_with_update" in name) and given.get("running_mean") is not None:
        problem = "Batch norm updates its statistics"
    else:
        return
    module = next(reversed(nodes.module_stack(node)), "")
    raise CastplanError(
        f"{problem} in {module or 'the model'} ({nodes.source_of(node)}), so no two runs agree. Call model.eval() "
        "before converting or exporting, and pass training=self.training to functional calls."
    )
