"""Saving: write a draft, reload it, compare it with FP32, and only then give it its name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from castplan.base.errors import CastplanError, ToleranceError, figure
from castplan.base.files import replacing
from castplan.formats.formats import format_for
from castplan.formats.job import Case, Job
from castplan.metrics.outputs import Metric
from castplan.planning.plan import Plan
from castplan.torchlib.devices import parse_device
from castplan.torchlib.program import Converted, Inputs


@dataclass(frozen=True)
class Saved:
    path: Path
    format: str
    errors: Mapping[str, float]  # of the reloaded file against FP32, by how it was run
    notes: tuple[str, ...]  # what whoever loads the file needs to know

    @property
    def error(self) -> float | None:
        """The worst of `errors`, or None if nothing here can run the file."""
        return max(self.errors.values(), default=None)

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Expected:
    """Some of the samples, each with FP32's outputs for it."""

    cases: Sequence[tuple[Inputs, Any]]
    first: tuple[Inputs, Any]
    metric: Metric


def save(
    converted: Converted, plan: Plan, expected: Expected, path: Path, name: str | None, options: Mapping[str, Any]
) -> Saved:
    format = format_for(path, name)
    write = format.writer(options)
    if plan.is_device_specific:
        raise CastplanError(
            f'A {format.name} file cannot hold weights packed for this CPU. Convert with target="generic" to get a '
            "file, or save the plan and pass it to convert() or apply() where the model is served."
        )
    options = dict(options)
    device = parse_device(options.pop("device", None) or converted.device)
    source = converted.source_for(format.name)

    def cases(pairs: Sequence[tuple[Inputs, Any]]) -> list[Case]:
        calls = ((source.call(inputs), reference) for inputs, reference in pairs)
        return [Case(call[1], reference, expected.metric, call[0]) for call, reference in calls if call]

    with replacing(path) as draft:
        first = cases([expected.first, *expected.cases])[0]
        resized = [] if format.fixes_sizes else [Case(*pair, expected.metric) for pair in source.other_sizes()]
        written = write(
            Job(source, draft, device, cases(expected.cases) + resized, first, plan.policy.limit), **options
        )
        for how, error in written.errors.items():
            if error > plan.policy.limit:
                hint = written.hints.get(how) or (
                    "If result.module was changed or moved, convert again; otherwise convert with a tighter "
                    "tolerance to leave more room."
                )
                raise ToleranceError(
                    f"{path} was not written: {how}, its error is {figure(error)}, above the tolerance "
                    f"{figure(plan.policy.limit)}. {hint}"
                )
        for companion in written.companions:
            companion.replace(path.with_name(companion.name))
    return Saved(path, format.name, written.errors, (*source.notes(), *written.notes))
