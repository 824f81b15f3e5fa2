"""A served model's integer weights. The model's own code sees FP32 parameters, which run their layers themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from castplan._pickles import stored_as
from castplan.base.errors import CastplanError
from castplan.core.precisions import DEFAULT, INTEGER_PRECISIONS
from castplan.eager import compiled
from castplan.kernels.kernel import Epilogue
from castplan.kernels.onednn_int8 import OneDnnInt8, as_rows, from_rows
from castplan.ops.layers import Geometry, Layer, layer_of
from castplan.process._compat import plain_tensors, pytree
from castplan.weights.encoder import Encoded
from castplan.weights.layers import integer_convolution, integer_linear, integer_lookup, integers_of
from castplan.weights.rounding import decoded

_LAYERS: dict[Any, str] = {
    functional.linear: "aten::linear",
    functional.conv2d: "aten::conv2d",
    **dict.fromkeys((torch.addmm, torch.Tensor.addmm), "aten::addmm"),
    **dict.fromkeys((torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.mm), "aten::matmul"),
}
_TRANSPOSES = ("t", "T", "mT")
_METADATA = (
    "size dim numel stride storage_offset element_size untyped_storage is_floating_point is_complex is_inference "
    "is_contiguous is_conj is_neg _is_view __len__ __hash__".split()
)
_KERNEL = OneDnnInt8()
NO_CHANGES = "Change the FP32 model, and apply the plan to it with samples=."


@stored_as("served integer layer")
class IntegerLayer:
    """The encoded weight, and the kernel's own copy of it, which takes the place of the plain one."""

    def __init__(self, scheme: str, parts: Sequence[Any]) -> None:
        self.scheme = scheme
        self.put(Encoded(*parts))

    def __reduce__(self) -> Any:
        return IntegerLayer, (self.scheme, tuple(self.encoded()))

    def put(self, encoded: Encoded) -> None:
        stored, precision = encoded.stored, INTEGER_PRECISIONS[self.scheme]
        has_kernel = integers_of(self.scheme).multiplies_bytes and _KERNEL.supports((), precision, stored.device)
        self._shape, self._prepared = stored.shape, _KERNEL.prepare(as_rows(stored), None, ()) if has_kernel else None
        self._parts = encoded if self._prepared is None else encoded._replace(stored=stored.new_empty(0))

    def encoded(self) -> Encoded:
        if self._parts.stored.numel():
            return self._parts
        return self._parts._replace(stored=from_rows(_KERNEL.restore(self._prepared)[0], self._shape))

    @property
    def is_transposed(self) -> bool:
        """Whether the model has the weight as (inputs, outputs)."""
        return self._parts.axes is not None

    def value(self) -> torch.Tensor:
        encoded = self.encoded()
        matrix = decoded(encoded.stored.flatten(1), encoded.scales).unflatten(1, (-1, *encoded.stored.shape[2:]))
        matrix = encoded.shaping.undone(matrix.movedim(1, -1)).movedim(-1, 1)
        return matrix.t() if self.is_transposed else matrix

    def looked_up(self, indices: torch.Tensor) -> torch.Tensor:
        self._parts = encoded = self.encoded()  # A table needs its plain rows in every call.
        return encoded.shaping.undone(integer_lookup(indices, encoded.stored, encoded.scales, self.scheme))

    def run(self, layer: Layer, bias: torch.Tensor | None) -> torch.Tensor:
        (_, scales, *_, offset, _), shaping = self._parts, self._parts.shaping
        x, bias = layer.activation, offset if bias is None else bias if offset is None else bias + offset
        if layer.geometry:
            return self._convolved(x, layer.geometry, bias)
        x = shaping.of(x)
        if self._prepared is None or not x.numel() or x.dim() < 2 or x.requires_grad:
            return integer_linear(x, self.encoded().stored, scales, bias, self.scheme, DEFAULT)
        return _KERNEL.product(_KERNEL.as_bytes(x, integers_of(self.scheme)), self._prepared, scales, bias, Epilogue())

    def _convolved(self, x: torch.Tensor, geometry: Geometry, bias: torch.Tensor | None) -> torch.Tensor:
        ((rows, columns), *others), scales = geometry, self._parts.scales
        padded, geometry = functional.pad(x, (columns, columns, rows, rows)), ((0, 0), *others)
        shaped = self._parts.shaping.of(padded.movedim(-3, -1)).movedim(-1, -3)
        fits = self._prepared is not None and _KERNEL.supports(geometry, INTEGER_PRECISIONS[self.scheme], x.device)
        if not fits or not x.numel() or x.dim() < 4 or x.requires_grad:
            self._parts = self.encoded()
            return integer_convolution(shaped, self._parts.stored, scales, bias, self.scheme, geometry)
        rounded = _KERNEL.as_bytes(shaped, integers_of(self.scheme))
        result = _KERNEL.convolution(rounded, self._shape, geometry, self._prepared, scales, bias, Epilogue())
        return result.contiguous() if x.is_contiguous() else result  # The model may call `.view()` on it.


