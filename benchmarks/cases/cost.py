"""What does converting and saving for OpenVINO in float16 cost, beside a plain export with no check?"""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import castplan
from benchmarks.manual import table
from benchmarks.models import USUAL, FirstOutput, few_inputs, load, weight_bytes
from benchmarks.peers import plain_export
from benchmarks.processes import cost_of, in_fresh_process
from benchmarks.results import Figures
from benchmarks.timing import timed

MODELS = [*USUAL, "bart-large-mnli"]
LOOSER = 3e-2


def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    """Each side has a fresh process, so that neither gains from the other's caches."""
    plain = in_fresh_process(_exported, name, folder)
    yield Path(name).name, in_fresh_process(cost_of_converting, partial(_loaded, name), folder) | plain


def cost_of_converting(build: Callable[[], tuple[Any, Any]], folder: Path) -> Figures:
    """`build` gives the model and its samples."""

    def convert(model: torch.nn.Module, samples: Any) -> castplan.Conversion:
        result = castplan.convert(model, samples, target="openvino", dtype="float16", progress=False)
        result.save(folder / "model.xml")
        return result

    # The first run pays for the imports, and the second shows what the workers' own libraries take.
    for _ in range(2):
        _, libraries = cost_of(partial(convert, torch.nn.Linear(8, 8), torch.randn(2, 8)))
    model, samples = build()
    result, cost = cost_of(partial(convert, model, samples))
    return {
        "seconds": cost.seconds,
        "memory": cost.memory - libraries.memory,
        "unmapped memory": cost.unmapped_memory - libraries.unmapped_memory,
        "weight bytes": weight_bytes(model),
        "seconds for at": timed(partial(result.at, tolerance=LOOSER))[1],
        "error": result.report.error,
        "predicted error": result.report.predicted_error,
    }


def report(results: dict[str, Figures]) -> str:
    header = ["Model", "Time", "Against a plain export", "`at`, as a share of that time", "Memory"]
    rows = [
        [
            name,
            f"{run['seconds']:.0f} s",
            f"{run['seconds'] / run['plain seconds']:.1f}",
            f"{run['seconds for at'] / run['seconds']:.2f}",
            *(f"{run[kind] / run['weight bytes']:.1f}" for kind in ("memory", "unmapped memory")),
            f"{run['predicted error'] / run['error']:.2f}" if run["predicted error"] and run["error"] else "",
        ]
        for name, run in results.items()
    ]
    return table([*header, "Without mapped files", "Predicted over verified error"], rows)


@torch.no_grad()
def _loaded(name: str) -> tuple[Any, Any]:
    model = load(name)
    samples = few_inputs(model, with_answers=True).samples
    for weight in model.parameters():
        weight.sum()  # A mapped weight counts as memory only once it has been read.
    model(**samples[0])
    return model, samples


@torch.no_grad()
def _exported(name: str, folder: Path) -> Figures:
    model, (batch, *_) = _loaded(name)
    return {"plain seconds": plain_export(FirstOutput(model, list(batch)), batch, folder)["openvino"]}
