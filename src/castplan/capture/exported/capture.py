"""Captures a module, an exported program or a .pt2 file, and fits the samples to it."""

import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.base.errors import CastplanError, summary
from castplan.base.log import tolerating
from castplan.capture import entries, huggingface
from castplan.capture.eager_runs import ModelFailure, run_eagerly
from castplan.capture.exported import size_one
from castplan.capture.exported.call_forms import guard_call_forms
from castplan.capture.exported.hidden_branches import check_hidden_branches
from castplan.capture.exported.hidden_sizes import check_hidden_sizes
from castplan.capture.exported.program import CapturedProgram
from castplan.capture.exported.python_state import check_python_state
from castplan.capture.exported.size_branches import without_harmless_branches
from castplan.capture.exported.small_sizes import guard_ones, guard_zeros
from castplan.capture.exported.tracing import Trace, trace, trace_once
from castplan.capture.exported.trials import for_trials, outcome_of, twins_of
from castplan.core.edits import edits
from castplan.core.plan import Decision
from castplan.core.planner import assemble
from castplan.core.policy import Policy
from castplan.core.precisions import FP32
from castplan.fx._compat import load_program
from castplan.fx.calling import interface_of
from castplan.fx.portable import Exportable
from castplan.inputs.resizing import without_ones
from castplan.inputs.samples import Batch, as_one_argument, each_fitted, read_batches
from castplan.inputs.spool import Mapped, Spool
from castplan.metrics.outputs import difference
from castplan.models.python_model import check_arguments, may_take_one_mapping
from castplan.process.state import SAME
from castplan.programs.program import Captured, Inputs, OpFailure, graph_differs
from castplan.weights.store import check_precision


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
    """Captures a model that is already converted, under a plan that changes none of its ops."""
    program, inputs, _ = _capture_widely(model, example, device, None)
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
    return Captured(program, batches, min(batches, key=_count_ones))


def _from_module(model: nn.Module, samples: object, dynamic_shapes: Any, had_cache: bool) -> Captured:
    check_precision(model.parameters())
    weights = [*model.parameters(), *model.buffers()]
    batches = read_batches(samples, _device_of(weights) if weights else None)
    device = _device_of(weights or batches[0].tensors())

    if may_take_one_mapping(model, batches[0]):
        with tolerating("The model does not take the mapping as one argument, so it holds keywords.", CastplanError):
            run_eagerly(model, as_one_argument(batches[0]), device, model.parameters())
            batches = Mapped(as_one_argument, batches)

    def checked(batch: Batch) -> Batch:
        check_arguments(model, batch)
        return batch

    def fewest_ones(candidates: Iterable[Batch]) -> tuple[int, Batch]:
        return min(enumerate(candidates, 1), key=lambda numbered: _count_ones(numbered[1].tensors()))

    number, widest = fewest_ones(each_fitted(batches, checked))
    owner = entries.owner_of(model)
    fills_decoder = entries.name_of(model) == "forward" and huggingface.needs_decoder_inputs(owner, batches[0], device)
    if fills_decoder:
        batches = Spool(each_fitted(batches, lambda batch: huggingface.with_decoder_inputs(owner, batch, device)))
        number, widest = fewest_ones(batches)

    has_empty_samples = any(tensor.numel() == 0 for batch in batches for tensor in batch.tensors())
    try:
        program, example, small = _capture_widely(model, widest, device, dynamic_shapes, has_empty_samples)
    except ModelFailure as failure:
        failure.batch = number
        raise
    check_python_state(model, program, small)
    guard_call_forms(program, small)
    inputs = _flattened(batches, program)
    twins = twins_of(program)
    check_hidden_branches(twins, small, inputs)
    check_hidden_sizes(twins, without_ones(twins.sizes, list(small)), inputs)
    program.had_cache = had_cache and huggingface.can_generate(model)  # An encoder's config may name a cache too.
    if program.had_cache:
        program.notes.insert(0, huggingface.CACHE_NOTE)
    if had_cache:
        program.interface = replace(program.interface, defaults={**program.interface.defaults, "use_cache": False})
    if fills_decoder:
        program.notes.append(huggingface.DECODER_NOTE)
    return Captured(program, inputs, example)


def _capture_widely(
    model: nn.Module, batch: Batch, device: torch.device, dynamic_shapes: Any, has_empty_samples: bool = False
) -> tuple[CapturedProgram, Inputs, Inputs]:
    """Returns the program, the inputs that it was traced with, and those that further trials should start from."""

    def program_of(traced: Trace) -> CapturedProgram:
        program = CapturedProgram(traced.exported, traced.interface, device, model)
        program.notes += [traced.note] if traced.note else []
        program.traced_reads, program.traced_calls = traced.value_reads, traced.calls
        return program

    traced = trace(model, batch, device, dynamic_shapes)
    traced = without_harmless_branches(traced, partial(trace_once, model, batch, traced.attempt, dynamic_shapes))
    first = program_of(traced)
    example = first.interface.gather(*batch.map(torch.clone))
    check_same(first, example)

    def trace_again(inputs: Inputs, fix_ones: bool) -> Trace:
        return trace(model, first.interface.batch_of(inputs), device, fix_ones=fix_ones, unguarded=traced.unguarded)

    python = size_one.Model(
        capture=lambda inputs: program_of(trace_again(inputs, fix_ones=False)),
        conditions=lambda inputs: trace_again(inputs, fix_ones=True).interface.sizes.conditions,
        runs=lambda inputs: outcome_of(first, first.interface.batch_of(inputs)) is not None,
    )
    program, example = size_one.widen(first, example, python) if dynamic_shapes is None else (first, example)
    small = for_trials(program, example)
    guard_ones(program, without_ones(program.interface.sizes, small))
    size_one.admit_size_one(program, example, python, every_axis=dynamic_shapes is not None)
    # A custom kernel may crash on an empty tensor, so it gets one only if the samples have such.
    guard_zeros(program, small, may_try=has_empty_samples or not program.has_custom_operators)
    return program, example, small


def check_same(program: CapturedProgram, example: Inputs) -> None:
    try:
        error = difference(program.reference(example), program.observe(example))
    except OpFailure as failure:
        raise CastplanError(
            f"The model runs, but its captured graph fails at {failure.source}: {failure}. "
            "If that is a custom operator, check that its fake kernel gives the real shapes and dtypes."
        ) from failure
    if error > SAME:
        raise graph_differs(error)


def _flattened(batches: Sequence[Batch], program: CapturedProgram) -> Sequence[Inputs]:
    def flatten(batch: Batch) -> Inputs:
        return program.interface.flatten(*batch)

    for _ in each_fitted(batches, flatten, program.notes):
        pass  # A batch that does not fit should fail before the long steps.
    return Mapped(flatten, batches)


def _count_ones(values: Sequence[Any]) -> int:
    """A size of 0 or 1 hides what the model does with others, so the example should have few."""
    return sum(size <= 1 for value in values for size in getattr(value, "shape", ()))


def _device_of(values: Sequence[Any]) -> torch.device:
    return next((value.device for value in values if isinstance(value, torch.Tensor)), torch.device("cpu"))
