"""A folder of OpenVINO models, for Optimum's `OVModelFor…` classes. The decoder keeps its cache as state."""

import tempfile
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from castplan.backends.onnxruntime.attention import FOR_GENERATION
from castplan.backends.openvino.file import ADVICE, BFLOAT16_NOTE, build_for, save_as_planned
from castplan.backends.openvino.paging import allow_paging
from castplan.backends.openvino.retype import Planned, retype_to_fp32
from castplan.backends.openvino.shared_weights import share_weights
from castplan.backends.openvino.stateful import BEAMS, fuse_attention, with_state
from castplan.backends.openvino.tokenizer import write_tokenizer
from castplan.backends.openvino.translate import translate
from castplan.backends.writing.folders import optimum_lines, written_folder
from castplan.backends.writing.graphs import graphs_of, with_cross
from castplan.backends.writing.job import Job, Written
from castplan.base.generation import FILE_NAMES
from castplan.core.precisions import FLOAT16, FP32
from castplan.fx.generating import Generating

_NAMES = FILE_NAMES["openvino"]
_CACHE_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int8": "u8"}
_UNPAGED_NOTE = (
    "Paged attention would change this model's results, so OpenVINO GenAI refuses it and continuous batching for this "
    "folder. Load it there with no scheduler_config."
)
_WIDE_CACHE_NOTE = (
    "The folder keeps its cache in FP32, because OpenVINO cannot page a float16 cache on a CPU with bfloat16. To halve "
    'it, load with KV_CACHE_PRECISION="f16" and INFERENCE_PRECISION_HINT="f32".'
)


def write(job: Job[Generating]) -> Written:
    models, can_be_paged = _build(job), False
    for name, (source, planned) in models.items():
        with tempfile.TemporaryDirectory(dir=job.path.parent) as scratch:
            model = translate(source, Path(scratch), fuse_attention)
            if name != _NAMES.encoder:
                model = with_state(model)
                can_be_paged = name == _NAMES.alone and job.source.layout.is_alike_at_any_length and allow_paging(model)
                cache = FP32 if _widens_cache(job, can_be_paged) else str(job.plan.cache)
                # Left alone, OpenVINO always rounds the cache to 8 bits.
                model.set_rt_info(_CACHE_TYPES[cache], ["runtime_options", "KV_CACHE_PRECISION"])
            save_as_planned(model, planned, job.plan, job.path / name, [BEAMS] if can_be_paged else [])
    notes = [BFLOAT16_NOTE] if any(ir.DataType.BFLOAT16 in planned.values() for _, planned in models.values()) else []
    if _NAMES.encoder in models and share_weights(job.path / _NAMES.decoder, job.path / _NAMES.encoder):
        notes.append("The encoder and the decoder share weights, so the encoder's .bin is a link to the decoder's.")
    if _NAMES.alone in models and not can_be_paged:
        notes.append(_UNPAGED_NOTE)
    elif _widens_cache(job, can_be_paged):
        notes.append(_WIDE_CACHE_NOTE)
    written = written_folder(job, notes, optimum_lines(job.source, "intel", "OV"), ADVICE)
    return replace(written, notes=[*written.notes, *(write_tokenizer(job.path) if _NAMES.alone in models else [])])


def _widens_cache(job: Job[Generating], can_be_paged: bool) -> bool:
    """Where the CPU has bfloat16, paging makes a float16 cache bfloat16, which FP32 attention then refuses."""
    return can_be_paged and job.plan.cache == FLOAT16.name


def _build(job: Job[Generating]) -> dict[str, tuple[ir.Model, Planned]]:
    decoder, encoder, cross = graphs_of(
        job.source, lambda _, entry, caches: build_for(job, entry, matched=caches, translations=FOR_GENERATION)
    )
    models = {_NAMES.alone: decoder}
    if encoder and cross:
        models = {_NAMES.encoder: encoder, _NAMES.decoder: with_cross(decoder, cross)}
    return {name: (model, retype_to_fp32(model, keeps_io=False)) for name, model in models.items()}
