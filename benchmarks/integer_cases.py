"""Five pretrained models, with inputs to calibrate on and others that no tool sees.

The English texts are paragraphs of Python's own manual, and the code is its standard library.
"""

import inspect
import random
import textwrap
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import skimage.data
import torch
import transformers
from real_inputs import turn_cache_off

SAMPLES, TOKENS = 64, 32
PHOTOS = ["astronaut", "chelsea", "coffee", "rocket", "retina", "hubble_deep_field", "immunohistochemistry"]
GERMAN = [
    "Der Gemeinderat hat am Dienstag beschlossen, die alte Brücke über den Fluss zu erneuern.",
    "Niemand konnte allerdings sagen, wer die Arbeiten am Ende bezahlen soll und wie lange sie dauern.",
    "Meine Großmutter fährt jeden Sommer mit dem Zug an die Ostsee, weil sie das Fliegen nicht verträgt.",
    "Die Suppe war kalt, der Kellner unfreundlich, und wir werden das Gasthaus wohl nicht wieder besuchen.",
    "Forscher aus Heidelberg haben ein Verfahren entwickelt, mit dem sich Batterien schneller laden lassen.",
    "Nach dem Gewitter standen viele Keller unter Wasser, und die Feuerwehr war die ganze Nacht im Einsatz.",
]


class Main(torch.nn.Module):
    """Positional inputs and the first output alone, so that every tool gets the same graph."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        name, output = next(iter(self.model(**dict(zip(self.names, inputs, strict=True))).items()))
        return {name: output}


class Case(NamedTuple):
    model: Main
    samples: list[tuple]
    unseen: list[tuple]  # They are of the samples' kind and size.
    other_sizes: list[tuple]
    other_kinds: dict[str, tuple]


def paragraphs():
    found = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    prose = sorted(text for text in found if len(text.split()) >= 36 and text[0].isupper() and text.endswith("."))
    return random.Random(0).sample(prose, len(prose))


def text_case(name: str, auto_class, rows: int) -> Case:
    model, tokenizer = (
        auto_class.from_pretrained(name, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    turn_cache_off(model)
    names = ["input_ids", "attention_mask", *(["decoder_input_ids"] if model.config.is_encoder_decoder else [])]
    english = iter(paragraphs())

    def batch(texts, length=TOKENS):
        tokens = tokenizer(list(texts), truncation=True, max_length=length, return_tensors="pt")
        answer = [model.prepare_decoder_input_ids_from_labels(tokens.input_ids[:, : length // 2])] if names[2:] else []
        return tokens.input_ids, tokens.attention_mask, *answer

    def some(count=rows, joined=1):
        return [" ".join(next(english) for _ in range(joined)) for _ in range(count)]

    samples, unseen = ([batch(some()) for _ in range(count // rows)] for count in (SAMPLES, max(3 * rows, 16)))
    source = inspect.getsource(textwrap)
    others = {
        "code": [source[start:][:400] for start in range(600, 600 * (rows + 1), 600)],
        "German": [" ".join((GERMAN * 5)[start:][:3]) for start in range(rows)],
        "capitals": [text.upper() for text in some()],
    }
    other_sizes = [batch(some(3), 12), batch(some(2, joined=3), 96)]
    return Case(
        Main(model, names).eval(), samples, unseen, other_sizes, {kind: batch(texts) for kind, texts in others.items()}
    )


def image_case(name: str, rows: int) -> Case:
    model = transformers.AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
    processor, chance = transformers.AutoImageProcessor.from_pretrained(name), random.Random(0)
    photos = [getattr(skimage.data, photo)() for photo in PHOTOS]

    def crop(photo):
        side = chance.randint(min(photo.shape[:2]) // 2, min(photo.shape[:2]))
        top, left = (chance.randint(0, size - side) for size in photo.shape[:2])
        return photo[top : top + side, left : left + side]

    def batch(count=rows, **options):
        return (
            processor([crop(chance.choice(photos)) for _ in range(count)], return_tensors="pt", **options).pixel_values,
        )

    samples, unseen = ([batch() for _ in range(count // rows)] for count in (SAMPLES, max(2 * rows, 16)))
    return Case(Main(model, ["pixel_values"]).eval(), samples, unseen, [batch(3, size={"shortest_edge": 192})], {})


CASES: dict[str, Callable[[int], Case]] = {
    "all-MiniLM-L6-v2": lambda rows: text_case("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, rows),
    "distilgpt2": lambda rows: text_case("distilbert/distilgpt2", transformers.AutoModelForCausalLM, rows),
    "bert-base-NER": lambda rows: text_case("dslim/bert-base-NER", transformers.AutoModelForTokenClassification, rows),
    "flan-t5-small": lambda rows: text_case("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM, rows),
    "resnet-50": lambda rows: image_case("microsoft/resnet-50", rows),
}
