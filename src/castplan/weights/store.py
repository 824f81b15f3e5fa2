"""The model's parameters, buffers and constants, and their low copies."""

import itertools
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan._pickles import stored_as
from castplan.base.errors import CastplanError
from castplan.process._compat import owner_of, version_of
from castplan.process.mapping import Mapper


@stored_as("converted weight kind")
class Kind(Enum):
    PARAMETER = auto()
    BUFFER = auto()
    CONSTANT = auto()  # It is not in the state dict.


@dataclass(frozen=True, eq=False)
class Weight:
    names: tuple[str, ...]  # A tied weight has several.
    tensor: torch.Tensor
    kind: Kind
    recipe: str = ""  # A digest of how castplan computed it, if it did.


def identity(tensor: torch.Tensor) -> Hashable:
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return tensor  # It has no address, and a tensor's hash is its identity.
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def weights_of(program: ExportedProgram) -> dict[str, Weight]:
    """The program's weights. A tied one appears under each of its names."""
    groups: dict[Hashable, dict[str, torch.Tensor]] = {}
    for name, tensor in (*program.state_dict.items(), *program.constants.items()):
        if isinstance(tensor, torch.Tensor):
            groups.setdefault(identity(tensor), {})[name] = tensor
    parameters = set(program.graph_signature.parameters)
    weights: dict[str, Weight] = {}
    for group in groups.values():
        name, tensor = next(iter(group.items()))
        kind = Kind.PARAMETER if name in parameters else Kind.BUFFER if name in program.state_dict else Kind.CONSTANT
        weights |= dict.fromkeys(group, Weight(tuple(group), tensor, kind))
    return weights


def main_dtype(tensors: Iterable[torch.Tensor]) -> torch.dtype:
    """The float dtype of most elements. Weights with no data are an error."""
    elements: dict[torch.dtype, int] = {}
    for tensor in tensors:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise CastplanError(
                "The model has weights with no data (lazy, or on the meta device). Load its trained weights first."
            )
        if tensor.is_floating_point():
            elements[tensor.dtype] = elements.get(tensor.dtype, 0) + tensor.numel()
    return max(elements, key=lambda dtype: elements[dtype], default=torch.float32)


def check_precision(tensors: Iterable[torch.Tensor]) -> None:
    """Refuse a model that is not mostly FP32, or whose weights have no data."""
    dtype = main_dtype(tensors)
    if dtype == torch.float64:
        raise CastplanError("The model is in float64, and castplan starts from FP32. Call model.float() first.")
    if dtype != torch.float32:
        raise CastplanError(
            f"The model is already in half precision ({dtype}), so there is no FP32 result to check against. "
            "Load it in FP32 (from_pretrained(..., dtype=torch.float32)), or call model.float()."
        )


def check_no_overlap(written: Iterable[Weight], weights: Collection[Weight]) -> None:
    """Each weight is copied on its own, so a write to one would no longer show in a view of it."""
    for weight, other in itertools.product(written, weights):
        if other is not weight and _overlap(weight.tensor, other.tensor):
            raise CastplanError(
                f"The model writes to {weight.names[0]}, which shares memory with {other.names[0]}. Keep one of "
                "them, and take the view in forward."
            )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def end(tensor: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    have_memory = all(tensor.layout == torch.strided and tensor.numel() for tensor in (first, second))
    return have_memory and first.data_ptr() < end(second) and second.data_ptr() < end(first)


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that cover the same memory, as a weight and its tied transpose do."""
    return (tensor.data_ptr(), tensor.device, tensor.numel()) if _is_dense(tensor) else tensor


def _is_dense(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return False
    if tensor.is_contiguous():
        return True
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(by_stride).is_contiguous()


class Copies:
    """Copies each block of memory at most once for each dtype."""

    def __init__(self, mapper: Mapper | None = None) -> None:
        self._mapper = mapper or Mapper(0)
        self._made: dict[Hashable, torch.Tensor] = {}

    def keep_only(self, wanted: Iterable[tuple[torch.Tensor, torch.dtype]]) -> None:
        keys = {(memory_of(tensor), dtype) for tensor, dtype in wanted}
        self._made = {key: made for key, made in self._made.items() if key in keys}

    def get(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        key = memory_of(tensor), dtype
        if key not in self._made:
            self._made[key] = self._mapper.kept(tensor.detach().to(dtype, copy=True))
        made = self._made[key]
        return made.as_strided(tensor.shape, tensor.stride()) if _is_dense(tensor) else made


def weight_tree(weights: Iterable[Weight]) -> nn.Module:
    """Each weight is stored once, under its first name."""
    root = nn.Module()
    for weight in weights:
        owner, name = owner_of(root, weight.names[0])
        if weight.kind is Kind.PARAMETER:
            owner.register_parameter(name, nn.Parameter(weight.tensor.detach(), requires_grad=False))
        else:
            owner.register_buffer(name, weight.tensor.detach())
    return root.eval()


def writes_to(module: torch.nn.Module) -> list[int]:
    """A stamp that changes when one of the module's parameters is written or replaced."""
    return _stamp(module.parameters())


def writes_to_any_weight(module: torch.nn.Module) -> list[int]:
    """The same for buffers too, which the calls of a model with state also change."""
    return _stamp([*module.parameters(), *module.buffers()])


def _stamp(weights: Iterable[torch.Tensor]) -> list[int]:
    return [number for weight in weights for number in (weight.data_ptr(), version_of(weight))]
