"""Runs the FP32 model as it is, with no export, so that a fault of the exporter cannot hide in the reference."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.api.checking.matching import Declared, cast_input
from castplan.base.errors import CastplanError, summary
from castplan.frontends import huggingface
from castplan.frontends.eager_runs import run_eagerly
from castplan.fx.calling import interface_of
from castplan.torchlib.interface import by_name, positional_names
from castplan.torchlib.python_model import check_arguments, signature_of
from castplan.torchlib.samples import Batch
from castplan.torchlib.state import seeded
from castplan.torchlib.weights import check_precision

# Gives the arguments by name, in the model's order, and the outputs.
Reference = Callable[[Batch], tuple[dict[str, Any], Any]]


def reference_for(model: nn.Module | ExportedProgram, device: torch.device, notes: set[str]) -> Reference:
    check_precision(model.parameters())
    if isinstance(model, ExportedProgram):
        return _exported(model, device)
    if isinstance(model, torch.jit.ScriptModule):
        return _scripted(model, device)

    def run(batch: Batch) -> tuple[dict[str, Any], Any]:
        check_arguments(model, batch)
        with huggingface.cache_off(model):
            if huggingface.needs_decoder_inputs(model, batch, device):
                batch = huggingface.with_decoder_inputs(model, batch, device)
                notes.add(f"The samples had no {huggingface.DECODER_INPUT}, so greedy FP32 generation filled them.")
            outputs = run_eagerly(model, batch, device, ())
        signature = signature_of(model)
        positional = positional_names(signature, len(batch.args))
        return _in_order([*positional, *signature.parameters], by_name(positional, *batch)), outputs

    return run


def in_declared_dtypes(program: ExportedProgram) -> Callable[[Batch], Batch]:
    """An exported program knows its inputs' dtypes, which an array file may have wider or narrower."""
    interface = interface_of(program, None)
    dtypes = {slot.name: slot.dtype for slot in interface.slots}

    def cast(name: str | None, value: Any) -> Any:
        is_known = name is not None and isinstance(value, torch.Tensor)
        return cast_input(value, Declared(str(name), dtypes.get(str(name)))) if is_known else value

    def fitted(batch: Batch) -> Batch:
        names = dict(enumerate(interface.positional))
        args = tuple(cast(names.get(number), value) for number, value in enumerate(batch.args))
        return Batch(args, {name: cast(name, value) for name, value in batch.kwargs.items()})

    return fitted


def _exported(program: ExportedProgram, device: torch.device) -> Reference:
    interface, module = interface_of(program, None), program.module()

    def run(batch: Batch) -> tuple[dict[str, Any], Any]:
        batch = interface.batch_of(interface.flatten(*batch))
        return by_name(list(interface.arguments), *batch), run_eagerly(module, batch, device, ())

    return run


def _scripted(module: Any, device: torch.device) -> Reference:
    if not hasattr(module, "forward"):
        raise CastplanError("The TorchScript module has no forward method, which is the one that is checked.")
    names = [argument.name for argument in module.forward.schema.arguments[1:]]

    def run(batch: Batch) -> tuple[dict[str, Any], Any]:
        given = _in_order(names, by_name(names, *batch))
        try:
            with seeded(device):  # a copy, because a call may change its state
                return given, copy.deepcopy(module)(**Batch((), given).map(torch.clone).kwargs)
        except (RuntimeError, torch.jit.Error) as error:
            raise CastplanError(
                f"The FP32 model itself fails on the samples ({cause_of(error)}). It takes {', '.join(names)}."
            ) from error

    return run


def cause_of(error: Exception) -> str:
    """TorchScript puts its own traceback first and the cause last."""
    lines = str(error).strip().splitlines()
    return lines[-1].rstrip(". ") if "TorchScript interpreter" in str(error) else summary(error)


def _in_order(names: list[str], given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given} | given
