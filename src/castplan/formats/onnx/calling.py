"""How a file that was built from ONNX is called: with a flat list of tensors, and without state."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from castplan.formats.job import Case, Job
from castplan.fx.portable import Exportable
from castplan.torchlib._compat import pytree
from castplan.torchlib.samples import Batch


def calling_notes(graph: ir.Graph, source: Exportable) -> list[str]:
    notes = [f"It takes {_names(graph.inputs)} and gives {_names(graph.outputs)}."]
    if source.is_stateful:
        notes.append(
            f"This format holds no state, but the model changes {', '.join(source.initial_state)}. Every call of the "
            "file starts from their values at conversion."
        )
    return notes


def flat_cases(job: Job[Exportable]) -> list[Case]:
    return [replace(case, batch=_flat(job.source, case.batch)) for case in job.cases]


def _names(values: Sequence[ir.Value]) -> str:
    return ", ".join(str(value.name) for value in values)


def _flat(source: Exportable, batch: Batch) -> Batch:
    inputs = zip(source.interface.slots, source.plain_interface().gather(*batch), strict=True)
    return Batch(tuple(torch.as_tensor(value) for slot, value in inputs if not slot.is_fixed), {})


def leaves_like(reference: Any, outputs: Any) -> list[Any]:
    """ONNX leaves out a None, and gives numbers as tensors."""
    remaining, leaves = iter(pytree.tree_leaves(outputs)), list[Any]()
    for leaf in pytree.tree_leaves(reference):
        if leaf is None:
            leaves.append(None)
        elif (output := next(remaining, None)) is not None:
            leaves.append(output if isinstance(leaf, torch.Tensor) else type(leaf)(output.item()))
    return [*leaves, *remaining]
