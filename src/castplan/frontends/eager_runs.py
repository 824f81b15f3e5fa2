"""Runs the caller's own model in FP32, without changing it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CastplanError, summary
from castplan.contracts import references, regions
from castplan.torchlib.python_model import preserved, user_line
from castplan.torchlib.samples import Batch
from castplan.torchlib.state import seeded


def check_references(
    model: nn.Module, batches: Iterable[Batch], device: torch.device, written: Sequence[torch.Tensor]
) -> None:
    """The graph holds a function's reference, so only the model itself can show that its kernel agrees."""
    if not references.declared:
        return
    for batch in batches:
        with references.checking_references() as checked:
            run_eagerly(model, batch, device, written)
        if not checked:
            return


def run_eagerly(model: nn.Module, batch: Batch, device: torch.device, written: Iterable[torch.Tensor]) -> Any:
    # Export never takes attention's fused path, which differs from the plain one at padded positions.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    args, kwargs = batch.map(torch.clone)
    try:
        with preserved(model, written), seeded(device), references.checking_references(), regions.plans_suspended():
            return model(*args, **kwargs)
    except references.WrongReferenceError:
        raise
    except Exception as error:  # The model is the user's code.
        raise CastplanError(
            f"The FP32 model itself fails on the samples: {summary(error)}.{user_line(error)}\n"
            "Check the samples' shapes and dtypes, and the order of the arguments."
        ) from error
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
