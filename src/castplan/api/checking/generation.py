"""`check` for a folder that generates: every step is compared with the model's own `generate()`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from castplan.api.checking.kept import KeptRuns
from castplan.api.checking.speed import Speed, speed_of
from castplan.api.continuations import with_ends, words_for
from castplan.backends.runtimes import Session, runtimes_for
from castplan.base.errors import CastplanError
from castplan.base.log import caught
from castplan.capture import low_models
from castplan.capture.generation import prompts
from castplan.inputs.samples import Batch, each_fitted
from castplan.metrics.outputs import Comparison, Metric, compare
from castplan.programs.generation import Continued, as_steps, folder_call
from castplan.worker.process import RunError, Worker
from castplan.worker.session import UnsupportedFileError


@dataclass(frozen=True, order=True)
class Step:
    step: int  # Both are counted from 1.
    batch: int


class FolderCheck:
    def __init__(self, path: Path, format: str, model: Any, worker: Worker, notes: set[str]) -> None:
        prompts.check_can_generate(model)
        self._path, self._notes = path, notes
        self._model: Any = low_models.in_fp32(model) if low_models.is_low(model) else model
        self.first_other_token: Step | None = None  # Where the folder would first choose another token than FP32.
        self.sessions: dict[str, Session] = {}
        for runtime in runtimes_for(format, path, {}):
            try:
                self.sessions[runtime.how] = runtime.open(
                    path, {"device": str(model.device), "require_device": True}, worker
                )
            except UnsupportedFileError as error:
                caught("The folder is not checked %s", runtime.how)
                notes.add(str(error))
            except RunError as error:
                raise CastplanError(f"Cannot load {path} ({error}). Check that all its files are there.") from error

    def compare_all(self, samples: Any, steps: int, metric: Metric, kept: KeptRuns) -> dict[str, list[Comparison]]:
        comparisons: dict[str, list[Comparison]] = {how: [] for how in self.sessions}
        self._runs = runs = kept.of(
            "generations", partial(self._continued, steps), prompts.read_prompts(self._model, samples)
        )
        for number, run in enumerate(each_fitted(range(len(runs)), runs.__getitem__), 1):
            for how, session in self.sessions.items():
                try:
                    logits = session.run(folder_call(run))
                except RunError as error:
                    raise CastplanError(
                        f"{self._path} does not generate {how} ({error}). Check that it was made from this model.",
                        batch=number,
                    ) from error
                comparisons[how].append(compare(as_steps(run.logits), as_steps(logits), metric))
                for step in (logits.argmax(-1) != run.logits.cpu().argmax(-1)).any(-1).nonzero()[:1]:
                    found = Step(int(step) + 1, number)
                    self.first_other_token = min(found, self.first_other_token or found)
        return comparisons

    def speed(self, samples: Any, steps: int) -> Speed:
        prompt = prompts.prompt_in(self._model, prompts.read_prompts(self._model, samples)[0])
        generate = partial(prompts.continued, self._model, prompt, steps)
        call = folder_call(generate())
        speed = speed_of(generate, self._model.device, {how: (session, call) for how, session in self.sessions.items()})
        prompt_seconds, tokens_per_second = self._real.pace(call) if self._real else (None, None)
        return replace(speed, prompt_seconds=prompt_seconds, tokens_per_second=tokens_per_second)

    def continuations(self, batch: int, row: int) -> tuple[str, str]:
        """FP32's and the folder's own, for a batch that was compared."""
        if self._real is None:
            return "", ""
        run, words = with_ends(self._model, self._runs[batch]), words_for(self._model)
        own = self._real.continuation(folder_call(run), run.logits.argmax(-1))
        return words(run.tokens[row, run.prompt_length :]), words(own[row, run.prompt_length :])

    @property
    def _real(self) -> Session | None:
        return next((session for session in self.sessions.values() if not session.runtime.is_simulation), None)

    def _continued(self, steps: int, batch: Batch) -> Continued:
        return prompts.continued(self._model, prompts.prompt_in(self._model, batch), steps)


def first_step_above(comparisons: Mapping[str, Sequence[Comparison]], tolerance: float) -> Step | None:
    numbered = (pair for in_runtime in comparisons.values() for pair in enumerate(in_runtime, 1))
    above = (
        Step(n, batch)
        for batch, comparison in numbered
        for n, error in enumerate(comparison.steps, 1)
        if error > tolerance
    )
    return min(above, default=None)
