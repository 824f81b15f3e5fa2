"""Finds and reads the files given to --samples."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy

from castplan.base.errors import CastplanError, summary
from castplan.cli.array_files import ARRAY_READERS, read_arrays, unpacked_size
from castplan.cli.pretrained import Preprocessor
from castplan.cli.text_files import read_lines

LARGEST_SAMPLE = 4 << 30  # The most bytes that one file may unpack to.

_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif")
_TEXT = (".txt", ".text", ".md", "")
_SOUND = (".wav", ".flac", ".ogg", ".mp3")
_KINDS = f"Samples are {', '.join(ARRAY_READERS)} files, or for hf: models .txt, .wav and image files."


def sample_paths(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the sample files in it and below it."""
    found = []
    for path in paths:
        if not path.exists():
            raise CastplanError(f"There is no samples file {path}. Check the path.")
        found += _files_in(path) if path.is_dir() else [path]
    return found


def _files_in(folder: Path) -> list[Path]:
    def is_sample(path: Path) -> bool:
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        return path.suffix.lower() in (*ARRAY_READERS, *_IMAGES, *_SOUND, ".txt") and path.is_file() and not is_hidden

    def by_number(path: Path) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.as_posix())]

    files = sorted(filter(is_sample, folder.rglob("*")), key=by_number)
    if not files:
        raise CastplanError(f"No samples: the folder {folder} holds no sample file. {_KINDS}")
    # Beside arrays, images or sound, a text file is a README or a list of labels.
    return [path for path in files if path.suffix.lower() != ".txt"] or files


def read_samples(paths: Sequence[Path], preprocessor: Preprocessor | None) -> Iterator[Any]:
    for path in paths:
        suffix = path.suffix.lower()
        if suffix in ARRAY_READERS:
            yield _reading(path, read_arrays)
        elif suffix not in (*_IMAGES, *_TEXT, *_SOUND):
            raise CastplanError(f"Cannot tell what {path} holds. {_KINDS}")
        elif preprocessor is None:
            raise CastplanError(
                f"{path} needs a preprocessor, which only hf: models bring. Save the model's input tensors with "
                "numpy.savez, named after its arguments."
            )
        else:
            yield from _preprocessed(path, preprocessor)


def _preprocessed(path: Path, preprocessor: Preprocessor) -> list[Any]:
    try:
        if path.suffix.lower() in _IMAGES:
            return [preprocessor.image(_reading(path, read_image))]
        if path.suffix.lower() in _SOUND:
            return [preprocessor.sound(*_reading(path, read_sound))]
        return preprocessor.text(_reading(path, read_lines))
    except CastplanError:
        raise
    except Exception as error:  # The preprocessor is the model's own code.
        raise CastplanError(
            f"The model's preprocessor refuses {path} ({summary(error)}). Leave that file out, or preprocess the "
            "samples yourself and give them as .npz files."
        ) from error


def _reading(path: Path, reader: Callable[[Path], Any]) -> Any:
    try:
        _check_size(path, unpacked_size(path) if path.is_file() else 0)  # A pipe has no size, and is read once.
        return reader(path)
    except CastplanError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise CastplanError(
            f"Cannot read {path} ({summary(error)}). It may be truncated, or not what its suffix says. Write it again."
        ) from error


def _check_size(path: Path, size: int) -> None:
    if size > LARGEST_SAMPLE:
        raise CastplanError(
            f"{path} unpacks to {size / 2**30:.1f} GiB, above the limit of {LARGEST_SAMPLE >> 30} GiB for one sample "
            "file. Split it into smaller batches."
        )


def read_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    with Image.open(path) as stored:  # Pillow itself refuses more than 179 million pixels
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # Converting would clip 16-bit grey to white.
            image = Image.fromarray((numpy.asarray(image) >> 8).astype(numpy.uint8))
        return image.convert("RGB")


def read_sound(path: Path) -> tuple[numpy.ndarray, int]:
    """Mono in [-1, 1], and the rate."""
    try:
        import soundfile
    except ImportError:
        raise CastplanError('Sound files need soundfile. Install the extra: pip install ".[hf]"') from None

    with soundfile.SoundFile(path) as file:
        _check_size(path, 4 * file.frames * file.channels)
        # libsndfile reads what there is of a cut file, and only its log says so.
        lengths = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
        # A streamed file claims an even greater length.
        is_cut = lengths is not None and int(lengths[2]) < int(lengths[1]) < 2**31 - 2**13
        if is_cut or not file.frames:
            raise EOFError("the sound is empty or shorter than its header says")
        return file.read(dtype="float32", always_2d=True).mean(axis=1), file.samplerate
