"""Loads `hf:ID` models, with transformers or with timm."""

import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from castplan.base.errors import CastplanError, did_you_mean, summary
from castplan.capture.huggingface import DECODER_INPUT
from castplan.capture.sentence_models import Pooling, SentenceSettings, load_pooling, settings_in
from castplan.cli import adapters
from castplan.cli.checkpoint_fit import check_unused
from castplan.cli.preprocessors import Preprocessor, TimmPreprocessor, TransformersPreprocessor
from castplan.cli.pretrained_name import PretrainedName
from castplan.cli.terminal import note
from castplan.models.checkpoints import (
    CONFIG,
    PROCESSOR_CONFIGS,
    TOKENIZER_CONFIG,
    Checkpoint,
    remember_checkpoint,
    with_shared_tokenizer,
)
from castplan.models.widening import widened_weights

_INSTALL_TIMM = 'Install the extra, with the torchvision that was built for your torch: pip install ".[timm]"'


class Pretrained(NamedTuple):
    model: nn.Module
    preprocessor: Preprocessor
    unloaded: Collection[str] = ()  # The model's weights that the checkpoint lacks.
    pooling: Pooling | None = None  # What makes an embedding of its outputs.


def load_pretrained(name: PretrainedName, may_pool: bool = True) -> Pretrained:
    try:
        import transformers
    except ImportError:
        raise CastplanError('hf: models need transformers. Install the extra: pip install ".[hf]"') from None
    transformers.logging.disable_progress_bar()
    with _explaining_failures(name):
        if base := adapters.base_of(name):
            return _with_transformers(name, base, may_pool)
        settings, _ = transformers.PreTrainedConfig.get_config_dict(name.location, **name.checkpoint.options)
        is_from_timm = "architecture" in settings and not settings.get("architectures") and not name.model_class
        return _with_timm(name) if is_from_timm else _with_transformers(name, None, may_pool)


def _with_timm(name: PretrainedName) -> Pretrained:
    try:
        import timm
    except (ImportError, RuntimeError) as error:  # A torchvision that was built for another torch raises the second.
        raise CastplanError(
            f"{name} needs timm, which cannot be imported ({summary(error)}). {_INSTALL_TIMM}"
        ) from error
    if name.subfolder:
        raise CastplanError(f"timm loads no subfolder of a repository. Download {name}, and give that folder.")
    source = "local-dir" if Path(name.location).is_dir() else "hf-hub"
    # timm itself refuses a checkpoint with too many weights or too few.
    model = timm.create_model(f"{source}:{str(name).removeprefix('hf:')}", pretrained=True)
    return Pretrained(model, TimmPreprocessor(name, model))


def _with_transformers(name: PretrainedName, base: PretrainedName | None, may_pool: bool) -> Pretrained:
    """`base` is the checkpoint that `name` has an adapter for, if it has one."""
    model, unloaded = _without_adapter(base or name, has_adapter=base is not None)
    source = name.checkpoint
    if base:
        unloaded = adapters.load_adapter(name, model, unloaded)
        source = source if any(map(source.file, (TOKENIZER_CONFIG, "tokenizer.json"))) else base.checkpoint
    source = _at_its_commit(with_shared_tokenizer(source))
    settings = settings_in(source)
    pooling = _pooling_for(model, settings) if may_pool and not name.model_class else None
    if pooling is not None and model.base_model is not model:  # sentence-transformers loads it with no head.
        unloaded, model = [key.removeprefix(f"{model.base_model_prefix}.") for key in unloaded], model.base_model
    remember_checkpoint(model, source)
    # An adapter may bring a processor and no tokenizer, or the reverse.
    places = [place.checkpoint for place in (name, base) if place]
    processing = next((place for place in places if any(map(place.file, PROCESSOR_CONFIGS))), source)
    preprocessor = TransformersPreprocessor(name, model, source, processing, settings)
    if pooling is not None:
        preprocessor.fit_prompts_to(pooling)
    return Pretrained(model, preprocessor, unloaded, pooling)


def _pooling_for(model: Any, settings: SentenceSettings) -> Pooling | None:
    if settings.pools and DECODER_INPUT in inspect.signature(model.forward).parameters:
        note(f"{type(model).__name__} has a decoder, so its own outputs are judged, and not a pooled embedding.")
        return None
    return load_pooling(settings) if settings.pools else None


