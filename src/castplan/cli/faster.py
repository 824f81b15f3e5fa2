"""Tells whoever saved a `generic` file that is slower than FP32 how to get the fast one."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from castplan.api.checking.reference import reference_for
from castplan.api.checking.speed import seconds_of_model
from castplan.api.saving import Saved
from castplan.capture.onnx_file import OnnxFile
from castplan.core.targets import TARGETS
from castplan.inputs.samples import Batch
from castplan.process.state import isolated

# They choose the file, or hold the search to the slow result.
_REPLACED = ("-o", "--output", "--format", "--target", "--plan", "--save-plan", "--report")


def advice_on_speed(saved: Sequence[Saved], model: Any, first: Batch, method: str, command: Sequence[str]) -> list[str]:
    """`first` is the batch that the files were timed on, and `command` holds the arguments that made them."""
    if not (timed := [file for file in saved if file.seconds]):
        return []
    with isolated():
        fp32 = seconds_of_model(model, reference_for(model, torch.device("cpu"), set(), method)(first).call)
    slowest = max(timed, key=lambda file: file.seconds or 0)
    if (speed := fp32 / (slowest.seconds or fp32)) >= 1:
        return []
    target = next((name for name, target in TARGETS.items() if target.format == slowest.format), "native")
    format, suffix = ("torchscript", ".pt") if target == "native" else (slowest.format, slowest.path.suffix)
    path = slowest.path.with_name(f"{slowest.path.stem}-fast{suffix}")
    faster = ["castplan", *_without_replaced(command), "--target", target, "--format", format, "-o", str(path)]
    runtime = "ONNX Runtime" if isinstance(model, OnnxFile) else "torch"
    return [
        f"{slowest.path} is made to be small, and has {speed:.2g} times the speed of FP32 in {runtime} here. "
        "For the fastest file, run:",
        f"  {shlex.join(faster)}",
    ]


def _without_replaced(command: Sequence[str]) -> Iterator[str]:
    arguments = iter(command)
    for argument in arguments:
        if argument in _REPLACED:
            next(arguments)
        elif argument.partition("=")[0] not in _REPLACED and not argument.startswith("-o"):
            yield argument
