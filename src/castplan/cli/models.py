"""Loads the MODEL argument."""

import importlib
import os
import sys
from collections.abc import Collection
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from castplan.base.errors import CastplanError, did_you_mean, summary
from castplan.capture.model import load
from castplan.capture.onnx_file import OnnxFile
from castplan.capture.sentence_models import Pooling, add_pooling
from castplan.cli.preprocessors import Preprocessor
from castplan.cli.pretrained import load_pretrained
from castplan.cli.pretrained_name import parse_name
from castplan.cli.subject import Subject
from castplan.cli.weight_files import load_weights
from castplan.metrics.outputs import Metric
from castplan.models.python_model import user_line
from castplan.process.devices import is_present, parse_device


class Model(NamedTuple):
    model: nn.Module | ExportedProgram | OnnxFile
    preprocessor: Preprocessor | None = None
    unloaded: Collection[str] = ()  # The names of weights that no file gave a value.
    pooling: Pooling | None = None  # It is added once the weights are loaded.


def load_model(subject: Subject) -> Model:
    """The model goes to the subject's device only if this machine has it."""
    wanted = None if subject.device is None else parse_device(subject.device)
    model, preprocessor, unloaded, pooling = _load(subject)
    if isinstance(model, OnnxFile):
        if subject.weights is not None:
            raise CastplanError("An ONNX file has its own weights. Leave --weights out.")
        return Model(model)
    if subject.weights is not None:
        load_weights(model, subject.weights)
        unloaded = ()
    if pooling is not None and isinstance(model, nn.Module):
        add_pooling(model, pooling)
    if wanted is not None and is_present(wanted):
        model = move_to_device_pass(model, wanted) if isinstance(model, ExportedProgram) else model.to(wanted)
    return Model(model.eval() if isinstance(model, nn.Module) else model, preprocessor, unloaded)


def _load(subject: Subject) -> Model:
    if subject.kind == "pretrained":
        return Model(*load_pretrained(parse_name(subject.model), subject.may_pool))
    if subject.kind == "file":
        return Model(load(Path(subject.model)))
    return Model(_from_factory(*subject.model.split(":")))


def import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # `python -m` searches there, and a console script does not.
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:  # The user's script may exit with 0, which would look like a pass.
        raise CastplanError(
            f'Cannot import "{name}": {summary(error)}.{user_line(error)}\n'
            "Give a module name without .py, and run from its folder or install it."
        ) from error


def load_metric(metric: str) -> Metric:
    """A metric's own name stays as it is, and module:function becomes that function."""
    if ":" not in metric:
        return metric
    wanted, (module_name, name) = "a function of the reference outputs and the outputs", metric.split(":")
    found = _found_in(module_name, name, wanted)
    if not callable(found):
        raise CastplanError(f"{metric} is a {type(found).__name__}. Name {wanted}.")
    return found


def _found_in(module_name: str, name: str, wanted: str) -> Any:
    module = import_module(module_name)
    try:
        return attrgetter(name)(module)
    except AttributeError:
        hint = did_you_mean(name, dir(module)) or f" Name {wanted}."
        raise CastplanError(f'The module "{module_name}" has no "{name}".{hint}') from None


def _from_factory(module_name: str, name: str) -> nn.Module | ExportedProgram:
    found = _found_in(module_name, name, "a function or class that returns the model")
    try:
        model = found if isinstance(found, nn.Module | ExportedProgram) else found()
    except (Exception, SystemExit) as error:  # The factory is the user's code.
        raise CastplanError(
            f"{module_name}:{name} failed: {summary(error)}.{user_line(error)}\n"
            "It is called with no arguments and must return the model."
        ) from error
    if not isinstance(model, nn.Module | ExportedProgram):
        raise CastplanError(f"{module_name}:{name} returned a {type(model).__name__}. It must return an nn.Module.")
    return model