def _without_adapter(name: PretrainedName, has_adapter: bool) -> tuple[Any, Collection[str]]:
    """The model, and the names of its weights that the checkpoint lacks."""
    import transformers

    options = name.checkpoint.options | {"trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(name.location, **options)
    # Weights of another shape are let through, so that the error can name them.
    load = partial(
        _class_for(name, config).from_pretrained,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    is_plain = not has_adapter and not hasattr(config, "quantization_config")
    if is_plain and (weights := widened_weights(name.checkpoint)):
        model, fit = load(None, config=config, state_dict=weights, generation_config=_generation_config(name))
    else:
        with adapters.adapters_unseen():
            model, fit = load(name.location, **options)
    if fit["mismatched_keys"]:
        weight, stored, wanted = min(fit["mismatched_keys"])
        raise CastplanError(
            f"{name} holds {weight} in the shape {tuple(stored)}, but its config gives {type(model).__name__} the "
            f"shape {tuple(wanted)}. Use the config.json that was saved with these weights."
        )
    check_unused(name, model, fit["unexpected_keys"])
    return model, fit["missing_keys"]


def _generation_config(name: PretrainedName) -> Any:
    import transformers

    has_one = name.checkpoint.file(transformers.utils.GENERATION_CONFIG_NAME)
    return transformers.GenerationConfig.from_pretrained(name.location, **name.checkpoint.options) if has_one else None


def _at_its_commit(checkpoint: Checkpoint) -> Checkpoint:
    """A branch may move before the tokenizer is saved. The hub's cache names each folder after its commit."""
    config = (
        None if Path(checkpoint.location).is_dir() else checkpoint.file(CONFIG) or checkpoint.file(TOKENIZER_CONFIG)
    )
    if config is None:
        return checkpoint
    return checkpoint._replace(revision=config.parents[len(Path(checkpoint.subfolder).parts)].name)


def _class_for(name: PretrainedName, config: Any) -> Any:
    """The class that the checkpoint was saved from, which has the right head. AutoModel has none."""
    import transformers

    wanted = [name.model_class] if name.model_class else config.architectures or ["AutoModel"]
    for class_name in wanted:
        found = getattr(transformers, class_name, None)
        if isinstance(found, type) and (class_name.startswith("AutoModel") or issubclass(found, nn.Module)):
            return found
    successor = None if name.model_class else _successor_of(wanted[0], config.is_encoder_decoder)
    if successor is None or not hasattr(transformers, successor):
        raise CastplanError(
            f"{name} names the class {wanted[0]}, which transformers does not have."
            f"{did_you_mean(wanted[0], dir(transformers))} Name the class to load, as in {name}#CLASS. For a model "
            "with code of its own, write a function that loads it and pass package.module:function."
        )
    note(f"{name} names the class {wanted[0]}, which transformers does not have, so {successor} loads it.")
    return getattr(transformers, successor)


def _successor_of(old_class: str, is_encoder_decoder: bool) -> str | None:
    """A class that was renamed still tells its task, by the way in which transformers names classes."""
    if old_class.endswith(("LMHeadModel", "ForConditionalGeneration")):
        return "AutoModelForSeq2SeqLM" if is_encoder_decoder else "AutoModelForCausalLM"
    task = re.search(r"For[A-Z]\w+", old_class)
    return f"AutoModel{task[0]}" if task else None


@contextmanager
def _explaining_failures(name: PretrainedName) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    try:
        yield
    except CastplanError:
        raise
    except Exception as error:  # transformers and timm raise errors of many kinds.
        if _caused_by(error, GatedRepoError):
            raise CastplanError(
                f"{name} is a gated repository. Accept its terms at https://huggingface.co/{name.location}, and then "
                'sign in with "hf auth login" or set HF_TOKEN.'
            ) from error
        if _caused_by(error, RevisionNotFoundError):
            raise CastplanError(
                f'hf:{name.location} has no revision "{name.revision}". Give one of its branches, tags or commits.'
            ) from error
        if isinstance(error, ImportError):
            advice = _INSTALL_TIMM if "timm" in str(error) else "Install the package that it names."
            raise CastplanError(f"{name} needs a package that is missing ({summary(error)}). {advice}") from error
        raise CastplanError(
            f"Cannot load {name} ({summary(error)}). Check the name or folder, and the network. For a model "
            "with code of its own, write a function that loads it and pass package.module:function."
        ) from error


def _caused_by(error: BaseException | None, kind: type[Exception]) -> bool:
    return error is not None and (isinstance(error, kind) or _caused_by(error.__cause__, kind))
