"""Writes a folder's tokenizer as the two OpenVINO models that OpenVINO GenAI needs."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

from castplan.base.errors import summary
from castplan.base.log import caught
from castplan.base.openvino_import import import_openvino
from castplan.models.checkpoints import TOKENIZER_CONFIG, Checkpoint, tokenizer_in

openvino = import_openvino()

_PACKAGE = "openvino_tokenizers"
_NAMES = "openvino_tokenizer.xml", "openvino_detokenizer.xml"
_TEXTS = ("The cat sat on the mat.", "It's 1234, isn't it?\nYes:  café")


def write_tokenizer(folder: Path) -> list[str]:
    """Gives a note if it cannot write them. A folder with no tokenizer at all already has a note about that."""
    if not (folder / TOKENIZER_CONFIG).is_file():
        return []
    if importlib.util.find_spec(_PACKAGE) is None:
        return [_lacking('openvino-tokenizers is not installed. Run pip install ".[genai]" and save again')]
    tokenizer = tokenizer_in(Checkpoint(str(folder)))
    tokenizer.padding_side = "left"  # GenAI continues each row of a batch from its end.
    try:
        models = importlib.import_module(_PACKAGE).convert_tokenizer(tokenizer, with_detokenizer=True)
        splits_alike = _splits_alike(models[0], tokenizer)
    except Exception as error:  # The package raises errors of many kinds, also for another version of OpenVINO.
        caught("The tokenizer cannot be converted for OpenVINO GenAI.")
        return [_lacking(f"openvino-tokenizers fails ({summary(error)}). Give GenAI tokens instead")]
    if not splits_alike:
        return [_lacking("openvino-tokenizers makes one that splits text differently. Give GenAI tokens instead")]
    for model, name in zip(models, _NAMES, strict=True):
        openvino.save_model(model, folder / name, compress_to_fp16=False)
    return []


def _splits_alike(model: Any, tokenizer: Any) -> bool:
    compiled = openvino.Core().compile_model(model, "CPU")
    return all(compiled([text])["input_ids"][0].tolist() == tokenizer(text)["input_ids"] for text in _TEXTS)


def _lacking(cause: str) -> str:
    return f"The folder has no tokenizer for OpenVINO GenAI, because {cause}."
