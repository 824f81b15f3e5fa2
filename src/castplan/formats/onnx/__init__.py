"""The .onnx format."""

import onnx
import onnx_ir as ir

from castplan.base.errors import CastplanError, summary
from castplan.base.onnx_providers import providers_for
from castplan.formats.job import Job, Written
from castplan.formats.onnx.build import build
from castplan.formats.onnx.calling import calling_notes, flat_cases, leaves_like
from castplan.formats.onnx.scores import harmed_by_low_scores, low_attention
from castplan.formats.reuse import built_once
from castplan.fx.portable import Exportable

_LARGEST_SINGLE_FILE = (2 << 30) - (64 << 20)  # protobuf's limit, less room for the graph

_DTYPE_NOTES = {
    ir.DataType.FLOAT16: (
        "ONNX Runtime on ARM CPUs sums float16 matmuls in float16, which can miss the tolerance: run castplan check "
        "there. On x86 it computes in FP32. On a GPU it depends on the runtime and its settings, so check there too."
    ),
    ir.DataType.BFLOAT16: (
        "ONNX Runtime's CPU provider cannot load bfloat16 matmuls. The file needs a GPU runtime, such as "
        "TensorRT or ONNX Runtime's CUDA provider. For CPUs, convert to float16."
    ),
}


def write(job: Job[Exportable]) -> Written:
    model, build_notes = built_once(job, _build)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    companions = [job.path.with_name(f"{job.path.name}.data")] if size > _LARGEST_SINGLE_FILE else []
    ir.save(model, job.path, format="protobuf", external_data=companions[0].name if companions else None)
    try:
        onnx.checker.check_model(job.path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CastplanError(f"torch.onnx made an invalid graph ({summary(error)}). Try .pt2 or .pt.") from error

    dtypes = {value.dtype for node in model.graph.all_nodes() for value in node.outputs}
    notes = [note for dtype, note in _DTYPE_NOTES.items() if dtype in dtypes] + build_notes
    notes += calling_notes(model.graph, job.source)
    notes += [f"The weights are in {each.name}. Keep it beside the file." for each in companions]
    advice = (
        "ONNX rounds in a few more places than torch. Convert with a tighter tolerance, or name layers in keep_fp32."
    )
    providers = providers_for(str(job.device))
    return Written(
        flat_cases(job),
        notes,
        companions,
        options={"device": str(job.device)},
        load_options={"providers": providers} if job.device.type == "cuda" else {},
        how_to_load=["import onnxruntime", f"session = onnxruntime.InferenceSession(path, providers={providers!r})"],
        complete=leaves_like,
        advice=advice,
    )


def _build(job: Job[Exportable]) -> tuple[ir.Model, list[str]]:
    program = job.source.exported()
    attention = low_attention(program)
    harmed = harmed_by_low_scores(program, [case.batch for case in job.cases], job.limit) if attention else set()
    note = (
        f"{len(harmed)} of {len(attention)} low attention ops compute in FP32 in this file, because their scores "
        "would overflow or lose too much by rounding."
    )
    return build(job.source, program, low_inside=attention - harmed), [note] if harmed else []
