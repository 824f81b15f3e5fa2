"""Runs a written file in a fresh process, where neither castplan nor the model's source is loaded."""

import inspect
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from castplan.base.errors import CastplanError, summary
from castplan.base.files import ArchiveFile
from castplan.formats import torch_loader
from castplan.formats.job import Job, Written
from castplan.torchlib._compat import defining_module
from castplan.torchlib.devices import is_present
from castplan.torchlib.state import SEED


def run_script(script: ModuleType, *arguments: Path, tolerated: int = 0) -> int:
    """Returns the exit status, which is 0 or `tolerated`."""
    command = [sys.executable, "-c", inspect.getsource(script), *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if finished.returncode not in (0, tolerated):
        last_line = (finished.stderr.strip().splitlines() or [f"exit status {finished.returncode}"])[-1]
        raise CastplanError(
            f"The file was not written, because it does not load and run in a fresh process: {last_line}\n"
            "Check the free space, and that stock torch can write the FP32 model in this format, or try another format."
        )
    return finished.returncode


def verify_torch_file(job: Job[Any], format: str, path: Path, operators: Sequence[str]) -> Written:
    """`operators` are those that the loader must register first."""
    notes = job.source.flattening()
    device = job.device if is_present(job.device) else job.source.device
    if device != job.device:
        notes.append(f"This machine has no {job.device}, so the file was verified on {device}, not where it will run.")
    request: dict[str, Any] = {
        "format": format,
        "path": str(path),
        "calls": [(case.method, *case.batch.map(lambda tensor: tensor.to(device))) for case in job.cases],
        "seed": SEED,
        "stateful": job.source.is_stateful,
    }
    modules = sorted({module for name in operators if (module := defining_module(name)) not in (None, "__main__")})
    libraries = sorted(torch.ops.loaded_libraries) if operators else []
    if operators:
        where = f" (from {', '.join([*modules, *libraries])})" if modules or libraries else ""
        notes.append(f"Register these operators before loading the file: {', '.join(operators)}{where}.")

    setup = {"operators": list(operators), "modules": modules, "libraries": libraries, "search_path": sys.path}
    question, answer = path.with_name("castplan-request.bin"), path.with_name("castplan-reply.bin")
    with ArchiveFile(question) as file:
        torch.save((request, setup), file)
    if run_script(torch_loader, question, answer, tolerated=torch_loader.MISSING_OPERATOR):
        notes.append("The file was verified in this process, because a fresh one cannot import those operators.")
        try:
            outputs = torch_loader.run(**request)
        except Exception as error:
            raise CastplanError(
                f"The file was not written, because it does not load and run ({summary(error)})."
            ) from error
    else:
        outputs = torch.load(answer, weights_only=True)
    return Written({"reloaded": job.worst(outputs)}, notes)