@stored_as("served integer weight")
class IntegerWeight(nn.Parameter):
    """Any use but its layer's gets the decoded values. Code that gets past this class reads NaN."""

    layer: IntegerLayer
    is_turned: bool  # Whether it is the transpose of the model's weight.
    use: bool  # This and `handle` are what compiled code asks of any weight that runs its own layer.
    handle: int

    def __new__(cls, layer: IntegerLayer, shape: torch.Size, device: torch.device, is_turned: bool = False) -> Any:
        weight: Any = super().__new__(cls, torch.full((), torch.nan, device=device).expand(shape), requires_grad=False)
        weight.layer, weight.is_turned, weight.use, weight.handle = layer, is_turned, True, next(compiled.HANDLES)
        compiled.BY_HANDLE[weight.handle] = weight
        return weight

    def __reduce_ex__(self, protocol: Any) -> Any:
        return IntegerWeight, (self.layer, self.shape, self.device, self.is_turned)

    def __deepcopy__(self, memo: dict[int, Any]) -> "IntegerWeight":
        layer = IntegerLayer(self.layer.scheme, self.layer.encoded())  # Its tensors are never written.
        return memo.setdefault(id(self), IntegerWeight(layer, self.shape, self.device, self.is_turned))

    def multiplied(self, x: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool, use: bool) -> Any:
        return _if_as_encoded(Layer(x, self, bias, is_transposed, ()))

    def looked_up(self, indices: torch.Tensor) -> torch.Tensor:
        is_as_encoded = self.is_turned == self.layer.is_transposed
        return self.layer.looked_up(indices) if is_as_encoded else functional.embedding(indices, self.value())

    def value(self) -> torch.Tensor:
        return self.layer.value().t() if self.is_turned else self.layer.value()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return _run(function, args, kwargs or {})
        if not compiled.needs_no_values(function, args, kwargs or {}):
            raise CastplanError(
                "torch.compile can read an integer weight only in a linear layer or an embedding. Run this model "
                "uncompiled, or compile the module that castplan.convert gives."
            )
        return compiled.on_weights(cls, function, args, kwargs or {})


def _run(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (result := _as_planned(function, args, kwargs)) is not None:
        return result
    is_attribute = function.__name__ in ("__get__", "__set__")
    name, own = function.__self__.__name__ if is_attribute else function.__name__, args[0] if args else None
    if name in _TRANSPOSES and isinstance(own, IntegerWeight) and own.dim() == 2:
        return IntegerWeight(own.layer, own.shape[::-1], own.device, not own.is_turned)
    if name == "data" and function.__name__ == "__get__":
        return own
    if name in _METADATA or name == "requires_grad_" or (is_attribute and name != "data"):
        with plain_tensors():
            return function(*args, **kwargs)
    writes = function.__name__.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
    targets = (kwargs.get("tensor", own) if writes else None, kwargs.get("out"))  # `nn.init` passes it by keyword.
    if any(isinstance(target, IntegerWeight) for target in targets):
        raise CastplanError(f"This weight is stored as integers, so it cannot be written. {NO_CHANGES}")
    args, kwargs = pytree.tree_map_only(IntegerWeight, IntegerWeight.value, (args, kwargs))
    return function(*args, **kwargs)


def _as_planned(function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """None unless this is a layer or a lookup that takes the weight the way round that it was encoded."""
    if function is functional.embedding:
        is_plain = isinstance(args[1], IntegerWeight) and kwargs.get("max_norm") is None
        return args[1].looked_up(args[0]) if is_plain else None
    layer = layer_of(_LAYERS[function], args, kwargs) if function in _LAYERS else None
    return layer and _if_as_encoded(layer)


def _if_as_encoded(layer: Layer) -> torch.Tensor | None:
    if not isinstance(weight := layer.weight, IntegerWeight) or layer.activation.dtype != torch.float32:
        return None
    is_as_encoded = (layer.is_transposed != weight.is_turned) == weight.layer.is_transposed
    return weight.layer.run(layer, layer.bias) if is_as_encoded else None
