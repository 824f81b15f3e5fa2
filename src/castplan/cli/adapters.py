"""Loads a checkpoint's peft adapter apart from its base model, so that the weights of each can be checked.

Left alone, transformers drops the adapter where peft is missing, and otherwise reports on the adapter's weights only.
"""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from castplan.base.errors import CastplanError, first_few, summary
from castplan.cli.pretrained_name import PretrainedName
from castplan.models.checkpoints import CONFIG
from castplan.process._compat import replaced

ADAPTER_CONFIG = "adapter_config.json"

_MERGE = "Merge it with peft's merge_and_unload and save the result, or load it in a package.module:function."


@contextmanager
def adapters_unseen() -> Iterator[None]:
    """transformers loads any adapter that lies beside a model, and has no switch for that."""
    with ExitStack() as stack:
        for module in ("transformers.integrations.peft", "transformers.models.auto.auto_factory"):
            stack.enter_context(replaced(import_module(module), "find_adapter_config_file", lambda *_, **__: None))
        yield


def base_of(name: PretrainedName) -> PretrainedName | None:
    """The checkpoint that the adapter goes on. None if there is no adapter."""
    from transformers import utils

    path = name.checkpoint.file(ADAPTER_CONFIG)
    if path is None:
        return None
    if not utils.is_peft_available():
        raise CastplanError(f"{name} holds an adapter, which needs peft. Install that: pip install peft")
    weights = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)
    if os.path.isdir(name.location) and name.checkpoint.file(CONFIG) and any(map(name.checkpoint.file, weights)):
        return name
    settings = json.loads(path.read_bytes())
    location = settings.get("base_model_name_or_path")
    if not location:
        raise CastplanError(f"{name} holds an adapter and no model. Set base_model_name_or_path in {ADAPTER_CONFIG}.")
    if location == name.location:
        return name
    base = PretrainedName(location, None if os.path.isdir(location) else settings.get("revision"), name.model_class)
    if base.checkpoint.file(ADAPTER_CONFIG):
        raise CastplanError(f"{name} is an adapter for {base}, which has an adapter of its own. {_MERGE}")
    return base


def load_adapter(name: PretrainedName, model: Any, unloaded: Collection[str]) -> list[str]:
    """`unloaded` names the base's weights that have no value. Gives their new names, if the adapter has none either."""
    before = model.state_dict(keep_vars=True)
    random = {id(before[key]) for key in unloaded if key in before}
    try:
        fit = model.load_adapter(name.location, adapter_kwargs=name.checkpoint.options, ignore_mismatched_sizes=True)
    except Exception as error:  # transformers and peft raise errors of many kinds.
        raise CastplanError(f"transformers cannot load the adapter of {name} ({summary(error)}). {_MERGE}") from error
    problems = {
        "lacks": fit.missing_keys,
        "has another shape for": [key for key, *_ in fit.mismatched_keys],
        "has weights with no place in it:": fit.unexpected_keys,
    }
    for problem, keys in problems.items():
        if keys:
            raise CastplanError(
                f"The adapter of {name} does not fit {type(model).__name__}. It {problem} {first_few(sorted(keys))}. "
                f"If it was trained on another class, write {name}#CLASS. Otherwise: {_MERGE}"
            )
    return [key for key, weight in model.state_dict(keep_vars=True).items() if id(weight) in random]
