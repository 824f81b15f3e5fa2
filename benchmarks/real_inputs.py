"""Pretrained models with real inputs, for the benchmark and the tests.

Each loader returns the model, a few samples to convert from, and inputs of other sizes that no search sees.
"""

from typing import NamedTuple

import skimage.data
import torch
import transformers

# About 25 tokens each.
PROMPTS = [
    "Translate to German: The old lighthouse keeper climbed the stairs every evening to watch the ships come home.",
    "Answer the question. If a train leaves at nine and the journey takes three hours, at what time does it arrive?",
    "Summarize: The council met on Tuesday and agreed to repair the bridge, although nobody could say who would pay.",
    "Is this review positive or negative? The soup was cold, the waiter was rude, and we will not be going back.",
]
UNSEEN_PROMPTS = [
    "The committee's report, which took two years to write, concluded that the river had been polluted for decades.",
    "What a wonderful film!",
    "Explain in simple words why the sky is blue during the day but turns red and orange at sunset. Mention how "
    "light of different colours is scattered by the air, and give one example from everyday life that a child "
    "of eight could try at home with a glass of water, a little milk and a torch.",
]
UNSEEN_ANSWERS = [
    "The river was polluted.",
    "positive",
    "Blue light is scattered more than red light is, by the air.",
]


class Case(NamedTuple):
    model: torch.nn.Module
    samples: list[dict]
    unseen: list[dict]


class Logits(torch.nn.Module):
    """Positional inputs and one output, for the stock exporters."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).logits


def text_case(name, auto_class):
    model = auto_class.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def encode(texts):
        return tokenizer(texts, return_tensors="pt", padding=True)

    unseen = [dict(encode(texts)) for texts in (*UNSEEN_PROMPTS, UNSEEN_PROMPTS)]
    if model.config.is_encoder_decoder and model.can_generate():
        for batch, answers in zip(unseen, (*UNSEEN_ANSWERS, UNSEEN_ANSWERS), strict=True):
            batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(encode(answers).input_ids)
    return Case(model, [encode(prompt) for prompt in PROMPTS], unseen)


def image_case(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoImageProcessor.from_pretrained(name)

    def encode(*photos, **options):
        return dict(processor([getattr(skimage.data, photo)() for photo in photos], return_tensors="pt", **options))

    samples = [encode(photo) for photo in ("chelsea", "coffee", "rocket")]
    return Case(model, samples, [encode("astronaut"), encode("retina", "colorwheel", size={"shortest_edge": 160})])


def turn_cache_off(model):
    """So that every option does the same work."""
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False


def batched(batch, rows, seed=0):
    """One real input made into `rows` different ones: its tokens or its pixels are rotated."""
    shifts = range(seed * rows, (seed + 1) * rows)

    def rotated(tensor, shift):
        return tensor.roll(shift * (7 if tensor.is_floating_point() else 1), -1)

    return {key: torch.cat([rotated(value[:1], shift) for shift in shifts]) for key, value in batch.items()}


MODELS = {
    "distilgpt2": lambda: text_case("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    "flan-t5-small": lambda: text_case("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM),
    "distilbert-sst2": lambda: text_case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification,
    ),
    "resnet-50": lambda: image_case("microsoft/resnet-50"),
}
