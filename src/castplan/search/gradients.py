"""Measures the gradients that a plan gives in training, against FP32's."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from castplan.base.errors import CastplanError, summary
from castplan.capture import low_models
from castplan.contracts.terms import LOW, floats_in, map_floats
from castplan.core.plan import Plan
from castplan.eager.training.following import followed
from castplan.eager.training.orders import Orders, orders_for
from castplan.eager.training.step import Gradients, Loss, is_finite, modes_for_training, run_step
from castplan.inputs.samples import Batch, Streams
from castplan.models.python_model import user_line
from castplan.process._compat import TorchDispatchMode, operator_name
from castplan.process.state import seeded

LEAST_SCALE = 2.0**10  # The promise holds from this loss scale up.
# A scale that is no power of two changes every rounding. A gradient that then moves by this share is only noise.
_ODD_SCALE, _NOISE = 3.0, 1e-2
_SLOW_ON_A_CPU = frozenset(f"aten::{name}" for name in "mm addmm bmm baddbmm convolution convolution_backward".split())


class Reference(NamedTuple):
    gradients: Gradients
    sizes: Mapping[str, float]  # What each weight's error is measured against.


class GradientJudge:
    def __init__(self, model: nn.Module, batches: Sequence[Batch] | Streams, loss: Loss) -> None:
        if isinstance(batches, Streams):
            raise CastplanError("With loss=, the samples are plain batches, not streams.")
        self.model, self.batches, self._loss = model, batches, loss
        self._device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
        self.original = low_models.in_fp32(model) if low_models.is_low(model) else model
        self._modes = {version: modes_for_training(version) for version in (model, self.original)}
        self._sizes: dict[int, Mapping[str, float]] = {}
        self.reference = lru_cache(maxsize=2)(self._reference)  # Each is as large as the weights.
        self.reference(0)  # A loss that is of no use should fail before the long steps.

    def errors(self, plan: Plan, number: int, scale: float = LEAST_SCALE) -> dict[str, float]:
        """Each weight's relative L2 error."""
        reference, actual = self.reference(number), self._gradients(plan, number, scale)[1]

        def error(name: str) -> float:
            distance = norm_of(actual[name] - reference.gradients[name]) if name in actual else math.inf
            size = reference.sizes[name]
            return math.inf if math.isnan(distance) else distance and (distance / size if size else math.inf)

        return {name: error(name) for name in reference.gradients}

    def worst(self, plan: Plan, number: int, scale: float = LEAST_SCALE) -> float:
        return max(self.errors(plan, number, scale).values())

    def overflows(self, plan: Plan, number: int, scale: float) -> bool:
        return not is_finite(*self._gradients(plan, number, scale))

    def in_fp32(self, number: int, scale: float = 1, watcher: AbstractContextManager[Any] | None = None) -> Gradients:
        batch = low_models.batch_in_fp32(self.batches[number])
        # A plan that is attached to the model gives way to these orders, which lower nothing.
        with followed(dict.fromkeys(self.original.modules(), Orders())):
            try:
                value, gradients = self._step(self.original, batch, watcher or nullcontext(), scale)
            except CastplanError:
                raise
            except Exception as error:  # The model is the user's code.
                raise CastplanError(
                    f"The FP32 model itself fails in training mode: {summary(error)}.{user_line(error)}",
                    batch=number + 1,
                ) from error
        if not is_finite(value, gradients):
            bad = (f"the gradient of {name}" for name, gradient in gradients.items() if not gradient.isfinite().all())
            what = f"{next(bad)} is not finite" if value.isfinite() else f"the loss is {value.item()}, not finite"
            raise CastplanError(f"On batch {number + 1}, in FP32, {what}. Check the loss and the samples.")
        return gradients

    def _gradients(self, plan: Plan, number: int, scale: float) -> tuple[torch.Tensor, Gradients]:
        with _Emulation():
            return self._step(self.model, self.batches[number], followed(orders_for(self.model, plan)), scale)

    def _step(
        self, model: nn.Module, batch: Batch, region: AbstractContextManager[Any], scale: float
    ) -> tuple[torch.Tensor, Gradients]:
        # Each of attention's fused kernels draws its own dropout, and the dtype decides which of them runs.
        with seeded(self._device), sdpa_kernel(SDPBackend.MATH):
            return run_step(
                self._modes[model], batch.map(lambda tensor: tensor.to(self._device)), self._loss, region, scale
            )

    def _reference(self, number: int) -> Reference:
        gradients = self.in_fp32(number)
        if number not in self._sizes:
            self._sizes[number] = _sizes(gradients, self.in_fp32(number, _ODD_SCALE))
        return Reference(gradients, self._sizes[number])


def _sizes(gradients: Gradients, again: Gradients) -> dict[str, float]:
    """A gradient that is zero in exact arithmetic, such as that of a key's bias, takes the size of its layer's."""
    norms = {name: norm_of(gradient) for name, gradient in gradients.items()}
    real = {name: norm for name, norm in norms.items() if norm_of(again[name] - gradients[name]) < _NOISE * norm}
    layers: dict[str, float] = defaultdict(float)
    for name, norm in real.items():
        for layer in _layers_around(name):
            layers[layer] = math.hypot(layers[layer], norm)
    return {name: real.get(name) or next(filter(None, map(layers.get, _layers_around(name))), 0.0) for name in norms}


def _layers_around(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def norm_of(tensor: torch.Tensor) -> float:
    """The squares of tiny or huge gradients are out of FP32's range."""
    norm = torch.linalg.vector_norm(tensor).item()
    return norm if 1e-12 < norm < 1e15 else torch.linalg.vector_norm(tensor.cpu().double()).item()


class _Emulation(TorchDispatchMode):
    """Runs some low kernels in FP32 and rounds their results: slow ones, and one whose mask depends on the dtype."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(function)
        if name in _SLOW_ON_A_CPU or name == "aten::native_dropout":
            first = next(iter(floats_in(args)), None)
            if first is not None and first.dtype in LOW and (first.is_cpu or name not in _SLOW_ON_A_CPU):
                result = function(*map_floats(torch.Tensor.float, args), **(kwargs or {}))
                return map_floats(lambda output: output.to(first.dtype), result)
        return function(*args, **(kwargs or {}))
