"""The weights of a served model: low in memory, and FP32 to the model's own code.

Model code adapts to its weights: it casts activations to `weight.dtype`, clamps when it sees float16, and takes
mask constants from `finfo`. The plan was measured on none of that.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from castplan._pickles import stored_as
from castplan.base.errors import CastplanError
from castplan.contracts.regions import is_inside_region
from castplan.contracts.terms import floats_in, map_floats
from castplan.core.edits import Read
from castplan.core.precisions import SPELLINGS, UNIFORM
from castplan.eager import compiled
from castplan.eager.compiled import BY_HANDLE
from castplan.eager.packs import Packed, pack
from castplan.eager.remainders import restored
from castplan.kernels.registry import KERNELS
from castplan.ops.casting import read_as, run_now
from castplan.process._compat import is_sole_user, plain_tensors, recurrent_weights_of, version_of
from castplan.process.recurrent import flatten, layout_of, with_weights_in_one_block

_METADATA = frozenset(
    "shape ndim device layout requires_grad grad grad_fn is_leaf is_cuda is_cpu is_meta is_sparse is_nested size dim "
    "numel stride is_floating_point is_complex is_contiguous is_inference __len__ __hash__".split()
)
_STORAGE = frozenset("dtype nbytes itemsize element_size data_ptr untyped_storage storage_offset __set__".split())
_KNOWN_WITHOUT_VALUES = (_METADATA - {"stride", "is_contiguous"}) | {"dtype", "nbytes", "itemsize", "element_size"}
_READS = {getattr(torch, name): Read(name) for name in UNIFORM}
_REPACKING = threading.RLock()
_VIEWS = frozenset(["T", "mT", "t", "transpose", "chunk", "split"])
_LOOKUPS = frozenset(["embedding", "index_select", "__getitem__"])


class _Thread(threading.local):
    is_serving = False  # Whether the forward of a served model is running.
    is_reference = False  # Whether that forward is the FP32 run against which a first call is checked.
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


@stored_as("served use")
class Use(NamedTuple):
    """How every linear layer that reads a weight runs. The weight then runs them itself, which needs no mode."""

    kernel: str
    dtype: torch.dtype  # The dtype of the arithmetic.
    is_table: bool  # Whether an embedding reads it too.


@stored_as("served weight")
class PlannedWeight(nn.Parameter):
    """Holds `scale` times the model's weight. Outside a forward pass it is read and written as the weight itself.

    Once a kernel has packed it, the pack is its only copy. Any other use brings the plain one back for a while.
    """

    scale: float
    use: Use | None
    planned_as: str  # The name by which the plan's ops read it. One from a released pickle goes by its dtype.
    handle: int  # Compiled code finds it by this number.
    plain: torch.Tensor | None  # Compiled code reads this view of it, if it is never packed.
    lost_digits: torch.Tensor | None  # What rounding took, until a first call has been checked against FP32.
    _packs: dict[Any, tuple[int, Packed]]
    _only_copy: tuple[bool, Packed] | None  # Whether the weight is (in, out), and the pack that alone holds it.
    _is_read_plainly: bool  # Whether the model's forward needs the plain copy too.

    def __new__(
        cls,
        stored: torch.Tensor,
        scale: float = 1.0,
        use: Use | None = None,
        remainder: torch.Tensor | None = None,
        planned_as: str = "",
    ) -> "PlannedWeight":
        weight: Any = super().__new__(cls, stored, requires_grad=False)
        weight.scale, weight.use, weight.lost_digits, weight.handle = scale, use, remainder, next(compiled.HANDLES)
        weight._packs, weight._only_copy, weight._is_read_plainly = {}, None, False
        weight.planned_as = planned_as or str(stored.dtype)
        weight.plain = None if use else stored.detach()
        BY_HANDLE[weight.handle] = weight
        return weight

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlannedWeight":
        twin = PlannedWeight(self.stored().clone(), self.scale, self.use, self.lost_digits, self.planned_as)
        return memo.setdefault(id(self), twin)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return PlannedWeight, (self.stored(), self.scale, self.use, self.lost_digits, self.planned_as)

    def stored(self) -> torch.Tensor:
        with _REPACKING, plain_tensors():
            self._unpack()
            return self.detach()

    def value(self) -> torch.Tensor:
        """The model's weight, in FP32."""
        return self._unscaled(self.stored())

    def unrounded(self) -> torch.Tensor:
        """The weight as it was given, as far as that is still known."""
        with _REPACKING:
            self._unpack()
            self._is_read_plainly = False  # Only the reference reads it so.
            stored = self.stored()
        return self._unscaled(stored if self.lost_digits is None else restored(stored, self.lost_digits))

    def multiplied(self, x: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool, use: Use) -> Any:
        """A linear layer's result, or None for a call that the kernel cannot take."""
        if (
            type(x) is not torch.Tensor
            or x.dtype is not torch.float32
            or x.requires_grad
            or x.dim() < 2
            or not x.numel()
        ):
            return None
        if bias is not None:
            bias = read_operand(bias, _READS[use.dtype]) if type(bias) is PlannedWeight else bias.to(use.dtype)
            if bias.dim() != 1 or bias.requires_grad:
                return None
        if use.kernel not in KERNELS:
            matrix = read_operand(self, _READS[use.dtype])
            return functional.linear(x.to(use.dtype), matrix.t() if is_transposed else matrix, bias).float()
        only = self._only_copy
        packed = only[1] if only and only[0] is is_transposed and use is self.use else self._packed(is_transposed, use)
        if packed is None:
            return None
        return packed.linear(x, bias) if use.dtype is torch.float32 else packed.linear(x.to(use.dtype), bias).float()

    def looked_up(self, indices: torch.Tensor) -> torch.Tensor:
        only = self._only_copy
        is_packed_by_rows = only and not only[0] and self.use and self.use.is_table
        return self._unscaled(
            only[1].rows(indices) if only and is_packed_by_rows else functional.embedding(indices, self.stored())
        )

    def _packed(self, is_transposed: bool, use: Use) -> Packed | None:
        """Gives the kernel's packed copy, which is made on first use and again after the weight changes."""
        kernel, precision = KERNELS[use.kernel], SPELLINGS[use.kernel, str(use.dtype).removeprefix("torch.")]
        with _REPACKING, plain_tensors(), torch.inference_mode(False):
            self._unpack()
            is_exact = self.dtype == getattr(torch, precision.weights) and self.scale == 1
            may_round = precision.weights != precision.arithmetic
            # The plan may have been made on another CPU.
            if self.dim() != 2 or not (is_exact or may_round) or not kernel.supports((), precision, self.device):
                return None
            key = use.kernel, is_transposed, self.storage_offset(), self.shape, self.stride()
            if self._packs.get(key, (None,))[0] != version_of(self):
                matrix = self.detach() if self.scale == 1 else self.value()
                self._is_read_plainly |= not matrix.isfinite().all()  # Packing may clamp.
                self._packs[key] = (
                    version_of(self),
                    pack(kernel, matrix.t() if is_transposed else matrix, use.is_table),
                )
                del matrix
            packed = self._packs[key][1]
            if (
                is_exact
                and use is self.use
                and not self._is_read_plainly
                and self.is_contiguous()
                and is_sole_user(self)
            ):
                # Code that gets past this class reads NaN, not a wrong number.
                self.data = torch.full((), torch.nan, dtype=self.dtype).expand(self.shape)
                self._only_copy = is_transposed, packed
            return packed

    def _unpack(self) -> None:
        with _REPACKING:
            if self._only_copy:
                is_transposed, packed = self._only_copy
                with plain_tensors(), torch.inference_mode(False):
                    self.data = packed.matrix().t().contiguous() if is_transposed else packed.matrix()
                self._only_copy, self._is_read_plainly = None, thread.is_serving

    def _unscaled(self, part: torch.Tensor) -> torch.Tensor:
        return part.float() if self.scale == 1 else part.float() / self.scale

    def _viewed_as(self, view: torch.Tensor) -> "PlannedWeight":
        weight = PlannedWeight(view, self.scale, planned_as=self.planned_as)
        weight._packs, weight.use, weight._is_read_plainly = self._packs, self.use, True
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
        if torch.compiler.is_dynamo_compiling():
            return compiled.on_weights(cls, function, args, kwargs)
        if (
            thread.is_serving
            and not thread.is_reference
            and (result := _as_planned(function, args, kwargs)) is not None
        ):
            return result
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _KNOWN_WITHOUT_VALUES:
            with plain_tensors():
                return torch.float32 if name == "dtype" and thread.is_serving else function(*args, **kwargs)
        if thread.is_reference:
            args, kwargs = map_floats(lambda x: x.unrounded() if isinstance(x, PlannedWeight) else x, (args, kwargs))
            return function(*args, **kwargs)
        with plain_tensors():
            held = [tensor.stored() for tensor in floats_in((args, kwargs)) if isinstance(tensor, PlannedWeight)]
        try:
            return cls._on_plain_copies(name, function, args, kwargs)
        finally:
            del held  # Until here, no other thread could drop the plain copies again.

    @staticmethod
    def _on_plain_copies(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with plain_tensors():
            if name not in _METADATA and not (thread.is_serving or thread.reads_stored):
                if name == "__set__" and function.__self__.__name__ == "data":
                    return _assign(*args)
                if name == "data":  # Unlike `data`, this counts its writes, which tells a packed copy that it is old.
                    function = torch.Tensor.detach
                if name not in _STORAGE and any(map(_is_rescaled, floats_in((args, kwargs)))):
                    return _on_values(function, args, kwargs)
            if name in _METADATA or not (thread.is_serving or name in _VIEWS or _computes_in_fp32(name, args)):
                return function(*args, **kwargs)
            weights = [tensor for tensor in floats_in((args, kwargs)) if isinstance(tensor, PlannedWeight)]
            if name in _VIEWS and args[0] is weights[0]:
                return map_floats(weights[0]._viewed_as, function(*args, **kwargs))
            if name in _LOOKUPS and kwargs.get("max_norm") is None:
                return weights[0]._unscaled(function(*args, **kwargs))
        args, kwargs = map_floats(value_of, (args, kwargs))
        return with_weights_in_one_block(f"aten::{name}", function)(*args, **kwargs)


def _as_planned(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a linear layer or a lookup whose weight knows how to run it. Otherwise None."""
    if function is functional.embedding:
        is_plain = type(args[1]) is PlannedWeight and args[1].use and kwargs.get("max_norm") is None
        return args[1].looked_up(args[0]) if is_plain else None
    layer = compiled.linear_layer(function, args, kwargs)
    return layer and planned_linear(*layer)


def planned_linear(x: torch.Tensor, weight: Any, bias: torch.Tensor | None, is_transposed: bool) -> Any:
    if type(weight) is not PlannedWeight or weight.use is None or thread.is_reference:
        return None
    if weight.use.dtype is not torch.float32 and is_inside_region():
        return None
    return weight.multiplied(x, bias, is_transposed, weight.use)


def flatten_recurrent_layers(model: nn.Module) -> None:
    """Puts each RNN's new weights into the one block of memory that cuDNN wants. torch's own way skips bfloat16."""
    for layer in (module for module in model.modules() if isinstance(module, nn.RNNBase)):
        weights = recurrent_weights_of(layer)
        if not all(isinstance(weight, nn.Parameter) for weight in weights):
            continue  # The layer computes its weights anew in each call.
        with as_stored():
            aliases = [weight.data for weight in weights]
            name = f"aten::{layer.mode.lower()}"
            flatten(aliases, layout_of(name, aliases, layer.num_layers, layer.batch_first, layer.bidirectional))
            for weight, alias in zip(weights, aliases, strict=True):
                weight.data = alias
                if isinstance(weight, PlannedWeight) and weight.plain is not None:
                    weight.plain = weight.stored()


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
    weights = [
        tensor for tensor in floats_in((args, kwargs)) if isinstance(tensor, PlannedWeight) and tensor.scale != 1
    ]
    with torch.inference_mode(False):  # Only then do the values count their writes.
        values = {id(weight): weight.value() for weight in weights}
    on_values = map_floats(lambda tensor: values.get(id(tensor), tensor), (args, kwargs))
    result = function(*on_values[0], **on_values[1])
    for weight in weights:
        value = values[id(weight)]
        if version_of(value):
            weight._write(value)
            result = weight if result is value else result
        elif any(_share_memory(output, value) for output in floats_in(result)):
            views = function(*args, **kwargs)
            if all(_share_memory(piece, weight) for piece in floats_in(views)):  # `float()` is no view of a low weight.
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
