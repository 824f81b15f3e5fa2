"""A file that draws random numbers is verified through a twin with fixed ones, since each runtime draws its own."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from castplan.backends.writing.job import Job, Written
from castplan.fx import nodes
from castplan.fx.portable import Exportable
from castplan.fx.replacing import with_ops_replaced
from castplan.fx.simplify import is_random
from castplan.onnxlib.noise import with_fixed_noise
from castplan.programs.onnx_source import OnnxSource

_PERIOD = 4093  # It is prime, so that no axis repeats it in step.
_DRAW_ONLY_IN_TRAINING = ("aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu", "aten::rrelu", "aten::rrelu_")
_NOTE = "The model draws random numbers, so a twin of the file that has fixed ones was verified in its place."


def verified_without_noise(job: Job[Any], write: Callable[[Job[Any]], Written]) -> Written:
    written, twin = write(job), _twin_of(job)
    if twin is None:
        return written
    twin.path.parent.mkdir()
    return replace(written, cases=write(twin).cases, stand_in=twin.path, notes=[*written.notes, _NOTE])


def _twin_of(job: Job[Any]) -> Job[Any] | None:
    path: Path = job.path.parent / "fixed noise" / job.path.name
    if isinstance(job.source, OnnxSource):  # Its references were made with the same fixed numbers.
        model = with_fixed_noise(job.source.model)
        return None if model is job.source.model else replace(job, source=replace(job.source, model=model), path=path)
    source: Exportable = with_ops_replaced(job.source, _with_fixed_numbers)
    if source is job.source:
        return None
    # The module was compared with FP32 under one seed, so it is the file's reference here.
    cases = [replace(case, reference=source.outputs_for(case.batch), play=None) for case in job.cases]
    return replace(job, source=source, path=path, cases=cases)


def _with_fixed_numbers(node: fx.Node) -> Callable[..., Any] | None:
    name = nodes.name_of(node)
    if not name.startswith("aten::") or not is_random(node) or "dropout" in name or name in _DRAW_ONLY_IN_TRAINING:
        return None
    operator: Any = node.target
    offset = sum(map(ord, node.name))

    def fixed(*args: Any, **kwargs: Any) -> torch.Tensor:
        """The op itself gives the shape and the dtype. An op that draws indices gets zeros, which are always valid."""
        drawn = operator(*args, **kwargs)
        places = (torch.arange(drawn.numel(), device=drawn.device) + offset) % _PERIOD
        numbers = ((places * places % _PERIOD + 0.5) / _PERIOD).reshape(drawn.shape)
        is_continuous = drawn.is_floating_point() and "bernoulli" not in name
        numbers = (numbers if is_continuous else numbers > (0.5 if "bernoulli" in name else 1)).to(drawn.dtype)
        return drawn.copy_(numbers) if name.endswith("_") else numbers

    return fixed
