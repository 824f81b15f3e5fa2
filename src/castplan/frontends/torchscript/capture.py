"""Captures a ScriptModule, its file, or a Python model that only `torch.jit.script` can express."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CaptureError, CastplanError, did_you_mean, figure, summary
from castplan.base.log import log
from castplan.contracts.pins import pins_lifted
from castplan.frontends.eager_runs import run_eagerly
from castplan.frontends.torchscript import _compat
from castplan.frontends.torchscript.frozen import Frozen
from castplan.frontends.torchscript.program import ScriptProgram
from castplan.frontends.torchscript.running import failure_of, survey
from castplan.metrics.outputs import difference
from castplan.torchlib._compat import pytree
from castplan.torchlib.interface import by_name
from castplan.torchlib.program import Captured, Inputs
from castplan.torchlib.python_model import class_names, preserved
from castplan.torchlib.samples import Batch, each_fitted, read_batches
from castplan.torchlib.spool import Mapped
from castplan.torchlib.state import SAME, seeded
from castplan.torchlib.weights import check_precision


def load(path: Path) -> torch.jit.ScriptModule:
    try:
        with _compat.undeprecated():
            return torch.jit.load(path, map_location=None if torch.cuda.is_available() else "cpu")
    except Exception as error:  # torch's loader raises errors of many kinds for a damaged file.
        raise CastplanError(
            f"Cannot load {path} as TorchScript ({summary(error)}). If it uses custom operators, import their "
            "modules first (--import MODULE); otherwise write it again with torch.jit.save."
        ) from error


def capture_by_scripting(model: nn.Module, samples: object) -> Captured:
    try:
        with _compat.undeprecated(), pins_lifted(model) as pins, preserved(model):
            module = torch.jit.script(model)
    except Exception as error:  # The compiler reads the user's code, and raises errors of many kinds.
        raise CaptureError(summary(error)) from error
    return capture(module, {"forward": samples}, model, pins)


def capture(
    module: torch.jit.ScriptModule,
    samples: Mapping[str, object],
    model: nn.Module | None = None,
    pins: Sequence[str] = (),
) -> Captured:
    """`samples` are by method. `model` is the Python model that `module` was scripted from, if it is at hand."""
    check_precision(module.parameters())
    frozen = Frozen(module)
    tensors = [weight.tensor for weight in frozen.weights.values()]
    device = tensors[0].device if tensors else None
    for method in samples:
        if method not in frozen.methods:
            hint = did_you_mean(method, frozen.methods) or f" Its methods are: {', '.join(frozen.methods)}."
            raise CastplanError(f'The TorchScript module has no method "{method}".{hint} Name it in methods={{...}}.')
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
    seen = survey(frozen, list(samples), batches, device)
    classes = class_names(model) if model is not None else _class_names(module)
    reference = partial(_run_original, module, model, frozen, device=device)
    program = ScriptProgram(module, frozen, list(samples), seen, classes, pins, device, reference)
    for inputs in first_calls.values():
        _check_same(program, reference(inputs), inputs)
    if others := [name for name in frozen.methods if name not in samples and not name.startswith("_")]:
        program.notes.append(
            f"These methods had no samples: {', '.join(others)}. They still compute in FP32, from the weights as "
            "they are now stored, and were not verified. To convert them, pass methods={name: samples}."
        )
    return Captured(program, batches, batches[0])


def _bind(schema: Any, batch: Batch) -> Inputs:
    arguments = schema.arguments[1:]
    names = [argument.name for argument in arguments]
    given = {each.name: each.default_value for each in arguments if each.has_default_value()} | by_name(names, *batch)
    problems = [f'has no argument "{name}"' for name in given if name not in names]
    problems += [f'needs the argument "{name}"' for name in names if name not in given]
    if problems:
        raise CastplanError(
            f"{schema.name}({', '.join(names)}) {problems[0]}. Give each batch as a tuple of all the arguments, or as "
            "a mapping of their names. A list is read as several batches."
        )
    return [schema.name, *(given[name] for name in names)]


def _run_original(module: Any, model: nn.Module | None, frozen: Frozen, inputs: Inputs, device: torch.device) -> Any:
    method, *arguments = inputs
    if model is not None and method == "forward":
        return run_eagerly(model, Batch(tuple(arguments), {}), device, model.parameters() if frozen.state else ())
    module = copy.deepcopy(module) if frozen.state else module
    with seeded(device), _compat.unoptimised():
        try:
            return getattr(module, method)(*pytree.tree_map_only(torch.Tensor, torch.clone, arguments))
        except (RuntimeError, torch.jit.Error) as error:
            raise CastplanError(f"The FP32 model itself fails on the samples ({failure_of(error)}).") from error


def _check_same(program: ScriptProgram, expected: Any, inputs: Inputs) -> None:
    error = difference(expected, program.observe(inputs))
    if error > SAME:
        raise CastplanError(
            f"The frozen TorchScript graph does not compute what the model does (error {figure(error)} in FP32). "
            "Call model.eval() first, and check any code under torch.jit.is_scripting()."
        )


def _class_names(module: torch.jit.ScriptModule) -> dict[str, tuple[str, ...]]:
    return {path: (_compat.class_name(each),) for path, each in module.named_modules(remove_duplicate=False)}
