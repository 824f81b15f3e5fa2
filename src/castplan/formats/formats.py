"""The file formats, and which one a path asks for."""

import importlib
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from castplan.base.errors import CastplanError

if TYPE_CHECKING:
    from castplan.formats.job import Written


@dataclass(frozen=True)
class Format:
    name: str  # also the name of its module in this package, and of its extra
    suffix: str | None = None  # None if the format must be named
    needs: tuple[str, ...] = ()
    fixes_sizes: bool = False

    @property
    def missing(self) -> list[str]:
        return [package for package in self.needs if find_spec(package) is None]

    @property
    def install_command(self) -> str:
        return f'pip install ".[{self.name}]"'

    def writer(self, options: Collection[str] = ()) -> Callable[..., "Written"]:
        """The format's `write(job, **options)`, once its packages and these options are known to exist."""
        if self.missing:
            raise CastplanError(
                f"The {self.name} format needs {', '.join(self.missing)}. Install the extra, in castplan's folder: "
                f"{self.install_command}"
            )
        write = importlib.import_module(f"castplan.formats.{self.name}").write
        known = ["device", *list(inspect.signature(write).parameters)[1:]]
        if unknown := sorted(set(options) - set(known)):
            raise CastplanError(
                f"The {self.name} format has no option {', '.join(unknown)}. Its options are: {', '.join(known)}."
            )
        return write


FORMATS = {
    format.name: format
    for format in (
        Format("pt2", ".pt2"),
        Format("torchscript", ".pt"),
        Format("onnx", ".onnx", needs=("onnx", "onnxruntime", "onnxscript")),
        Format("aoti"),
        Format("tvm", needs=("tvm",), fixes_sizes=True),
    )
}


def format_for(path: Path, name: str | None) -> Format:
    known = ", ".join(f'"{each.name}" ({each.suffix or "by name only"})' for each in FORMATS.values())
    if name is not None:
        if name not in FORMATS:
            raise CastplanError(f"There is no format {name!r}. The formats are: {known}.")
        return FORMATS[name]
    for format in FORMATS.values():
        if path.suffix.lower() == format.suffix:
            return format
    raise CastplanError(f"Cannot tell a format from the name {path}. The formats are: {known}.")
