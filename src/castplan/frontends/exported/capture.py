"""Captures a module, an exported program or a .pt2 file, and fits the samples to it."""

import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.base.errors import CastplanError, figure, summary
from castplan.base.log import caught
from castplan.frontends import huggingface
from castplan.frontends.eager_runs import check_references, run_eagerly
from castplan.frontends.exported import size_one
from castplan.frontends.exported.program import CapturedProgram
from castplan.frontends.exported.tracing import trace
from castplan.fx._compat import load_program
from castplan.fx.calling import interface_of
from castplan.fx.portable import Exportable
from castplan.metrics.outputs import difference
from castplan.planning.edits import edits
from castplan.planning.plan import Decision
from castplan.planning.planner import assemble
from castplan.planning.policy import Policy
from castplan.planning.precisions import FP32
from castplan.torchlib.program import Captured, Inputs, OpFailure
from castplan.torchlib.python_model import check_arguments
from castplan.torchlib.samples import Batch, each_fitted, read_batches
from castplan.torchlib.spool import Mapped, Spool
from castplan.torchlib.state import SAME
from castplan.torchlib.weights import check_precision


def capture(model: nn.Module | ExportedProgram, samples: object, dynamic_shapes: Any) -> Captured:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise CastplanError(
                "dynamic_shapes cannot change a program that is already exported. Pass it to "
                "torch.export.export, or convert the nn.Module."
            )
        return _from_program(model, samples)
    with huggingface.cache_off(model) as had_cache:
        return _from_module(model, samples, dynamic_shapes, had_cache)


def capture_as_it_is(model: nn.Module, example: Batch, device: torch.device) -> Exportable:
    """For a model that is already converted."""
    program, inputs = _capture_widely(model, example, device, None)
    unchanged = [Decision(op.key, FP32) for op in program.graph.ops]
    plan = assemble(program.graph, Policy(), program.fingerprints, unchanged)
    return program.converted(edits(program.graph, plan), inputs, program.observe(inputs))


def archive_holds(path: Path, entry: str) -> bool:
    """Each kind of torch file is a zip archive, with entries of its own inside one folder."""
    with zipfile.ZipFile(path) as archive:
        return any(name.partition("/")[2] == entry for name in archive.namelist())


def load(path: Path) -> ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise CastplanError(
            f"{path} is truncated or is not a .pt2 or TorchScript file. "
            "Write it again with torch.export.save or torch.jit.save."
        )
    if archive_holds(path, "data.pkl"):
        raise CastplanError(
            f"{path} came from torch.save, so it holds weights but no graph. Build the model in Python and load "
            "them (package.module:factory --weights FILE)."
        )
    try:
        return load_program(path)
    except Exception as error:  # torch's loader raises errors of many kinds for a damaged file.
        raise CastplanError(
            f"Cannot load {path} as an exported program ({summary(error)}). It must come from torch.export.save. "
            "If it uses custom operators or output classes, import their modules first (--import MODULE)."
        ) from error


def _from_program(exported: ExportedProgram, samples: object) -> Captured:
    check_precision(exported.state_dict.values())
    examples = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
    device = _device_of([*exported.state_dict.values(), *examples])
    program = CapturedProgram(exported, interface_of(exported, None), device)
    batches = _flattened(read_batches(samples, device), program)
    return Captured(program, batches, min(batches, key=_ones))


def _from_module(model: nn.Module, samples: object, dynamic_shapes: Any, had_cache: bool) -> Captured:
    check_precision(model.parameters())
    weights = [*model.parameters(), *model.buffers()]
    batches = read_batches(samples, _device_of(weights) if weights else None)
    device = _device_of(weights or batches[0].tensors())

    def checked(batch: Batch) -> Batch:
        check_arguments(model, batch)
        return batch

    def fewest_ones(candidates: Iterable[Batch]) -> Batch:
        return min(candidates, key=lambda batch: _ones(batch.tensors()))

    widest = fewest_ones(each_fitted(batches, checked))
    fills_decoder = huggingface.needs_decoder_inputs(model, batches[0], device)
    if fills_decoder:
        batches = Spool(each_fitted(batches, lambda batch: huggingface.with_decoder_inputs(model, batch, device)))
        widest = fewest_ones(batches)

    program, example = _capture_widely(model, widest, device, dynamic_shapes)
    inputs = _flattened(batches, program)
    check_references(model, batches, device, [weight.tensor for weight in program.written_weights])
    program.had_cache = had_cache
    if had_cache:
        program.notes.insert(0, huggingface.CACHE_NOTE)
        program.interface = replace(program.interface, defaults={**program.interface.defaults, "use_cache": False})
    if fills_decoder:
        program.notes.append(huggingface.DECODER_NOTE)
    return Captured(program, inputs, example)


def _capture_widely(
    model: nn.Module, batch: Batch, device: torch.device, dynamic_shapes: Any
) -> tuple[CapturedProgram, Inputs]:
    def captured(example: Batch) -> CapturedProgram:
        traced = trace(model, example, device, dynamic_shapes)
        program = CapturedProgram(traced.exported, traced.interface, device, model)
        program.notes += [traced.note] if traced.note else []
        return program

    first = captured(batch)
    batch_of = first.interface.batch_of

    def eager(inputs: Inputs) -> Any:
        return run_eagerly(model, batch_of(inputs), device, [weight.tensor for weight in first.written_weights])

    def gap(program: CapturedProgram, inputs: Inputs) -> float:
        return difference(eager(inputs), program.observe(inputs))

    example = first.interface.gather(*batch)
    try:
        error = gap(first, example)
    except OpFailure as failure:
        raise CastplanError(
            f"The model runs, but its captured graph fails at {failure.source}: {failure}. "
            "If that is a custom operator, check that its fake kernel gives the real shapes and dtypes."
        ) from failure
    if error > SAME:
        raise CastplanError(
            f"The captured graph does not compute what the model does (error {figure(error)} in FP32). The model "
            "may use NumPy or Python random numbers, or act differently while it is exported. Move that step "
            "out of forward, or write it with torch operations."
        )

    python = size_one.Model(
        capture=lambda inputs: captured(batch_of(inputs)),
        conditions=lambda inputs: trace(model, batch_of(inputs), device, fix_ones=True).interface.sizes.conditions,
        runs=lambda inputs: _succeeds(lambda: eager(inputs) is not None),
        agrees=lambda program, inputs: _succeeds(lambda: gap(program, inputs) <= SAME),
    )
    program, example = size_one.widen(first, example, python) if dynamic_shapes is None else (first, example)
    size_one.admit_size_one(program, example, python)
    return program, example


def _succeeds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except (CastplanError, OpFailure):
        caught("The model or its graph does not run on a resized sample.")
        return False


def _flattened(batches: Sequence[Batch], program: CapturedProgram) -> Sequence[Inputs]:
    def flatten(batch: Batch) -> Inputs:
        return program.interface.flatten(*batch)

    for _ in each_fitted(batches, flatten, program.notes):
        pass  # A batch that does not fit should fail before the long steps.
    return Mapped(flatten, batches)


def _ones(values: Sequence[Any]) -> int:
    """A size of 0 or 1 hides what the model does with others, so the example should have few."""
    return sum(size <= 1 for value in values for size in getattr(value, "shape", ()))


def _device_of(values: Sequence[Any]) -> torch.device:
    return next((value.device for value in values if isinstance(value, torch.Tensor)), torch.device("cpu"))
