"""Reads safetensors checkpoints one tensor at a time."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from castplan.base.errors import CastplanError, did_you_mean, summary
from castplan.base.files import PathLike
from castplan.contracts.terms import widened
from castplan.eager.fitting import tied_names


class Checkpoint:
    """One file, or a folder of shards."""

    def __init__(self, path: PathLike) -> None:
        self._path = Path(path)
        self._files: dict[str, Path] = {}
        for file in sorted(self._path.glob("*.safetensors")) if self._path.is_dir() else [self._path]:
            try:
                with safe_open(file, "pt") as contents:
                    self._files |= dict.fromkeys(contents.keys(), file)
            except (OSError, SafetensorError) as error:
                raise CastplanError(f"Cannot read {file} as safetensors ({summary(error)}). Check the path.") from error

    def read(self, names: list[str], shape: torch.Size) -> torch.Tensor:
        """A tied weight is saved under any of its names."""
        present = [name for name in names if name in self._files]
        remedy = "Give a checkpoint of this model, such as safetensors.torch.save_model writes."
        if not present:
            raise CastplanError(f'{self._path} holds no "{names[0]}".{did_you_mean(names[0], self._files)} {remedy}')
        name, tensor = present[0], self._tensor(present[0])
        if tensor.shape != shape:
            raise CastplanError(f"{name} in {self._path} has shape {tuple(tensor.shape)}, not {tuple(shape)}. {remedy}")
        for other in present[1:]:
            if not torch.equal(tensor, self._tensor(other)):
                raise CastplanError(f"The model ties {name} to {other}, but they differ in {self._path}. {remedy}")
        return tensor

    def find(self, name: str) -> torch.Tensor | None:
        return self._tensor(name) if name in self._files else None

    def digest(self, parameters: Mapping[str, torch.Tensor]) -> str | None:
        """What a plan's fingerprint would be for these parameters, once they are read from here."""
        digest = hashlib.sha256()
        for names in sorted(tied_names(parameters.items())):
            if not (present := [name for name in names if name in self._files]):
                return None
            weight = widened(self._tensor(present[0]))
            digest.update(weight.flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]

    def _tensor(self, name: str) -> torch.Tensor:
        with safe_open(self._files[name], "pt") as contents:  # An open file keeps every page that it has read.
            return contents.get_tensor(name).clone()
