"""`castplan convert`, and `castplan explain`, which is a conversion that writes only the page."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from castplan.api.conversion import convert
from castplan.api.result import Conversion, with_room_to_save
from castplan.api.room import fp32_bytes_of
from castplan.api.saving import Saved
from castplan.backends.writing.library_folders import has_library
from castplan.base.errors import CastplanError, figure
from castplan.base.sizes import size
from castplan.capture.huggingface import can_generate, is_pretrained
from castplan.cli.faster import advice_on_speed
from castplan.cli.job import Job, Saving, Showing
from castplan.cli.loading import loaded
from castplan.cli.models import load_metric
from castplan.cli.subject import Subject
from castplan.inputs.sources import Sourced
from castplan.process.mapping import is_large
from castplan.report.data import as_json_data
from castplan.report.report import Report
from castplan.report.text import paragraphs


def run(subject: Subject, job_for_model: Callable[..., Job], showing: Showing) -> str:
    """Returns what goes to standard output."""
    with loaded(subject) as (model, batches, _):
        method = subject.method
        job = job_for_model(saving=Saving(has_library(model, method), is_pretrained(model) and can_generate(model)))
        samples: Any = {"samples": None, "methods": {method: batches}} if method else {"samples": batches}
        options: dict[str, Any] = job.options | {"metric": load_metric(job.options["metric"])}
        result = convert(model, **samples, **options, journal=(journal := _journal_for(model, job)))
        is_one_call = isinstance(batches, Sourced) and not result.plan.cache
        timed = is_one_call and not (result.plan.policy.goal.is_timed or showing.as_json or subject.device)
        result, (report, saved) = with_room_to_save(result, partial(_write_all, job, showing.with_samples, timed))
        advice = advice_on_speed(saved, model, batches[0], method or "forward", showing.command)  # type: ignore[arg-type]
    if journal and journal.exists():
        shutil.rmtree(journal)
    if showing.as_json:
        return json.dumps(as_json_data(report.to_dict() | {"files": list(map(_as_data, saved))}), indent=2)
    lines = [f"Wrote {_named(file)}: {size(file.size)}, {_checks(file)}." for file in saved]
    lines += [f"Wrote the plan to {job.plan_output}."] if job.plan_output else []
    lines += [f"Wrote the report to {job.page_output}. Open it in a browser."] if job.page_output else []
    example = "--format openvino -o FOLDER to write a folder" if result.plan.cache else "-o model.pt2 to write a file"
    return paragraphs([str(report).split("\n"), lines or [f"Nothing was saved. Add {example}."], advice])


def _journal_for(model: Any, job: Job) -> Path | None:
    """A large model takes long, so what is measured waits beside the output until that is written."""
    if not job.outputs or not is_large(sum(fp32_bytes_of(model))):
        return None
    output = job.outputs[0][0].resolve()
    return output.with_name(f".{output.name}.castplan-journal")


def _write_all(job: Job, with_samples: bool, timed: bool, result: Conversion) -> tuple[Report, list[Saved]]:
    """The plan and the page come first, so that the search is not lost if a model's file then fails."""
    report = result.report_with_samples() if with_samples else result.report
    saved: list[Saved] = []
    written: list[Path] = []
    try:
        if job.plan_output:
            result.plan.save(job.plan_output)
            written.append(job.plan_output)
        if job.page_output:
            report.to_html(job.page_output, title=_title(job.subject.model))
            written.append(job.page_output)
        for path, format, options, _ in job.outputs:
            saved.append(result.save_as_planned(path, format.name, timed=timed, **options))
            written.append(path)
    except CastplanError as error:
        done = f" Already written: {', '.join(map(str, written))}." if written else ""
        raise type(error)(f"{error}{done}") from error
    return report, saved


def _title(model: str) -> str:
    """People pass the page around, so it does not say where the model lay."""
    path = Path(model.removeprefix("hf:"))
    return path.name if path.anchor else model


def _as_data(saved: Saved) -> dict[str, Any]:
    return {
        "path": str(saved.path),
        "format": saved.format,
        "files": list(map(str, saved.files)),
        "size": saved.size,
        "error": saved.error,
        "errors": dict(saved.errors),
        "notes": saved.notes,
        "load_options": saved.load_options,
    }


def _named(saved: Saved) -> str:
    return str(saved.path) if saved.path.is_dir() else " and ".join(map(str, saved.files))


def _checks(saved: Saved) -> str:
    errors = [f"{figure(error)} {how}" for how, error in saved.errors.items()]
    return f"error {', '.join(errors)}" if errors else "NOT RUN, so not verified"
