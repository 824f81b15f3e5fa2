"""What one call of `convert` asks for, once its options are known to fit each other and the model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from castplan.api.measured import Extras
from castplan.api.options import (
    check_training,
    is_for_generation,
    saved_plan,
)
from castplan.api.room import check_room
from castplan.backends.writing.formats import FORMATS
from castplan.base.errors import CastplanError
from castplan.base.files import PathLike
from castplan.base.log import log
from castplan.capture.selecting import Selector
from castplan.capture.sentence_models import RERANKER, sentence_class_of
from castplan.core.plan import Plan
from castplan.core.policy import CUSTOM_METRIC, Policy
from castplan.core.selectors import select
from castplan.eager.training.step import Loss
from castplan.metrics.outputs import Metric
from castplan.programs.program import Captured
from castplan.report.explaining import measure_later
from castplan.search.gradients import GradientJudge
from castplan.search.tuner import Tuner


@dataclass(frozen=True)
class Request:
    policy: Policy
    metric: Metric
    most_size: float
    methods: Mapping[str, Any] | None
    outputs: Selector | Sequence[Selector] | None
    dynamic_shapes: Any
    loss: Loss | None
    gradient_tolerance: float | None
    compile: bool
    plan: Plan | None = None  # One to follow in place of a search.
    generates: bool = False

    def checked(
        self, model: Any, given_plan: Plan | PathLike | None, task: str | None, tolerance: float | None
    ) -> "Request":
        """A saved plan brings its own policy, but for the `tolerance` and the metric if the caller gave those."""
        policy, plan = self.policy, None
        if given_plan is not None:
            if self.most_size < math.inf:
                raise CastplanError("A saved plan is applied as it is, so it has its size already. Leave out max_size.")
            policy = (plan := saved_plan(given_plan, policy, tolerance)).policy
        elif self.metric == "auto" and sentence_class_of(model) == RERANKER:
            policy = replace(policy, metric="logits")  # Its scores are logits, and are named so in a folder's file.
        parts: dict[str, Any] = {"methods": self.methods, "outputs": self.outputs}
        io = None if self.policy.io == "keep" else self.policy.io
        generates = is_for_generation(task, plan, **parts, dynamic_shapes=self.dynamic_shapes, io=io)
        check_training(model, policy, self.loss, self.gradient_tolerance, **parts, task=generates or None)
        if self.compile and not policy.goal.has_kernels:
            raise CastplanError('compile=True is for target="native". To ship compiled code, save with format="aoti".')
        if policy.goal.format and plan is None:
            FORMATS[policy.goal.format].require()
        check_room(model, policy, generates)
        metric = self.metric if policy.metric == CUSTOM_METRIC else policy.metric
        return replace(self, policy=policy, metric=metric, plan=plan, generates=generates)

    @property
    def steps(self) -> int:
        """How many steps the progress shows. Capturing and observing come first."""
        return 2 + (Tuner.steps(self.policy) if self.plan is None else 1) + bool(self.loss) + self.compile

    def fitted_to(self, captured: Captured) -> "Request":
        """This request with the metric that suits the model, if the caller named none."""
        program = captured.program
        log.info("Captured %d ops in %s, on %s.", len(program.graph.ops), ", ".join(program.entries), program.device)
        if self.plan is None:
            select(program.graph, self.policy)  # A mistyped selector should fail before the long steps.
        if not captured.metric or self.metric != "auto":
            return self
        metric, note = captured.metric
        program.notes.append(note)
        return replace(self, policy=replace(self.policy, metric=metric), metric=metric)

    def extras(
        self, model: Any, gradients: GradientJudge | None, progress: bool | None, journal: PathLike | None
    ) -> Extras:
        has_page = not self.methods and self.outputs is None
        for_page = partial(measure_later, model, self.dynamic_shapes, self.metric, progress) if has_page else None
        return Extras(gradients, self.gradient_tolerance, self.compile, for_page, Path(journal) if journal else None)
