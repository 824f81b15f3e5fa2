"""`castplan check`."""

import json
from dataclasses import asdict
from pathlib import Path

from castplan.api.checking.gate import Checked, check
from castplan.api.checking.speed import Speed
from castplan.base.errors import CastplanError, figure
from castplan.capture.generation.prompts import STEPS
from castplan.cli.loading import loaded
from castplan.cli.subject import Subject
from castplan.process.devices import is_present, parse_device
from castplan.report.data import as_json_data
from castplan.report.text import labelled, output_lines, paragraphs, table


def run(
    path: Path, subject: Subject, tolerance: float, metric: str, timed: bool, steps: int | None, as_json: bool
) -> tuple[str, bool]:
    """Returns what goes to standard output, and whether the file passed."""
    device = parse_device(subject.device or "cpu")
    if not is_present(device):
        raise CastplanError(f"This machine has no {subject.device} to check the file on. Leave --device out.")
    with loaded(subject) as (model, batches, origins):
        method = subject.method or "forward"
        checked = check(path, model, batches, tolerance, metric, subject.imports, timed, method, steps or STEPS, device)
    worst = origins[checked.worst_batch - 1]
    if as_json:
        return json.dumps(as_json_data(asdict(checked) | {"worst_sample": worst}), indent=2), checked.passed
    return _render(checked, worst), checked.passed


def _render(checked: Checked, worst: str) -> str:
    verdict, relation = ("PASS", "within") if checked.passed else ("FAIL", "above")
    overflow = [f"first in {checked.first_overflow}"] if checked.first_overflow else []
    steps = [("above the tolerance", checked.first_step_above), ("with another token", checked.first_other_token)]
    rows = [
        *labelled("Error", [f"{figure(error)} {how}" for how, error in checked.errors.items()]),
        *labelled("Overflow", overflow),
        *labelled("First step", [f"{text}: step {each.step} of batch {each.batch}" for text, each in steps if each]),
        *labelled("Outputs", output_lines(checked.outputs)),
        ("Batches", f"{checked.batches}, metric {checked.metric}; the worst is batch {checked.worst_batch}, {worst}"),
        *labelled("Speed", _speed_lines(checked.speed) if checked.speed else []),
    ]
    headline = (
        f"{verdict}: {checked.path} ({checked.format}) has error {figure(checked.error)}, {relation} the tolerance "
        f"{figure(checked.tolerance)}."
    )
    return paragraphs([[headline], table(rows), [f"Note: {note}" for note in checked.notes]])


def _speed_lines(speed: Speed) -> list[str]:
    lines = [
        f"{speed.speedups[how]:.2f} times FP32's {how}: {_milliseconds(seconds)}"
        for how, seconds in speed.seconds.items()
    ]
    lines += [f"not timed {how}, which says nothing about the file's speed" for how in speed.not_timed]
    return [*lines, f"the FP32 model in torch takes {_milliseconds(speed.fp32_seconds)} on batch 1"]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds * 1000:.0f} ms"
