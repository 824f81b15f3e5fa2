"""Does a tolerance hold on batches that the search never saw, and how near is the predicted error?

The results run on emulated kernels, which round as real ones do, so that any CPU gives the figures in minutes.
"""

import random
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

import torch

import castplan
from benchmarks.errors import logits_error, usual_size
from benchmarks.manual import small, table
from benchmarks.models import USUAL, Batch, Encoder, crops, load
from benchmarks.results import Figures
from castplan.report.baselines import WideKernels

MODELS = USUAL
TOLERANCE, COUNTS, NEW_BATCHES = 1e-2, (2, 8), 40
OPENINGS = ["The film", "This small hotel", "Her second novel", "Our waiter", "The new update", "Last night's concert"]
VERDICTS = [
    "was a delight from start to finish",
    "is hard to recommend",
    "did what it had to, and little more",
    "left me cold",
    "is better than its reviews",
    "could have been worse",
    "arrived on a Tuesday",
    "has some fine moments and many dull ones",
]
ENDINGS = [".", ", although my brother disagrees.", ", and I would pay for it again.", ", but the price is absurd."]


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--dtypes", nargs="+", choices=["float16", "bfloat16"], default=["float16", "bfloat16"])
    parser.add_argument("--seed", type=int, default=0)


def batches_of_one(encoder: Encoder, chance: random.Random) -> Iterator[Batch]:
    if encoder.takes_pictures:
        yield from (encoder.pictures([crop]) for crop in crops(chance))
    sentences = [f"{opening} {verdict}{ending}" for opening, verdict, ending in product(OPENINGS, VERDICTS, ENDINGS)]
    for sentence in chance.sample(sentences, len(sentences)):
        yield encoder.texts([sentence], answers=[chance.choice(VERDICTS)])


@torch.no_grad()
def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    model = load(name)
    batches = list(islice(batches_of_one(Encoder(model), random.Random(options.seed)), max(COUNTS) + NEW_BATCHES))
    pairs = [(batch, model(**batch).logits) for batch in batches]

    def trial(dtype: str, count: int) -> Figures:
        result = castplan.convert(model, batches[:count], dtype=dtype, tolerance=TOLERANCE, progress=False)
        usual, report = usual_size(want for _, want in pairs[:count]), result.report
        with WideKernels():
            got = [(want, result.module(**batch).logits) for batch, want in pairs[-NEW_BATCHES:]]
        errors = [logits_error(*pair, usual) for pair in got]
        return {
            "misses": sum(error > TOLERANCE for error in errors),
            "worst": max(errors),
            "prediction": report.predicted_error / report.error if report.predicted_error and report.error else None,
            "weights": report.weight_ratio,
        }

    for dtype in options.dtypes:
        yield f"{Path(name).name} in {dtype}", {"trials": [trial(dtype, count) for count in COUNTS]}


def report(results: dict[str, Figures]) -> str:
    def ratio(number: float | None) -> str:
        return "none" if number is None else f"{number:.2f}"

    shown = {"misses": str, "worst": small, "prediction": ratio, "weights": ratio}
    rows = [
        [title, *(", ".join(show(trial[figure]) for trial in run["trials"]) for figure, show in shown.items())]
        for title, run in results.items()
    ]
    return table(
        ["Model", f"Misses in {NEW_BATCHES}", "Worst new error", "Predicted over verified error", "Weights"], rows
    )
