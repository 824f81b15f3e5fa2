"""The one set of pretrained models, with real inputs. Any other checkpoint's name or folder works as well."""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import skimage.data
import torch
import transformers

from benchmarks import texts

CHECKPOINTS = {
    "all-MiniLM-L6-v2": "sentence-transformers/all-MiniLM-L6-v2",
    "bart-large-mnli": "facebook/bart-large-mnli",
    "bert-base-NER": "dslim/bert-base-NER",
    "distilbert-sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilgpt2": "distilbert/distilgpt2",
    "flan-t5-small": "google/flan-t5-small",
    "resnet-50": "microsoft/resnet-50",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
USUAL = ["distilgpt2", "flan-t5-small", "distilbert-sst2", "resnet-50"]
PHOTOS = ["astronaut", "chelsea", "coffee", "rocket", "retina", "hubble_deep_field", "immunohistochemistry"]
SAMPLES, TOKENS = 64, 32

Batch = dict[str, torch.Tensor]


class Inputs(NamedTuple):
    samples: list[Batch]
    unseen: list[Batch]  # No tool is given these.


class FirstOutput(torch.nn.Module):
    """Positional inputs and the first output alone, so that every tool gets the same graph."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> Batch:
        name, output = next(iter(self.model(**dict(zip(self.names, inputs, strict=True))).items()))
        return {name: output}


def checkpoint_of(name: str) -> str:
    return CHECKPOINTS.get(name) or (str(Path(name).resolve()) if Path(name).is_dir() else name)


def load(name: str, keeps_cache: bool = False) -> Any:
    """By default it makes no key-value cache, so that every tool does the same work."""
    config = transformers.AutoConfig.from_pretrained(checkpoint_of(name))
    model = getattr(transformers, config.architectures[0]).from_pretrained(checkpoint_of(name), dtype=torch.float32)
    for module in model.modules():
        if not keeps_cache and hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False
    return model


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


class Encoder:
    """Makes a model's batches from texts or pictures."""

    def __init__(self, model: Any) -> None:
        self.model, self.takes_pictures = model, model.main_input_name == "pixel_values"
        if self.takes_pictures:
            self.processor = transformers.AutoImageProcessor.from_pretrained(model.name_or_path)
        else:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
            self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def pictures(self, pictures: list[Any], **options: Any) -> Batch:
        return dict(self.processor(pictures, return_tensors="pt", **options))

    def texts(self, given: list[str], most_tokens: int | None = None, answers: list[str] | None = None) -> Batch:
        """A model with an encoder and a decoder is given the answers too, or else the start of each text."""
        tokens = self.tokenizer(given, padding=True, truncation=True, max_length=most_tokens, return_tensors="pt")
        batch = {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}
        if self.model.config.is_encoder_decoder and self.model.can_generate():
            start = tokens.input_ids[:, : tokens.input_ids.shape[1] // 2]
            labels = self.tokenizer(answers, padding=True, return_tensors="pt").input_ids if answers else start
            batch["decoder_input_ids"] = self.model.prepare_decoder_input_ids_from_labels(labels)
        return batch


def crops(chance: random.Random) -> Iterator[Any]:
    photos = {name: getattr(skimage.data, name)() for name in PHOTOS}
    while True:
        photo = photos[chance.choice(PHOTOS)]
        side = chance.randint(min(photo.shape[:2]) // 2, min(photo.shape[:2]))
        top, left = (chance.randint(0, size - side) for size in photo.shape[:2])
        yield photo[top : top + side, left : left + side]


def few_inputs(model: Any, with_answers: bool = False) -> Inputs:
    """Four prompts or three photographs, one to a batch. The unseen ones have other sizes, and the last has several.

    castplan makes up a decoder's inputs where samples have none. For other tools, ask for them `with_answers`.
    """
    encoder = Encoder(model)
    if encoder.takes_pictures:
        singles = [encoder.pictures([getattr(skimage.data, name)()]) for name in PHOTOS[:4]]
        pair = encoder.pictures([skimage.data.retina(), skimage.data.colorwheel()], size={"shortest_edge": 160})
        return Inputs(singles[1:], [singles[0], pair])
    pairs = zip(texts.UNSEEN_PROMPTS, texts.UNSEEN_ANSWERS, strict=True)
    unseen = [encoder.texts([prompt], answers=[answer]) for prompt, answer in pairs]
    unseen.append(encoder.texts(texts.UNSEEN_PROMPTS, answers=texts.UNSEEN_ANSWERS))
    samples = [encoder.texts([prompt], answers=texts.UNSEEN_ANSWERS[:1]) for prompt in texts.PROMPTS]
    for batch in [] if with_answers else samples:
        batch.pop("decoder_input_ids", None)
    return Inputs(samples, unseen)


def many_inputs(model: Any, rows: int) -> tuple[Inputs, dict[str, list[Batch]]]:
    """Enough to calibrate on, and unseen ones of the same size. With them come some of other sizes and kinds."""
    encoder = Encoder(model)
    source = crops(random.Random(0)) if encoder.takes_pictures else iter(texts.paragraphs())

    def batches(count: int) -> list[Batch]:
        groups = (list(islice(source, rows)) for _ in range(max(count // rows, 1)))
        return [encoder.pictures(group) if encoder.takes_pictures else encoder.texts(group, TOKENS) for group in groups]

    inputs = Inputs(batches(SAMPLES), batches(max(2 * rows, 16)))
    if encoder.takes_pictures:
        return inputs, {"other sizes": [encoder.pictures(list(islice(source, 3)), size={"shortest_edge": 192})]}
    long_texts = [" ".join(islice(source, 3)) for _ in range(2)]
    return inputs, {
        "other sizes": [encoder.texts(list(islice(source, 3)), 12), encoder.texts(long_texts, 3 * TOKENS)],
        "other text": [encoder.texts(kind, TOKENS) for kind in texts.other_kinds(rows)],
    }
