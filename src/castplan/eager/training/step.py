"""One training step of the caller's model, which leaves no trace on it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CastplanError, summary
from castplan.eager.training.underflow import note_scaling
from castplan.inputs.containers import unboxed
from castplan.inputs.samples import Batch
from castplan.models.python_model import preserved, user_line

Loss = Callable[[Any], torch.Tensor]
Gradients = dict[str, torch.Tensor]


def check_loss(loss: object) -> None:
    if not callable(loss):
        raise CastplanError(
            f"loss must be a function of the model's outputs, such as lambda outputs: outputs.loss, not {loss!r:.60}."
        )


def modes_for_training(model: nn.Module) -> dict[nn.Module, bool]:
    """A model that is training already keeps the layers that its owner has put in eval mode."""
    with _in_modes(model, None if model.training else True):
        return {module: module.training for module in model.modules()}


def evaluating(model: nn.Module) -> AbstractContextManager[None]:
    return _in_modes(model, False)


@contextmanager
def _in_modes(model: nn.Module, modes: Mapping[nn.Module, bool] | bool | None) -> Iterator[None]:
    def switch(modes: Mapping[nn.Module, bool] | bool) -> None:
        model.train(modes if isinstance(modes, bool) else modes[model])  # Some layers do work here.
        for module, is_training in () if isinstance(modes, bool) else modes.items():
            module.training = is_training

    before = {module: module.training for module in model.modules()}
    try:
        switch(before if modes is None else modes)
        yield
    finally:
        switch(before)


def run_step(
    modes: Mapping[nn.Module, bool], batch: Batch, loss: Loss, region: AbstractContextManager[Any], scale: float
) -> tuple[torch.Tensor, Gradients]:
    """The loss, and each weight's gradient with the scale taken out. `region` is entered around the forward pass."""
    model = next(iter(modes))
    with preserved(model), _in_modes(model, modes), torch.enable_grad():
        args, kwargs = unboxed(batch.map_once_each(torch.clone))
        with region:
            value = _scalar(loss, model(*args, **kwargs))
        if value.requires_grad:
            note_scaling()
            (value * scale).backward()
        found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    if not found:
        raise CastplanError(
            "The loss reaches no weight that needs a gradient. Check that it is computed from the outputs, with no "
            "detach() or no_grad(), and that the weights to train have requires_grad."
        )
    return value.detach(), {name: gradient.to_dense().float().div_(scale) for name, gradient in found.items()}


def _scalar(loss: Loss, outputs: Any) -> torch.Tensor:
    try:
        value = loss(outputs)
    except Exception as error:  # The loss is the user's code.
        raise CastplanError(
            f"The loss fails on the model's outputs: {summary(error)}.{user_line(error)}\nIt is called with the "
            "outputs alone, so labels go into the samples, for the model to use."
        ) from error
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        what = f"a tensor of {value.dtype}" if isinstance(value, torch.Tensor) else f"{value!r:.60}"
        hint = " A transformers model gives a loss only if the samples hold labels." if value is None else ""
        raise CastplanError(f"The loss must be a float tensor that is a scalar, and it is {what}.{hint}")
    if value.numel() != 1:
        raise CastplanError(f"The loss must be a scalar, and its shape is {tuple(value.shape)}. Take its mean().")
    return value.reshape(())


def is_finite(value: torch.Tensor, gradients: Gradients) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in (value, *gradients.values()))
