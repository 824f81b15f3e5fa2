"""The .pt format, for `torch.jit.load` and `torch::jit::load`."""

import io
from typing import Any

import torch

from castplan.base.errors import CastplanError, summary
from castplan.formats.job import Job, Written
from castplan.formats.torch_files import written_for_torch
from castplan.formats.torchscript.module import script
from castplan.fx.portable import Exportable, custom_operators
from castplan.torchlib.devices import is_present


def write(job: Job[Any]) -> Written:
    if isinstance(job.source, Exportable):
        program = job.source.exported()
        module, operators = script(job.source, program), custom_operators(program)
    else:  # The model came from TorchScript.
        module, operators = job.source.scripted(), job.source.custom_operators()

    notes = []
    if is_present(job.device):
        module = module if job.device == job.source.device else _copy(module).to(job.device)
    else:
        notes.append(f'Load it with map_location="{job.device}". The graph follows its weights to any device.')
    with job.path.open("wb") as file:
        try:
            file.write(module.save_to_buffer())
        except RuntimeError as error:
            raise CastplanError(
                f"torch.jit.save failed ({summary(error)}). A method that calls into Python, such as one marked "
                "@torch.jit.ignore, cannot be saved: mark it @torch.jit.unused, or make it scriptable."
            ) from error
    return written_for_torch(job, operators, notes)


def _copy(module: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
    return torch.jit.load(io.BytesIO(module.save_to_buffer()))
