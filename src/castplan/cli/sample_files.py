"""Reads the files given to --samples. Nothing here unpickles."""

import codecs
import re
import wave
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch

from castplan.cli.pretrained import Preprocessor
from castplan.errors import CastplanError, summary

_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif")
_TEXT = (".txt", ".text", ".md", "")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def check_exist(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.is_dir():
            raise CastplanError(f"The samples {path} are a folder. Name its files, as in {path / '*.npz'}.")
        if not path.exists():
            raise CastplanError(f"There is no samples file {path}. Check the path.")


def read_samples(paths: Sequence[Path], preprocessor: Preprocessor | None) -> Iterator[Any]:
    for path in paths:
        suffix = path.suffix.lower()
        if suffix in _ARRAY_READERS:
            yield _reading(path, _ARRAY_READERS[suffix])
        elif suffix not in (*_IMAGES, *_TEXT, ".wav"):
            raise CastplanError(
                f"Cannot tell what {path} holds. Samples are {', '.join(_ARRAY_READERS)} files, or for hf: "
                "models .txt, .wav and image files."
            )
        elif preprocessor is None:
            raise CastplanError(
                f"{path} needs a preprocessor, which only hf: models bring. Save the model's input tensors with "
                "numpy.savez, named after its arguments."
            )
        elif suffix in _IMAGES:
            yield preprocessor.image(_reading(path, _image))
        elif suffix in _TEXT:
            yield from preprocessor.text(_reading(path, _lines))
        else:
            yield preprocessor.sound(*_reading(path, _sound))


def _reading(path: Path, reader: Callable[[Path], Any]) -> Any:
    try:
        return reader(path)
    except CastplanError:
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise CastplanError(
            f"Cannot read {path} ({summary(error)}). It may be truncated, or not what its suffix says. Write it again."
        ) from error


def _tensor(array: numpy.ndarray) -> torch.Tensor:
    # NumPy's default float is float64, and the model is FP32.
    dtype = numpy.float32 if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(dtype, order="C"))


def _npy(path: Path) -> torch.Tensor:
    return _tensor(numpy.load(path, allow_pickle=False))


def _npz(path: Path) -> Mapping[str, torch.Tensor] | tuple[torch.Tensor, ...]:
    with path.open("rb") as file, numpy.load(file, allow_pickle=False) as archive:
        tensors = {name: _tensor(archive[name]) for name in archive.files}
    is_positional = all(re.fullmatch(r"arr_\d+", name) for name in tensors)  # numpy.savez(path, x, y)
    return tuple(tensors.values()) if is_positional else tensors


_ARRAY_READERS: dict[str, Callable[[Path], Any]] = {
    ".npz": _npz,
    ".npy": _npy,
    ".safetensors": safetensors.torch.load_file,
}


def _lines(path: Path) -> list[str]:
    content = path.read_bytes()
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise CastplanError(f"Line {line} of {path} is not valid {error.encoding}. Save the file as UTF-8.") from None
    if "\0" in text:
        raise CastplanError(f"{path} is binary, or UTF-16 with no byte order mark. Save it as UTF-8 text.")
    lines = [line.strip() for line in re.split(r"[\r\n]+", text) if line.strip()]
    if not lines:
        raise CastplanError(f"No samples: {path} is empty. Write one sample on each line.")
    return lines


def _image(path: Path) -> Any:
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def _sound(path: Path) -> tuple[numpy.ndarray, int]:
    """Mono in [-1, 1], and the rate."""
    with wave.open(str(path)) as file:
        channels, width, rate, count, *_ = file.getparams()
        content = file.readframes(count)
    if not content or len(content) < count * channels * width:
        raise EOFError("the sound is empty or shorter than its header says")
    octets = numpy.frombuffer(content, numpy.uint8).reshape(-1, width)
    # Put each sample in the high bytes of an int32. Only 8-bit WAV is unsigned.
    widened = numpy.pad(octets ^ 0x80 if width == 1 else octets, ((0, 0), (4 - width, 0))).view("<i4")
    return (widened.reshape(-1, channels).mean(axis=1) / 2**31).astype(numpy.float32), rate
