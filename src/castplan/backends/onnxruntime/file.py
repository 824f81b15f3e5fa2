"""The .onnx format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from castplan.backends.onnxruntime.build import LowInside, build, clear_origins
from castplan.backends.onnxruntime.calling import calling_notes, flat, leaves_like
from castplan.backends.onnxruntime.half_sums import widen_harmful_sums
from castplan.backends.onnxruntime.integers import ForOnnxRuntime
from castplan.backends.onnxruntime.own_bfloat16 import emulate_own_bfloat16
from castplan.backends.onnxruntime.scores import harmed_by_low_scores, low_attention
from castplan.backends.writing.job import Job, Written
from castplan.backends.writing.noise import verified_without_noise
from castplan.backends.writing.state import passing_state, with_state
from castplan.base.errors import CastplanError, summary
from castplan.base.log import tolerating
from castplan.base.onnx_providers import providers_for
from castplan.core.plan import Plan
from castplan.core.precisions import FLOAT16
from castplan.fx.portable import Exportable
from castplan.inputs.arrays import as_array
from castplan.inputs.samples import Batch
from castplan.onnxlib.files import write_model
from castplan.onnxlib.integers import Spelling
from castplan.process._compat import pytree
from castplan.programs.onnx_source import OnnxSource

_BFLOAT16_EVERYWHERE = 22  # Older opsets allow bfloat16 in few ops, or in none.
ADVICE = "ONNX rounds in a few more places than torch. Convert with a tighter tolerance, or name layers in keep_fp32."

_BFLOAT16_NOTE = (
    "ONNX Runtime's CPU provider cannot load bfloat16 matmuls. The file needs a GPU runtime, such as TensorRT or ONNX "
    "Runtime's CUDA provider. For CPUs, convert to float16."
)


def write(job: Job[Any]) -> Written:
    return verified_without_noise(job, _write)


def _write(given: Job[Any]) -> Written:
    if isinstance(given.source, OnnxSource):
        model = _with_opset_for_its_dtypes(given.source.model.clone())
        _spelling_for(given.plan)(model).spell_out()
        clear_origins(model)
        args, kwargs = given.first.batch
        notes = _safe_on_arm(given, model, lambda: args, kwargs)
        return _written(given, model, notes, is_checked=_is_valid(given.source.files[0]))
    job = passing_state(given)
    model, notes = build_for(job, job.source, lambda: [case.batch for case in job.cases])
    written = _written(given, model, [*notes, *calling_notes(model.graph, job.source)])
    return with_state(replace(written, arranged=partial(flat, given.source), complete=leaves_like), job)


def _written(job: Job[Any], model: ir.Model, notes: Sequence[str], is_checked: bool = True) -> Written:
    companions = write_model(model, job.path)
    if is_checked:
        check(job.path)
    providers = providers_for(str(job.device))
    return Written(
        job.cases,
        [
            *dtype_notes(model),
            *notes,
            *(f"The weights are in {companion.name}. Keep it beside the file." for companion in companions),
        ],
        companions,
        options={"device": str(job.device)},
        load_options={"providers": providers} if job.device.type == "cuda" else {},
        how_to_load=[
            "import onnxruntime",
            *(["onnxruntime.preload_dlls()"] if job.device.type == "cuda" else []),
            f"session = onnxruntime.InferenceSession(path, providers={providers!r})",
        ],
        advice=ADVICE,
    )


def _spelling_for(plan: Plan) -> type[Spelling]:
    return ForOnnxRuntime if plan.policy.goal.is_timed else Spelling


def _is_valid(path: Path) -> bool:
    """ONNX Runtime takes many files that the checker does not, and such a file's result need not pass either."""
    with tolerating("The checker refuses the original too.", CastplanError):
        check(path)
        return True
    return False


def _with_opset_for_its_dtypes(model: ir.Model) -> ir.Model:
    if not _has_bfloat16(model) or model.opset_imports[""] >= _BFLOAT16_EVERYWHERE:
        return model
    try:
        raised = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), _BFLOAT16_EVERYWHERE))
    except Exception as error:  # The converter's errors share no base class.
        raise CastplanError(
            f"bfloat16 needs opset {_BFLOAT16_EVERYWHERE}, and the model cannot be raised to it ({summary(error)}). "
            "Convert to float16."
        ) from error
    raised.ir_version = max(raised.ir_version, 10)
    return raised


def check(path: Path) -> None:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CastplanError(f"The ONNX graph is invalid ({summary(error)}). Try another format.") from error


def dtype_notes(model: ir.Model) -> list[str]:
    return [_BFLOAT16_NOTE] if _has_bfloat16(model) else []


def _has_bfloat16(model: ir.Model) -> bool:
    return any(value.dtype == ir.DataType.BFLOAT16 for node in model.graph.all_nodes() for value in node.outputs)


def build_for(
    job: Job[Any], source: Exportable, batches: Callable[[], Sequence[Batch]], **options: Any
) -> tuple[ir.Model, list[str]]:
    """The model and its notes. The batches show which attention scores, and which sums of products, can stay low."""

    def low_inside(program: ExportedProgram) -> LowInside:
        attention = low_attention(program)
        if not (harmed := attention and harmed_by_low_scores(program, batches(), job.limit)):
            return LowInside(attention)
        note = (
            f"{len(harmed)} of {len(attention)} low attention ops compute in FP32 in this file, because their "
            "scores would overflow or lose too much by rounding."
        )
        return LowInside(attention - harmed, [note])

    model, notes = build(source, job.exports, _spelling_for(job.plan), low_inside, **options)
    emulate_own_bfloat16(model, job.plan)
    return model, [*notes, *_safe_on_arm(job, model, lambda: flat(source, batches()[0]).args, {})]


def _safe_on_arm(
    job: Job[Any], model: ir.Model, args: Callable[[], Sequence[Any]], kwargs: Mapping[str, Any]
) -> list[str]:
    """Widens the sums that ARM would round too much, since a generic file may run on any CPU. Gives the notes.

    A file for the target `onnxruntime` is left alone, because it was measured for the CPU that it is for.
    """
    if job.device.type != "cpu" or job.plan.policy.goal.format or job.plan.policy.dtype != FLOAT16.name:
        return []
    names = (str(value.name) for value in model.graph.inputs if not value.is_initializer())
    feeds = pytree.tree_map_only(torch.Tensor, as_array, dict(zip(names, args(), strict=True)) | dict(kwargs))
    return widen_harmful_sums(model, feeds, job.limit)
