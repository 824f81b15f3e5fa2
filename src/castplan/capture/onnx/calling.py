"""How an ONNX model is called: by the names, types and sizes that it declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import onnx_ir as ir
import torch

from castplan.base.errors import CastplanError, did_you_mean
from castplan.inputs.arrays import as_array, as_tensor, is_plain
from castplan.inputs.whole_batches import spread
from castplan.process._compat import pytree


@dataclass(frozen=True)
class Calling:
    file: str  # The file's name, for errors.
    inputs: Sequence[ir.Value]  # The inputs that a call gives, in the file's order.

    @property
    def names(self) -> list[str]:
        return [str(value.name) for value in self.inputs]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """One value for each input, as a tensor of its dtype wherever torch has that dtype."""
        if args and isinstance(args[0], Mapping if len(self.inputs) == 1 else Mapping | tuple):
            args, kwargs = spread(args, kwargs)
        takes = f"It takes {', '.join(map(_described, self.inputs)) or 'nothing'}."
        if len(args) > len(self.inputs):
            raise CastplanError(f"{self.file} was given {len(args)} inputs. {takes}")
        given = dict(zip(self.names, args, strict=False))
        for name in kwargs:
            if name not in self.names or name in given:
                problem = f'was given "{name}" twice' if name in given else f'has no input "{name}"'
                raise CastplanError(
                    f"{self.file} {problem}.{did_you_mean(str(name), set(self.names) - {name})} {takes}"
                )
        given |= kwargs
        required = (port for port in self.inputs if not isinstance(port.type, ir.OptionalType))
        if missing := [port.name for port in required if port.name not in given]:
            raise CastplanError(f'{self.file} needs the input "{missing[0]}". {takes}')
        return [self._fitted(value, value.type, given.get(str(value.name))) for value in self.inputs]

    def feeds(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs as ONNX Runtime takes them. A carried value may be of another float dtype."""

        def fed(declared: ir.Value, value: Any) -> Any:
            if isinstance(value, list):
                return [fed(declared, item) for item in value]
            array = as_array(value) if isinstance(value, torch.Tensor) else value
            is_float = declared.dtype is not None and declared.dtype.is_floating_point() and array is not None
            return array.astype(declared.dtype.numpy(), copy=False) if is_float and declared.dtype else array

        return [fed(*pair) for pair in zip(self.inputs, inputs, strict=True)]

    def _fitted(self, declared: ir.Value, kind: Any, value: Any) -> Any:
        if isinstance(kind, ir.OptionalType):
            return None if value is None else self._fitted(declared, kind.elem_type, value)
        if isinstance(kind, ir.SequenceType) and isinstance(value, list | tuple):
            return [self._fitted(declared, kind.elem_type, item) for item in value]
        array = as_array(value) if isinstance(value, torch.Tensor) else numpy.asarray(value)
        fitted = _cast(array, kind.dtype) if isinstance(kind, ir.TensorType) else None
        sizes = None if isinstance(declared.type, ir.SequenceType | ir.OptionalType) else declared.shape
        if fitted is None or (sizes is not None and not _has_sizes(array.shape, sizes)):
            raise CastplanError(
                f"{self.file} takes {_described(declared)}, but it was given {array.dtype}{list(array.shape)}. Check "
                "that input's type, rank and sizes."
            )
        return as_tensor(fitted) if is_plain(fitted.dtype) else fitted


def results_of(names: Sequence[Any], arrays: Sequence[Any]) -> dict[str, Any]:
    return pytree.tree_map_only(numpy.ndarray, as_tensor, dict(zip(names, arrays, strict=True)))


def _cast(array: numpy.ndarray, dtype: ir.DataType) -> numpy.ndarray | None:
    """Floats may be rounded to other floats. Anything else must keep its values."""
    if dtype == ir.DataType.STRING or array.dtype.kind in "OUS":
        return array.astype(object) if dtype == ir.DataType.STRING and array.dtype.kind in "OU" else None
    with numpy.errstate(all="ignore"):
        cast = array.astype(dtype.numpy(), copy=False)
    if array.dtype.kind in "biu":
        return cast if numpy.array_equal(cast, array) else None
    return cast if cast is array or (dtype.is_floating_point() and array.dtype.kind != "c") else None


def _has_sizes(shape: Sequence[int], declared: ir.Shape) -> bool:
    """Some exporters write a free size as -1."""
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(not isinstance(want, int) or want in (size, -1) for size, want in pairs)


def _described(value: ir.Value) -> str:
    dtype = "?" if value.dtype is None else "text" if value.dtype == ir.DataType.STRING else value.dtype.numpy().name
    sizes = "" if value.shape is None else f"[{', '.join(str(size) for size in value.shape)}]"
    return f'"{value.name}" as {"a list of " if isinstance(value.type, ir.SequenceType) else ""}{dtype}{sizes}'
