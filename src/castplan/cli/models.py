"""Loads the MODEL argument."""

import importlib
import os
import re
import sys
from operator import attrgetter
from pathlib import Path
from types import ModuleType

from torch import nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from castplan.base.errors import CastplanError, did_you_mean, summary
from castplan.cli.pretrained import Preprocessor, load_pretrained
from castplan.cli.weight_files import load_weights
from castplan.frontends.capture import load
from castplan.torchlib.devices import is_present, parse_device
from castplan.torchlib.python_model import user_line


def load_model(
    spec: str, weights: Path | None = None, device: str | None = None
) -> tuple[nn.Module | ExportedProgram, Preprocessor | None]:
    """The model goes to `device` only if this machine has it."""
    wanted = None if device is None else parse_device(device)
    model, preprocessor = _load(spec)
    if weights is not None:
        load_weights(model, weights)
    if wanted is not None and is_present(wanted):
        model = move_to_device_pass(model, wanted) if isinstance(model, ExportedProgram) else model.to(wanted)
    return model.eval() if isinstance(model, nn.Module) else model, preprocessor


def _load(spec: str) -> tuple[nn.Module | ExportedProgram, Preprocessor | None]:
    if spec.startswith("hf:"):
        return load_pretrained(spec.removeprefix("hf:"))
    if Path(spec).is_file() or spec.lower().endswith((".pt2", ".pt")):
        return load(Path(spec)), None
    if re.fullmatch(r"\w[\w.]*:\w[\w.]*", spec):
        return _from_factory(*spec.split(":")), None
    raise CastplanError(
        f'"{spec}" is not a model. Give a .pt2 or TorchScript file, package.module:factory, or hf:ID for a '
        "Hugging Face name or folder."
    )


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


def _from_factory(module_name: str, name: str) -> nn.Module | ExportedProgram:
    module = import_module(module_name)
    try:
        found = attrgetter(name)(module)
    except AttributeError:
        hint = did_you_mean(name, dir(module)) or " Name a function or class that returns the model."
        raise CastplanError(f'The module "{module_name}" has no "{name}".{hint}') from None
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
