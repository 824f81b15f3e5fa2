"""A model's state in a format that holds none: the file takes it, and returns its new values."""

from dataclasses import replace

import numpy

from castplan.backends.writing.formats import state_file_of
from castplan.backends.writing.job import Case, Job, Written
from castplan.fx.portable import Exportable
from castplan.fx.stateless import Stateless, without_state
from castplan.inputs.samples import Batch


def passing_state(job: Job[Exportable]) -> Job[Exportable]:
    """The job for a format that holds no state. Each case starts from the first values."""
    if not job.source.is_stateful:
        return job
    source = without_state(job.source)
    first, *cases = (
        replace(case, batch=Batch(case.batch.args, case.batch.kwargs | dict(source.state)))
        for case in (job.first, *job.cases)
    )
    return replace(job, source=source, cases=cases, first=first)


def as_given(case: Case, job: Job[Exportable]) -> Case:
    """A case of a job from `passing_state`, as it was before that."""
    state = job.source.state if isinstance(job.source, Stateless) else {}
    kwargs = {name: value for name, value in case.batch.kwargs.items() if name not in state}
    return replace(case, batch=Batch(case.batch.args, kwargs))


def with_state(written: Written, job: Job[Exportable]) -> Written:
    """`job` came from `passing_state`. The cases of `written` are those of the job before that."""
    if not isinstance(job.source, Stateless):
        return written
    state, companions = job.source.state, []
    start = "Start from zeros"
    if any(tensor.any() for tensor in state.values()):
        companions = [state_file_of(job.path)]
        numpy.savez(companions[0], allow_pickle=False, **{name: tensor.cpu().numpy() for name, tensor in state.items()})
        start = f"Start from the values in {companions[0].name}"
    note = (
        f"This format holds no state, so the last inputs are the model's: {', '.join(state)}. The last outputs are "
        f"their new values. {start}, and give each call what the one before it returned."
    )
    return replace(written, notes=[*written.notes, note], companions=[*written.companions, *companions], state=state)
