"""Chooses the frontend for a model."""

import os
import weakref
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.base.errors import CaptureError, CastplanError
from castplan.base.log import caught
from castplan.frontends import low_models
from castplan.frontends.exported import capture as exported
from castplan.frontends.exported.program import CapturedProgram
from castplan.frontends.torchscript import capture as torchscript
from castplan.torchlib.program import Captured
from castplan.torchlib.samples import read_batches
from castplan.torchlib.weights import main_dtype


def is_torchscript(path: Path) -> bool:
    return zipfile.is_zipfile(path) and exported.archive_holds(path, "constants.pkl")


def load(path: Path) -> ExportedProgram | torch.jit.ScriptModule:
    if not path.is_file():
        raise CastplanError(f"There is no model file {path}. Check the path.")
    return torchscript.load(path) if is_torchscript(path) else exported.load(path)


def finder_of(model: Any) -> Callable[[], Any]:
    """A function that gives the model again, or None once it is gone. It does not keep the model alive."""
    return partial(load, Path(model).resolve()) if isinstance(model, str | os.PathLike) else weakref.ref(model)


def capture(model: object, samples: object, dynamic_shapes: Any, methods: Mapping[str, object] | None) -> Captured:
    if isinstance(model, str | os.PathLike):
        model = load(Path(model))
    if not isinstance(model, nn.Module | ExportedProgram):
        raise CastplanError(
            "model must be an nn.Module, an ExportedProgram, a ScriptModule or the path of a .pt2 or TorchScript "
            f"file, not {type(model).__name__}."
        )
    if isinstance(model, torch.jit.ScriptModule):
        if dynamic_shapes is not None:
            raise CastplanError("A TorchScript module takes the sizes it always did. Leave dynamic_shapes out.")
        forward = {} if samples is None and methods else {"forward": samples}
        return torchscript.capture(model, {**forward, **(methods or {})})
    if methods:
        raise CastplanError("methods is for TorchScript modules. Convert torch.jit.script(model), or leave it out.")
    if isinstance(model, nn.Module) and low_models.is_low(model):
        batches = low_models.batches_in_fp32(read_batches(samples, None))
        captured = capture(low_models.in_fp32(model), batches, dynamic_shapes, None)
        if isinstance(captured.program, CapturedProgram):
            captured.program.take_low_inputs()
        captured.program.notes.append(low_models.NOTE.format(main_dtype(model.parameters())))
        return captured
    if isinstance(model, ExportedProgram) or dynamic_shapes is not None:
        return exported.capture(model, samples, dynamic_shapes)

    batches = read_batches(samples, None)  # They may have to serve both frontends.
    try:
        return exported.capture(model, batches, None)
    except CaptureError as refusal:
        caught("torch.export cannot capture the model, so torch.jit.script is tried.")
        try:
            captured = torchscript.capture_by_scripting(model, batches)
        except CaptureError as error:
            raise CaptureError(f"{refusal}\ntorch.jit.script cannot take it either ({error}).") from refusal.__cause__
        why = str(refusal).splitlines()[0]
        note = f"The model went through torch.jit.script, so the result is a ScriptModule. {why}"
        captured.program.notes.insert(0, note)
        return captured
