"""The folder of a transformers model that does not generate, as Optimum and sentence-transformers load it."""

import inspect
import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from castplan.backends.writing.preprocessing import lacks_a_tokenizer, without_paths, write_preprocessing
from castplan.base.errors import CastplanError
from castplan.base.generation import MASK, TOKENS
from castplan.base.log import caught, tolerating
from castplan.base.scratch import Scratch
from castplan.capture.huggingface import is_pretrained
from castplan.capture.sentence_models import (
    EMBEDDER,
    FILES,
    MODULES,
    RERANKER,
    SentenceSettings,
    sentence_class_of,
    settings_in,
)
from castplan.models.checkpoints import (
    CONFIG,
    Checkpoint,
    NoTokenizerError,
    checkpoint_of,
    is_cross_encoder,
    tokenizer_in,
    without_subfolder,
)

# These classes move between versions. Optimum needs an older one, and all of them read the first spelling.
_MOVED_MODULE = re.compile(rb'"sentence_transformers\.[\w.]+\.(Transformer|Pooling|Normalize|Dense|LayerNorm)"')
_OPTIMUM = {"onnx": ("onnxruntime", "ORT"), "openvino": ("intel", "OV")}


def has_library(model: Any, method: str | None) -> bool:
    """Whether a name with no suffix is a folder for this model."""
    return method in (None, "forward") and (is_pretrained(model) or bool(sentence_class_of(model)))


class LibraryFolder:
    def __init__(self, given: Any, format: str, inputs: Collection[str]) -> None:
        """Refuses a file that the library would give less than the model reads. `inputs` are the file's."""
        kind = sentence_class_of(given)
        model = given.transformers_model if kind else given
        self._model, self._format, self._takes_text = model, format, model.main_input_name == TOKENS
        self._scores_pairs = kind == RERANKER or is_cross_encoder(model)
        if model.can_generate():
            raise CastplanError(
                f'A folder of {type(model).__name__} is loaded to generate. Convert with task="generate", or give a '
                "file's name, which ends in .onnx or .xml."
            )
        self._checkpoint, self._why_unknown = (self._saved(given), "") if kind else _checkpoint_or_cause(model)
        if missing := [name for name in self._needed_inputs() if name not in inputs]:
            raise CastplanError(
                f"The samples have no {' or '.join(missing)}, so the folder would ignore what its tokenizer gives "
                "there. Convert with all that the tokenizer gives."
            )

    def complete(self, folder: Path) -> list[str]:
        """Adds all but the model's own file, and gives notes on what is left out."""
        config = json.loads(self._model.config.to_json_string()) | {"architectures": [type(self._model).__name__]}
        (folder / CONFIG).write_text(json.dumps(without_paths(config), indent=2) + "\n", encoding="utf-8")
        if self._checkpoint is None:
            return [lacks_a_tokenizer(self._why_unknown)]
        checkpoint = without_subfolder(self._checkpoint)
        settings = settings_in(checkpoint)
        self._scores_pairs |= settings.kind == RERANKER
        if self._model.base_model is self._model or self._scores_pairs:
            _copy_sentence_modules(settings, folder)
        return write_preprocessing(checkpoint, folder, self._takes_text, needs_tokenizer=self._takes_text)

    def how_to_load(self, folder: Path) -> list[str]:
        if self._scores_pairs or (folder / MODULES).exists():
            name = RERANKER if self._scores_pairs else EMBEDDER
            return [f"from sentence_transformers import {name}", f"model = {name}(path, backend={self._format!r})"]
        package, prefix = _OPTIMUM[self._format]
        _, has_head, task = type(self._model).__name__.rpartition("For")
        task = "AudioClassification" if task == "SequenceClassification" and not self._takes_text else task
        name = f"{prefix}ModelFor{task if has_head else 'FeatureExtraction'}"
        return [f"from optimum.{package} import {name}", f"model = {name}.from_pretrained(path)"]

    def _saved(self, sentence_model: Any) -> Checkpoint:
        """Saves the model without the transformer's weights. Its prompts, limit and modules may be no checkpoint's."""
        self._scratch = Scratch()
        folder = str(self._scratch.path / "model")
        vars(self._model)["save_pretrained"] = lambda path, **_: self._model.config.save_pretrained(path)
        try:
            sentence_model.save(folder, create_model_card=False)
        finally:
            del vars(self._model)["save_pretrained"]
        return Checkpoint(folder)

    def _needed_inputs(self) -> list[str]:
        given = [MASK] if self._takes_text else []
        if self._takes_text and self._checkpoint:
            with tolerating("The folder will say that it has no tokenizer.", NoTokenizerError):
                given = tokenizer_in(self._checkpoint).model_input_names
        return [name for name in given if name in inspect.signature(self._model.forward).parameters]


def _checkpoint_or_cause(model: Any) -> tuple[Checkpoint | None, str]:
    try:
        return checkpoint_of(model), ""
    except NoTokenizerError as error:
        caught("No checkpoint is known by its table of tokens.")
        has_processor = model.main_input_name != TOKENS and model.name_or_path
        return (Checkpoint(model.name_or_path) if has_processor else None), str(error)


def _copy_sentence_modules(settings: SentenceSettings, folder: Path) -> None:
    """Without its pooling and its norm, a folder still loads, and gives other embeddings."""
    checkpoint, names = settings.checkpoint, [module.folder for module in settings.modules if module.folder]
    for name in FILES:
        if settings.modules and (found := checkpoint.file(name)):
            (folder / name).write_bytes(_MOVED_MODULE.sub(rb'"sentence_transformers.models.\1"', found.read_bytes()))
    source = Path(checkpoint.location)
    if names and not source.is_dir():
        from huggingface_hub import snapshot_download

        patterns = [f"{name}/*" for name in names]
        source = Path(snapshot_download(checkpoint.location, revision=checkpoint.revision, allow_patterns=patterns))
    for name in names:
        if (source / name).is_dir():  # A module with no settings may have no folder.
            shutil.copytree(source / name, folder / name, copy_function=shutil.copyfile)
