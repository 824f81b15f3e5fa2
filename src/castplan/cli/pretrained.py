"""`hf:ID` models, and their own preprocessors for text, images and sound."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy
import torch
from torch import nn

from castplan.base.errors import CastplanError, summary

Features = Mapping[str, torch.Tensor]

_INPUT_KINDS = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_values": "sound",
    "input_features": "sound",
}


def load_pretrained(name: str) -> tuple[nn.Module, "Preprocessor"]:
    try:
        import transformers
    except ImportError:
        raise CastplanError('hf: models need transformers. Install the extra: pip install ".[hf]"') from None
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        # The class that the checkpoint was saved from has the right head; AutoModel has none.
        known = (getattr(transformers, architecture, None) for architecture in config.architectures or ())
        model_class = next(filter(None, known), transformers.AutoModel)
        model = model_class.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:  # transformers raises errors of many kinds.
        raise CastplanError(
            f"Cannot load hf:{name} ({summary(error)}). Check the name or folder, and the network. For a model "
            "with code of its own, write a function that loads it and pass package.module:function."
        ) from error
    return model.eval(), Preprocessor(name, model)


class Preprocessor:
    def __init__(self, name: str, model: Any) -> None:
        self._name = name
        self._model = model
        self._loaded: Any = None

    def text(self, lines: Sequence[str]) -> list[Features]:
        """One batch a line, and one of two rows with a token masked, so that batches and masks are tried too.

        Not a padded one: what a model gives for padding is read by nobody, and can be far more sensitive.
        """
        tokenizer = self._load("AutoTokenizer", "text")
        longest = min(tokenizer.model_max_length, getattr(self._model.config, "max_position_embeddings", 1 << 20))
        encode = partial(tokenizer, return_tensors="pt", truncation=True, max_length=longest)
        batches, pair = [encode([line]) for line in lines], encode([max(lines, key=len)] * 2)
        if len(lines) > 1 and "attention_mask" in pair and (length := pair["attention_mask"].shape[1]) > 2:
            pair["attention_mask"][1, length // 2] = 0
            batches.append(pair)
        return batches

    def image(self, image: Any) -> Features:
        return self._load("AutoImageProcessor", "images")(image, return_tensors="pt")

    def sound(self, waveform: numpy.ndarray, rate: int) -> Features:
        extractor = self._load("AutoFeatureExtractor", "sound")
        if rate != extractor.sampling_rate:
            length = max(round(len(waveform) * extractor.sampling_rate / rate), 1)
            resampled = numpy.fft.irfft(numpy.fft.rfft(waveform), length) * length / len(waveform)
            waveform = resampled.astype(numpy.float32)
        return extractor(waveform, sampling_rate=extractor.sampling_rate, return_tensors="pt")

    def _load(self, auto_class: str, kind: str) -> Any:
        import transformers

        takes = _INPUT_KINDS.get(self._model.main_input_name)
        if takes != kind:
            raise CastplanError(
                f"hf:{self._name} takes {takes or self._model.main_input_name}, not {kind}. Give samples of that "
                "kind, or a .npz file with arrays named after its arguments."
            )
        try:
            if self._loaded is None:
                self._loaded = getattr(transformers, auto_class).from_pretrained(self._name, trust_remote_code=False)
        except Exception as error:  # transformers raises errors of many kinds.
            raise CastplanError(
                f"Cannot load the preprocessor of hf:{self._name} ({summary(error)}). Preprocess the samples "
                "yourself and give them as .npz files."
            ) from error
        return self._loaded
