"""Has transformers write a checkpoint's tokenizer and processor into a folder."""

import json
import os
import shutil
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

from castplan.base.errors import CastplanError, summary
from castplan.base.log import caught
from castplan.models.checkpoints import (
    PROCESSOR_CONFIGS,
    TOKENIZER_CONFIG,
    Checkpoint,
    NoTokenizerError,
    same_tokenizers,
    tokenizer_in,
)

_NAMES_A_PLACE = ("file", "path", "dir", "folder", "root")  # The endings of such keys.


def write_preprocessing(
    checkpoint: Checkpoint, folder: Path, takes_text: bool, needs_tokenizer: bool = True
) -> list[str]:
    """Gives notes on what is left out. The folder already has the model's config."""
    try:
        tokenizer = tokenizer_in(checkpoint)
    except NoTokenizerError as error:
        caught("The folder gets no tokenizer.")
        tokenizer, notes = None, [lacks_a_tokenizer(str(error))] if needs_tokenizer else []
    else:
        notes = []
    if any(map(checkpoint.file, PROCESSOR_CONFIGS)):
        notes += _write_processor(checkpoint, folder, takes_text)
    if tokenizer is not None:
        # Named templates then stay in the config, where every version of transformers finds them.
        _save(tokenizer, folder, save_jinja_files=not isinstance(tokenizer.chat_template, dict))
        # transformers leaves out some files that it reads, such as a table of spellings for speech.
        for name in tokenizer.vocab_files_names.values():
            if not (folder / name).exists() and (original := checkpoint.file(name)):
                shutil.copyfile(original, folder / name)
        _spell_for_older_versions(folder / TOKENIZER_CONFIG, checkpoint.file(TOKENIZER_CONFIG))
    for path in folder.glob("*config.json"):
        _write_json(path, without_paths(json.loads(path.read_bytes())))
    if tokenizer is not None and not same_tokenizers(tokenizer, tokenizer_in(Checkpoint(str(folder)))):
        raise CastplanError(
            f"transformers saves the tokenizer of {checkpoint} as one that splits text differently. Use another "
            "version of transformers, or load the model from a folder that has no tokenizer and add yours afterwards."
        )
    return notes


def lacks_a_tokenizer(cause: str) -> str:
    return f"The folder has no tokenizer, because {cause}. Add yours with tokenizer.save_pretrained(path)."


def without_paths(settings: Any) -> Any:
    """JSON data without the entries that tell where the user keeps their files."""
    if isinstance(settings, list):
        return [without_paths(item) for item in settings if not _is_path("", item)]
    if isinstance(settings, dict):
        return {key: without_paths(value) for key, value in settings.items() if not _is_path(key, value)}
    return settings


def _is_path(key: str, value: Any) -> bool:
    if key in ("name_or_path", "_name_or_path"):
        return True
    if not isinstance(value, str) or not (value.startswith("/") or PureWindowsPath(value).is_absolute()):
        return False
    # A token or a label may start with a slash too.
    is_on_disk = len(PurePath(value).parts) > 2 and os.path.exists(os.path.join(*PurePath(value).parts[:3]))
    return key.endswith(_NAMES_A_PLACE) or is_on_disk


def _write_processor(checkpoint: Checkpoint, folder: Path, takes_text: bool) -> list[str]:
    import transformers

    failure = None
    for auto_class in ("AutoProcessor", "AutoFeatureExtractor", "AutoImageProcessor"):  # The first needs a tokenizer.
        try:
            processor = getattr(transformers, auto_class).from_pretrained(
                checkpoint.location, revision=checkpoint.revision, trust_remote_code=False
            )
            break
        except Exception as error:  # transformers raises errors of many kinds.
            caught("%s cannot load the processor.", auto_class)
            failure = failure or error
    else:
        assert failure is not None
        if takes_text:
            return [f"The folder takes text alone. It has no processor, which does not load ({summary(failure)})."]
        raise CastplanError(
            f"Cannot load the processor of {checkpoint} ({summary(failure)}). Install the package that this names, "
            "or write the processor again with save_pretrained."
        ) from failure
    _save(processor, folder)
    # Older versions of transformers, and other runtimes, read these from a file of their own.
    if part := getattr(processor, "image_processor", None) or getattr(processor, "feature_extractor", None):
        _save(part, folder)
    return []


def _save(part: Any, folder: Path, **options: Any) -> None:
    try:
        part.save_pretrained(str(folder), **options)
    except OSError:
        raise  # Whoever made the folder explains a full disk.
    except Exception as error:  # The library of tokenizers raises plain exceptions, also for a full disk.
        raise CastplanError(
            f"transformers cannot save the {type(part).__name__} ({summary(error)}). Check the free space, and that "
            "its own save_pretrained works."
        ) from error


def _spell_for_older_versions(path: Path, original: Path | None) -> None:
    """Optimum needs transformers 4, and version 5 reads these spellings too."""
    settings = json.loads(path.read_bytes())
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    stated = json.loads(original.read_bytes()) if original else {}
    settings |= {key: stated[key] for key in ("add_bos_token", "add_eos_token") if key in stated}
    for key in ("is_local", "local_files_only"):  # They tell how it was loaded here.
        settings.pop(key, None)
    _write_json(path, settings)


def _write_json(path: Path, settings: Any) -> None:
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
