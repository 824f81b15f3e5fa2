"""Text among a model's results, for the formats that cannot hold it. It is the same for every call."""

from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument

from castplan.metrics.outputs import named_outputs
from castplan.process._compat import pytree


def drop_text(program: ExportedProgram) -> None:
    """Each text becomes None."""
    output = program.graph.output_node()
    results: list[Any] = pytree.tree_leaves(output.args[0])
    for result, spec in zip(results, program.graph_signature.output_specs, strict=True):
        if isinstance(result, str):
            spec.arg = ConstantArgument("", None)
    output.args = (tuple(None if isinstance(result, str) else result for result in results),)
    program.graph_module.recompile()


def text_notes(outputs: Any) -> list[str]:
    texts = [f"{name} is {leaf!r}" for name, leaf in named_outputs(outputs) if isinstance(leaf, str)]
    return [f"It leaves out text, which is the same for every call: {', '.join(texts)}."] if texts else []


def with_text(reference: Any, outputs: Any) -> Any:
    """The file's outputs, with the reference's text where the file gives None."""
    expected, (actual, structure) = pytree.tree_leaves(reference), pytree.tree_flatten(outputs)
    if len(expected) != len(actual):
        return outputs
    pairs = zip(expected, actual, strict=True)
    return structure.unflatten([want if got is None and isinstance(want, str) else got for want, got in pairs])
