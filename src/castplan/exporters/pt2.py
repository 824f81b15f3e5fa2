"""The .pt2 format, for `torch.export.load`."""

import inspect
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from castplan._compat import defining_module
from castplan.errors import CastplanError, summary
from castplan.exporters import pt2_loader
from castplan.frontends.exported.portable import Source, custom_operators
from castplan.samples import Batch
from castplan.torch_state import SEED


def write_and_run(source: Source, path: Path, batches: Sequence[Batch]) -> tuple[list[Any], list[str]]:
    """Returns the reloaded file's outputs, and notes for whoever loads it."""
    program = source.exported()
    archive = path.with_name("program.pt2")  # the stock loader insists on this suffix
    try:
        torch.export.save(program, archive)
    except OSError:
        raise
    except Exception as error:
        raise CastplanError(
            f"torch.export.save failed ({summary(error)}). Check the free space, and that every argument that "
            "is not a tensor is a number, a string or None."
        ) from error

    operators = custom_operators(program)
    modules = sorted({module for name in operators if (module := defining_module(name)) not in (None, "__main__")})
    libraries = sorted(torch.ops.loaded_libraries) if operators else []
    job: dict[str, Any] = {
        "path": str(archive),
        "batches": [tuple(batch) for batch in batches],
        "seed": SEED,
        "stateful": list(source.initial_state),
    }
    notes = []
    if operators:
        where = f" (from {', '.join([*modules, *libraries])})" if modules or libraries else ""
        notes.append(f"Register these operators before loading the file: {', '.join(operators)}{where}.")

    setup = {"operators": operators, "modules": modules, "libraries": libraries, "search_path": sys.path}
    outputs = _in_fresh_process(job, setup, path.parent)
    if outputs is None:
        notes.append("The file was verified in this process, because a fresh one cannot import those operators.")
        outputs = pt2_loader.run(**job)
    archive.replace(path)
    return outputs, notes


def _in_fresh_process(job: dict[str, Any], setup: dict[str, Any], folder: Path) -> list[Any] | None:
    request, reply = folder / "request.bin", folder / "reply.bin"
    torch.save((job, setup), request)
    command = [sys.executable, "-c", inspect.getsource(pt2_loader), str(request), str(reply)]
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if finished.returncode == pt2_loader.MISSING_OPERATOR:
        return None
    if finished.returncode:
        last_line = (finished.stderr.strip().splitlines() or [f"exit status {finished.returncode}"])[-1]
        raise CastplanError(
            f"The file was not written, because it does not load and run in a fresh process: {last_line}\n"
            "Check that torch.export.save and torch.export.load work on the FP32 model."
        )
    return torch.load(reply, weights_only=True)
