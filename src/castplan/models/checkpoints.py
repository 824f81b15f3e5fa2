"""Finds the checkpoint that a transformers model was loaded from, and the tokenizer that belongs to it.

A model remembers only the name that it was loaded by, without the revision or the subfolder. So each checkpoint of
that name on this machine is compared with the model's table of tokens, whose rows are what a tokenizer must fit.
"""

import math
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import safetensors
import torch

from castplan.base.errors import CastplanError, first_few, summary
from castplan.base.log import tolerating

CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")

_SAMPLED_ROWS = 64  # They are spread over the table.
_TRAINED_APART = 0.7  # Fine-tuning moves a table by less than this share of its norm. An unrelated one is 1.4 away.
_CONFIGS_BELOW = (CONFIG, f"*/{CONFIG}", f"*/*/{CONFIG}", f"*/*/*/{CONFIG}")


class NoTokenizerError(CastplanError):
    """No tokenizer is known to be the model's. The message is a clause that says why."""


class Checkpoint(NamedTuple):
    location: str  # A folder, or a name on the hub.
    revision: str | None = None
    subfolder: str = ""  # Only for a name on the hub.

    def __str__(self) -> str:
        return "/".join(filter(None, [self.location, self.subfolder])) + (f"@{self.revision}" if self.revision else "")

    @property
    def options(self) -> dict[str, Any]:
        """For transformers' `from_pretrained`."""
        return {"revision": self.revision, "subfolder": self.subfolder}

    def file(self, name: str) -> Path | None:
        """The path of this file of the checkpoint, which is downloaded if need be."""
        from transformers.utils import cached_file

        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        found = cached_file(self.location, name, **self.options, **lenient)
        return None if found is None else Path(found)


_named: WeakKeyDictionary[Any, Checkpoint] = WeakKeyDictionary()


def is_cross_encoder(model: Any) -> bool:
    """sentence-transformers leaves a mark in the config of a model that scores pairs of texts."""
    marks = ("sentence_transformers", "sbert_ce_default_activation_function")
    return hasattr(model, "num_labels") and any(hasattr(model.config, mark) for mark in marks)


def remember_checkpoint(model: Any, checkpoint: Checkpoint) -> None:
    """For whoever loads a model, and so knows where its tokenizer is."""
    _named[model] = checkpoint


def checkpoint_of(model: Any) -> Checkpoint:
    if model in _named:
        return _named[model]
    name = model.name_or_path
    distances = {checkpoint: _distance(model, folder) for checkpoint, folder in _candidates(name)}
    if not distances:
        raise NoTokenizerError(
            f"{name} is no folder, and is not in the hub's cache" if name else "it has no checkpoint"
        )
    least = min(distances.values())
    if least > _TRAINED_APART:
        raise NoTokenizerError(f"its table of tokens has another size or other values than that of {name}")
    nearest = [with_shared_tokenizer(checkpoint) for checkpoint, distance in distances.items() if distance == least]
    if len(nearest) == 1:
        return nearest[0]
    tokenizers = {}
    for checkpoint in nearest:
        with tolerating("Another copy of these weights may have a tokenizer.", NoTokenizerError):
            tokenizers[checkpoint] = tokenizer_in(checkpoint)
    if not all(same_tokenizers(*pair) for pair in pairwise(tokenizers.values())):
        names = first_few(list(map(str, tokenizers)))
        raise NoTokenizerError(f"its weights are those of {names}, whose tokenizers differ")
    return next(iter(tokenizers), nearest[0])


def with_shared_tokenizer(checkpoint: Checkpoint) -> Checkpoint:
    """Models in the subfolders of a repository may share the tokenizer at its top, unless that has its own model."""
    top = checkpoint._replace(subfolder="")
    if checkpoint.subfolder and not checkpoint.file(TOKENIZER_CONFIG) and not top.file(CONFIG):
        checkpoint = top if top.file(TOKENIZER_CONFIG) else checkpoint
    if checkpoint.subfolder and os.path.isdir(checkpoint.location):
        return Checkpoint(os.path.join(checkpoint.location, checkpoint.subfolder))
    return checkpoint


def without_subfolder(checkpoint: Checkpoint) -> Checkpoint:
    """The subfolder as it lies in the hub's cache. transformers looks for named chat templates only at the top."""
    if not checkpoint.subfolder:
        return checkpoint
    from huggingface_hub import snapshot_download

    config = checkpoint.file(CONFIG) or checkpoint.file(TOKENIZER_CONFIG)
    if config is None:
        raise NoTokenizerError(f"{checkpoint} has none")
    # Any file that is not one of weights may be a part of the tokenizer.
    weights = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.onnx*", "*.gguf", "*.h5", "*.msgpack"]
    with tolerating("The hub is out of reach, so the files in its cache are used.", OSError):
        wanted = f"{checkpoint.subfolder}/*"
        snapshot_download(
            checkpoint.location, revision=checkpoint.revision, allow_patterns=wanted, ignore_patterns=weights
        )
    return Checkpoint(str(config.parent))


