"""Working with the caller's `nn.Module` without changing it."""

import copy
import hashlib
import inspect
import itertools
import sysconfig
import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from castplan.base.errors import CastplanError, did_you_mean
from castplan.planning.graph import Graph
from castplan.planning.plan import Fingerprints
from castplan.torchlib.interface import by_name, positional_names
from castplan.torchlib.samples import Batch

_CONTAINERS = (dict, list, set, OrderedDict, defaultdict)  # Their subclasses are left out, since they may be frozen.
_TORCH = Path(torch.__file__).parent
_CASTPLAN = Path(__file__).parent.parent


def signature_of(model: nn.Module) -> inspect.Signature:
    """Without annotations, which may not survive pickling."""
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


def parameters_digest(parameters: Mapping[str, torch.Tensor]) -> str:
    """Of their values. A tied parameter counts once, under its first name."""
    first_names = {
        (weight.data_ptr(), weight.shape, weight.stride()): name for name, weight in reversed(list(parameters.items()))
    }
    digest = hashlib.sha256()
    for name in sorted(first_names.values()):
        digest.update(parameters[name].detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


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
    """Undo what a forward pass does to the model: to its attributes, its buffers and the `written` tensors."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    attributes = [value for _, state in saved for value in state.values()]
    containers = [(value, copy.copy(value)) for value in attributes if type(value) in _CONTAINERS]
    plain_tensors = (value for value in attributes if isinstance(value, torch.Tensor))
    at_risk = itertools.chain(model.buffers(), plain_tensors, written)
    tensors = {tensor: tensor.data for tensor in at_risk if not tensor.is_inference()}  # Those are read-only here.
    try:
        for tensor, data in tensors.items():
            tensor.data = data.clone()
        yield
    finally:
        for tensor, data in tensors.items():
            tensor.data = data
        for container, contents in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for module, state in saved:
            vars(module).clear()
            vars(module).update(state)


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
    ours = (_CASTPLAN / layer for layer in ("torchlib", "contracts", "eager"))
    return is_torch_file(filename) or any(map(Path(filename).is_relative_to, ours))


def is_torch_file(filename: str) -> bool:
    """Also true of the torch on another machine, where a .pt2 file may have been made."""
    return Path(filename).is_relative_to(_TORCH) or "-packages/torch/" in filename.replace("\\", "/")
