"""The weights of a served model: low in memory, and FP32 to the model's own code.

Model code adapts to its weights: it casts activations to `weight.dtype`, clamps when it sees float16, and takes
mask constants from `finfo`. The plan was measured on none of that.
"""

import threading
from typing import Any

import torch
from torch import nn

from castplan.contracts.terms import floats_in, map_floats
from castplan.kernels.kernel import Kernel
from castplan.planning.edits import Read
from castplan.torchlib._compat import plain_tensors, version_of
from castplan.torchlib.casting import read_as, run_now

_METADATA = frozenset(
    "shape ndim device layout requires_grad grad grad_fn is_leaf is_cuda is_cpu is_meta is_sparse is_nested size dim "
    "numel stride is_floating_point is_complex is_contiguous is_inference __len__ __hash__".split()
)
_VIEWS = frozenset(["T", "mT", "t", "transpose", "chunk", "split"])
_LOOKUPS = frozenset(["embedding", "index_select", "__getitem__"])


class _Thread(threading.local):
    is_serving = False  # Whether the forward of a served model is running.


thread = _Thread()


class PlannedWeight(nn.Parameter):
    """Holds `scale` times the model's weight. Outside a forward pass it is an ordinary parameter."""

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

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        with plain_tensors():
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
