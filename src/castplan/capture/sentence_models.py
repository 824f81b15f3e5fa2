"""What sentence-transformers does around a transformers model: its prompts, its length limit and its pooling."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from castplan.base.embeddings import EMBEDDING, POOLING, TOKEN_STATES
from castplan.base.errors import CastplanError, summary
from castplan.base.generation import MASK, TOKENS
from castplan.inputs.interface import by_name
from castplan.models.checkpoints import Checkpoint

EMBEDDER, RERANKER = "SentenceTransformer", "CrossEncoder"
MODULES, OF_THE_TRANSFORMER, OF_THE_WHOLE = FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
WITHOUT_POOLING = "To work on the token states alone, write hf:ID#AutoModel."


class Listed(NamedTuple):
    """An entry of modules.json."""

    type: str
    folder: str


@dataclass(frozen=True)
class SentenceSettings:
    """The defaults are those of a checkpoint that sentence-transformers did not write."""

    checkpoint: Checkpoint
    kind: str = ""  # The class that loads it.
    modules: Sequence[Listed] = ()
    prompts: Sequence[str] = ("",)  # The first is the one that `encode` uses by default.
    most_tokens: int | None = None
    is_lowercased: bool = False

    @property
    def pools(self) -> bool:
        return self.kind == EMBEDDER and len(self.modules) > 1 and not self.modules[0].folder


def settings_in(checkpoint: Checkpoint) -> SentenceSettings:
    def read(name: str) -> Any:
        return json.loads(path.read_bytes()) if (path := checkpoint.file(name)) else {}

    try:
        if not (modules := [Listed(module["type"], module["path"]) for module in read(MODULES)]):
            return SentenceSettings(checkpoint)
        whole, transformer = read(OF_THE_WHOLE), read(OF_THE_TRANSFORMER)
        prompts = distinct_prompts(whole.get("prompts") or {}, whole.get("default_prompt_name"))
        text = transformer.get("max_seq_length"), bool(transformer.get("do_lower_case"))
        odd = [folder for _, folder in modules if Path(folder).name != folder or folder == ".."]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CastplanError(
            f"One of {', '.join(FILES)} in {checkpoint} is damaged ({summary(error)}). Save the model again."
        ) from error
    if odd:
        raise CastplanError(f"{MODULES} of {checkpoint} names {odd[0]!r}, which is no folder beside it. Mend that.")
    return SentenceSettings(checkpoint, whole.get("model_type") or EMBEDDER, modules, prompts, *text)


def distinct_prompts(prompts: dict[str, str | None], default_name: str | None) -> list[str]:
    """The default comes first, and is empty if there is none."""
    return list(dict.fromkeys(prompt or "" for prompt in (prompts.get(default_name or ""), *prompts.values())))


def sentence_class_of(model: object) -> str:
    """`EMBEDDER` or `RERANKER` for an object of that class, and otherwise empty."""
    library = sys.modules.get("sentence_transformers")
    return next((name for name in (EMBEDDER, RERANKER) if library and isinstance(model, getattr(library, name))), "")


def leaves_prompts_out(model: nn.Module) -> bool:
    """Whether its pooling skips the prompt's tokens, so that one graph can serve only one length of prompt."""
    return not all(getattr(module, "include_prompt", True) for module in model.modules())


class Pooling(nn.ModuleList):
    """The library's own modules that follow the transformer, from token states to one vector for each text."""

    skipped_tokens = 0  # The length of a prompt that is left out of the pooling.

    def forward(self, states: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        if self.skipped_tokens and mask is not None:
            mask = mask * (mask.cumsum(1) > self.skipped_tokens)
        features = {"token_embeddings": states} | ({} if mask is None else {MASK: mask})
        for module in self:
            features = module(features)
        return features[EMBEDDING]


def load_pooling(settings: SentenceSettings) -> Pooling:
    checkpoint, modules = settings.checkpoint, []
    try:
        from sentence_transformers.util import import_from_string
    except ImportError:
        raise CastplanError(
            f'The pooling of {checkpoint} needs sentence-transformers. Install the extra: pip install ".[hf]". '
            f"{WITHOUT_POOLING}"
        ) from None
    for name, folder in settings.modules[1:]:
        if not name.startswith("sentence_transformers."):
            raise CastplanError(
                f"{checkpoint} pools with code of its own ({name}), which is not run. Load it in Python, and give the "
                f"SentenceTransformer to castplan.convert. {WITHOUT_POOLING}"
            )
        subfolder = "/".join(filter(None, [checkpoint.subfolder, folder]))
        try:
            module_class: Any = import_from_string(name)
            modules.append(module_class.load(checkpoint.location, subfolder=subfolder, revision=checkpoint.revision))
        except Exception as error:  # The library raises errors of many kinds.
            raise CastplanError(
                f"Cannot load {folder} of {checkpoint} ({summary(error)}). Check that its files are there."
            ) from error
    return Pooling(modules).eval()


def add_pooling(model: nn.Module, pooling: Pooling) -> None:
    """The model keeps its class and the names of its weights, and then gives its token states and their embedding."""
    model.add_module(POOLING, pooling.to(next(model.parameters()).device))
    model.register_forward_hook(_with_embedding, with_kwargs=True)


def pooling_of(model: object) -> Pooling | None:
    return getattr(model, POOLING, None)


def _with_embedding(model: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: Any) -> dict[str, torch.Tensor]:
    mask = by_name((TOKENS, MASK), args[:2], kwargs).get(MASK)
    return {TOKEN_STATES[0]: outputs[0], EMBEDDING: getattr(model, POOLING)(outputs[0], mask)}
