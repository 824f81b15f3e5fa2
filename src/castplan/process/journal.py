"""Keeps what a long conversion has measured in a folder, so that one which was stopped goes on from there."""

import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import torch

from castplan.base.files import replacing, writing
from castplan.base.log import tolerating

T = TypeVar("T")


@dataclass(frozen=True)
class Journal:
    folder: Path | None = None  # With none, nothing is kept.
    subject: str = ""  # It tells the model and the samples from any others.

    def recalled(self, key: object, measure: Callable[[], T], *classes: Any) -> T:
        """What `measure` gives, which may hold tensors, plain data and instances of `classes`."""
        if self.folder is None:
            return measure()
        about = repr((metadata.version("castplan"), torch.__version__, self.subject, key))
        path = self.folder / f"{hashlib.sha256(about.encode()).hexdigest()[:32]}.pt"
        if path.exists():
            damage = OSError, RuntimeError, pickle.UnpicklingError
            with (
                tolerating("A damaged entry is measured again.", *damage),
                torch.serialization.safe_globals([*classes]),
            ):
                return torch.load(path, mmap=True, weights_only=True)
        found = measure()
        with writing(self.folder):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds numbers that the samples gave.
        with replacing(path) as draft, draft.open("wb") as file:
            torch.save(found, file)
        return found
