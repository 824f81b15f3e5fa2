"""Makes streams of the files given to --samples."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from castplan.base.errors import CastplanError
from castplan.capture.model import argument_names
from castplan.cli.preprocessors import Preprocessor
from castplan.cli.sample_files import Sample, read_samples, read_sound, reading
from castplan.cli.sample_paths import SOUND
from castplan.cli.subject import Streaming, Subject
from castplan.inputs.samples import Batch, Stream

_RATE_ARGUMENTS = ("sr", "rate", "sample_rate", "sampling_rate")


def read_streams(
    subject: Subject, streaming: Streaming, model: Any, preprocessor: Preprocessor | None
) -> Iterator[Sample]:
    """Each sound file is a stream. The other files of a folder are one, in the order of their names."""
    names = argument_names(model, subject.method or "forward")
    for group in subject.sample_groups:
        sounds = [path for path in group if path.suffix.lower() in SOUND]
        for path in sounds:
            yield Sample(str(path), Stream(_chunks(path, streaming.chunk or 1, names, preprocessor), streaming.carry))
        if others := [path for path in group if path not in sounds]:
            steps = (sample.batch for sample in read_samples(others, preprocessor, subject.text, are_steps=True))
            yield Sample(f"the stream from {others[0]} to {others[-1]}", Stream(steps, streaming.carry))


def _chunks(path: Path, length: int, names: list[str], preprocessor: Preprocessor | None) -> Iterator[Any]:
    """What is left at the end is no whole step, and is dropped."""
    sound, rate = reading(path, read_sound)
    if len(sound) < length:
        raise CastplanError(f"{path} has {len(sound)} values, and one step needs {length}. Give a smaller --chunk.")
    for chunk in sound[: len(sound) // length * length].reshape(-1, length):
        if preprocessor:
            yield preprocessor.sound(chunk, rate)
        else:
            rates = dict.fromkeys(set(names[1:]).intersection(_RATE_ARGUMENTS), rate)
            yield Batch((torch.tensor(chunk)[None],), rates)
