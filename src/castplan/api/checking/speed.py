"""`check --time`: a file's speed against the FP32 model's, on the first batch."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from castplan.api.checking.files import OpenFile
from castplan.backends.runtimes import Session
from castplan.capture import huggingface
from castplan.inputs.samples import Batch
from castplan.process.processor import processor_of
from castplan.process.timing import Clock, seconds_for
from castplan.worker.session import seconds_per_call

_FP32 = "FP32"


@dataclass(frozen=True)
class Speed:
    fp32_seconds: float  # The time of one call of the model, in torch.
    seconds: dict[str, float]  # The time of one call of the file, by how it was run.
    speedups: dict[str, float]  # Each is above 1 where the file is faster.
    not_timed: tuple[str, ...]  # The ways of running it that only simulate a device.
    processor: str
    # For a folder that generates: the time until its first token, and its tokens a second after that.
    prompt_seconds: float | None = None
    tokens_per_second: float | None = None


def seconds_of_model(model: Any, call_model: Callable[[], Any]) -> float:
    """One round, on the CPU."""
    with _uncached(model):
        return seconds_per_call(call_model)


def _uncached(model: Any) -> AbstractContextManager[Any]:
    return huggingface.cache_off(model) if isinstance(model, nn.Module) else nullcontext()


def measure_speed(
    model: Any, call_model: Callable[[], Any], device: torch.device, files: Mapping[str, OpenFile]
) -> Speed:
    with _uncached(model):
        return speed_of(call_model, device, {how: (file.session, file.first_call) for how, file in files.items()})


def speed_of(call_model: Callable[[], Any], device: torch.device, calls: Mapping[str, tuple[Session, Batch]]) -> Speed:
    timers = {how: partial(file.time, call) for how, (file, call) in calls.items() if not file.runtime.is_simulation}
    timers[_FP32] = partial(seconds_per_call, partial(seconds_for, call_model, device))  # This waits for a GPU.
    seconds = Clock(device).compare_timers(timers, seconds=1.5, rounds=3)
    fp32 = seconds.pop(_FP32)
    speedups = {how: fp32 / own for how, own in seconds.items()}
    return Speed(fp32, seconds, speedups, tuple(how for how in calls if how not in seconds), processor_of(device))
