"""How a file that was built from ONNX is called: with a flat list of tensors."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import TensorArgument

from castplan.backends.onnxruntime.size_guards import EXPORTER_LIMITS
from castplan.backends.writing.text_results import drop_text, text_notes
from castplan.fx.portable import Exportable
from castplan.inputs.samples import Batch
from castplan.process._compat import pytree

_SCALAR = torch.ops.aten.scalar_tensor.default


def calling_notes(graph: ir.Graph, source: Exportable) -> list[str]:
    notes = [f"It takes {_names(graph.inputs)} and gives {_names(graph.outputs)}."]
    if limits := graph.meta.get(EXPORTER_LIMITS):
        notes.append(f"The exporter limited sizes that the model leaves free. {'; '.join(limits)}.")
    notes += text_notes(source.outputs)
    notes += [f"It takes its inputs by value, so remember that {why}." for *_, why in source.separate_inputs()]
    return notes


def is_in_file(result: Any) -> bool:
    return not isinstance(result, str | None)


def without_python_results(program: ExportedProgram) -> None:
    """The exporter takes only tensors and None as constant results, so text becomes None and numbers tensors."""
    drop_text(program)
    output = program.graph.output_node()
    results: list[Any] = list(pytree.tree_leaves(output.args[0]))
    for position, (result, spec) in enumerate(zip(results, program.graph_signature.output_specs, strict=True)):
        if isinstance(result, int | float):
            options = {"dtype": torch.tensor(result).dtype}
            with program.graph.inserting_before(output):
                results[position] = node = program.graph.call_function(_SCALAR, (result,), options)
            node.meta["val"], spec.arg = _SCALAR(result, **options), TensorArgument(node.name)
    output.args = (tuple(results),)
    program.graph_module.recompile()


def _names(values: Sequence[ir.Value]) -> str:
    return ", ".join(str(value.name) for value in values)


def flat(source: Exportable, batch: Batch) -> Batch:
    inputs = zip(source.interface.slots, source.plain_interface().gather(*batch), strict=True)
    return Batch(tuple(torch.as_tensor(value) for slot, value in inputs if not slot.is_fixed), {})


def leaves_like(reference: Any, outputs: Any) -> list[Any]:
    """ONNX leaves out None and text, and gives numbers as tensors."""
    remaining, leaves = iter(pytree.tree_leaves(outputs)), list[Any]()
    for leaf in pytree.tree_leaves(reference):
        if not is_in_file(leaf):
            leaves.append(leaf)
        elif (output := next(remaining, None)) is not None:
            leaves.append(output if isinstance(leaf, torch.Tensor) else type(leaf)(output.item()))
    return [*leaves, *remaining]
