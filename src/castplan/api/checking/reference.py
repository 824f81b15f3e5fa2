"""Runs the FP32 model as it is, with no export, so that a fault of the exporter cannot hide in the reference."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.api.checking.matching import cast_input
from castplan.backends.runtimes import Declared
from castplan.base.errors import CastplanError, cause_of
from castplan.capture import huggingface, low_models
from castplan.capture.eager_runs import call_model, run_eagerly
from castplan.capture.entries import method_entry
from castplan.capture.onnx_file import OnnxFile, onnx_frontend
from castplan.fx.calling import interface_of
from castplan.inputs.containers import unboxed
from castplan.inputs.interface import by_name, positional_names
from castplan.inputs.samples import Batch
from castplan.models.python_model import check_arguments, copy_of, signature_of
from castplan.process.state import seeded
from castplan.programs.program import chosen_entry
from castplan.weights.store import check_precision


class Referred(NamedTuple):
    """One batch's run through the FP32 model."""

    arguments: dict[str, Any]  # They are named, and in the model's order.
    outputs: Any
    call: Callable[[], Any]  # It makes the same call with nothing around it, for timing.
    is_flat: bool = False  # Whether each argument is one input of a file, even if it is a list.
    metric: tuple[str, str] | None = None  # A metric that suits the model better than "auto", and a note that says so.


Reference = Callable[[Batch], Referred]


def reference_for(
    model: nn.Module | ExportedProgram | OnnxFile,
    device: torch.device,
    notes: set[str],
    method: str = "forward",
    keeps_state: bool = False,
) -> Reference:
    """With `keeps_state`, each call sees the state that the last one left. The caller's model is never changed."""
    if isinstance(model, OnnxFile):
        chosen_entry(["forward"], method)
        return _from_onnx(model, str(device))
    if isinstance(model, nn.Module) and low_models.is_low(model):
        notes.add("The model is in half precision, so the reference is the same weights in FP32.")
        in_fp32 = reference_for(low_models.in_fp32(model), device, notes, method, keeps_state)
        return lambda batch: in_fp32(low_models.batch_in_fp32(batch))
    check_precision(model.parameters())
    if isinstance(model, ExportedProgram):
        chosen_entry(["forward"], method)
        return _exported(model, device, keeps_state)
    if isinstance(model, torch.jit.ScriptModule):
        return _scripted(model, device, method, keeps_state)
    model = method_entry(copy_of(model) if keeps_state else model, method, None)

    def run(batch: Batch) -> Referred:
        check_arguments(model, batch)
        with huggingface.cache_off(model):
            if method == "forward" and huggingface.needs_decoder_inputs(model, batch, device):
                batch = huggingface.with_decoder_inputs(model, batch, device)
                notes.add(f"The samples had no {huggingface.DECODER_INPUT}, so greedy FP32 generation filled them.")
            outputs = _run(model, batch, device, keeps_state)
        signature = signature_of(model)
        positional = positional_names(signature, len(batch.args))
        arguments = _in_order([*positional, *signature.parameters], by_name(positional, *batch))
        return Referred(arguments, outputs, partial(model, *unboxed(batch.args), **unboxed(batch.kwargs)))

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


def _from_onnx(file: OnnxFile, device: str) -> Reference:
    frontend, modules = onnx_frontend(), list[Any]()

    def run(batch: Batch) -> Referred:
        if not modules:
            modules.extend((frontend.original(file.path, batch, device), frontend.optimised(file.path, batch, device)))
        exact, fast = modules
        inputs = exact.calling.flatten(*batch)
        outputs = exact(*inputs)
        metric = ("spectral", frontend.SPECTRAL_NOTE) if frontend.synthesises_sound(exact, outputs) else None
        return Referred(
            dict(zip(exact.calling.names, inputs, strict=True)), outputs, partial(fast, *inputs), True, metric
        )

    return run


def _run(module: nn.Module, batch: Batch, device: torch.device, keeps_state: bool) -> Any:
    return call_model(module, batch, device) if keeps_state else run_eagerly(module, batch, device, ())


def _exported(program: ExportedProgram, device: torch.device, keeps_state: bool) -> Reference:
    interface, module = interface_of(program, None), copy_of(program.module()) if keeps_state else program.module()

    def run(batch: Batch) -> Referred:
        batch = interface.batch_of(interface.flatten(*batch))
        arguments, outputs = by_name(list(interface.arguments), *batch), _run(module, batch, device, keeps_state)
        return Referred(arguments, outputs, partial(module, *batch.args, **batch.kwargs))

    return run


def _scripted(module: Any, device: torch.device, method: str, keeps_state: bool) -> Reference:
    if not hasattr(module, method):
        raise CastplanError(f"The TorchScript module has no {method} method. Name the one to check with --method.")
    names = [argument.name for argument in getattr(module, method).schema.arguments[1:]]
    kept = copy.deepcopy(module) if keeps_state else None  # A call may change the module's state.

    def run(batch: Batch) -> Referred:
        given = _in_order(names, by_name(names, *batch))
        try:
            with seeded(device):
                own = copy.deepcopy(module) if kept is None else kept
                outputs = getattr(own, method)(**Batch((), given).map(torch.clone).kwargs)
        except (RuntimeError, torch.jit.Error) as error:
            raise CastplanError(
                f"The FP32 model itself fails on the samples ({cause_of(error)}). It takes {', '.join(names)}."
            ) from error
        return Referred(given, outputs, partial(getattr(module, method), **given))

    return run


def _in_order(names: list[str], given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given} | given
