"""What torch's three formats tell their users and their runtimes alike."""

from collections.abc import Sequence
from typing import Any

from castplan.backends.writing.job import Job, Written
from castplan.process.devices import is_present
from castplan.process.tf32 import GPU_NOTE


def written_for_torch(job: Job[Any], loader: str, operators: Sequence[str], notes: Sequence[str] = ()) -> Written:
    """`loader` is the Python expression that loads the file at `path`."""
    notes = [*notes, *job.source.flattening()]
    device = job.device if is_present(job.device) else job.source.device
    notes += [GPU_NOTE] if job.device.type == "cuda" else []
    options = {"device": str(device), "stateful": job.source.is_stateful}
    return Written(
        job.cases, notes, operators=operators, options=options, how_to_load=("import torch", f"model = {loader}")
    )
