"""Makes `save_pretrained` of a served transformers model write a folder that loads right."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from castplan._pickles import stored_as
from castplan.base.errors import CastplanError
from castplan.models.overrides import Override


def guard_save_pretrained(model: nn.Module, has_integers: bool) -> None:
    modeling = sys.modules.get("transformers.modeling_utils")
    for module in model.modules():
        if modeling and isinstance(module, modeling.PreTrainedModel):
            (_RefusingToSave if has_integers else _SavingPretrained)(module)


@stored_as("served save_pretrained")
class _SavingPretrained(Override):
    """transformers writes the first weight's dtype into the config, and would then run the whole model in it."""

    method = "save_pretrained"

    def __call__(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("push_to_hub"):
            raise CastplanError("A served model corrects its config after saving. Call push_to_hub() on it instead.")
        config: Any = self.module.config
        try:
            result = self.__wrapped__(save_directory, *args, **kwargs)
        finally:
            _mark_as_fp32(config)
        if Path(save_directory, "config.json").is_file() and kwargs.get("is_main_process", True):
            config.save_pretrained(save_directory)
        return result


@stored_as("served integer save_pretrained")
class _RefusingToSave(Override):
    """`from_pretrained` would not know the integers' names, and would fill those layers with random weights."""

    method = "save_pretrained"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise CastplanError(
            "transformers cannot load integer weights. Save them with safetensors.torch.save_model(served, path), and "
            "load them with castplan.apply(model, plan, weights=path)."
        )


def _mark_as_fp32(config: Any) -> None:
    config.dtype = torch.float32
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            _mark_as_fp32(inner)
