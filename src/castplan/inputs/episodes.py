"""Samples that are several calls in order: a stream, or the steps of a generation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from castplan.process._compat import pytree


class Steps(list[Any]):
    """The outputs of each step of an episode, which are judged one by one."""


pytree.register_pytree_node(
    Steps,
    lambda steps: (list(steps), None),
    lambda values, _: Steps(values),
    flatten_with_keys_fn=lambda steps: ([(pytree.SequenceKey(n), step) for n, step in enumerate(steps)], None),
)


class Episode(ABC):
    """A sample that makes its own calls. It stands where one batch's inputs would."""

    @property
    @abstractmethod
    def first(self) -> Sequence[Any]:
        """The inputs of its first call."""

    @property
    @abstractmethod
    def calls(self) -> int:
        """How many calls a quick play makes."""

    @abstractmethod
    def play(self, call: Callable[[Sequence[Any]], Any], quickly: bool = False) -> Steps:
        """Makes the calls. With `quickly`, steps whose inputs are known in advance may share one."""

    def part_to_time(self) -> "Episode":
        """As much of it as the timing of a file covers."""
        return self

    def in_parts(self, count: int) -> Sequence["Episode"]:
        """Smaller episodes that stand for this one. None has much more than one part in `count` of its work."""
        return [self] if count == 1 else []


def in_parts(inputs: Any, count: int) -> Sequence[Any]:
    """Like `Episode.in_parts`, for any sample. There are none if it cannot be divided."""
    if isinstance(inputs, Episode):
        return inputs.in_parts(count)
    return [inputs] if count == 1 else []


def part_to_time(inputs: Any) -> Any:
    return inputs.part_to_time() if isinstance(inputs, Episode) else inputs


def calls_in(inputs: object) -> int:
    return inputs.calls if isinstance(inputs, Episode) else 1
