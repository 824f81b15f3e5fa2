"""`castplan convert`, and `castplan explain`, which is a conversion that writes only the page."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from castplan.api.conversion import Conversion, convert, with_room_to_save
from castplan.api.saving import Saved, check_target
from castplan.base.errors import CastplanError, figure
from castplan.base.files import replacing
from castplan.cli.subject import Subject, stdout_reserved
from castplan.formats.formats import FORMATS, format_for
from castplan.planning.policy import Policy
from castplan.report.data import as_json_data
from castplan.report.text import size


@dataclass(frozen=True)
class Job:
    subject: Subject
    outputs: Sequence[Path] = ()
    formats: Sequence[str] = ()
    cpu: str | None = None
    plan_output: Path | None = None
    page_output: Path | None = None


class _Output(NamedTuple):
    path: Path
    format: str
    options: dict[str, str]


def run(job: Job, options: Mapping[str, Any], as_json: bool) -> str:
    """Returns what goes to standard output."""
    job.subject.check_destinations([*job.outputs, job.plan_output, job.page_output])
    outputs = _outputs(job)
    options = {**options, "target": options["target"] or _default_target(outputs, options["plan"])}
    for file in outputs:
        check_target(Policy(target=options["target"]).goal, file.format)
    with stdout_reserved(), ExitStack() as drafts:
        model, batches = job.subject.load()
        # They keep drafts' names until the models are saved, so a failure writes neither.
        plan, page = (path and drafts.enter_context(replacing(path)) for path in (job.plan_output, job.page_output))
        result, saved = with_room_to_save(convert(model, batches, **options), partial(_save_all, outputs=outputs))
        if plan:
            result.plan.save(plan)
        if page:
            result.report.to_html(page, title=job.subject.model)

    if as_json:
        files = [
            {
                "path": str(each.path),
                "format": each.format,
                "error": each.error,
                "errors": dict(each.errors),
                "notes": each.notes,
                "load_options": each.load_options,
            }
            for each in saved
        ]
        return json.dumps(as_json_data(result.report.to_dict() | {"files": files}), indent=2)
    lines = [f"Wrote {each.path}: {size(each.path.stat().st_size)}, {_checks(each)}." for each in saved]
    lines += [f"Wrote the plan to {job.plan_output}."] if job.plan_output else []
    lines += [f"Wrote the report to {job.page_output}. Open it in a browser."] if job.page_output else []
    return "\n".join([str(result.report), "", *(lines or ["Nothing was saved. Add -o model.pt2 to write a file."])])


def _outputs(job: Job) -> list[_Output]:
    """The files to write. Their formats and options are checked now, before the slow steps."""
    names: list[str | None] = list(job.formats)
    if len(names) != len(job.outputs):
        if len(names) > 1 or (names and not job.outputs):
            raise CastplanError("Give --format once, or once for each -o, and at least one -o.")
        names = [names[0] if names and path in _described_by_format(job) else None for path in job.outputs]
    outputs = []
    for path, name in zip(job.outputs, names, strict=True):
        format = format_for(path, name)
        options = {"device": job.subject.device} if job.subject.device else {}
        options |= {"cpu": job.cpu} if job.cpu and format.name == "tvm" else {}
        format.writer(options)
        outputs.append(_Output(path, format.name, options))
    if job.cpu and not any("cpu" in output.options for output in outputs):
        raise CastplanError("--cpu is for TVM libraries. Add --format tvm -o model.so, or leave it out.")
    return outputs


def _default_target(files: Sequence[_Output], plan: Path | None) -> str:
    """A file for OpenVINO is of use only there, so it may as well be tuned there."""
    return "openvino" if {file.format for file in files} == {"openvino"} and plan is None else "generic"


def _described_by_format(job: Job) -> list[Path]:
    """One --format among several outputs is for those whose suffix names none, or else for a .pt2 that is a package."""
    unnamed = [path for path in job.outputs if all(path.suffix.lower() != each.suffix for each in FORMATS.values())]
    packages = [path for path in job.outputs if path.suffix.lower() == ".pt2" and job.formats[0] == "aoti"]
    if not unnamed and len(packages) != 1:
        raise CastplanError(
            f"Cannot tell which output --format {job.formats[0]} is for. Give one --format for each -o."
        )
    return unnamed or packages


def _save_all(result: Conversion, outputs: Sequence[_Output]) -> list[Saved]:
    saved: list[Saved] = []
    for path, format, options in outputs:
        try:
            saved.append(result.save_as_planned(path, format, **options))
        except CastplanError as error:
            done = f" Already written and verified: {', '.join(str(each.path) for each in saved)}." if saved else ""
            raise type(error)(f"{error}{done}") from error
    return saved


def _checks(saved: Saved) -> str:
    errors = [f"{figure(error)} {how}" for how, error in saved.errors.items()]
    return f"error {', '.join(errors)}" if errors else "NOT RUN, so not verified"
