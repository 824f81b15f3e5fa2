"""Refuses a transformers model that is not the one in its checkpoint. transformers itself only warns."""

import copy
import math
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from castplan.api.checking.reference import reference_for
from castplan.base.errors import CastplanError, first_few
from castplan.cli.pretrained_name import PretrainedName
from castplan.cli.terminal import note
from castplan.inputs.samples import Batch, each_fitted
from castplan.metrics.outputs import difference
from castplan.process._compat import replaced
from castplan.process.state import SAME, isolated

# Older checkpoints hold these counters and constants. They are not learned.
_NOT_WEIGHTS = (".num_batches_tracked", ".masked_bias")
_SELECTING = ("where", "setitem", "index_put", "masked_fill", "masked_scatter")


def check_unused(name: PretrainedName, model: Any, keys: Collection[str]) -> None:
    """`keys` are the names in the checkpoint for which the model has no place."""
    buffers = {_in_base(model, key) for key, _ in model.named_buffers()}  # The model now makes these itself.
    unused = sorted(key for key in keys if not key.endswith(_NOT_WEIGHTS) and _in_base(model, key) not in buffers)
    if not unused:
        return
    if not name.model_class:
        leftovers = _left_from_pretraining(model)
        if lost := [key for key in unused if _in_base(model, key) not in leftovers]:
            raise CastplanError(
                f"{name} holds weights that {type(model).__name__} would leave unused: {first_few(lost)}. Its "
                f"config.json may not belong to them. To choose the class yourself, write {name}#CLASS."
            )
    note(f"{type(model).__name__} does not use these weights of {name}: {first_few(unused)}.")


def _left_from_pretraining(model: Any) -> set[str]:
    """A checkpoint for one task often keeps parts from pretraining, such as a pooler, that its class leaves out."""
    import transformers

    if model.base_model is model:  # It has no head, so an unused one is more likely lost than left over.
        return set()
    mappings = (transformers.MODEL_MAPPING, transformers.MODEL_FOR_PRETRAINING_MAPPING)
    builders = (transformers.AutoModel, transformers.AutoModelForPreTraining)
    with torch.device("meta"):
        relatives = [
            builder.from_config(copy.deepcopy(model.config))
            for mapping, builder in zip(mappings, builders, strict=True)
            if type(model.config) in mapping
        ]
    return {_in_base(model, key) for relative in relatives for key in relative.state_dict()}


def _in_base(model: Any, key: str) -> str:
    return key.removeprefix(f"{model.base_model_prefix}.")


class _SpreadingNans(TorchFunctionMode):
    """A weight that a mask leaves out for the samples would be chosen for other inputs, so it counts as used."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "").strip("_") in _SELECTING:
            floats = [leaf for leaf in (*args, *(kwargs or {}).values()) if _has_floats(leaf)]
            target = args[0] if result is None else result
            if _has_floats(target) and any(tensor.isnan().all() for tensor in floats):
                target.fill_(math.nan)
        return result


def _has_floats(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def check_unloaded(name: str, model: nn.Module, keys: Collection[str], batches: Sequence[Batch]) -> None:
    """`keys` name the weights that were left random. Some are harmless, because only training reads them."""
    if not keys:
        return
    weights = {key: x for key, x in model.state_dict(keep_vars=True).items() if key in keys and x.is_floating_point()}
    if not weights:
        return
    run = reference_for(model, next(model.parameters()).device, set())

    def change_without_them(batch: Batch) -> float:
        outputs = run(batch).outputs
        with ExitStack() as stack:
            for weight in weights.values():
                stack.enter_context(replaced(weight, "data", torch.full_like(weight, math.nan)))
            with _SpreadingNans():
                without = run(batch).outputs
            return difference(outputs, without)

    listed = first_few(sorted(weights))
    with isolated():
        if any(change > SAME for change in each_fitted(batches, change_without_them)):
            raise CastplanError(
                f"{name} lacks weights that {type(model).__name__} needs, so they would be random: {listed}. Use a "
                "checkpoint that was trained for this class, choose another class with hf:ID#CLASS, or give --weights."
            )
    note(f"{name} lacks these weights, which lead to no output on the samples: {listed}.")
