"""A folder of ONNX files, for Optimum's `ORTModelFor…` classes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from castplan.backends.onnxruntime.attention import FOR_GENERATION
from castplan.backends.onnxruntime.file import ADVICE, build_for, check, dtype_notes
from castplan.backends.writing.folders import optimum_lines, written_folder
from castplan.backends.writing.graphs import graphs_of, is_same_weight, with_any_empty_past, with_cross, with_no_past
from castplan.backends.writing.job import Job, Written
from castplan.base.generation import FILE_NAMES
from castplan.base.onnx_providers import providers_for
from castplan.fx.generating import Generating
from castplan.fx.portable import Exportable

_NAMES = FILE_NAMES["onnx"]
_LARGEST_INLINE = 1024  # In bytes. ONNX Runtime needs small constants, such as shapes, in the graph itself.


def write(job: Job[Generating]) -> Written:
    models, notes = _build(job)
    _save(models, job.path)
    notes = [*dict.fromkeys(note for model in models.values() for note in dtype_notes(model)), *notes]
    options = _load_options(job)
    lines = optimum_lines(job.source, "onnxruntime", "ORT", options)
    return replace(written_folder(job, notes, lines, ADVICE), load_options=options)


def _load_options(job: Job[Generating]) -> dict[str, Any]:
    """Left alone, Optimum runs on the CPU, and its CUDA provider rounds the FP32 ops to TF32."""
    if job.device.type != "cuda":
        return {}
    provider, options = providers_for(str(job.device))[0]
    return {"provider": provider, "provider_options": options}


def _build(job: Job[Generating]) -> tuple[dict[str, ir.Model], list[str]]:
    notes: list[str] = []
    calls = cache(partial(job.source.calls_in, [case.batch for case in job.cases]))

    def build(name: str, entry: Exportable, caches: Collection[int]) -> ir.Model:
        model, own_notes = build_for(job, entry, lambda: calls()[name], matched=caches, translations=FOR_GENERATION)
        notes.extend(own_notes)
        return model

    decoder, encoder, cross = graphs_of(job.source, build)
    if encoder is None or cross is None:
        return {_NAMES.alone: with_any_empty_past(decoder) if job.source.layout.has_own_head_size else decoder}, notes
    first = with_no_past(with_cross(decoder, cross))
    return {_NAMES.decoder: first, str(_NAMES.decoder_with_past): decoder, _NAMES.encoder: encoder}, notes


def _save(models: Mapping[str, ir.Model], folder: Path) -> None:
    """All the files read one file of weights, which holds each weight once."""
    groups: dict[str, list[list[ir.Value]]] = {}
    for name, value in (pair for model in models.values() for pair in model.graph.initializers.items()):
        if value.const_value is not None and value.const_value.nbytes > _LARGEST_INLINE:
            alike = groups.setdefault(name, [])
            group = next((known for known in alike if is_same_weight(known[0], value)), None)
            if group is None:
                alike.append([value])
            else:
                group.append(value)
    weights = [group for alike in groups.values() for group in alike]
    tensors: Any = [group[0].const_value for group in weights]
    stored = ir.external_data.convert_tensors_to_external(tensors, folder, f"{next(iter(models))}_data")
    for group, tensor in zip(weights, stored, strict=True):
        for value in group:
            value.const_value = tensor
    for name, model in models.items():
        ir.save(model, folder / name, format="protobuf")
        check(folder / name)
