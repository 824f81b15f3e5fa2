"""The model and the samples that a command works on, as the user named them. Nothing here imports torch."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.machinery import PathFinder
from itertools import groupby
from pathlib import Path
from typing import Literal

from castplan.base.errors import CastplanError
from castplan.cli.examples import TextOptions
from castplan.cli.pretrained_name import parse_name
from castplan.cli.sample_paths import ARRAYS, SOUND, TABLES, TEXT, sample_paths

IMPORTED_NAME = re.compile(r"\w[\w.]*:\w[\w.]*")  # package.module:name
# What loading reads from a Hugging Face folder. Other files there, such as an earlier result, may be replaced.
_PRETRAINED_FILES = (
    "*config*.json modules.json *.index.json *.safetensors pytorch_model*.bin tokenizer* vocab.* merges.txt *.model "
    "*.spm special_tokens_map.json added_tokens.json adapter_model.bin *.jinja */*.jinja *.codes normalizer.json"
).split()


@dataclass(frozen=True)
class Streaming:
    """How the samples form streams."""

    chunk: int | None  # How many values of a sound file make one step.
    carry: Mapping[str, int | str]


@dataclass(frozen=True)
class Subject:
    model: str
    samples: Sequence[Path]
    imports: Sequence[str]
    weights: Path | None
    device: str | None = None
    method: str | None = None  # The method that the samples are for, if that is not forward.
    streaming: Streaming | None = None
    text: TextOptions = field(default_factory=TextOptions)
    may_pool: bool = True  # Whether an hf: embedder gives its embedding, and not only its token states.

    @property
    def kind(self) -> Literal["pretrained", "file", "factory"]:
        if self.model.startswith("hf:"):
            return "pretrained"
        if Path(self.model).is_file():
            return "file"
        if self.model.lower().endswith((".pt2", ".pt", ".onnx")):
            raise CastplanError(f"There is no model file {self.model}. Check the path.")
        if IMPORTED_NAME.fullmatch(self.model):
            return "factory"
        raise CastplanError(
            f'"{self.model}" is not a model. Give a .pt2, TorchScript or ONNX file, package.module:factory, or '
            "hf:ID for a Hugging Face name or folder."
        )

    @cached_property
    def sample_files(self) -> list[Path]:
        return [path for group in self.sample_groups for path in group]

    @cached_property
    def sample_groups(self) -> list[list[Path]]:
        """The files of each folder, and of each run of files that are named one by one."""
        runs = groupby(enumerate(self.samples), lambda pair: pair[0] if pair[1].is_dir() else None)
        return [sample_paths([path for _, path in run]) for _, run in runs]

    def check(self) -> None:
        """Refuses what is wrong on the face of it, before the slow steps."""
        has_preprocessor = self.kind == "pretrained"
        if has_preprocessor:
            parse_name(self.model)
        for path in self.sample_files:
            if self.streaming and path.suffix.lower() in SOUND:
                if not self.streaming.chunk:
                    raise CastplanError(f"To make a stream of {path}, say how many values a step has: --chunk 512.")
            elif path.suffix.lower() not in ARRAYS and not has_preprocessor:
                raise CastplanError(
                    f"{path} needs a preprocessor, which only hf: models bring. Save the model's input tensors with "
                    "numpy.savez, named after its arguments."
                )
        self._check_text_options()
        if self.weights is not None and not self.weights.is_file():
            raise CastplanError(f"There is no weights file {self.weights}. Check the path.")

    def _check_text_options(self) -> None:
        suffixes = {path.suffix.lower() for path in self.sample_files}
        if len(self.text.columns) > (1 if self.text.is_chat else 2):
            raise CastplanError("Give --column once, or twice for pairs. With --chat, give it once.")
        if self.text.columns and suffixes.isdisjoint(TABLES):
            raise CastplanError(f"--column is for samples in {', '.join(TABLES)} files. Leave it out.")
        if self.text.is_chat and suffixes.isdisjoint((*TABLES, *TEXT)):
            raise CastplanError("--chat is for samples that are text. Leave it out.")
        if self.streaming and (self.text.is_chat or suffixes.intersection(TABLES)):
            raise CastplanError("Chats and the rows of a table are not the steps of a stream. Leave out --stream.")

    def inputs(self) -> Iterator[Path]:
        """The files that loading reads."""
        yield from self.sample_files
        yield from filter(None, [self.weights, *map(_source_of, self.imports)])
        if self.kind == "file":
            yield Path(self.model)
        elif self.kind == "factory":
            yield from filter(None, [_source_of(self.model.partition(":")[0])])
        else:
            folder = Path(parse_name(self.model).location)
            yield from (path for pattern in _PRETRAINED_FILES for path in folder.glob(pattern))


def _source_of(module: str) -> Path | None:
    """The module's file, found without running it or its packages."""
    folders, origin = [os.getcwd(), *sys.path], None
    for name in module.split("."):
        spec = PathFinder.find_spec(name, folders)
        if spec is None:
            return None
        origin = spec.origin
        folders = [os.path.join(folder, name) for folder in folders]
    return Path(origin) if origin else None
