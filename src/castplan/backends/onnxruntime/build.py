"""Turns the converted program into an ONNX model."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes
from torch.export import ExportedProgram

from castplan.backends.onnxruntime.attention import attention
from castplan.backends.onnxruntime.calling import is_in_file, without_python_results
from castplan.backends.onnxruntime.experts import translations_for_experts
from castplan.backends.onnxruntime.filling import filled, without_weights
from castplan.backends.onnxruntime.opsets import lowest_opset
from castplan.backends.onnxruntime.outline import Outline
from castplan.backends.onnxruntime.pooling import adaptive_average
from castplan.backends.onnxruntime.respelling import respelled
from castplan.backends.onnxruntime.size_guards import enforce_sizes
from castplan.backends.onnxruntime.widen import widen_split_ops
from castplan.backends.writing.unsupported import unsupported
from castplan.base.errors import CastplanError, summary
from castplan.base.log import log
from castplan.core.graph import plain_name
from castplan.fx import nodes
from castplan.fx._compat import current_guards, free_lengths, quiet
from castplan.fx.portable import Exportable, nodes_of
from castplan.fx.replacing import with_ops_replaced
from castplan.fx.stateless import Stateless
from castplan.metrics.outputs import named_outputs
from castplan.onnxlib.integers import Spelling
from castplan.onnxlib.transposes import part_transposes_from_matmuls

_TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.scaled_dot_product_attention.default: attention,
    torch.ops.aten._adaptive_avg_pool2d.default: adaptive_average,
    torch.ops.aten._adaptive_avg_pool3d.default: adaptive_average,
}


class LowInside(NamedTuple):
    """The ops whose parts may all be low, and what the user should know of the others."""

    names: Collection[str]
    notes: Sequence[str] = ()


def build(
    source: Exportable,
    exports: dict[Hashable, Any],
    spelling: type[Spelling],
    low_inside: Callable[[ExportedProgram], LowInside],
    matched: Collection[int] = (),
    translations: Mapping[Any, Any] | None = None,
) -> tuple[ir.Model, Sequence[str]]:
    """The model and its notes. `exports` keeps what was exported for other plans.

    `matched` are the inputs whose sizes need no guard for being equal to others, since an op fails if they are not.
    """
    outline = Outline(source)
    if (key := outline.key) not in exports:
        log.info("Exporting to ONNX.")
        exported, notes = _exported(outline.source(), low_inside, matched, translations)
        exports[key] = without_weights(exported, outline), notes
    bare, notes = exports[key]
    model = filled(bare, outline)
    spelling(model).spell_out()
    passes.NameFixPass()(model)
    return model, notes


def _exported(
    source: Exportable,
    low_inside: Callable[[ExportedProgram], LowInside],
    matched: Collection[int],
    translations: Mapping[Any, Any] | None,
) -> tuple[ir.Model, Sequence[str]]:
    program = with_ops_replaced(source, respelled).exported()
    spared, notes = low_inside(program)
    widen_split_ops(program, spared)
    inputs = _identifiers(slot.name for slot in source.interface.slots if not slot.is_fixed)
    outputs = _identifiers((name for name, leaf in named_outputs(source.outputs) if is_in_file(leaf)), taken=inputs)
    without_python_results(program)
    guards_before = set(current_guards(program))
    try:
        with quiet(), free_lengths(("lstm", "gru")):
            exported = torch.onnx.export(
                program,
                opset_version=lowest_opset(program),
                custom_translation_table={**_TRANSLATIONS, **translations_for_experts(program), **(translations or {})},
                optimize=False,
                verbose=False,
                dynamo=True,
            )
    except torch.onnx.OnnxExporterError as error:
        raise _explained(error, program) from error
    assert exported is not None
    model = exported.model
    with quiet():
        _tidy(model)
    part_transposes_from_matmuls(model.graph)
    # The last inputs are the state. A file should declare its sizes, since the user has to make the first values.
    state = list(source.state.values()) if isinstance(source, Stateless) else []
    for position, tensor in enumerate(state, start=-len(state)):
        model.graph.inputs[position].shape = ir.Shape(tensor.shape)
    enforce_sizes(model.graph, source.interface, source.assumed_since(program, guards_before), matched)
    _name_ports_and_sizes(model, inputs, outputs)
    return model, notes


def _tidy(model: ir.Model) -> None:
    """The stock optimiser is not used, because it stores a tied weight twice, and folds casts into weights."""

    def may_fold(node: ir.Node) -> bool | None:
        return False if any(value is not None and value.is_initializer() for value in node.inputs) else None

    passes.InlinePass()(model)
    _widen_indices(model.graph)
    onnxscript.optimizer.fold_constants(model, should_fold=may_fold, onnx_shape_inference=True)
    for step in (
        passes.RemoveUnusedNodesPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedOpsetsPass(),
    ):
        step(model)
    clear_origins(model)


def clear_origins(model: ir.Model) -> None:
    """Exporters leave stack traces on nodes and values, with the user's paths. The model's own metadata stays."""
    passes.ClearMetadataAndDocStringPass()(model)
    for graph in model.graphs():
        made = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *made):
            value.metadata_props.clear()


def _widen_indices(graph: ir.Graph) -> None:
    """torch indexes with int32 too, and the exporter passes that on to ops that take only int64."""
    for node in [node for node in graph.all_nodes() if node.op_type in ("ScatterND", "GatherND")]:
        if (indices := node.inputs[1]) is not None and indices.dtype != ir.DataType.INT64:
            node.prepend(cast := ir.node("Cast", [indices], {"to": ir.DataType.INT64}))
            cast.outputs[0].type, cast.outputs[0].shape = ir.TensorType(ir.DataType.INT64), indices.shape
            node.replace_input_with(1, cast.outputs[0])


def _name_ports_and_sizes(model: ir.Model, inputs: list[str], outputs: list[str]) -> None:
    graph = model.graph
    for position, value in enumerate(graph.outputs):  # Each needs a value of its own to bear its name.
        if value.producer() is None or value in graph.outputs[:position]:
            graph.append(identity := ir.node("Identity", [value]))
            identity.outputs[0].type, identity.outputs[0].shape = value.type, value.shape
            graph.outputs[position] = identity.outputs[0]
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name
    passes.NameFixPass()(model)

    sizes: dict[str, str] = {}
    for value in graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if re.fullmatch(r"s\d+", str(size)):
                sizes.setdefault(str(size), f"{value.name}_size{axis}")
    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([_renamed(size, sizes) for size in value.shape])


def _renamed(size: Any, names: dict[str, str]) -> Any:
    if isinstance(size, int) or size.value is None:
        return size
    return re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), size.value)


def _identifiers(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """`output[0]['boxes']` becomes `output_0_boxes`."""
    found: list[str] = []
    for name in names:
        identifier = name if name.isidentifier() else "_".join(re.findall(r"\w+", name))
        while identifier in (*found, *taken):
            identifier += "_out"
        found.append(identifier)
    return found


def _explained(error: BaseException, program: ExportedProgram) -> CastplanError:
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    text = "\n".join(map(str, causes))
    found = re.search(r"torch\.ops\.(\w+)\.(\w+)", text)
    failed = plain_name(f"{found[1]}::{found[2]}") if found else ""
    # The op that failed may be a part of the one that the model calls, with a longer name.
    named = (node for node in nodes_of(program.graph_module) if nodes.name_of(node))
    if suspects := [node for node in named if plain_name(nodes.name_of(node)) in failed]:
        return unsupported("onnx", max(suspects, key=lambda node: len(nodes.name_of(node))))
    return CastplanError(
        f"The onnx format cannot hold {failed or 'this model'} ({summary(causes[-1])}). Formats that can: pt2, "
        "torchscript, aoti."
    )
