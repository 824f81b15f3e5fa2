"""What a contract says, and the casts that follow from it."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from functools import reduce
from typing import Any

import torch

from castplan.base.errors import CastplanError, did_you_mean
from castplan.process import tracing
from castplan.process._compat import version_of
from castplan.process.readable import has_readable_values

ANY = "any"
MATCH = "match"
LOW = (torch.float16, torch.bfloat16)

Kind = torch.dtype | str


@dataclasses.dataclass(frozen=True)
class Terms:
    default: Kind | None  # It applies to the arguments that are not named.
    named: Mapping[str, Kind]

    def __str__(self) -> str:
        default = [str(self.default)] if self.default else []
        return ", ".join([*default, *(f"{name}={kind}" for name, kind in self.named.items())]).replace("torch.", "")

    def kind_of(self, argument: str) -> Kind | None:
        return self.named.get(argument, self.default)

    @property
    def accepts_low(self) -> bool:
        """True if some argument may be low. Silence about an argument is no such promise."""
        return any(kind in (ANY, MATCH) for kind in (self.default, *self.named.values()))

    def check_names(self, owner: str, arguments: Collection[str]) -> None:
        for name in self.named:
            if name not in arguments:
                raise CastplanError(
                    f'The contract names "{name}", which is not an argument of {owner}.'
                    f"{did_you_mean(name, arguments)} Its arguments are: {', '.join(arguments) or 'none'}."
                )

    def check_agrees(self, other: "Terms", owner: str, arguments: Collection[str]) -> None:
        if any(self.kind_of(name) != other.kind_of(name) for name in arguments):
            raise CastplanError(
                f"{owner} already has the contract ({other}), and ({self}) disagrees with it. Keep one of the two."
            )


def terms_from(default: object, named: Mapping[str, object]) -> Terms:
    if default is None and not named:
        raise CastplanError('A contract needs a dtype, "match" or "any", for all arguments or for some by name.')
    return Terms(None if default is None else _kind(default), {name: _kind(kind) for name, kind in named.items()})


def _kind(given: object) -> Kind:
    kind = getattr(torch, given, None) if isinstance(given, str) and given not in (ANY, MATCH) else given
    if isinstance(kind, str) or (isinstance(kind, torch.dtype) and (kind.is_floating_point or kind.is_complex)):
        return kind
    # A function arrives here when the decorator is written with no parentheses.
    hint = " Write @castplan.contract(torch.float32), with the parentheses." if callable(given) else ""
    raise CastplanError(f'A contract takes a floating-point or complex dtype, "match" or "any", not {given!r}.{hint}')


def map_floats(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Apply `change` to the float and complex tensors. A container in which nothing changes keeps its identity."""
    if isinstance(tree, torch.Tensor):
        return change(tree) if tree.is_floating_point() or tree.is_complex() else tree
    if isinstance(tree, tuple | list):
        items = [map_floats(change, item) for item in tree]
        if all(_is_same(new, old) for new, old in zip(items, tree, strict=True)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, MutableMapping):
        parts = dict(tree.items())
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        parts = {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
    else:
        return tree
    mapped = {key: map_floats(change, old) for key, old in parts.items()}
    changed = {key: new for key, new in mapped.items() if not _is_same(new, parts[key])}
    if not changed:
        return tree
    rebuilt: Any = {**tree} if type(tree) is dict else copy.copy(tree)
    for key, value in changed.items():
        if isinstance(tree, MutableMapping):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)  # It may be frozen.
    return rebuilt


def _is_same(new: Any, old: Any) -> bool:
    """Like `is`, which torch.compile cannot evaluate on tuples."""
    return all(map(_is_same, new, old)) if isinstance(old, tuple) else new is old


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in LOW else tensor


def floats_in(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_floats(note, tree)
    return found


def wanted_dtypes(kinds: list[Kind | None], values: list[Any]) -> list[torch.dtype | None]:
    """The dtype for each argument, or None where any will do."""
    matching = [
        tensor.dtype for kind, value in zip(kinds, values, strict=True) if kind == MATCH for tensor in floats_in(value)
    ]
    widest = reduce(torch.promote_types, matching) if matching else None
    return [kind if isinstance(kind, torch.dtype) else widest if kind == MATCH else None for kind in kinds]


def target_of(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """A complex tensor never loses its imaginary part: it takes the complex dtype of the same precision."""
    if dtype is None:
        return tensor.dtype
    return torch.promote_types(dtype, torch.complex64) if tensor.is_complex() and not dtype.is_complex else dtype


class Casts:
    """Casts the arguments of one call. A cast is a copy, so what the callee writes to it is copied back."""

    def __init__(self) -> None:
        self._made: list[tuple[torch.Tensor, torch.Tensor, int]] = []

    def to(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        for original, made, _ in self._made:
            if original is tensor and made.dtype == dtype:
                return made
        if tensor.dtype == dtype:
            # A tracer records it. A served weight, or a value that a plan made low, gives a real FP32 copy.
            made = tensor.to(dtype)
            if type(tensor) is torch.Tensor and made is not tensor and not torch.compiler.is_compiling():
                self._made.append((tensor, made, version_of(made)))
            return made
        made = tensor.to(dtype) if torch.compiler.is_compiling() else _versioned_cast(tensor, dtype)
        self._made.append((tensor, made, _writes_to(made)))
        return made

    def write_back(self, written: Collection[torch.Tensor] = ()) -> None:
        """`written` are the copies that are known to have changed, perhaps without torch seeing it."""
        for original, made, version in self._made:
            if any(made is changed for changed in written) or _writes_to(made) != version:
                original.copy_(made)

    @property
    def has_copies(self) -> bool:
        return bool(self._made)

    def write_back_unseen(self) -> bool:
        """Copies back what was written through a pointer, which counts no version. Tells whether there was any."""
        has_found = False
        for original, made, version in self._made:
            if version_of(made) != version or not has_readable_values(made):
                continue
            given = original.detach().to(made.dtype)
            if not torch.equal(made, given) and ((made != given) & ~(made.isnan() & given.isnan())).any():
                original.data.copy_(made.detach())
                has_found = True
        return has_found


def _writes_to(tensor: torch.Tensor) -> int:
    return tracing.writes_to(tensor) if torch.compiler.is_dynamo_compiling() else version_of(tensor)


def _versioned_cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not torch.is_inference_mode_enabled():
        return tensor.to(dtype)
    with torch.inference_mode(False), torch.no_grad():  # An inference tensor does not count its changes.
        return tensor.to(dtype)
