"""How much of the packed float16 kernel's gain reaches a model that decodes under a `native` plan for short prompts?"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

import castplan
from benchmarks.manual import table
from benchmarks.models import TOKENS, few_inputs, load
from benchmarks.results import Figures
from benchmarks.timing import race, speed, speed_with_quartiles, timer

MODELS = ["distilgpt2"]


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=9)


def on_one_row(layers: list[tuple[int, Callable[[torch.Tensor], Any]]]) -> None:
    """Each layer comes with the width of its input."""
    for _ in range(TOKENS):
        for width, layer in layers:
            layer(torch.ones(1, width))


@torch.no_grad()
def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    model = load(name, keeps_cache=True)
    samples, (prompt, *_) = few_inputs(model)
    plan = castplan.convert(model, samples, target="native", dtype="float16", progress=False).plan
    decoding = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    calls = {"FP32": model.generate, "served": castplan.apply(model, plan).generate}
    calls = {side: partial(generate, **prompt, **decoding) for side, generate in calls.items()}

    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear | Conv1D)]
    matrices = [layer.weight.T.contiguous() if isinstance(layer, Conv1D) else layer.weight for layer in layers]
    widths, quantized = [matrix.shape[1] for matrix in matrices], torch.ops.quantized
    packed = (partial(quantized.linear_dynamic_fp16, W_prepack=quantized.linear_prepack_fp16(m)) for m in matrices)
    for side, kernels in {"FP32 layers": layers, "packed layers": packed}.items():
        calls[side] = partial(on_one_row, list(zip(widths, kernels, strict=True)))
    yield Path(name).name, race({side: timer(call) for side, call in calls.items()}, options.rounds)


def report(results: dict[str, Figures]) -> str:
    def cells(run: Figures) -> list[str]:
        layers, whole = (run["packed layers"], run["FP32 layers"]), (run["served"], run["FP32"])
        gain = (speed(*whole) - 1) / (speed(*layers) - 1)
        saving = (1 - 1 / speed(*whole)) / (1 - 1 / speed(*layers))
        return [speed_with_quartiles(*layers), speed_with_quartiles(*whole), f"{gain:.0%}", f"{saving:.0%}"]

    header = ["Model", "The kernel alone", "Decoding", "Share of its gain in speed", "Share of its saving in time"]
    return table(header, [[name, *cells(run)] for name, run in results.items()])
