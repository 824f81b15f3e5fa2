"""Pairs the model's inputs and outputs with a file's: by name, and then by position."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from castplan.backends.runtimes import Declared
from castplan.base.errors import CastplanError
from castplan.metrics.outputs import named_outputs
from castplan.process._compat import leaves_with_paths, pytree

Named = Sequence[tuple[str, Any]]


def flat_inputs(arguments: Mapping[str, Any]) -> list[tuple[str, torch.Tensor]]:
    leaves = (
        (name + pytree.keystr(path), leaf) for name, tree in arguments.items() for path, leaf in leaves_with_paths(tree)
    )
    return [(name, leaf) for name, leaf in leaves if isinstance(leaf, torch.Tensor)]


def match_inputs(declared: Sequence[Declared], given: Named, notes: set[str]) -> list[torch.Tensor | None]:
    """One tensor for each declared input, or None for an optional one. `given` is in the model's order."""
    spare = {_plain(name): (name, tensor) for name, tensor in given}
    found = [spare.pop(_plain(port.name), (None, None))[1] for port in declared]
    unfilled = [number for number, tensor in enumerate(found) if tensor is None]
    required = sum(not declared[number].is_optional for number in unfilled)
    if not required <= len(spare) <= len(unfilled) and (required or not any(port.name for port in declared)):
        raise CastplanError(
            f"Cannot match the inputs: the file takes {_listed([port.name for port in declared])}, and the samples "
            f"give {_listed([name for name, _ in given])}. Give samples that hold just what the file takes, or name "
            "the file's inputs after the model's arguments."
        )
    if len(spare) > len(unfilled):
        notes.add(f"The file does not take {', '.join(name for name, _ in spare.values())}; only the model got that.")
    else:
        for number, (name, tensor) in zip(unfilled, spare.values(), strict=False):
            found[number] = tensor
            if len(declared) > 1:
                notes.add(f"The file's input {declared[number].name or number + 1} is {name}, by position.")
    return [None if x is None else cast_input(x, port) for x, port in zip(found, declared, strict=True)]


def cast_input(tensor: torch.Tensor, declared: Declared) -> torch.Tensor:
    """Floats may be rounded to other floats. Anything else must keep its values."""
    if declared.dtype is None or not isinstance(tensor, torch.Tensor):
        return tensor
    cast = tensor.to(declared.dtype)
    if not (tensor.is_floating_point() and cast.is_floating_point()) and not cast.to(tensor.dtype).equal(tensor):
        raise CastplanError(
            f"The input {declared.name or 'of the file'} is {declared.dtype}, which cannot hold these {tensor.dtype} "
            "samples. Check the arrays' names, order and values."
        )
    return cast


def match_outputs(reference: Any, given: Named, notes: set[str]) -> tuple[Any, list[Any]]:
    """The part of the reference that the file gives, and the file's outputs in the order of its leaves."""
    expected = named_outputs(reference)
    given = [(name, leaf) for name, leaf in given if leaf is not None]
    wanted = [number for number, (_, leaf) in enumerate(expected) if leaf is not None]
    if len(given) < len(wanted):  # Some formats hold nothing but tensors.
        wanted = [number for number in wanted if isinstance(expected[number][1], torch.Tensor)]

    # "output[1]" is only a position, and a file may count from 1.
    keys = {_plain(expected[n][0]): n for n in wanted if not re.fullmatch(r"output(\[.*)?", expected[n][0])}
    found = {keys[_plain(name)]: leaf for name, leaf in given if _plain(name) in keys}
    spare = [(name, leaf) for name, leaf in given if _plain(name) not in keys]
    unfilled = [number for number in wanted if number not in found]
    if len(spare) == len(unfilled):
        found |= {number: leaf for number, (_, leaf) in zip(unfilled, spare, strict=True)}
    elif not found or (spare and unfilled):
        raise CastplanError(
            f"Cannot match the outputs: the file gives {_listed([name for name, _ in given])}, and the model gives "
            f"{_listed([expected[number][0] for number in wanted])}. Name the file's outputs after the model's, or "
            "check against a function that builds a model with just the file's outputs."
        )
    elif spare:
        notes.add(f"Not compared, because the model does not give it: {', '.join(name for name, _ in spare)}.")

    if absent := [name for n, (name, leaf) in enumerate(expected) if n not in found and leaf is not None]:
        notes.add(f"Not compared, because the file does not give it: {', '.join(absent)}.")
        kept = sorted(found)
        return dict(expected[n] for n in kept), [_like(*expected[n], found[n], notes) for n in kept]
    return reference, [_like(name, leaf, found.get(n), notes) for n, (name, leaf) in enumerate(expected)]


def _like(name: str, want: Any, got: Any, notes: set[str]) -> Any:
    if not isinstance(got, torch.Tensor):
        return got
    if isinstance(want, bool | int | float) and got.numel() == 1:  # ONNX gives numbers as tensors
        return float(got) if isinstance(want, float) else want if got.item() == want else got.item()
    if isinstance(want, torch.Tensor) and want.shape != got.shape:
        notes.add(f"{name} has shape {tuple(got.shape)} in the file, and {tuple(want.shape)} in the model.")
    return got


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_")


def _listed(names: Sequence[str]) -> str:
    return f"{len(names)} ({', '.join(names)})" if names and all(names) else str(len(names))
