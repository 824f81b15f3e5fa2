"""The OpenVINO format: an .xml with the graph, and a .bin with the weights."""

import json
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch.export import ExportedProgram

from castplan.backends.onnxruntime.build import LowInside, build
from castplan.backends.onnxruntime.calling import calling_notes, flat, leaves_like
from castplan.backends.onnxruntime.own_bfloat16 import emulate_own_bfloat16
from castplan.backends.onnxruntime.scores import low_attention
from castplan.backends.openvino.anchor import anchor_in_fp32
from castplan.backends.openvino.index_checks import check_indices
from castplan.backends.openvino.integers import ForOpenVino
from castplan.backends.openvino.marks import keep_attention_in_parts, save_marked
from castplan.backends.openvino.retype import Planned, retype_to_fp32
from castplan.backends.openvino.translate import translate
from castplan.backends.writing.job import Job, Written
from castplan.backends.writing.noise import verified_without_noise
from castplan.backends.writing.state import passing_state, with_state
from castplan.core.plan import Plan
from castplan.core.precisions import INPUT_GROUP, WIDENED_ONCE, Inputs
from castplan.fx.portable import Exportable
from castplan.programs.onnx_source import OnnxSource

# On a single thread, infer() otherwise answers a refused size with the outputs of the call before.
_RAISING_FAILURES = {"EXCLUSIVE_ASYNC_REQUESTS": "YES"}
_HELD_TO_FP32 = {"INFERENCE_PRECISION_HINT": "f32"}
ADVICE = 'OpenVINO rounds in other places than torch. Convert with target="openvino", which searches there.'
BFLOAT16_NOTE = (
    "The low layers compute in bfloat16 on a CPU that has such arithmetic, and in FP32 on other x86 CPUs. The "
    "error differs between the two, so run castplan check on the CPU that will serve the file."
)


def write(job: Job[Any]) -> Written:
    return verified_without_noise(job, _write)


def _write(given: Job[Any]) -> Written:
    if isinstance(given.source, OnnxSource):
        ForOpenVino(model := given.source.model.clone()).spell_out()
        return _written(given, model, retype_to_fp32(model), [])
    job = passing_state(given)
    source = build_for(job, job.source)
    written = _written(given, source, retype_to_fp32(source), calling_notes(source.graph, job.source))
    return with_state(replace(written, arranged=partial(flat, given.source), complete=leaves_like), job)


def _written(job: Job[Any], source: ir.Model, planned: Planned, notes: Sequence[str]) -> Written:
    # The translated model reads its weights from this folder until it is saved.
    with tempfile.TemporaryDirectory(dir=job.path.parent) as scratch:
        model = translate(source, Path(scratch), partial(keep_attention_in_parts, planned))
        save_as_planned(model, planned, job.plan, job.path)
    has_bfloat16 = ir.DataType.BFLOAT16 in planned.values()
    load_options = _RAISING_FAILURES | ({} if has_bfloat16 else _HELD_TO_FP32)
    weights = job.path.with_suffix(".bin")
    notes = [*notes, f"The weights are in {weights.name}. Keep it beside the file."]
    return Written(
        job.cases,
        [*notes, *([BFLOAT16_NOTE] if has_bfloat16 else [])],
        [weights],
        options={"load_options": {}},  # It is verified as someone who gives none would load it.
        load_options=load_options,
        how_to_load=["import openvino", f'model = openvino.compile_model(path, "CPU", {json.dumps(load_options)})'],
        advice=ADVICE,
    )


def save_as_planned(model: Any, planned: Planned, plan: Plan, path: Path, checked: Collection[str] = ()) -> None:
    """Adds all that makes OpenVINO follow the plan and notice a bad index, with no load options.

    The `checked` inputs already have a check.
    """
    check_indices(model, fails=plan.cache is not None, spared=checked)
    if inputs := {op.precision.integers.inputs for op in plan.ops if op.precision.integers}:
        # With VNNI it would by default round the inputs of all the layers that have integer weights.
        group = INPUT_GROUP if Inputs.BY_GROUP in inputs else 0
        model.set_rt_info(str(group), ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    if ir.DataType.BFLOAT16 not in planned.values():
        anchor_in_fp32(model)
    save_marked(model, planned, path, widens_once=any(op.kernel == WIDENED_ONCE for op in plan.ops))


def build_for(job: Job[Any], source: Exportable, **options: Any) -> ir.Model:
    def low_inside(program: ExportedProgram) -> LowInside:
        # OpenVINO fuses the parts of an op again, with FP32 inside. For attention that is certain, and for the other
        # ops a plan that was tuned in OpenVINO has measured it.
        is_tuned_here = job.plan.policy.goal.format == "openvino"
        return LowInside({node.name for node in program.graph.nodes} if is_tuned_here else low_attention(program))

    model, _ = build(source, job.exports, ForOpenVino, low_inside, **options)
    emulate_own_bfloat16(model, job.plan)
    return model
