"""The weights of a served model: low in memory, and FP32 to the model's own code.

Model code adapts to its weights: it casts activations to `weight.dtype`, clamps when it sees float16, and takes
mask constants from `finfo`. The plan was measured on none of that.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CastplanError
from castplan.contracts.terms import floats_in, map_floats
from castplan.kernels.kernel import Kernel
from castplan.planning.edits import Read
from castplan.torchlib._compat import plain_tensors, version_of
from castplan.torchlib.casting import read_as, run_now

_METADATA = frozenset(
    "shape ndim device layout requires_grad grad grad_fn is_leaf is_cuda is_cpu is_meta is_sparse is_nested size dim "
    "numel stride is_floating_point is_complex is_contiguous is_inference __len__ __hash__".split()
)
_STORAGE = frozenset("dtype nbytes itemsize element_size data_ptr untyped_storage storage_offset __set__".split())
_VIEWS = frozenset(["T", "mT", "t", "transpose", "chunk", "split"])
_LOOKUPS = frozenset(["embedding", "index_select", "__getitem__"])


class _Thread(threading.local):
    is_serving = False  # Whether the forward of a served model is running.
    reads_stored = False  # Whether a rescaled weight acts as the plain tensor that it stores.


thread = _Thread()


@contextmanager
def as_stored() -> Iterator[None]:
    """For moving and loading, which carry the stored numbers from one tensor to another."""
    before, thread.reads_stored = thread.reads_stored, True
    try:
        yield
    finally:
        thread.reads_stored = before


class PlannedWeight(nn.Parameter):
    """Holds `scale` times the model's weight. Outside a forward pass it is read and written as the weight itself."""

    scale: float
    _packs: dict[Any, tuple[int, Any]]

    def __new__(cls, stored: torch.Tensor, scale: float = 1.0) -> "PlannedWeight":
        weight: Any = super().__new__(cls, stored, requires_grad=False)
        weight.scale, weight._packs = scale, {}
        return weight

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlannedWeight":
        return memo.setdefault(id(self), PlannedWeight(self.stored().clone(), self.scale))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return PlannedWeight, (self.stored(), self.scale)

    def stored(self) -> torch.Tensor:
        with plain_tensors():
            return self.detach()

    def value(self) -> torch.Tensor:
        """The model's weight, in FP32."""
        return self._unscaled(self.stored())

    def prepared_for(self, kernel: Kernel, transposed: bool) -> Any:
        """The matrix as a kernel wants it. It is made on first use, and again after a change."""
        with plain_tensors():
            key, version = (kernel.name, transposed, self.data_ptr(), self.shape, self.stride()), version_of(self)
        if self._packs.get(key, (None,))[0] != version:
            matrix = self.stored() if self.scale == 1 else self.value()
            self._packs[key] = version, kernel.prepare(matrix.t() if transposed else matrix, None, ())
        return self._packs[key][1]

    def _unscaled(self, part: torch.Tensor) -> torch.Tensor:
        return part.float() if self.scale == 1 else part.float() / self.scale

    def _viewed_as(self, view: torch.Tensor) -> "PlannedWeight":
        weight = PlannedWeight(view, self.scale)
        weight._packs = self._packs
        return weight

    def _write(self, value: torch.Tensor) -> None:
        stored = (value.float() * self.scale).to(self.stored().dtype)
        if stored.isinf().sum() != value.isinf().sum():
            raise CastplanError(
                "This value is too large for the scale at which the plan stores this weight. Change the FP32 model, "
                "and convert it again."
            )
        self.stored().copy_(stored)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        with plain_tensors():
            if name not in _METADATA and not (thread.is_serving or thread.reads_stored):
                if name == "__set__" and function.__self__.__name__ == "data":
                    return _assign(*args)
                if name == "data":  # Unlike `data`, this counts its writes, which tells a packed copy that it is old.
                    function = torch.Tensor.detach
                if name not in _STORAGE and any(map(_is_rescaled, floats_in((args, kwargs)))):
                    return _on_values(function, args, kwargs)
            if name in _METADATA or not (thread.is_serving or _computes_in_fp32(name, args)):
                return function(*args, **kwargs)
            if name == "dtype":
                return torch.float32
            weights = [each for each in floats_in((args, kwargs)) if isinstance(each, PlannedWeight)]
            if name in _VIEWS and args[0] is weights[0]:
                return map_floats(weights[0]._viewed_as, function(*args, **kwargs))
            if name in _LOOKUPS and kwargs.get("max_norm") is None:
                return weights[0]._unscaled(function(*args, **kwargs))
        args, kwargs = map_floats(value_of, (args, kwargs))
        return function(*args, **kwargs)


def _is_rescaled(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, PlannedWeight) and tensor.scale != 1


def _assign(weight: PlannedWeight, new: torch.Tensor) -> None:
    """`weight.data = new`. The plan decides the dtype, so only the values are taken."""
    if (new.shape, new.device) != (weight.shape, weight.device):
        raise CastplanError(
            "A served weight keeps its shape and device. Move the whole model with .to(), or change the FP32 model "
            "and convert it again."
        )
    weight._write(value_of(new))


def _on_values(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs on the rescaled weights' values, and stores what it wrote to them. A view stays a view of the weight."""
    weights = [each for each in floats_in((args, kwargs)) if isinstance(each, PlannedWeight) and each.scale != 1]
    with torch.inference_mode(False):  # Only then do the values count their writes.
        values = {id(weight): weight.value() for weight in weights}
    on_values = map_floats(lambda tensor: values.get(id(tensor), tensor), (args, kwargs))
    result = function(*on_values[0], **on_values[1])
    for weight in weights:
        value = values[id(weight)]
        if version_of(value):
            weight._write(value)
            result = weight if result is value else result
        elif any(_share_memory(each, value) for each in floats_in(result)):
            views = function(*args, **kwargs)
            if all(_share_memory(each, weight) for each in floats_in(views)):  # `float()` is no view of a low weight.
                return map_floats(weight._viewed_as, views)
    return result


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.layout == torch.strided and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def value_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.value() if isinstance(tensor, PlannedWeight) else tensor


def read_operand(tensor: torch.Tensor, read: Read) -> torch.Tensor:
    """A planned weight is already scaled and low, as far as it could be stored so."""
    if isinstance(tensor, PlannedWeight):
        read = read._replace(scale=read.scale / tensor.scale)
        tensor = tensor.stored()
    return read_as(run_now, tensor if read.scale == 1 else tensor.float(), read)


def _computes_in_fp32(name: str, args: Any) -> bool:
    """True where a method other than `forward` combines a weight with FP32 activations."""
    writes = name.startswith(("__i", "__set", "_has")) or (name.endswith("_") and not name.endswith("__"))
    return not writes and any(x.dtype == torch.float32 and not isinstance(x, PlannedWeight) for x in floats_in(args))
