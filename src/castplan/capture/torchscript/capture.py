"""Captures a ScriptModule, its file, or a Python model that only `torch.jit.script` can express."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CaptureError, CastplanError, did_you_mean, figure, first_few, summary
from castplan.base.log import log
from castplan.capture.entries import method_entry
from castplan.capture.torchscript import _compat
from castplan.capture.torchscript.frozen import Frozen
from castplan.capture.torchscript.original import Original, run_method
from castplan.capture.torchscript.program import ScriptProgram
from castplan.capture.torchscript.running import survey
from castplan.capture.torchscript.skipped import check_skipped_by_scripting
from castplan.contracts.pins import pins_lifted
from castplan.inputs.interface import by_name
from castplan.inputs.samples import Batch, each_fitted, read_batches
from castplan.inputs.spool import Mapped
from castplan.metrics.outputs import difference, named_outputs
from castplan.models.python_model import class_names, preserved
from castplan.process.state import SAME
from castplan.programs.program import Captured, Inputs
from castplan.weights.store import check_precision


def load(path: Path) -> torch.jit.ScriptModule:
    try:
        with _compat.undeprecated():
            return torch.jit.load(path, map_location=None if torch.cuda.is_available() else "cpu")
    except Exception as error:  # torch's loader raises errors of many kinds for a damaged file.
        raise CastplanError(
            f"Cannot load {path} as TorchScript ({summary(error)}). If it uses custom operators, import their "
            "modules first (--import MODULE); otherwise write it again with torch.jit.save."
        ) from error


def capture_by_scripting(model: nn.Module, samples: Mapping[str, object], turns: Sequence[int] | None) -> Captured:
    try:
        with _compat.undeprecated(), pins_lifted(model) as pins, preserved(model):
            module = torch.jit.script(model)
    except Exception as error:  # The compiler reads the user's code, and raises errors of many kinds.
        raise CaptureError(summary(error)) from error
    if missing := [method for method in samples if method not in _compat.method_names(module)]:
        raise CaptureError(f"{missing[0]} is not marked with @torch.jit.export")
    captured = capture(module, samples, model, pins, turns)
    for method in samples:
        calls = (inputs[1:] for inputs in captured.batches if inputs[0] == method)
        check_skipped_by_scripting(method_entry(model, method, None), calls, captured.program.device)
    return captured


def argument_names(module: torch.jit.ScriptModule, method: str) -> list[str]:
    check_method(module, method)
    return [argument.name for argument in getattr(module, method).schema.arguments[1:]]


def run_afresh(module: torch.jit.ScriptModule, method: str, batch: Batch) -> Any:
    device = next((weight.device for weight in module.parameters()), torch.device("cpu"))
    inputs = _bind(getattr(module, method).schema, batch.map(lambda tensor: tensor.to(device)))
    return run_method(copy.deepcopy(module), inputs, device)


def capture(
    module: torch.jit.ScriptModule,
    samples: Mapping[str, object],
    model: nn.Module | None = None,
    pins: Sequence[str] = (),
    turns: Sequence[int] | None = None,
) -> Captured:
    """`samples` are by method. `model` is the Python model that `module` was scripted from, if it is at hand.

    `turns` are the lengths of the streams, if the samples are their steps.
    """
    check_precision(module.parameters())
    frozen = Frozen(module)
    tensors = [weight.tensor for weight in frozen.weights.values()]
    device = tensors[0].device if tensors else None
    for method in samples:
        check_method(module, method)
    spools = {method: read_batches(given, device) for method, given in samples.items()}
    calls = [(method, position) for method, spool in spools.items() for position in range(len(spool))]

    def bound(call: Any) -> Inputs:
        method, position = call
        return _bind(frozen.methods[method].schema, spools[method][position])

    batches = Mapped(bound, calls)
    first_calls: dict[str, Inputs] = {}
    for inputs in each_fitted(calls, bound):
        first_calls.setdefault(inputs[0], inputs)
    device = device or Batch(tuple(batches[0]), {}).tensors()[0].device

    log.info("Running %d batches through the frozen TorchScript graph to find its dtypes.", len(batches))
    seen = survey(frozen, list(samples), batches, turns or [1] * len(batches), device)
    classes = class_names(model) if model is not None else _class_names(module)
    reference = Original(module, model, bool(frozen.state), device)
    program = ScriptProgram(module, frozen, first_calls, seen, classes, pins, device, reference)
    for inputs in first_calls.values():
        _check_same(program, reference(inputs), inputs)
    if others := [name for name in frozen.methods if name not in samples and not name.startswith("_")]:
        program.notes.append(
            f"These methods had no samples: {', '.join(others)}. One that reads a weight that is now low raises an "
            "error, and any other is unchanged. To convert them, pass methods={name: samples}."
        )
    return Captured(program, batches, batches[0])


def _bind(schema: Any, batch: Batch) -> Inputs:
    arguments = schema.arguments[1:]
    names = [argument.name for argument in arguments]
    defaults = {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}
    given = defaults | by_name(names, *batch)
    problems = [f'has no argument "{name}"' for name in given if name not in names]
    problems += [f'needs the argument "{name}"' for name in names if name not in given]
    if problems:
        raise CastplanError(
            f"{schema.name}({', '.join(names)}) {problems[0]}. Give each batch as a tuple of all the arguments, or as "
            "a mapping of their names. A list is read as several batches."
        )
    return [schema.name, *(given[name] for name in names)]


def check_method(module: torch.jit.ScriptModule, method: str) -> None:
    if method not in (known := _compat.method_names(module)):
        hint = did_you_mean(method, known) or f" Its methods are: {', '.join(known)}."
        raise CastplanError(f'The TorchScript module has no method "{method}".{hint} Name it in methods={{...}}.')


def _check_same(program: ScriptProgram, expected: Any, inputs: Inputs) -> None:
    actual = program.observe(inputs)
    error = difference(expected, actual)
    if error > SAME:
        raise CastplanError(
            f"The frozen TorchScript graph does not compute what the model does (error {figure(error)} in FP32). "
            "Call model.eval() first, and check any code under torch.jit.is_scripting()."
        )
    before, after = ([name for name, _ in named_outputs(outputs)] for outputs in (expected, actual))
    if before != after:
        program.notes.append(
            f"Under TorchScript the model's own code arranges its outputs differently: the result gives "
            f"{first_few(after)}, where the Python model gives {first_few(before)}."
        )


def _class_names(module: torch.jit.ScriptModule) -> dict[str, tuple[str, ...]]:
    return {path: (_compat.class_name(inner),) for path, inner in module.named_modules(remove_duplicate=False)}
