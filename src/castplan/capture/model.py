"""Chooses the frontend for a model."""

import os
import weakref
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.base.errors import CaptureError, CastplanError
from castplan.base.log import caught
from castplan.capture import entries, low_models, streams
from castplan.capture.eager_runs import run_eagerly
from castplan.capture.exported import capture as exported
from castplan.capture.exported.joined import join
from castplan.capture.exported.program import CapturedProgram
from castplan.capture.onnx_file import OnnxFile, onnx_file_for, onnx_frontend
from castplan.capture.selecting import OutputChoice, Selector
from castplan.capture.torchscript import capture as torchscript
from castplan.capture.torchscript.interpret import interpreted
from castplan.fx.calling import interface_of
from castplan.inputs.interface import positional_names
from castplan.inputs.samples import Batch, Stream, Streams, read_samples
from castplan.inputs.spool import Mapped
from castplan.models.python_model import signature_of
from castplan.programs.program import Captured
from castplan.weights.store import main_dtype


def is_torchscript(path: Path) -> bool:
    return zipfile.is_zipfile(path) and exported.archive_holds(path, "constants.pkl")


def load(path: Path) -> ExportedProgram | torch.jit.ScriptModule | OnnxFile:
    if not path.is_file():
        raise CastplanError(f"There is no model file {path}. Check the path.")
    return onnx_file_for(path) or (torchscript.load(path) if is_torchscript(path) else exported.load(path))


def finder_of(model: Any) -> Callable[[], Any]:
    """A function that gives the model again, or None once it is gone. It does not keep the model alive."""
    if isinstance(model, OnnxFile):
        return lambda: model
    return partial(load, Path(model).resolve()) if isinstance(model, str | os.PathLike) else weakref.ref(model)


def capture(
    model: object,
    samples: object,
    dynamic_shapes: Any = None,
    methods: Mapping[str, object] | None = None,
    outputs: Selector | Sequence[Selector] | None = None,
) -> Captured:
    if isinstance(model, str | os.PathLike) and not isinstance(model, OnnxFile):
        model = load(Path(model))
    if not isinstance(model, nn.Module | ExportedProgram | OnnxFile):
        raise CastplanError(
            "model must be an nn.Module, an ExportedProgram, a ScriptModule or the path of a .pt2, TorchScript or ONNX "
            f"file, not {type(model).__name__}."
        )
    given = {**({} if samples is None and methods else {"forward": samples}), **(methods or {})}
    read: dict[str, Any] = {name: read_samples(own) for name, own in given.items()}
    choice = None if outputs is None else OutputChoice(outputs)
    if not any(isinstance(own, Streams) for own in read.values()):
        return _capture_calls(model, read, dynamic_shapes, choice)

    notes: list[str] = []
    prepared = {name: _as_streams(model, name, own, choice, notes) for name, own in read.items()}
    in_a_row = [stream for own in prepared.values() for stream in own]
    try:
        steps = {name: streams.all_steps(own) for name, own in prepared.items()}
        captured = _capture_calls(model, steps, dynamic_shapes, choice, list(map(streams.length_of, in_a_row)))
    except CastplanError as error:
        raise streams.about_streams(error, in_a_row) from error.__cause__
    captured.program.notes += dict.fromkeys(notes)
    return streams.in_order(captured, in_a_row)


def argument_names(model: nn.Module | ExportedProgram | OnnxFile, method: str) -> list[str]:
    """The names of the arguments that may be given by position."""
    if isinstance(model, OnnxFile):
        return onnx_frontend().original(model.path, Batch((), {})).calling.names
    if isinstance(model, torch.jit.ScriptModule):
        return torchscript.argument_names(model, method)
    if isinstance(model, ExportedProgram):
        return list(interface_of(model, None).positional)
    return list(positional_names(signature_of(entries.method_entry(model, method, None)), 0))


