"""Working with the caller's `nn.Module` without changing it."""

import copy
import hashlib
import inspect
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from castplan.base.errors import CastplanError, did_you_mean
from castplan.core.graph import Graph
from castplan.core.plan import Fingerprints
from castplan.inputs.interface import by_name, positional_names
from castplan.inputs.samples import Batch
from castplan.models.snapshots import Snapshot

_TORCH = Path(torch.__file__).parent
_CASTPLAN = Path(__file__).parent.parent

Model = TypeVar("Model", bound=nn.Module)


def signature_of(model: nn.Module) -> inspect.Signature:
    """That of `forward`, without annotations, which may not survive pickling."""
    parameters = inspect.signature(model.forward).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def class_names(model: nn.Module) -> dict[str, tuple[str, ...]]:
    return {
        path: tuple(map(qualified_name, type(module).__mro__[:-1]))
        for path, module in model.named_modules(remove_duplicate=False)
    }


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def fingerprints_of(parameters: Mapping[str, torch.Tensor], graph: Graph) -> Fingerprints:
    """`parameters` holds a tied one under each of its names."""
    return Fingerprints(shapes_digest(parameters), graph.fingerprint, parameters_digest(parameters))


def shapes_digest(parameters: Mapping[str, torch.Tensor]) -> str:
    shapes = [(name, tuple(weight.shape)) for name, weight in parameters.items()]
    return hashlib.sha256(repr(sorted(shapes)).encode()).hexdigest()[:16]


def parameters_digest(parameters: Mapping[str, torch.Tensor], as_fp32: bool = False) -> str:
    """A digest of the values. A tied parameter counts once, under its first name. `as_fp32` widens low ones first."""
    first_names = {
        (weight.data_ptr(), weight.shape, weight.stride()): name for name, weight in reversed(list(parameters.items()))
    }
    digest = hashlib.sha256()
    for name in sorted(first_names.values()):
        weight = parameters[name].detach().cpu()
        weight = weight.float() if as_fp32 and weight.dtype in (torch.float16, torch.bfloat16) else weight
        digest.update(weight.contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def may_take_one_mapping(model: nn.Module, batch: Batch) -> bool:
    """Whether a batch of keywords names none of the arguments of a forward that needs exactly one."""
    parameters = signature_of(model).parameters
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [
        parameter
        for parameter in parameters.values()
        if parameter.default is parameter.empty and parameter.kind not in variable
    ]
    return not batch.args and len(required) == 1 and parameters.keys().isdisjoint(batch.kwargs)


def check_arguments(model: nn.Module, batch: Batch) -> None:
    signature = signature_of(model)
    by_name(positional_names(signature, len(batch.args)), *batch)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    for name in batch.kwargs:
        if name not in signature.parameters and not takes_any:
            raise CastplanError(
                f'The model\'s forward{signature} has no argument "{name}".'
                f"{did_you_mean(str(name), signature.parameters)} Rename it, or leave it out if it holds labels."
            )
    try:
        signature.bind(*batch.args, **batch.kwargs)
    except TypeError as error:
        raise CastplanError(
            f"It cannot be passed to forward{signature}: {error}. Give each batch as a tuple of all the "
            "arguments, or as a mapping of their names. A list is read as several batches."
        ) from None


@contextmanager
def preserved(model: nn.Module, written: Iterable[torch.Tensor] = ()) -> Iterator[None]:
    """Undo what a forward pass does to the model: to its Python objects, its buffers and the `written` tensors.

    Other parameters are too large to copy for each run, so only an assignment to their `data` is undone.
    """
    snapshot, written = Snapshot(model), set(written)
    tensors = [tensor for tensor in {*snapshot.tensors, *written} if not (is_lazy(tensor) or tensor.is_inference())]
    saved = [(tensor, tensor.data, tensor.requires_grad, tensor.grad if tensor.is_leaf else None) for tensor in tensors]
    try:
        for tensor, data, _, gradient in saved:
            if tensor in written or not isinstance(tensor, nn.Parameter):
                tensor.data = data.clone()
            if gradient is not None:
                tensor.grad = None
        yield
    finally:
        for tensor, data, requires_grad, gradient in saved:
            if (
                type(tensor) in (torch.Tensor, nn.Parameter)
                or tensor in written
                or not isinstance(tensor, nn.Parameter)
            ):
                tensor.data = data
            if tensor.is_leaf:
                tensor.requires_grad, tensor.grad = requires_grad, gradient
        snapshot.restore()


def copy_of(model: Model, replacements: Mapping[torch.Tensor, torch.Tensor] | None = None) -> Model:
    """A deep copy that holds the replacements themselves.

    `deepcopy` alone refuses a tensor that was computed from parameters, such as the one that `weight_norm` keeps.
    """
    computed = {tensor: tensor.detach().clone() for tensor in Snapshot(model).tensors if not tensor.is_leaf}
    return copy.deepcopy(model, {id(old): new for old, new in {**computed, **(replacements or {})}.items()})


def user_line(error: BaseException) -> str:
    """The innermost line of the user's own code in a traceback, on lines of its own."""
    standard = sysconfig.get_path("stdlib")
    frames = [*traceback.extract_tb(error.__traceback__), *(getattr(error, "real_stack", None) or ())]
    for frame in reversed(frames):
        is_standard = frame.filename.startswith(standard) and "-packages" not in frame.filename
        is_generated = frame.filename.startswith(("<eval_with_key>", "<frozen"))
        is_ours = Path(frame.filename).is_relative_to(_CASTPLAN)
        if not (is_standard or is_generated or is_ours or is_torch_file(frame.filename)):
            return f"\n  {frame.filename}:{frame.lineno}, in {frame.name}\n    {frame.line}"
    return ""


def is_library_file(filename: str) -> bool:
    """True of torch's files and of castplan's, whose pins and contracts run inside the user's forward."""
    ours = (_CASTPLAN / layer for layer in ("process", "models", "ops", "contracts", "eager"))
    return is_torch_file(filename) or any(map(Path(filename).is_relative_to, ours))


def is_torch_file(filename: str) -> bool:
    """Also true of the torch on another machine, where a .pt2 file may have been made."""
    return Path(filename).is_relative_to(_TORCH) or "-packages/torch/" in filename.replace("\\", "/")
