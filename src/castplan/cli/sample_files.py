"""Reads the files given to --samples."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from castplan.base.errors import CastplanError, first_few, summary
from castplan.cli.array_files import check_size, read_arrays, unpacked_size
from castplan.cli.examples import Example, TextOptions, examples_in
from castplan.cli.preprocessors import Preprocessor
from castplan.cli.sample_paths import ARRAYS, IMAGES, SOUND, TABLES
from castplan.cli.text_files import read_lines
from castplan.inputs.sources import Source, in_batches

_PLAIN = TextOptions()


class Sample(NamedTuple):
    origin: str  # The file that it came from, with the line if that is text.
    batch: Any
    rows: Sequence[Source] = ()  # They are given for text.


class _Line(NamedTuple):
    text: str
    origin: str


def read_samples(
    paths: Sequence[Path], preprocessor: Preprocessor | None, options: TextOptions = _PLAIN, are_steps: bool = False
) -> Iterator[Sample]:
    """Without a preprocessor, `paths` must all be array files.

    Text is served in padded batches, so one of those follows the lines, unless they are the steps of a stream.
    """
    extremes: list[_Line] = []  # The shortest and the longest line so far.
    texts: set[str] = set()
    for path in paths:
        suffix = path.suffix.lower()
        if suffix in ARRAYS or preprocessor is None:
            yield Sample(str(path), reading(path, read_arrays))
        elif suffix in IMAGES:
            yield _picture(path, preprocessor)
        elif suffix in SOUND:
            yield _preprocessed(str(path), preprocessor.sound, *reading(path, read_sound))
        elif suffix in TABLES:
            yield from _batches_of_rows(path, preprocessor, options)
        else:
            lines = [_Line(text, f"line {number} of {path}") for number, text in reading(path, read_lines).items()]
            for text, origin in lines:
                sample = _text(origin, text, preprocessor, options)
                yield sample._replace(rows=[Source(origin, (text,), is_repeat=text in texts)])
                texts.add(text)
            by_length = sorted([*extremes, *lines], key=lambda line: len(line.text))
            extremes = [by_length[0], by_length[-1]]
    if extremes and preprocessor and not are_steps:
        shortest, longest = extremes
        origin = f"the padded batch of {' and '.join(dict.fromkeys([longest.origin, shortest.origin]))}"
        pair = _preprocessed(
            origin, preprocessor.padded_pair, longest.text, shortest.text, partial(_as_asked, options=options)
        )
        yield from () if pair.batch is None else [pair._replace(rows=[Source(origin, is_repeat=True)])]


def _batches_of_rows(path: Path, preprocessor: Preprocessor, options: TextOptions) -> Iterator[Sample]:
    """A model that cannot be given padding gets one row at a time."""
    for rows in in_batches(reading(path, partial(examples_in, options=options))):
        singles = [_text(f"row {number} of {path}", example, preprocessor, options) for number, example in rows]
        origin = f"rows {first_few([str(row.number) for row in rows])} of {path}"
        joined = _preprocessed(origin, preprocessor.padded, [single.batch for single in singles])
        sources = [single.rows[0] for single in singles]
        yield from singles if len(rows) == 1 or joined.batch is None else [joined._replace(rows=sources)]


def _text(origin: str, example: Example, preprocessor: Preprocessor, options: TextOptions) -> Sample:
    if isinstance(example, list):
        texts: tuple[str, ...] = ("\n".join(f"{message['role']}: {message.get('content')}" for message in example),)
    else:
        texts = (example,) if isinstance(example, str) else example
    return _preprocessed(origin, preprocessor.text, _as_asked(example, options))._replace(rows=[Source(origin, texts)])


def _as_asked(example: Example, options: TextOptions) -> Example:
    return [{"role": "user", "content": example}] if options.is_chat and isinstance(example, str) else example


def _picture(path: Path, preprocessor: Preprocessor) -> Sample:
    with _naming(str(path)):
        mode = preprocessor.image_mode
        from castplan.cli.image_files import read_image  # Its libraries come with the hf extra.
    return _preprocessed(str(path), preprocessor.image, reading(path, lambda path: read_image(path, mode)))


def _preprocessed(origin: str, preprocess: Callable[..., Any], *content: Any) -> Sample:
    with _naming(origin):
        return Sample(origin, preprocess(*content))


@contextmanager
def _naming(origin: str) -> Iterator[None]:
    try:
        yield
    except CastplanError as error:
        raise CastplanError(f"Cannot use {origin}. {error}") from error
    except ImportError as error:
        raise CastplanError(
            f'Reading {origin} needs a package ({summary(error)}). Install the extra: pip install ".[hf]"'
        ) from error
    except Exception as error:  # The preprocessor is the model's own code.
        raise CastplanError(
            f"The model's preprocessor refuses {origin} ({summary(error)}). Leave that out, or preprocess the "
            "samples yourself and give them as .npz files."
        ) from error


def reading(path: Path, reader: Callable[[Path], Any]) -> Any:
    try:
        check_size(path, unpacked_size(path) if path.is_file() else 0)  # A pipe has no size, and is read once.
        return reader(path)
    except CastplanError:
        raise
    except MemoryError as error:
        raise CastplanError(f"There is not enough memory to read {path}. Split it into smaller files.") from error
    except PermissionError as error:
        raise CastplanError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise CastplanError(
            f"Cannot read {path} ({summary(error)}). It may be truncated, or not what its suffix says. Write it again."
        ) from error


def read_sound(path: Path) -> tuple[numpy.ndarray, int]:
    """Mono in [-1, 1], and the rate."""
    try:
        import soundfile
    except ImportError:
        raise CastplanError(f'Reading {path} needs soundfile. Install the extra: pip install ".[hf]"') from None

    with soundfile.SoundFile(path) as file:
        check_size(path, 4 * file.frames * file.channels)
        # libsndfile reads what there is of a cut file, and only its log says so.
        lengths = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
        # A streamed file claims an even greater length.
        is_cut = lengths is not None and int(lengths[2]) < int(lengths[1]) < 2**31 - 2**13
        if is_cut or not file.frames:
            raise EOFError("the sound is empty or shorter than its header says")
        return file.read(dtype="float32", always_2d=True).mean(axis=1), file.samplerate