def tokenizer_in(checkpoint: Checkpoint) -> Any:
    """Where there are no files, transformers may make up a tokenizer with no words, so that is looked for."""
    import transformers

    checkpoint = without_subfolder(checkpoint)
    settings = None
    try:
        settings = checkpoint.file(TOKENIZER_CONFIG) or checkpoint.file("tokenizer.json")
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint.location, revision=checkpoint.revision, trust_remote_code=False
        )
    except Exception as error:  # transformers raises errors of many kinds.
        if settings is None:
            raise NoTokenizerError(f"{checkpoint} has none") from error
        if "trust_remote_code" in str(error):
            raise NoTokenizerError(f"that of {checkpoint} has code of its own, which is not run") from error
        raise CastplanError(
            f"Cannot load the tokenizer of {checkpoint} ({summary(error)}). Install the package that this names, or "
            "write the tokenizer again with save_pretrained."
        ) from error
    # A tokenizer of bytes reads no files.
    if tokenizer.vocab_files_names and tokenizer.get_vocab().keys() <= _special_tokens(tokenizer):
        raise NoTokenizerError(f"{checkpoint} has none")
    if settings is None and not any(map(checkpoint.file, tokenizer.vocab_files_names.values())):
        raise NoTokenizerError(f"{checkpoint} has none")
    return tokenizer


def same_tokenizers(first: Any, second: Any) -> bool:
    def behaviour(tokenizer: Any) -> tuple[Any, ...]:
        tokens = tokenizer.convert_ids_to_tokens(sorted(tokenizer.get_vocab().values())[:: _SAMPLED_ROWS + 1])
        text = " ".join(["It's 12.5 °C,\n  Café!", *map(str, tokens[:_SAMPLED_ROWS])])
        ends = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
        splits = None
        with tolerating("The tokenizer has no token for unknown words.", Exception):
            splits = tokenizer(text, verbose=False)["input_ids"]
        return tokenizer.get_vocab(), tokenizer.chat_template, ends, splits

    return behaviour(first) == behaviour(second)


def _special_tokens(tokenizer: Any) -> set[str]:
    return {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}


def _candidates(name: str) -> Iterator[tuple[Checkpoint, Path]]:
    """Each checkpoint on this machine that this name could have loaded, with the folder of its weights."""
    if os.path.isdir(name):
        tops: dict[str | None, Path] = {None: Path(name)}
    else:
        from huggingface_hub import constants

        snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
        tops = {folder.name: folder for folder in sorted(snapshots.glob("*"))}
    for revision, top in tops.items():
        for config in (config for pattern in _CONFIGS_BELOW for config in sorted(top.glob(pattern))):
            yield Checkpoint(name, revision, "/".join(config.parent.relative_to(top).parts)), config.parent


def _distance(model: Any, folder: Path) -> float:
    """How far the model's table of tokens is from the nearest tensor of its shape in this folder."""
    reader = model.get_decoder() if model.config.is_encoder_decoder else model
    try:
        table = (reader if hasattr(reader, "get_input_embeddings") else model).get_input_embeddings().weight
    except (NotImplementedError, AttributeError) as error:
        raise NoTokenizerError("it has no single table of tokens") from error
    rows = slice(None, None, max(len(table) // _SAMPLED_ROWS, 1))
    ours = table[rows].detach().cpu().float()
    distances = [math.inf]
    with tolerating("A file of weights cannot be read.", OSError, RuntimeError, safetensors.SafetensorError):
        for stored in _tensors_of_shape(folder, table.shape):
            theirs = stored[rows].to(table.dtype).float()
            distances.append(float((ours - theirs).norm() / theirs.norm()))
    return min(distances)


def _tensors_of_shape(folder: Path, shape: torch.Size) -> Iterator[torch.Tensor]:
    from transformers.modeling_utils import load_state_dict

    for path in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(path, "pt") as file:
            fitting = [name for name in file.keys() if tuple(file.get_slice(name).get_shape()) == shape]  # noqa: SIM118
            yield from map(file.get_tensor, fitting)
    for path in sorted(folder.glob("pytorch_model*.bin")):
        yield from (tensor for tensor in load_state_dict(str(path)).values() if tensor.shape == shape)
