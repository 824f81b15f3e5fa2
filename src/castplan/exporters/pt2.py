"""The .pt2 format, for `torch.export.load`."""

import torch

from castplan.errors import CastplanError, summary
from castplan.exporters.job import Job, Written
from castplan.exporters.reloading import verify_torch_file
from castplan.frontends.exported.portable import Source, custom_operators


def write(job: Job[Source]) -> Written:
    program = job.source.exported()
    archive = job.path.with_name("program.pt2")  # the stock loader insists on this suffix
    try:
        torch.export.save(program, archive)
    except OSError:
        raise
    except Exception as error:
        raise CastplanError(
            f"torch.export.save failed ({summary(error)}). Check the free space, and that every argument that "
            "is not a tensor is a number, a string or None."
        ) from error
    written = verify_torch_file(job, "pt2", archive, custom_operators(program))
    archive.replace(job.path)
    return written
