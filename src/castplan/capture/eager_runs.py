"""Runs the caller's own model in FP32, without changing it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CastplanError, summary
from castplan.contracts import bypasses, references, regions
from castplan.inputs.containers import boxed, unboxed
from castplan.inputs.samples import Batch
from castplan.models.python_model import preserved, user_line
from castplan.process._compat import pytree
from castplan.process.state import seeded


class ModelFailure(CastplanError):
    """The user's model raised an error. A caller that knows which batch it was given sets `batch`."""


def run_eagerly(
    model: nn.Module,
    batch: Batch,
    device: torch.device,
    written: Iterable[torch.Tensor],
    watcher: AbstractContextManager[Any] | None = None,
) -> Any:
    with preserved(model, written):
        return call_model(model, batch, device, watcher)


def call_model(
    model: nn.Module, batch: Batch, device: torch.device, watcher: AbstractContextManager[Any] | None = None
) -> Any:
    """The call may change the model, so it belongs inside `preserved`. `watcher` is entered around the call alone."""
    # Export never takes attention's fused path, which differs from the plain one at padded positions.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    args, kwargs = unboxed(batch.map_once_each(torch.clone))
    try:
        # The graph holds a function's reference, so only the model itself can show that its kernel agrees.
        with seeded(device), references.checking_references(), regions.plans_suspended(), watcher or nullcontext():
            outputs = model(*args, **kwargs)
    except (references.WrongReferenceError, bypasses.BypassedPinError):
        raise
    except Exception as error:  # The model is the user's code.
        raise ModelFailure(
            f"The FP32 model itself fails on the samples: {summary(error)}.{user_line(error)}\n"
            "Check the samples' shapes and dtypes, and the order of the arguments."
        ) from error
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
    # An output may be one of the model's own tensors, whose data `preserved` puts back.
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, boxed(outputs))
