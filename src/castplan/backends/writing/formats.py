"""The file formats, which one a path asks for, and which one a file is in."""

import importlib
import inspect
import re
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from castplan.base.errors import CastplanError
from castplan.base.generation import FILE_NAMES

if TYPE_CHECKING:
    from castplan.backends.writing.job import Written


@dataclass(frozen=True)
class Format:
    name: str  # also the name of its extra
    backend: str  # The package in castplan.backends that writes it.
    suffix: str | None = None  # None if the format must be named
    needs: tuple[str, ...] = ()
    is_for_cpus: bool = False
    starts_with: tuple[bytes, ...] = ()  # A file in this format starts with one of these,
    member: str | None = None  # or it is a zip archive with a member whose name matches this pattern.
    weights_name: str | None = None  # The name of a second file that may hold the weights, from the first's `path`.
    always_splits: bool = False  # Whether the weights are in that file however small they are.
    needs_its_suffix: bool = False  # Whether its loader finds the weights by it.
    holds_state: bool = True  # If not, the first values of a model's state go into a file beside it.

    def weights_beside(self, path: Path) -> Path | None:
        return path.parent / self.weights_name.format(path=path) if self.weights_name else None

    def state_beside(self, path: Path) -> Path | None:
        return None if self.holds_state else state_file_of(path)

    def beside(self, path: Path) -> list[Path]:
        """All the side files that one at `path` may have."""
        return list(filter(None, (self.weights_beside(path), self.state_beside(path))))

    @property
    def missing(self) -> list[str]:
        return [package for package in self.needs if find_spec(package) is None]

    @property
    def install_command(self) -> str:
        # Both builds of ONNX Runtime write to one folder, so the plain one would overwrite the GPU's.
        has_gpu_build = self.name == "onnx" and any(metadata.distributions(name="onnxruntime-gpu"))
        return f'pip install ".[{self.name}{"-gpu" if has_gpu_build else ""}]"'

    def require(self) -> None:
        if self.missing:
            raise CastplanError(
                f"The {self.name} format needs {', '.join(self.missing)}. Install the extra, in castplan's folder: "
                f"{self.install_command}"
            )

    def check_device(self, device: object) -> None:
        """`device` is the one that was asked for, if any."""
        if self.is_for_cpus and device is not None and str(device).partition(":")[0] != "cpu":
            raise CastplanError(
                f"A {self.name} library is for a CPU, not for {device}. Choose that with the cpu option."
            )

    def writer(self, options: Collection[str] = (), generates: bool = False) -> Callable[..., "Written"]:
        """The format's `write(job, **options)`, once its packages and these options are known to exist."""
        self.require()
        write = importlib.import_module(f"castplan.backends.{self.backend}.{'folder' if generates else 'file'}").write
        known = ["device", *list(inspect.signature(write).parameters)[1:]]
        if unknown := sorted(set(options) - set(known)):
            raise CastplanError(
                f"The {self.name} format has no option {', '.join(unknown)}. Its options are: {', '.join(known)}."
            )
        return write


_LIBRARY_MARKS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ")  # Linux, macOS and Windows
_XML_MARKS = (b"<?xml", b"<net")
_ONNX_MARK = b"\x08"  # protobuf's first field, the IR version

FORMATS = {
    format.name: format
    for format in (
        Format("pt2", "torch", ".pt2"),
        Format("torchscript", "torch.script", ".pt", member=r"[^/]*/constants\.pkl"),
        Format(
            "onnx",
            "onnxruntime",
            ".onnx",
            needs=("onnx", "onnxruntime", "onnxscript"),
            starts_with=(_ONNX_MARK,),
            weights_name="{path.name}.data",
            holds_state=False,
        ),
        Format(
            "openvino",
            "openvino",
            ".xml",
            needs=("openvino", "onnx", "onnxscript"),
            starts_with=_XML_MARKS,
            weights_name="{path.stem}.bin",
            always_splits=True,
            needs_its_suffix=True,
            holds_state=False,
        ),
        Format("aoti", "aoti", member=".*data/aotinductor/.*"),
        Format("tvm", "tvm", needs=("tvm",), is_for_cpus=True, starts_with=_LIBRARY_MARKS, holds_state=False),
    )
}


def state_file_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.state.npz")


def format_of(path: Path) -> Format:
    """Tells a file's format from its content. An archive that no other format claims is taken for a .pt2."""
    if path.is_dir():
        return _format_of_folder(path)
    if not path.is_file():
        raise CastplanError(f"There is no file {path} to check. Check the path.")
    try:
        with path.open("rb") as file:
            start = file.read(16)
        for format in FORMATS.values():
            if start.startswith(format.starts_with):
                return format
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except OSError as error:
        raise CastplanError(f"Cannot read {path}: {error.strerror}.") from error
    except zipfile.BadZipFile as error:
        raise CastplanError(
            f"{path} is truncated or damaged, or is in none of the formats {', '.join(FORMATS)}. Write it again."
        ) from error
    for format in FORMATS.values():
        if format.member and any(re.fullmatch(format.member, name) for name in members):
            return format
    return FORMATS["pt2"]


def format_for(path: Path, name: str | None) -> Format:
    known = ", ".join(f'"{format.name}" ({format.suffix or "by name only"})' for format in FORMATS.values())
    if name is not None:
        if name not in FORMATS:
            raise CastplanError(f"There is no format {name!r}. The formats are: {known}.")
        return FORMATS[name]
    for format in FORMATS.values():
        if path.suffix.lower() == format.suffix:
            return format
    raise CastplanError(f"Cannot tell a format from the name {path}. The formats are: {known}.")


def names_a_folder(path: Path, format: Format) -> bool:
    """Whether a transformers model that does not generate is to be saved there as a folder.

    For a format whose files need their suffix, a name with any other suffix is a folder's too.
    """
    is_no_file = path.suffix.lower() != format.suffix if format.needs_its_suffix else not path.suffix
    return format.name in ("onnx", "openvino") and is_no_file and not path.is_file()


def folder_format_for(name: str | None) -> Format:
    if name not in FILE_NAMES:
        given = "needs a format" if name is None else f"cannot be saved as {name}"
        raise CastplanError(
            f"A model that generates is saved as a folder, which {given}. The formats are: {', '.join(FILE_NAMES)}."
        )
    return FORMATS[str(name)]


def _format_of_folder(path: Path) -> Format:
    decoders = {name: (files.alone, files.decoder, files.merged_decoder) for name, files in FILE_NAMES.items()}
    found = [name for name, files in decoders.items() if any((path / file).is_file() for file in files if file)]
    if len(found) > 1:
        raise CastplanError(f"{path} holds a model in {' and '.join(found)}. Put each in a folder of its own.")
    if not found:
        wanted = ", ".join(file for files in decoders.values() for file in files if file)
        raise CastplanError(f"The folder {path} holds no model: none of {wanted}. Check the path.")
    return FORMATS[found[0]]
