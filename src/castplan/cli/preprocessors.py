"""Turns text, images and sound into a model's inputs, in the way of the library that the model comes from."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy
import torch
from torch import nn
from torch.nn import functional

from castplan.base.errors import CastplanError, summary
from castplan.base.generation import MASK, TOKENS
from castplan.capture.huggingface import special_tokens
from castplan.capture.sentence_models import RERANKER, Pooling, SentenceSettings, leaves_prompts_out
from castplan.cli.examples import Chat, Example
from castplan.cli.pretrained_name import PretrainedName
from castplan.cli.terminal import note
from castplan.models.checkpoints import Checkpoint, NoTokenizerError, is_cross_encoder, tokenizer_in

Features = Mapping[str, torch.Tensor]

MOST_TOKENS = 32_768  # In one line of text, if the model's own limit is higher or it has none.
# A tokenizer reads all of a text before it cuts it, so it is given this many characters for each token that is kept.
CHARACTERS_PER_TOKEN = 32

_INPUT_KINDS = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_values": "sound",
    "input_features": "sound",
}
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # By the number of channels.


class Preprocessor:
    """It refuses every kind of sample. A subclass overrides the kinds that its models take."""

    def __init__(self, name: PretrainedName, takes: str, channels: int) -> None:
        self._name, self._takes, self._channels = name, takes, channels

    @property
    def image_mode(self) -> str:
        """Pillow's name for the channels that the model takes."""
        if self._channels not in _IMAGE_MODES:
            raise self._refusal("pictures", f"images of {self._channels} channels")
        return _IMAGE_MODES[self._channels]

    def text(self, example: Example) -> Features:
        raise self._refusal("text", self._takes)

    def padded(self, rows: Sequence[Features]) -> Features | None:
        """Several results of `text` as one batch. None if the model takes no padding."""
        raise self._refusal("text", self._takes)

    def padded_pair(self, first: str, second: str, as_example: Callable[[str], Example]) -> Features | None:
        """Two texts as one batch that has padding. The second is cut if need be."""
        shorter, longer = sorted((self.text(as_example(text)) for text in (first, second)), key=_length)
        while _length(shorter) >= _length(longer) and len(second) > 1:
            second = second[: len(second) // 2]
            shorter = self.text(as_example(second))
        return self.padded([longer, shorter]) if _length(shorter) < _length(longer) else None

    def image(self, image: Any) -> Features | torch.Tensor:
        raise self._refusal("images", self._takes)

    def sound(self, waveform: numpy.ndarray, rate: int) -> Features:
        raise self._refusal("sound", self._takes)

    def _refusal(self, kind: str, takes: str) -> CastplanError:
        return CastplanError(
            f"{self._name} takes {takes}, not {kind}. Give samples of that kind, or a .npz file with arrays named "
            "after its arguments."
        )


class TimmPreprocessor(Preprocessor):
    def __init__(self, name: PretrainedName, model: nn.Module) -> None:
        import timm.data

        settings = timm.data.resolve_model_data_config(model)
        super().__init__(name, "images", settings["input_size"][0])
        self._transform = timm.data.create_transform(**settings)

    def image(self, image: Any) -> torch.Tensor:
        return self._transform(image).unsqueeze(0)


class TransformersPreprocessor(Preprocessor):
    def __init__(
        self, name: PretrainedName, model: Any, tokenizer: Checkpoint, processor: Checkpoint, settings: SentenceSettings
    ) -> None:
        """`tokenizer` and `processor` say where those are."""
        configs = (module.config for module in model.modules() if hasattr(module, "config"))
        channels = next((config.num_channels for config in configs if hasattr(config, "num_channels")), 3)
        super().__init__(name, _INPUT_KINDS.get(model.main_input_name, model.main_input_name), channels)
        self._model, self._is_bare = model, model.base_model is model
        self._tokenizer_source, self._processor_source = tokenizer, processor
        self._loaded: Any = None
        self._settings, self._prompts = settings, cycle(settings.prompts)  # The texts take turns with the prompts.

    def fit_prompts_to(self, pooling: Pooling) -> None:
        default, *others = self._settings.prompts
        if not leaves_prompts_out(pooling):
            return
        self._prompts = cycle([default])
        if others:
            note(f"{self._name} does not pool its prompts, so the embedding is for its default prompt, {default!r}.")
        if default:
            tokenizer = self._load("AutoTokenizer", "text")
            tokens = tokenizer(default)[TOKENS]
            pooling.skipped_tokens = len(tokens) - (tokens[-1] in tokenizer.all_special_ids)

    def text(self, example: Example) -> Features:
        tokenizer = self._load("AutoTokenizer", "text")
        longest = length_limit(self._model, self._settings.most_tokens or tokenizer.model_max_length)
        characters = CHARACTERS_PER_TOKEN * longest
        if isinstance(example, list):  # The template adds the special tokens, and its end must stay.
            whole = tokenizer(
                [_templated(tokenizer, example)[-characters:]], return_tensors="pt", add_special_tokens=False
            )
            features = {name: row[:, -longest:] for name, row in whole.items()}
        else:
            kept = slice(-characters, None) if tokenizer.truncation_side == "left" else slice(characters)
            first, *second = self._single_or_pair(example)
            parts = (next(self._prompts) + first, *second)
            texts = [[text[kept].lower() if self._settings.is_lowercased else text[kept]] for text in parts]
            features = tokenizer(*texts, return_tensors="pt", truncation=True, max_length=longest)
        if _length(features) > MOST_TOKENS:
            raise CastplanError(
                f"It has more than {MOST_TOKENS} tokens, the limit for a line. Write one sample on each line, or give "
                "the tokens in a .npz file."
            )
        return features

    def padded(self, rows: Sequence[Features]) -> Features | None:
        tokenizer, length = self._load("AutoTokenizer", "text"), max(map(_length, rows))
        filler = self._padding_token(tokenizer)
        if MASK not in rows[0] or filler is None:
            return None
        fillers = {TOKENS: filler, "token_type_ids": tokenizer.pad_token_type_id}

        def filled(row: Features, name: str) -> torch.Tensor:
            missing = length - _length(row)
            sides = (missing, 0) if tokenizer.padding_side == "left" else (0, missing)
            return functional.pad(row[name], sides, value=fillers.get(name, 0))

        return {name: torch.cat([filled(row, name) for row in rows]) for name in rows[0]}

    def _single_or_pair(self, example: str | tuple[str, str]) -> Sequence[str]:
        if not isinstance(example, str):
            return example
        if is_cross_encoder(self._model) or self._settings.kind == RERANKER:
            raise CastplanError(
                f"{self._name} scores pairs of texts, and this is one text. Give a table with a column for each: "
                "--samples pairs.csv --column query --column passage."
            )
        return [example]

    def _padding_token(self, tokenizer: Any) -> int | None:
        """A model that generates is padded with its end token if need be. Any other may look for its own in a row."""
        stated = [tokenizer.pad_token_id, *special_tokens(self._model, "pad_token_id")]
        stand_ins = [tokenizer.eos_token_id, 0] if self._model.can_generate() or self._is_bare else []
        rows = getattr(self._model.config.get_text_config(), "vocab_size", math.inf)
        return next((token for token in (*stated, *stand_ins) if token is not None and 0 <= token < rows), None)

    def image(self, image: Any) -> Features:
        processor = self._load("AutoImageProcessor", "images")
        # Otherwise it would undo the choice of channels.
        options = {"do_convert_rgb": False} if getattr(processor, "do_convert_rgb", None) else {}
        return processor(image, return_tensors="pt", **options)

    def sound(self, waveform: numpy.ndarray, rate: int) -> Features:
        extractor = self._load("AutoFeatureExtractor", "sound")
        if rate != extractor.sampling_rate:
            length = max(round(len(waveform) * extractor.sampling_rate / rate), 1)
            resampled = numpy.fft.irfft(numpy.fft.rfft(waveform), length) * length / len(waveform)
            waveform = resampled.astype(numpy.float32)
        return extractor(waveform, sampling_rate=extractor.sampling_rate, return_tensors="pt")

    def _load(self, auto_class: str, kind: str) -> Any:
        import transformers

        if self._takes != kind:
            raise self._refusal(kind, self._takes)
        try:
            if self._loaded is None and kind == "text":
                self._loaded = tokenizer_in(self._tokenizer_source)
            elif self._loaded is None:
                self._loaded = getattr(transformers, auto_class).from_pretrained(
                    self._processor_source.location, **self._processor_source.options, trust_remote_code=False
                )
        except NoTokenizerError as error:
            raise CastplanError(
                f"Text needs a tokenizer, and {error}. Save one beside the model, or give the tokens as .npz files."
            ) from error
        except CastplanError:
            raise
        except Exception as error:  # transformers raises errors of many kinds.
            raise CastplanError(
                f"Cannot load the preprocessor of {self._name} ({summary(error)}). Preprocess the samples "
                "yourself and give them as .npz files."
            ) from error
        return self._loaded


def _length(features: Features) -> int:
    return features[TOKENS].shape[1]


def _templated(tokenizer: Any, chat: Chat) -> str:
    """The chat up to its last answer, which the model is to give itself."""
    if not tokenizer.chat_template:
        raise CastplanError("Its tokenizer has no chat template. Give plain prompts, and leave out --chat.")
    asked = chat[:-1] if len(chat) > 1 and chat[-1]["role"] == "assistant" else chat
    return tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)


def length_limit(model: Any, tokenizer_limit: float | None) -> int:
    """The most tokens that the model takes, or one more than `MOST_TOKENS` if that is less."""
    reader = model.get_encoder() if model.config.is_encoder_decoder else model
    config = getattr(reader, "config", model.config).get_text_config()
    stated = [getattr(config, key, None) for key in ("max_position_embeddings", "max_encoder_position_embeddings")]
    # A table of positions that has a row for padding counts its positions from the row after that.
    tables = [
        table.num_embeddings - table.padding_idx - 1
        for path, table in reader.named_modules()
        if path.endswith("position_embeddings") and isinstance(table, nn.Embedding) and table.padding_idx is not None
    ]
    # A model with no limit states None, -1 or a huge number.
    return int(min(limit for limit in (MOST_TOKENS + 1, tokenizer_limit, *stated, *tables) if limit and limit > 0))
