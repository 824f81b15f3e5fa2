"""`compile=True`: tries `torch.compile` on a native result, and keeps it if it is faster and holds the tolerance."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from castplan.backends.torch.native import TIMING_SECONDS, typical_batches
from castplan.base.errors import CastplanError, figure, summary
from castplan.core.planner import assemble
from castplan.core.precisions import DEFAULT
from castplan.metrics.outputs import compare
from castplan.process._compat import frozen_weights
from castplan.process.state import seeded
from castplan.search.backend import Bench, Tuned
from castplan.search.judge import Verdict
from castplan.search.tuner import GAIN

COMPILED = "compiled"


class Compiled(nn.Module):
    """A module under `torch.compile`. New sizes may compile it again, which takes as long as the first time."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = torch.compile(module, options={"emulate_precision_casts": True})

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with frozen_weights():
            return self.module(*args, **kwargs)  # type: ignore[operator]


def try_compiling(tuned: Tuned, bench: Bench) -> Tuned:
    observed, progress = bench.judge.observed, bench.progress
    program, plan = observed.program, tuned.plan
    # Inductor does its own packing, and cannot look into ours.
    plain = assemble(program.graph, plan.policy, plan.fingerprints, [replace(op, kernel=DEFAULT) for op in plan.ops])
    module = program.build(observed.edits(plain))
    if isinstance(module, torch.jit.ScriptModule) or program.graph.has_state:
        raise CastplanError("compile=True is not for TorchScript, or a model that changes its buffers. Leave it out.")
    if tuple(program.entries) != ("forward",):
        raise CastplanError("compile=True is for forward alone. Leave it out, and call torch.compile on the result.")
    compiled, comparisons = Compiled(module), []
    with progress.stage("checking", len(observed.batches)) as advance:
        for number, inputs in enumerate(observed.batches):
            try:
                with seeded(program.device):
                    outputs = program.call(compiled, inputs)()
            except Exception as error:  # The compiler's errors share no base class.
                raise CastplanError(
                    f"torch.compile fails on this model ({summary(error)}). Install a C++ compiler, "
                    "or leave compile out."
                ) from error
            comparisons.append(compare(observed.reference(number), outputs, bench.metric, observed.scales))
            advance()

    verdict = Verdict(comparisons, frozenset(range(len(comparisons))))
    if verdict.error > plan.policy.limit:
        note = f"The compiled code is not used: its error is {figure(verdict.error)}."
        return replace(tuned, notes=(*tuned.notes, note))
    [inputs] = typical_batches(observed)
    calls = {
        COMPILED: program.call(compiled, inputs),
        "plain": program.call(program.build(observed.edits(plan)), inputs),
    }
    seconds = bench.clock.compare(calls, TIMING_SECONDS, rounds=7)
    gain = seconds["plain"] / seconds[COMPILED]
    if gain <= GAIN:
        return replace(tuned, notes=(*tuned.notes, f"The compiled code is not used: it runs at {gain:.2f}x the speed."))
    note = (
        f"The result is compiled, which makes it {gain:.2f}x as fast. Pass compile=True with the plan to repeat that."
    )
    return replace(tuned, plan=plain, verdict=verdict, chosen=COMPILED, notes=(*tuned.notes, note), module=compiled)
