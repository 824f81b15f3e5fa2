"""Refuses a model whose results depend on what earlier calls left in its Python attributes.

A graph freezes such attributes. Many are harmless, though: caches, statistics and the last attention map. So the
model and the graph each take the same few calls in a row, and must agree on all of them.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CaptureError, CastplanError
from castplan.capture.eager_runs import call_model
from castplan.capture.exported.program import CapturedProgram
from castplan.capture.exported.trials import agrees, same_outcome
from castplan.inputs.resizing import with_ones
from castplan.metrics.outputs import named_outputs
from castplan.models.python_model import preserved
from castplan.models.snapshots import Change, Snapshot
from castplan.process.probing import probing
from castplan.programs.program import Inputs

_MANY_CALLS = 100_003
_MANY_ITEMS = 1000
_MOST_NAMED = 4


class _Counter(int):
    """Stands in for a number that changes with each call, and notes any use but counting on."""

    uses: list[str]

    @staticmethod
    def at(value: int, uses: list[str]) -> "_Counter":
        counter = _Counter(value)
        counter.uses = uses
        return counter

    def __add__(self, step: Any) -> Any:
        return _Counter.at(int(self) + step, self.uses) if isinstance(step, int) else int(self) + step

    def __sub__(self, step: Any) -> Any:
        return self + -step

    __radd__ = __add__


def _noting(name: str) -> Any:
    def method(counter: _Counter, *others: Any) -> Any:
        counter.uses.append(name)
        return getattr(int, name)(counter, *others)

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bool", "mod", "and", "floordiv", "divmod"):
    setattr(_Counter, f"__{_name}__", _noting(f"__{_name}__"))


def check_python_state(model: nn.Module, program: CapturedProgram, example: Inputs) -> None:
    with preserved(model, program.written_tensors):
        start = Snapshot(model)
        values = {tensor: tensor.clone() for tensor in start.tensors if not isinstance(tensor, nn.Parameter)}
        call_model(model, program.interface.batch_of(example), program.device)
        paths = [change.path for change in start.changes()]
        paths += [start.tensors[tensor] for tensor, before in values.items() if not _is_equal(tensor, before)]
    if not paths:
        return
    variants = [variant for variant in _variants(program, example) if agrees(program, variant)]
    calls = [example, example, *variants, example]
    if not _agree_in_turn(model, program, calls):
        in_graph = {name for weight in program.written_weights for name in weight.names}
        suspects = list(dict.fromkeys(path for path in paths if path not in in_graph)) or paths
        raise CaptureError(
            f"The model's result depends on what earlier calls left in {', '.join(suspects[:_MOST_NAMED])}, and a "
            "graph cannot keep state in Python attributes.\nHold it in a tensor of fixed shape with register_buffer, "
            "or pass it in as an argument and return its new value."
        )


def _agree_in_turn(model: nn.Module, program: CapturedProgram, calls: Sequence[Inputs]) -> bool:
    uses: list[str] = []
    failed = probing(
        program.device, "The model fails after earlier calls, although it takes the same input at first.", CastplanError
    )
    with failed, preserved(model, program.written_tensors):
        for number, (inputs, actual) in enumerate(zip(calls, program.observe_in_turn(calls), strict=True)):
            before = Snapshot(model)
            expected = call_model(model, program.interface.batch_of(inputs), program.device)
            if uses or not same_outcome(dict(named_outputs(expected)), dict(named_outputs(actual))):
                return False
            if number == 1:  # What a repeated call still changes will go on changing.
                for change in list(before.changes()):
                    _skip_ahead(change, uses)
        return True
    return False


def _skip_ahead(change: Change, uses: list[str]) -> None:
    """Make the state look as it will after many calls, since the model may act only then."""
    value = change.value
    if type(value) is int:
        change.holder[change.key] = _Counter.at(value + _MANY_CALLS, uses)
    elif type(value) is float:
        change.holder[change.key] = value * _MANY_CALLS
    elif isinstance(value, list | deque) and value is change.holder and value:
        value.extend([value[-1]] * _MANY_ITEMS)


def _variants(program: CapturedProgram, example: Inputs) -> Iterator[Inputs]:
    """Other values and other sizes, which show a cache that should have been refreshed."""

    def varied(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.roll(1) * 2 if value.is_floating_point() else value.roll(1)

    yield list(map(varied, example))
    yield with_ones(program.interface.sizes, list(example))


def _is_equal(tensor: torch.Tensor, before: torch.Tensor) -> bool:
    return tensor.layout != torch.strided or tensor.is_meta or torch.equal(tensor, before)
