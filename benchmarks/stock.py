"""castplan's modules beside torch's own ways to lower a model, all in Python on one device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.errors import l2_error, logits_error
from benchmarks.manual import grid, small
from benchmarks.results import Figures
from benchmarks.timing import race, speed, timer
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
    def cells(options: dict[str, Figures]) -> Iterator[tuple[str, str]]:
        fp32 = options[FP32]
        for name, own in options.items():
            error, size = small(own["logits"]).replace("inf", "NaN"), own["bytes"] / fp32["bytes"]
            if name != FP32:
                yield name, f"{error}, {size:.2f}, {speed(own['seconds'], fp32['seconds']):.2f}"

    return grid("Error, size, speed", {model: dict(cells(run["options"])) for model, run in results.items()})
