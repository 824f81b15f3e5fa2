"""The .onnx format. A file is verified twice, because ONNX Runtime on x86 computes float16 graphs in FP32."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import onnx
import onnx_ir as ir
import torch

from castplan.base.errors import CastplanError, summary
from castplan.formats.job import Job, Written
from castplan.formats.onnx.build import build
from castplan.formats.onnx.runtime import run_in_fresh_process
from castplan.formats.onnx.strict import StrictEvaluator, as_array, as_tensor
from castplan.fx.portable import Exportable
from castplan.torchlib._compat import pytree
from castplan.torchlib.samples import Batch

IN_RUNTIME, STRICTLY = "in ONNX Runtime", "with strict rounding"
_LARGEST_SINGLE_FILE = (2 << 30) - (64 << 20)  # protobuf's limit, less room for the graph

_DTYPE_NOTES = {
    ir.DataType.FLOAT16: (
        "ONNX Runtime on ARM CPUs sums float16 matmuls in float16, which can miss the tolerance: run castplan check "
        "there. On x86 it computes in FP32, and on GPUs it sums in FP32."
    ),
    ir.DataType.BFLOAT16: (
        "ONNX Runtime's CPU provider cannot load bfloat16 matmuls, so the file was verified with strict rounding only. "
        "It needs a GPU runtime, such as TensorRT or ONNX Runtime's CUDA provider. For CPUs, convert to float16."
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
    names = [str(value.name) for value in model.graph.inputs]
    feeds = [dict(zip(names, _arrays(job.source, case.batch), strict=True)) for case in job.cases]

    def error_of(runs: Sequence[Sequence[Any]]) -> float:
        return job.worst([list(leaves_like(case.reference, run)) for case, run in zip(job.cases, runs, strict=True)])

    errors = {} if ir.DataType.BFLOAT16 in dtypes else {IN_RUNTIME: error_of(run_in_fresh_process(job.path, feeds))}
    evaluator = StrictEvaluator(job.path)
    errors[STRICTLY] = error_of([evaluator.run(feed) for feed in feeds])
    overflow = f"The first node to overflow is {evaluator.first_overflow}. " if evaluator.first_overflow else ""
    advice = (
        "ONNX rounds in a few more places than torch. Convert with a tighter tolerance, or name layers in keep_fp32."
    )
    return Written(errors, notes, companions, hints={IN_RUNTIME: advice, STRICTLY: overflow + advice})


def _names(values: Sequence[ir.Value]) -> str:
    return ", ".join(str(value.name) for value in values)


def _arrays(source: Exportable, batch: Batch) -> Iterator[numpy.ndarray]:
    for slot, value in zip(source.interface.slots, source.plain_interface().gather(*batch), strict=True):
        if not slot.is_fixed:
            yield as_array(torch.as_tensor(value))


def leaves_like(reference: Any, outputs: Sequence[Any]) -> Iterator[Any]:
    """ONNX leaves out a None, and gives numbers as tensors."""
    remaining = iter(outputs)
    for leaf in pytree.tree_leaves(reference):
        if leaf is None:
            yield None
        elif (output := next(remaining, None)) is not None:
            yield as_tensor(output) if isinstance(leaf, torch.Tensor) else type(leaf)(output.item())
    yield from remaining
