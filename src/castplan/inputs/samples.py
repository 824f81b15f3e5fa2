"""Reads the `samples` argument into batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice, starmap
from typing import Any, NamedTuple, TypeVar

import numpy
import torch

from castplan.base.errors import CastplanError
from castplan.inputs.containers import boxed, items_of
from castplan.inputs.spool import Mapped, Spool
from castplan.process._compat import pytree

_FORMS = "a tensor, a tuple of arguments or a mapping of keyword arguments"
_ONE_BATCH = torch.Tensor | tuple | Mapping | numpy.ndarray
_MIXED = "The samples mix streams and plain batches. Make each batch a stream of one step: castplan.Stream([batch])."

T = TypeVar("T")


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in pytree.tree_leaves(tuple(self)) if isinstance(leaf, torch.Tensor)]

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        return Batch(*pytree.tree_map_only(torch.Tensor, change, tuple(self)))

    def map_once_each(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        """Unlike with `map`, a tensor that is passed twice stays one tensor, which a model can tell."""
        return self.map(cache(change))


@dataclass(frozen=True)
class Stream:
    """Calls in order, each of which sees the state that the one before it left.

    The error is that of the worst step, against at least the stream's root mean square. Each stream of a list starts
    from the model's present state. Carried arguments may be nested, or change their shape.

    Args:
        steps: The batches, as a list or any other iterable, which is read once.
        carry: For state that the model returns: the name of each argument that takes it, with the index or name of
            the output that gives it. The first step gives the argument's first value, and later steps' are ignored.
    """

    steps: Iterable[Any]
    carry: Mapping[str, int | str] | None = None


class Streams(list[Stream]):
    """Streams whose steps have been read."""

    sources: Any = None  # Where each came from, if that is known.


def read_samples(samples: object) -> Sequence[Batch] | Streams:
    """Reads the samples as batches or as streams. What was read before passes through."""
    if isinstance(samples, Streams):
        return samples
    if isinstance(samples, Stream):
        samples = [samples]
    if isinstance(samples, Iterable) and not isinstance(samples, Spool | Mapped | _ONE_BATCH | str | bytes):
        items = iter(samples)
        head = list(islice(items, 1))
        samples = chain(head, items)
        if head and isinstance(head[0], Stream):
            return Streams(starmap(_read_stream, enumerate(samples, 1)))
    elif isinstance(samples, tuple) and samples and isinstance(samples[0], Stream):
        return read_samples(list(samples))
    return read_batches(samples, None)


def _read_stream(number: int, stream: object) -> Stream:
    if not isinstance(stream, Stream):
        raise CastplanError(_MIXED)
    steps, carry = stream.steps, stream.carry or {}
    if isinstance(steps, torch.Tensor | Mapping | numpy.ndarray | str) or not isinstance(steps, Iterable):
        raise CastplanError(
            f"The steps of a Stream are a list of batches, not a {type(steps).__name__}. To cut a tensor into steps, "
            "use tensor.split(length, dim) or tensor.unbind(dim)."
        )
    if not isinstance(carry, Mapping) or not all(type(output) in (int, str) for output in carry.values()):
        raise CastplanError('carry maps names of arguments to indices or names of outputs, as in {"hidden": 1}.')
    try:
        return Stream(read_batches(steps if isinstance(steps, Spool | Mapped) else iter(steps), None), dict(carry))
    except CastplanError as error:
        raise CastplanError(f"Stream {number} cannot be read. {error}", batch=number) from error


def read_batches(samples: object, device: torch.device | None) -> Sequence[Batch]:
    """Copy each batch to `device` as it arrives, since a loader may reuse its buffers."""
    if isinstance(samples, Spool | Mapped):  # These were read before.
        return Mapped(lambda batch: batch.map_once_each(partial(_moved, device=device, copy=False)), samples)
    is_record = not isinstance(samples, Iterable) and items_of(samples) is not None
    is_one_batch = is_record or isinstance(samples, _ONE_BATCH)
    if not is_one_batch and (isinstance(samples, str | bytes) or not isinstance(samples, Iterable)):
        given = "No samples were given" if samples is None else f"samples cannot be a {type(samples).__name__}"
        raise CastplanError(f"{given}. Pass one batch of real inputs ({_FORMS}), or a list of batches.")

    items: Any = [samples] if is_one_batch else samples
    batches = Spool(
        _as_batch(item, number).map_once_each(partial(_moved, device=device, copy=not isinstance(item, Batch)))
        for number, item in enumerate(items, 1)
    )
    if not batches:
        raise CastplanError(
            f"No samples were given: the iterable is empty or already used up. Pass at least one batch of "
            f"real inputs ({_FORMS})."
        )
    return batches


def as_one_argument(batch: Batch) -> Batch:
    return Batch((batch.kwargs,), {})


def each_fitted(batches: Iterable[Any], fit: Callable[[Any], T], notes: Sequence[str] = ()) -> Iterator[T]:
    """Like `map`, but an error names the batch, and ends with the notes."""
    for number, batch in enumerate(batches, 1):
        try:
            yield fit(batch)
        except CastplanError as error:
            message = " ".join([f"Batch {number} does not fit. {error}", *notes])
            raise type(error)(message, batch=number) from error.__cause__


def _moved(tensor: torch.Tensor, device: torch.device | None, copy: bool) -> torch.Tensor:
    return tensor.detach().to(device=device, copy=copy)


def _as_batch(item: object, number: int) -> Batch:
    if isinstance(item, Stream):
        raise CastplanError(_MIXED)
    if isinstance(item, Batch):
        return boxed(item)
    if isinstance(item, Mapping):
        batch = boxed(Batch((), dict(item)))
    else:
        batch = boxed(Batch(tuple(item) if isinstance(item, tuple | list) else (item,), {}))
    if any(isinstance(leaf, numpy.ndarray) for leaf in pytree.tree_leaves(tuple(batch))):
        raise CastplanError(f"Batch {number} holds a NumPy array. Convert it with torch.from_numpy().")
    if not any(tensor.numel() for tensor in batch.tensors()):
        raise CastplanError(
            f"No samples: batch {number} holds no tensor with any data. A batch is {_FORMS}. "
            'For text, pass tokenizer(text, return_tensors="pt").',
            batch=number,
        )
    return batch