def _as_streams(model: Any, method: str, samples: Any, choice: OutputChoice | None, notes: list[str]) -> list[Stream]:
    if not isinstance(samples, Streams):
        return [Stream(Mapped(samples.__getitem__, [number])) for number in range(len(samples))]
    if not any(stream.carry for stream in samples):
        return samples
    if isinstance(model, OnnxFile):
        run = partial(lambda batch: onnx_frontend().original(model.path, batch)(*batch.args, **batch.kwargs))
    elif isinstance(model, torch.jit.ScriptModule):
        run = partial(torchscript.run_afresh, model, method)
    else:
        entry = entries.method_entry(model.module() if isinstance(model, ExportedProgram) else model, method, choice)
        device = next((weight.device for weight in entry.parameters()), torch.device("cpu"))
        run = partial(lambda batch: run_eagerly(entry, batch.map(lambda tensor: tensor.to(device)), device, ()))
    names = argument_names(model, method)
    return [streams.with_first_values(stream, names, run, notes) for stream in samples]


def _capture_calls(
    model: nn.Module | ExportedProgram | OnnxFile,
    batches: Mapping[str, Sequence[Batch]],
    dynamic_shapes: Any,
    choice: OutputChoice | None,
    turns: Sequence[int] | None = None,
) -> Captured:
    """`turns` are the lengths of the streams, if the batches are their steps."""
    if isinstance(model, OnnxFile):
        if dynamic_shapes is not None or list(batches) != ["forward"]:
            raise CastplanError("An ONNX file has one graph, with its own sizes. Leave methods and dynamic_shapes out.")
        return onnx_frontend().capture(model.path, batches["forward"], choice)
    if isinstance(model, torch.jit.ScriptModule):
        if dynamic_shapes is not None:
            raise CastplanError("A TorchScript module takes the sizes it always did. Leave dynamic_shapes out.")
        if choice is None:
            return torchscript.capture(model, batches, turns=turns)
        for method in batches:
            torchscript.check_method(model, method)
        captured = _capture_entries(interpreted(model, *batches), batches, None, choice)
        captured.program.notes.append("Outputs were chosen, so the result is a plain module, not a ScriptModule.")
        return captured
    if isinstance(model, ExportedProgram):
        if others := batches.keys() - {"forward"}:
            raise CastplanError(
                f"An exported program holds forward alone, not {min(others)}. Convert the nn.Module that it was made "
                "from, or leave methods out."
            )
        if choice is None:
            return exported.capture(model, batches["forward"], dynamic_shapes)
        return _capture_entries(model.module(), batches, dynamic_shapes, choice)
    if low_models.is_low(model):
        in_fp32 = {name: low_models.batches_in_fp32(own) for name, own in batches.items()}
        captured = _capture_calls(low_models.in_fp32(model), in_fp32, dynamic_shapes, choice, turns)
        for program in getattr(captured.program, "programs", {"forward": captured.program}).values():
            if isinstance(program, CapturedProgram):
                program.take_low_inputs()
        captured.program.notes.append(low_models.NOTE.format(main_dtype(model.parameters())))
        return captured

    try:
        return _capture_entries(model, batches, dynamic_shapes, choice)
    except CaptureError as refusal:
        if dynamic_shapes is not None or choice is not None:
            raise
        caught("torch.export cannot capture the model, so torch.jit.script is tried.")
        try:
            captured = torchscript.capture_by_scripting(model, batches, turns)
        except CaptureError as error:
            raise CaptureError(f"{refusal}\ntorch.jit.script cannot take it either ({error}).") from refusal.__cause__
        why = str(refusal).splitlines()[0]
        note = f"The model went through torch.jit.script, so the result is a ScriptModule. {why}"
        captured.program.notes.insert(0, note)
        return captured


def _capture_entries(
    model: nn.Module, batches: Mapping[str, Sequence[Batch]], dynamic_shapes: Any, choice: OutputChoice | None
) -> Captured:
    """`dynamic_shapes` is for the first entry."""
    modules = {name: entries.method_entry(model, name, choice) for name in batches}
    captured: dict[str, Captured] = {}
    for name, module in modules.items():
        earlier = sum(len(method.batches) for method in captured.values())
        try:
            captured[name] = exported.capture(module, batches[name], None if captured else dynamic_shapes)
        except CastplanError as error:
            if name == "forward":
                raise
            number = None if error.batch is None else earlier + error.batch
            raise type(error)(f"The method {name} cannot be converted. {error}", batch=number) from error.__cause__
    if choice:
        choice.check()
    return captured["forward"] if list(captured) == ["forward"] else join(captured)
