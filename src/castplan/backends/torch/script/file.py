"""The .pt format, for `torch.jit.load` and `torch::jit::load`."""

import io
from typing import Any

import torch

from castplan.backends.torch.script.module import script
from castplan.backends.writing.archives import copy_archive
from castplan.backends.writing.job import Job, Written
from castplan.backends.writing.torch_files import written_for_torch
from castplan.base.errors import CastplanError, summary
from castplan.fx.module import parts_of
from castplan.fx.portable import Exportable
from castplan.process.devices import is_present

# The text and the paths of the user's source, and the inputs that it was traced with. The loader needs neither.
_PRIVATE = ("*.debug_pkl", "*/traced_inputs.pkl", "*/traced_inputs/*")


def write(job: Job[Any]) -> Written:
    notes, loader = [], "torch.jit.load(path)"
    if isinstance(job.source, Exportable):
        has_prepared_weights = bool(parts_of(job.source.module).packs)
        if has_prepared_weights and job.device.type != "cpu":
            raise CastplanError(
                f"This native result has weights packed for the CPU, so it cannot be saved for {job.device}. "
                'Convert on that device, or with target="generic".'
            )
        if has_prepared_weights:
            notes.append(
                "It is tuned for this kind of CPU, and packs its weights as it loads. It cannot move to a GPU."
            )
        module, operators = script(job.source)
    else:  # The model came from TorchScript.
        module, operators = job.source.scripted(), job.source.custom_operators()

    if is_present(job.device):
        module = module if job.device == job.source.device else _copy(module).to(job.device)
    else:
        notes.append(f'Load it with map_location="{job.device}". The graph follows its weights to any device.')
        loader = f'torch.jit.load(path, map_location="{job.device}")'
    try:
        content = module.save_to_buffer()
    except RuntimeError as error:
        raise CastplanError(
            f"torch.jit.save failed ({summary(error)}). A method that calls into Python, such as one marked "
            "@torch.jit.ignore, cannot be saved: mark it @torch.jit.unused, or make it scriptable."
        ) from error
    if isinstance(job.source, Exportable):
        job.path.write_bytes(content)
    else:
        copy_archive(io.BytesIO(content), job.path, dict.fromkeys(_PRIVATE, lambda _: None))
    return written_for_torch(job, loader, operators, notes)


def _copy(module: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
    return torch.jit.load(io.BytesIO(module.save_to_buffer()))
