"""The .onnx format."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir
import torch

from castplan.base.errors import CastplanError, summary
from castplan.formats.job import Job, Written
from castplan.formats.onnx.build import build
from castplan.fx.portable import Exportable
from castplan.torchlib._compat import pytree
from castplan.torchlib.samples import Batch

_LARGEST_SINGLE_FILE = (2 << 30) - (64 << 20)  # protobuf's limit, less room for the graph

_DTYPE_NOTES = {
    ir.DataType.FLOAT16: (
        "ONNX Runtime on ARM CPUs sums float16 matmuls in float16, which can miss the tolerance: run castplan check "
        "there. On x86 it computes in FP32, and on GPUs it sums in FP32."
    ),
    ir.DataType.BFLOAT16: (
        "ONNX Runtime's CPU provider cannot load bfloat16 matmuls. The file needs a GPU runtime, such as "
        "TensorRT or ONNX Runtime's CUDA provider. For CPUs, convert to float16."
    ),
}


def write(job: Job[Exportable]) -> Written:
    model = build(job.source)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    companions = [job.path.with_name(f"{job.path.name}.data")] if size > _LARGEST_SINGLE_FILE else []
    ir.save(model, job.path, format="protobuf", external_data=companions[0].name if companions else None)
    try:
        onnx.checker.check_model(job.path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CastplanError(f"torch.onnx made an invalid graph ({summary(error)}). Try .pt2 or .pt.") from error

    dtypes = {value.dtype for node in model.graph.all_nodes() for value in node.outputs}
    notes = [note for dtype, note in _DTYPE_NOTES.items() if dtype in dtypes]
    notes.append(f"It takes {_names(model.graph.inputs)} and gives {_names(model.graph.outputs)}.")
    notes += [f"The weights are in {each.name}. Keep it beside the file." for each in companions]
    if job.source.is_stateful:
        notes.append(
            f"ONNX holds no state, but the model changes {', '.join(job.source.initial_state)}. Every call of the "
            "file starts from their values at conversion."
        )
    cases = [replace(case, batch=_flat(job.source, case.batch)) for case in job.cases]
    advice = (
        "ONNX rounds in a few more places than torch. Convert with a tighter tolerance, or name layers in keep_fp32."
    )
    return Written(cases, notes, companions, complete=_leaves_like, advice=advice)


def _names(values: Sequence[ir.Value]) -> str:
    return ", ".join(str(value.name) for value in values)


def _flat(source: Exportable, batch: Batch) -> Batch:
    inputs = zip(source.interface.slots, source.plain_interface().gather(*batch), strict=True)
    return Batch(tuple(torch.as_tensor(value) for slot, value in inputs if not slot.is_fixed), {})


def _leaves_like(reference: Any, outputs: Any) -> list[Any]:
    """ONNX leaves out a None, and gives numbers as tensors."""
    remaining, leaves = iter(pytree.tree_leaves(outputs)), list[Any]()
    for leaf in pytree.tree_leaves(reference):
        if leaf is None:
            leaves.append(None)
        elif (output := next(remaining, None)) is not None:
            leaves.append(output if isinstance(leaf, torch.Tensor) else type(leaf)(output.item()))
    return [*leaves, *remaining]
