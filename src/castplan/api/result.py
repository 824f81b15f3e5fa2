"""What `convert` gives: a verified result, which can be saved or traded for another."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from castplan.api import continuations
from castplan.api.measured import MeasuredModel, Outcome
from castplan.api.options import (
    tolerance_in,
)
from castplan.api.saving import Expected, Saved, check_holds_integers, save
from castplan.backends.writing.job import case_for
from castplan.base.characters import one_line
from castplan.base.errors import CastplanError, ToleranceError, figure
from castplan.base.files import PathLike
from castplan.base.generation import MASK
from castplan.base.log import caught
from castplan.base.scratch import needing_temporary_room
from castplan.base.sizes import bytes_in
from castplan.capture.huggingface import label_names
from castplan.core.plan import Plan
from castplan.inputs.samples import Batch
from castplan.inputs.sources import Sources
from castplan.process.state import isolated
from castplan.programs.program import Captured, Converted
from castplan.report.report import Report
from castplan.report.samples import JudgedSamples
from castplan.weights.encoder import Encoded
from castplan.weights.store import writes_to

_TIGHTER = (0.5, 0.25)  # The shares of the tolerance that a repeated search aims at.

T = TypeVar("T")


class Samples(NamedTuple):
    """What a report needs to speak of the samples."""

    sources: Sources | None
    mask_of: Callable[[int], torch.Tensor | None]
    prompts: Sequence[Batch] | None  # They are given for a model that generates.


@dataclass(frozen=True)
class _Origin:
    """What a result came from."""

    measured: MeasuredModel
    samples: Samples
    judged: JudgedSamples
    most_size: float
    # If `save` may search again: the state of the result's weights, whose changes a new search would undo.
    writes: list[int] | None

    def __reduce__(self) -> Any:
        """A copy cannot take the FP32 model along."""
        return type(None), ()


@dataclass(frozen=True, eq=False)
class Conversion:
    """What `convert` returns.

    Attributes:
        module: The converted model, which shares no memory with the original. Its weights keep their names, with
            `_folded` or `_packed` added where they changed, and packed ones stay on the CPU. It takes one batch as
            the samples gave it too, unless the model is TorchScript, generates, or takes a container first.
        plan: Each op's precision.
        report: The errors, sizes and times, and the reason for each FP32 op.
    """

    module: nn.Module = field(repr=False)
    plan: Plan
    report: Report = field(repr=False)
    _converted: Converted = field(repr=False)
    _expected: Expected = field(repr=False)
    _origin: _Origin | None = field(default=None, repr=False)

    @needing_temporary_room()
    def at(self, *, tolerance: float | None = None, max_size: float | str | None = None) -> "Conversion":
        """Another verified result for the same model and samples, from what was already captured and measured.

        With `max_size` alone it has the least error that fits. `report.frontier` shows what there is to choose from.
        """
        if tolerance is None and max_size is None:
            raise CastplanError("at() needs a tolerance, a max_size or both.")
        origin = self._linked()
        tolerance = self.plan.with_tolerance(tolerance_in(tolerance)).policy.tolerance  # The policy refuses a bad one.
        most_size = bytes_in(max_size)
        with isolated():
            outcome = origin.measured.search_again(tolerance, most_size)
            return result_of(outcome, origin.measured, origin.samples, most_size)

    def report_with_samples(self) -> Report:
        """The report with the text of the worst samples, and their answers beside FP32's. `report` has neither."""
        origin = self._linked()
        model, prompts = origin.measured.model, origin.samples.prompts
        with isolated():
            answering = None if prompts is None else continuations.in_torch(model, self.module, prompts)
            return replace(self.report, worst_samples=origin.judged.worst_shown(label_names(model), answering))

    def _linked(self) -> _Origin:
        if self._origin is None:
            raise CastplanError("This result is a copy, which has no link to the FP32 model. Convert again.")
        return self._origin

    def save(self, path: PathLike, format: str | None = None, *, method: str | None = None, **options: Any) -> Saved:
        """Write the model, reload it in a fresh process and compare it with FP32.

        The format follows from the suffix (.pt2, .pt, .onnx, .xml), or is named: "aoti", "tvm". Every format takes
        `device`, to write for another one; "tvm" also takes `cpu` and `fixed_sizes`.
        A file holds one method, which is `forward` unless `method` names another. A model that generates is saved as
        a folder, in the format "onnx", "openvino" or "aoti". So is any other transformers model, if `path` has no
        suffix and `format` is "onnx" or "openvino".

        If a generic result misses the tolerance in the format's runtime, the search is repeated with more room, and
        the file follows the new plan, which is the `plan` of what is returned.

        If any step fails, nothing is written and an older file at `path` stays whole. What the file's
        loader needs to know is printed to standard error, and is also in the result's `notes`.

        Formats:
            - A .pt2 cannot hold a `native` result's packed weights. A .pt cannot hold `Tensor.view(dtype)`, and
              letters outside ASCII become `_` in its names. Load one for a GPU with `map_location`.
            - AOTInductor needs the device that it writes for. `target="aoti"` freezes the weights, unless the model
              has state. A package copies an input that is not contiguous, or refuses one that it writes to.
            - An "aoti" folder has `model.pt2`, or `encoder_model.pt2`, `cross_model.pt2` and `decoder_model.pt2`.
              Their metadata has `inputs`, `outputs`, `cache_dtype`, `cache_shapes` and `end_tokens`.
            - A folder's samples must have all that the tokenizer gives, such as `attention_mask`.
            - A TVM library takes and gives no bfloat16, and writes to no input. Its grouped convolutions gain nothing
              from bfloat16.
        """
        return with_room_to_save(self, lambda result: result.save_as_planned(path, format, method=method, **options))[1]

    def save_as_planned(
        self,
        path: PathLike,
        format: str | None = None,
        *,
        method: str | None = None,
        timed: bool = False,
        **options: Any,
    ) -> Saved:
        """Like `save`, but a file that misses the tolerance is an error at once. `timed` asks for its `seconds`."""
        model = self._origin and self._origin.measured.model
        with isolated():
            saved = save(self._converted, self.plan, self._expected, Path(path), format, method, options, model, timed)
        for note in saved.notes:
            print(one_line(f"{saved.path}: {note}"), file=sys.stderr)
        if saved.how_to_load:
            lines = (f"{saved.path}: Load it with:", *saved.how_to_load)
            print("\n    ".join(map(one_line, lines)), file=sys.stderr)
        return saved

    def _encoded(self) -> dict[str, Encoded]:
        assert self._origin is not None
        return self._origin.measured.encoded_by_name(self.plan)

    def to_relax(self) -> Any:
        """A `tvm.IRModule` of plain Relax ops with the weights bound, for the first sample's sizes."""
        from castplan.backends.tvm.file import relax_module

        check_holds_integers("tvm", self.plan)

        with isolated():
            source: Any = self._converted.source_for("tvm")
            cases = (case_for(source, *pair, self._expected.metric) for pair in self._expected.firsts)
            return relax_module(source, next(filter(None, cases)).batch)


