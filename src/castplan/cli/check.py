"""`castplan check`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from castplan.api.checking.gate import Checked, check
from castplan.api.checking.kept import KeptRuns
from castplan.api.checking.runs import Running
from castplan.api.checking.speed import Speed
from castplan.base.errors import CastplanError, figure
from castplan.capture.generation.prompts import STEPS
from castplan.cli.job import Gate
from castplan.cli.loading import loaded
from castplan.cli.model_folders import Found
from castplan.cli.models import load_metric
from castplan.cli.subject import Subject
from castplan.process.devices import is_present, parse_device
from castplan.report.data import as_json_data
from castplan.report.text import labelled, output_lines, paragraphs, table, worst_section
from castplan.report.verdict import milliseconds, pace


class Verdict(NamedTuple):
    checked: Checked
    worst_sample: str
    too_slow_for: float | None  # The speedup that it should have had.

    @property
    def passed(self) -> bool:
        return self.checked.passed and self.too_slow_for is None

    @property
    def word(self) -> str:
        return "PASS" if self.passed else "FAIL"

    def as_data(self) -> dict[str, Any]:
        return asdict(self.checked) | {"passed": self.passed, "worst_sample": self.worst_sample}


def run(files: Sequence[Found], subject: Subject, gate: Gate, as_json: bool) -> tuple[str, bool]:
    """Returns what goes to standard output, and whether every file passed."""
    verdicts = _verdicts(files, subject, gate)
    passed, is_alone = all(verdict.passed for verdict in verdicts), len(verdicts) == 1
    if as_json:
        data = [verdict.as_data() for verdict in verdicts]
        return json.dumps(as_json_data(data[0] if is_alone else {"passed": passed, "files": data}), indent=2), passed
    return "\n\n".join([*map(_render, verdicts), *([] if is_alone else [_side_by_side(verdicts)])]), passed


def _verdicts(files: Sequence[Found], subject: Subject, gate: Gate) -> list[Verdict]:
    device, verdicts = parse_device(subject.device or "cpu"), []
    if not is_present(device):
        raise CastplanError(f"This machine has no {subject.device} to check the file on. Leave --device out.")
    with loaded(subject) as (model, batches, origins):
        kept = KeptRuns(is_on=len(files) > 1)
        running = Running(subject.imports, subject.method or "forward", gate.steps or STEPS, device, kept)
        asked = partial(check, running=running, timed=gate.is_timed, shows_samples=gate.shows_samples)
        metric = load_metric(gate.metric)
        for path, library in files:
            checked = asked(path, model, batches, gate.tolerance, metric, library=library)
            speedup = _speedup(checked)
            if gate.min_speedup is not None and speedup is None:
                raise CastplanError(f"{path} can only be simulated here, so it has no speed. Leave --min-speedup out.")
            is_slow = (speedup or 0) < (gate.min_speedup or 0)
            verdicts.append(Verdict(checked, origins[checked.worst_batch - 1], gate.min_speedup if is_slow else None))
    return verdicts


def _speedup(checked: Checked) -> float | None:
    return min(checked.speed.speedups.values(), default=None) if checked.speed else None


def _side_by_side(verdicts: Sequence[Verdict]) -> str:
    rows = [("", "file", "format", "error", "speed against FP32")]
    for verdict in verdicts:
        checked, speedup = verdict.checked, _speedup(verdict.checked)
        speed = "not timed" if speedup is None else f"{speedup:.2f}"
        rows.append((verdict.word, checked.path, checked.format, figure(checked.error), speed))
    return paragraphs([table(rows, indent="")])


def _render(verdict: Verdict) -> str:
    checked, worst, wanted = verdict
    relation = "within" if checked.passed else "above"
    slowness = f" It has {_speedup(checked):.2f} times FP32's speed, below {wanted:g}." if wanted else ""
    overflow = [f"first in {checked.first_overflow}"] if checked.first_overflow else []
    steps = [("above the tolerance", checked.first_step_above), ("with another token", checked.first_other_token)]
    rows = [
        *labelled("Error", [f"{figure(error)} {how}" for how, error in checked.errors.items()]),
        *(checked.agreement.rows() if checked.agreement else []),
        *labelled("Overflow", overflow),
        *labelled(
            "First step", [f"{text}: step {first.step} of batch {first.batch}" for text, first in steps if first]
        ),
        *labelled("Outputs", output_lines(checked.outputs)),
        ("Samples", f"{checked.samples:,}"),
        ("Batches", f"{checked.batches}, metric {checked.metric}; the worst is batch {checked.worst_batch}, {worst}"),
        *labelled("Speed", _speed_lines(checked.speed) if checked.speed else []),
    ]
    headline = (
        f"{verdict.word}: {checked.path} ({checked.format}) has error {figure(checked.error)}, {relation} the "
        f"tolerance {figure(checked.tolerance)}.{slowness}"
    )
    return paragraphs(
        [[headline], table(rows), worst_section(checked.worst_samples), [f"Note: {note}" for note in checked.notes]]
    )


def _speed_lines(speed: Speed) -> list[str]:
    lines = [
        f"{speed.speedups[how]:.2f} times FP32's {how}: {milliseconds(seconds)}"
        for how, seconds in speed.seconds.items()
    ]
    lines += [f"not timed {how}, which says nothing about the file's speed" for how in speed.not_timed]
    lines += [] if speed.prompt_seconds is None else [pace(speed.prompt_seconds, speed.tokens_per_second)]
    return [*lines, f"the FP32 model in torch takes {milliseconds(speed.fp32_seconds)} on batch 1", speed.processor]
