"""Whether a tolerance holds on batches that the search never saw, and how near the predicted error is.

python benchmarks/new_data.py [MODEL ...] [--seed N]

The results run on emulated kernels, which round as real ones do, so that any CPU gives the figures in minutes.
"""

import argparse
import itertools
import random
import warnings

import skimage.data
import torch
import transformers
from real_inputs import MODELS, turn_cache_off

import castplan
from castplan.report.baselines import WideKernels
from castplan.report.text import table

TOLERANCE = 1e-2
NEW_BATCHES = 40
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
PHOTOS = ["astronaut", "chelsea", "coffee", "rocket", "retina", "hubble_deep_field", "immunohistochemistry"]


def sentences(model, rng):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    every = list(itertools.product(OPENINGS, VERDICTS, ENDINGS))
    for opening, verdict, ending in rng.sample(every, len(every)):
        batch = dict(tokenizer(f"{opening} {verdict}{ending}", return_tensors="pt"))
        if model.config.is_encoder_decoder:
            answer = tokenizer(rng.choice(VERDICTS), return_tensors="pt").input_ids
            batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(answer)
        yield batch


def crops(model, rng):
    processor = transformers.AutoImageProcessor.from_pretrained(model.name_or_path)
    while True:
        photo = getattr(skimage.data, rng.choice(PHOTOS))()
        side = rng.randint(min(photo.shape[:2]) // 2, min(photo.shape[:2]))
        top, left = (rng.randint(0, size - side) for size in photo.shape[:2])
        yield dict(processor(photo[top : top + side, left : left + side], return_tensors="pt"))


def error(want, got, usual_norm):
    """The `logits` metric, as the manual defines it."""
    relative = (got - want).norm() / max(want.norm(), 0.5 * usual_norm * want.numel() ** 0.5)
    return float(max(relative, (got.softmax(-1) - want.softmax(-1)).abs().sum(-1).mean() / 2))


@torch.no_grad()
def rows_for(name, seed):
    model = MODELS[name]().model
    turn_cache_off(model)
    source = crops if model.main_input_name == "pixel_values" else sentences
    batches = list(itertools.islice(source(model, random.Random(seed)), 8 + NEW_BATCHES))
    wanted = [model(**batch).logits for batch in batches]
    for dtype, count in itertools.product(("float16", "bfloat16"), (2, 8)):
        result = castplan.convert(model, batches[:count], dtype=dtype, tolerance=TOLERANCE, progress=False)
        usual = torch.stack([logits.square().mean().sqrt() for logits in wanted[:count]]).median()
        with WideKernels():
            got = [result.module(**batch).logits for batch in batches[8:]]
        errors = [error(*pair, usual) for pair in zip(wanted[8:], got, strict=True)]
        report = result.report
        yield (
            f"{name}, {dtype}, {count} samples",
            f"{sum(each > TOLERANCE for each in errors)} of {len(errors)}",
            f"{max(errors):.1e}",
            f"{report.error:.1e}",
            f"{report.predicted_error / report.error:.2f}" if report.predicted_error else "-",
            f"{report.weight_ratio:.2f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    heading = ("", "Misses", "Worst new", "Verified", "Predicted / verified", "Weights")
    for name in arguments.models:
        print("\n".join(table([heading, *rows_for(name, arguments.seed)])), flush=True)


if __name__ == "__main__":
    main()
