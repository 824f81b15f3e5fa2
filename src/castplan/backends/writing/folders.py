"""What every folder has: the model's config and tokenizer, and logits that are judged step by step."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from castplan.backends.writing.job import Job, Written
from castplan.backends.writing.preprocessing import lacks_a_tokenizer, without_paths, write_preprocessing
from castplan.base.generation import TOKENS
from castplan.fx.generating import Generating
from castplan.models.checkpoints import Checkpoint
from castplan.programs.generation import ENCODER, as_steps

_UNKNOWN = "no checkpoint's is known to fit the model, which may be new, or have a table of tokens that was changed"


def written_folder(job: Job[Generating], notes: Sequence[str], how_to_load: Sequence[str], advice: str) -> Written:
    """Adds the config and the tokenizer to the draft."""
    origin, encoder = job.source.origin, job.source.entries.get(ENCODER)
    for name, text in origin.configs.items():
        (job.path / name).write_text(json.dumps(without_paths(json.loads(text)), indent=2) + "\n", encoding="utf-8")
    if origin.location:
        takes_text = encoder is None or encoder.interface.names[0] == TOKENS
        left_out = write_preprocessing(Checkpoint(origin.location, origin.revision), job.path, takes_text)
    else:
        left_out = [lacks_a_tokenizer(_UNKNOWN)]
    return Written(
        job.cases,
        [*notes, *left_out],
        options={"device": str(job.device)},
        how_to_load=how_to_load,
        complete=lambda reference, logits: as_steps(logits),
        advice=advice,
    )


def optimum_lines(source: Generating, package: str, prefix: str, options: Mapping[str, Any] | None = None) -> list[str]:
    first = source.entries[ENCODER].interface.names[0] if ENCODER in source.entries else None
    tasks = {None: "CausalLM", "input_ids": "Seq2SeqLM", "pixel_values": "Vision2Seq"}
    name = f"{prefix}ModelFor{tasks.get(first, 'SpeechSeq2Seq')}"
    arguments = ", ".join(["path", *(f"{key}={value!r}" for key, value in (options or {}).items())])
    return [f"from optimum.{package} import {name}", f"model = {name}.from_pretrained({arguments})"]
