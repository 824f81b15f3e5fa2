"""`castplan convert`."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from castplan.cli.models import import_module, load_model
from castplan.cli.sample_files import check_exist, read_samples
from castplan.conversion import convert
from castplan.errors import CastplanError, figure
from castplan.exporters.formats import format_for
from castplan.exporters.saving import Saved
from castplan.files import check_destination, replacing
from castplan.report.data import as_json_data
from castplan.report.text import size


@dataclass(frozen=True)
class Job:
    model: str
    imports: Sequence[str]
    samples: Sequence[Path]
    outputs: Sequence[Path]
    format: str | None
    plan_output: Path | None


def run(job: Job, options: Mapping[str, Any], as_json: bool) -> str:
    """Returns what goes to standard output."""
    _check_paths(job)
    with redirect_stdout(sys.stderr), ExitStack() as drafts:  # the user's code may print
        for name in job.imports:
            import_module(name)
        model, preprocessor = load_model(job.model)
        result = convert(model, read_samples(job.samples, preprocessor), **options)
        if job.plan_output:  # it keeps a draft's name until the models are saved, so a failure writes nothing
            result.plan.save(drafts.enter_context(replacing(job.plan_output)))
        saved = [result.save(path, job.format) for path in job.outputs]

    if as_json:
        files = [
            {"path": str(each.path), "format": each.format, "error": each.error, "notes": each.notes} for each in saved
        ]
        return json.dumps(as_json_data(result.report.to_dict() | {"files": files}), indent=2)
    lines = [f"Wrote {each.path}: {size(each.path.stat().st_size)}, {_checks(each)}." for each in saved]
    lines += [f"Wrote the plan to {job.plan_output}."] if job.plan_output else []
    return "\n".join([str(result.report), "", *(lines or ["Nothing was saved. Add -o model.pt2 to write a file."])])


def _checks(saved: Saved) -> str:
    errors = [f"{figure(error)} {how}" for how, error in saved.errors.items()]
    return f"error {', '.join(errors)}" if errors else "NOT RUN, so not verified"


def _check_paths(job: Job) -> None:
    """Before the slow steps."""
    check_exist(job.samples)
    for path in job.outputs:
        format_for(path, job.format)
    taken = {path.resolve() for path in (Path(job.model), *job.samples)}
    for path in (*job.outputs, *([job.plan_output] if job.plan_output else [])):
        check_destination(path)
        if path.resolve() in taken:
            raise CastplanError(f"{path} is already an input or an output of this command. Choose another name.")
        taken.add(path.resolve())
