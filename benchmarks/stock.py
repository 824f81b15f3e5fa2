"""castplan's modules beside torch's own ways to lower a model, all in Python on one device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.errors import l2_error, logits_error
from benchmarks.manual import small, table
from benchmarks.results import Figures
from benchmarks.timing import race, speed_with_quartiles, timer
from castplan.inputs.samples import Batch
from castplan.report.comparison import FP32, Option, weight_bytes_of


def finished(call: Callable[[], object], device: torch.device) -> None:
    call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@torch.no_grad()
def compared(options: dict[str, Option], batches: list[Batch], device: torch.device, rounds: int) -> Figures:
    """Errors are the worst over the batches, and times are on the first."""

    def logits_of(option: Option) -> list[Any]:
        return [output if torch.is_tensor(output) else output["logits"] for output in map(option, batches)]

    want, figures = logits_of(options[FP32]), {}
    for name, option in options.items():
        got = logits_of(option)
        figures[name] = {"l2": max(map(l2_error, want, got)), "logits": max(map(logits_error, want, got))}
        figures[name]["bytes"] = weight_bytes_of(option.module)
    timers = {name: timer(partial(finished, partial(option, batches[0]), device)) for name, option in options.items()}
    return {name: figures[name] | {"seconds": seconds} for name, seconds in race(timers, rounds).items()}


def options_table(results: dict[str, Figures]) -> str:
    def cells(own: Figures, fp32: Figures) -> list[str]:
        errors = [small(own[metric]).replace("inf", "NaN or inf") for metric in ("l2", "logits")]
        return [*errors, f"{own['bytes'] / fp32['bytes']:.2f}", speed_with_quartiles(own["seconds"], fp32["seconds"])]

    rows = [
        [model, name, *cells(own, run["options"][FP32])]
        for model, run in results.items()
        for name, own in run["options"].items()
        if name != FP32
    ]
    return table(["Model", "Option", "L2 error", "Logits error", "Weights", "Speed"], rows)