def described(captured: Captured, sources: Sources | None, prompts: Sequence[Batch] | None) -> Samples:
    interface = getattr(captured.program, "interface", None)  # Only single calls of one torch method have one.

    def mask_of(batch: int) -> torch.Tensor | None:
        return interface.by_argument(captured.batches[batch]).get(MASK) if interface else None

    return Samples(sources, mask_of, prompts)


def result_of(
    outcome: Outcome, measured: MeasuredModel, samples: Samples, most_size: float, was_searched: bool = True
) -> Conversion:
    judged = JudgedSamples(outcome.tuned.verdict.comparisons, samples.sources, samples.mask_of)
    report = replace(
        outcome.report,
        samples=judged.count(),
        unseen_samples=judged.count(outcome.tuned.held_out),
        agreement=judged.agreement(),
        worst_samples=judged.worst(),
    )
    # A timed target has run its own file already, so only a generic result may be searched again when it is saved.
    writes = writes_to(outcome.converted.module) if was_searched and not outcome.plan.policy.goal.is_timed else None
    origin = _Origin(measured, samples, judged, most_size, writes)
    return Conversion(outcome.module, outcome.plan, report, outcome.converted, outcome.expected, origin)


def with_room_to_save(result: Conversion, save_files: Callable[[Conversion], T]) -> tuple[Conversion, T]:
    """Each runtime rounds in its own way, so a plan that passes in torch with little room can miss in a file."""
    tolerance = result.plan.policy.limit
    for share in _TIGHTER:
        try:
            return result, save_files(result)
        except ToleranceError as miss:
            caught("A file missed the tolerance.")
            if (origin := result._origin) is None or origin.writes != writes_to(result._converted.module):
                raise
            aim = figure(share * tolerance)
            print(f"{miss}\nSearching again, for a tolerance of {aim}.", file=sys.stderr)
            try:
                tighter = result.at(tolerance=share * tolerance, max_size=origin.most_size)
            except ToleranceError:
                raise miss from None
        note = f"A file missed the tolerance in its own runtime, so the search was repeated for {aim}."
        report = replace(tighter.report, tolerance=tolerance, notes=(*tighter.report.notes, note))
        result = replace(tighter, plan=tighter.plan.with_tolerance(tolerance), report=report)
    return result, save_files(result)
