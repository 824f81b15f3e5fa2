"""What FP32 gave for a batch or a stream, ready to be set against any file."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from castplan.api.checking.files import OpenFile
from castplan.api.checking.matching import match_outputs
from castplan.api.checking.reference import Reference, Referred
from castplan.base.errors import CastplanError
from castplan.capture.streams import carried_leaves, described, misfit
from castplan.inputs.episodes import Steps
from castplan.inputs.interface import by_name
from castplan.inputs.samples import Batch, Stream
from castplan.metrics.outputs import Comparison, Metric, check_fits, compare, named_outputs, scales_of
from castplan.process._compat import pytree


class OneCall:
    def __init__(self, expected: Referred) -> None:
        self._expected = expected
        _check_comparable(self._expected.outputs)
        self.sizes = scales_of([self._expected.outputs])

    def compare(self, file: OpenFile, metric: Metric, floors: Mapping[str, float], notes: set[str]) -> Comparison:
        want, got = _matched(self._expected, file, {}, False, notes)
        check_fits(metric, want)
        return compare(want, got, metric, floors)


class PlayedStream:
    """FP32 and each file carry their own state."""

    sizes: Mapping[str, float] = {}  # A step is judged against the others of its own stream.

    def __init__(self, reference: Reference, stream: Stream, positional: Sequence[str]) -> None:
        """`reference` must keep the model's state from call to call, and every step must give each carried argument."""
        self._carry, self._expected = stream.carry or {}, list[Referred]()
        for number, step in enumerate(stream.steps, 1):
            try:
                if self._expected:
                    expected = self._next(reference, step, positional)
                else:
                    self._first_values, expected = by_name(positional, *step), reference(step)
                    self._sources = self._sources_in(expected.outputs)
                _check_comparable(expected.outputs)
            except CastplanError as error:
                raise CastplanError(f"{error} That was at step {number}.") from error
            # An output may be the state itself, which the next step writes to.
            outputs = pytree.tree_map_only(torch.Tensor, torch.clone, expected.outputs)
            self._expected.append(expected._replace(outputs=outputs))

    def compare(self, file: OpenFile, metric: Metric, floors: Mapping[str, float], notes: set[str]) -> Comparison:
        wanted, given, carried = Steps(), Steps(), dict[str, Any]()
        for expected in self._expected:
            want, got = _matched(expected, file, carried, bool(given), notes)
            carried = self._carried(dict(zip(dict(named_outputs(want)), got, strict=True)))
            wanted.append(want)
            given.append(got)
        check_fits(metric, wanted)
        return compare(wanted, given, metric)

    def _sources_in(self, outputs: Any) -> dict[str, list[str]]:
        """For each carried argument, the names of the outputs that give its leaves."""
        names, sources = [name for name, _ in named_outputs(outputs)], {}
        for name, selector in self._carry.items():
            sources[name] = [names[place] for place in carried_leaves(outputs, selector)]
            if len(sources[name]) != len(taken := pytree.tree_leaves(self._first_values[name])):
                raise misfit(name, taken, outputs, selector)
        return sources

    def _next(self, reference: Reference, step: Batch, positional: Sequence[str]) -> Referred:
        last = self._expected[-1].outputs
        carried = self._carried(dict(named_outputs(last)))
        args = (*map(carried.get, positional, step.args), *step.args[len(positional) :])
        try:
            return reference(Batch(args, {name: carried.get(name, value) for name, value in step.kwargs.items()}))
        except CastplanError as error:
            for name, value in carried.items():
                taken = pytree.tree_leaves(self._first_values[name])
                if described(taken) != described(pytree.tree_leaves(value)):
                    raise misfit(name, taken, last, self._carry[name]) from error
            raise

    def _carried(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        if absent := [source for sources in self._sources.values() for source in sources if source not in outputs]:
            raise CastplanError(f"The file does not give {absent[0]}, which is carried. Save it with that output.")
        return {
            name: pytree.tree_structure(self._first_values[name]).unflatten([outputs[source] for source in sources])
            for name, sources in self._sources.items()
        }


def _matched(
    expected: Referred, file: OpenFile, carried: Mapping[str, Any], continues: bool, notes: set[str]
) -> tuple[Any, list[Any]]:
    outputs = file.run({**expected.arguments, **carried}, expected.is_flat, continues)
    outputs = file.as_read(expected.arguments, outputs) if file.as_read else outputs
    return match_outputs(expected.outputs, named_outputs(outputs), notes)


def _check_comparable(outputs: Any) -> None:
    tensors = [(name, leaf) for name, leaf in named_outputs(outputs) if isinstance(leaf, torch.Tensor)]
    if not tensors and not any(isinstance(leaf, str) for _, leaf in named_outputs(outputs)):
        raise CastplanError("The FP32 model gives no tensor to check against. Return tensors, in plain containers.")
    for name, tensor in tensors:
        if tensor.isnan().any():
            raise CastplanError(
                f"The FP32 model itself gives NaN in {name}, so there is nothing to check against. Fix that batch or "
                "the model."
            )
