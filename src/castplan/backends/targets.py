"""Which backend each target has, and how a saved plan is checked in place of a search."""

from castplan.backends.arm import ForArm
from castplan.backends.generic import Generic
from castplan.backends.in_runtime import InRuntime
from castplan.backends.torch.native import Native
from castplan.base.errors import CastplanError, ToleranceError, figure
from castplan.core.plan import Plan
from castplan.core.planner import adopt
from castplan.core.policy import Policy
from castplan.programs.program import OpFailure
from castplan.search.backend import Backend, Bench, Tuned
from castplan.search.culprits import culprits
from castplan.search.trials import verify


def backend_for(policy: Policy, bench: Bench) -> Backend:
    if policy.cpu:
        return ForArm(policy, bench)
    if policy.goal.format:
        return InRuntime(policy, bench)
    return Native(policy, bench) if policy.goal.is_timed else Generic(policy, bench)


def check_saved(saved: Plan, bench: Bench) -> Tuned:
    program = bench.judge.observed.program
    plan = adopt(saved, program.graph, program.fingerprints)
    again = "Convert without the plan to search again."
    try:
        verdict = verify(plan, ForArm(plan.policy, bench).judge if plan.policy.cpu else bench.judge, bench.progress)
    except OpFailure as failure:
        where = failure.source if failure.op is None else program.graph.ops[failure.op]
        raise CastplanError(f"The plan fails at {where} ({failure}). {again}") from failure
    if verdict.error > plan.policy.limit:
        raise ToleranceError(
            f"The plan's error on these samples is {figure(verdict.error)}, above the tolerance "
            f"{figure(plan.policy.limit)}.{culprits(plan, bench, verdict)} {again}"
        )
    held_out = bench.judge.observed.calibration.unseen if plan.integer_dtypes else ()
    same_weights = saved.fingerprints.weights == plan.fingerprints.weights
    note = "The plan was made for other values of the weights. It was verified on these, but its reasons may be old."
    return Tuned(plan, verdict, held_out=held_out, notes=() if same_weights else (note,))
