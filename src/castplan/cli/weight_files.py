"""Reads the file given to --weights. No code in it is run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from castplan.base.errors import CastplanError, summary

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")


def load_weights(model: object, path: Path) -> None:
    if not isinstance(model, nn.Module):
        raise CastplanError("--weights cannot change an exported program. Load them before exporting it.")
    state, own = _read(path), model.state_dict(keep_vars=True)
    # DistributedDataParallel adds that prefix.
    if all(name.startswith("module.") and name not in own for name in state):
        state = {name.removeprefix("module."): tensor for name, tensor in state.items()}
    given = {id(own[name]) for name in state.keys() & own.keys()}  # A tied weight is stored under one name only.
    problems = {
        "lacks": [name for name, tensor in own.items() if id(tensor) not in given],
        "has no place for": [name for name in state if name not in own],
        "has another shape for": [name for name in state if name in own and state[name].shape != own[name].shape],
    }
    for problem, names in problems.items():
        if names:
            subject = "the model" if problem.endswith("place for") else "the file"
            raise CastplanError(
                f"{path} does not fit the model: {subject} {problem} {names[0]}"
                f"{f' and {len(names) - 1} more' if names[1:] else ''}. Give the state dict of this very model."
            )
    model.load_state_dict(state, strict=False)


def _read(path: Path) -> Mapping[str, torch.Tensor]:
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        state: Any = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise CastplanError(
            f"Cannot read the weights {path} ({summary(error)}). It must hold tensors alone: write it with "
            "torch.save(model.state_dict(), path) or as .safetensors."
        ) from error
    for key in _CHECKPOINT_KEYS:
        state = state[key] if isinstance(state, Mapping) and isinstance(state.get(key), Mapping) else state
    if not isinstance(state, Mapping) or not all(
        isinstance(name, str) and isinstance(value, torch.Tensor) for name, value in state.items()
    ):
        raise CastplanError(f"{path} is not a state dict. Write it with torch.save(model.state_dict(), path).")
    return state
