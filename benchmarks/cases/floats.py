"""How do castplan's modules compare with `.half()`, `.bfloat16()` and autocast, in error, size and speed?"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

import torch

import castplan
from benchmarks.models import USUAL, few_inputs, load
from benchmarks.results import Figures
from benchmarks.stock import compared, options_table
from castplan.inputs.samples import Batch
from castplan.report.comparison import Option, stock_options

MODELS = USUAL
report = options_table


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=5)


def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    model = load(name)
    samples, unseen = few_inputs(model)
    rivals = stock_options(model.to(options.device), [torch.float16, torch.bfloat16])
    for target in ("generic", "native"):
        rivals[f"castplan `{target}`"] = Option(castplan.convert(model, samples, target=target, progress=False).module)
    batches = [Batch((), batch).map(lambda tensor: tensor.to(options.device)) for batch in unseen]
    yield Path(name).name, {"options": compared(rivals, batches, options.device, options.rounds)}
