"""Gathers the measurements into a report."""

import math
from collections import Counter
from collections.abc import Sequence

from castplan.base.errors import first_few
from castplan.core.edits import Edits
from castplan.core.graph import Graph, Origin, Profile
from castplan.core.plan import Plan
from castplan.core.policy import CUSTOM_METRIC
from castplan.core.precisions import FLOAT16_WEIGHTS, FP32
from castplan.core.rules import Kind
from castplan.metrics.outputs import Comparison, OutputError, overall
from castplan.process.processor import processor_of
from castplan.process.tf32 import GPU_NOTE
from castplan.programs.program import Program
from castplan.report.data import OutputReport
from castplan.report.details import Details, OpRange
from castplan.report.report import Report
from castplan.search.backend import Tuned

# These are shares of all the weights: for one weight, and for such weights together.
_LARGE, _WORTH_A_NOTE = 0.001, 0.2


def report_of(program: Program, edits: Edits, profile: Profile, tuned: Tuned, details: Details) -> Report:
    plan, verdict = tuned.plan, tuned.verdict
    outputs = output_reports(verdict.comparisons)
    metric = metric_used(plan.policy.metric, outputs)
    lowered = [op for op, decision in enumerate(plan.ops) if decision.lowered]
    integer_flops: Counter[str] = Counter()
    for op in filter(lambda op: plan.ops[op].scheme and profile.flops.get(op), lowered):
        integer_flops[plan.ops[op].scheme] += profile.flops[op]
    notes = [*program.notes, *tuned.notes]
    if unseen := sum(decision.rule == "unseen" for decision in plan.ops):
        notes.append(f"No sample took a branch, so {unseen} ops stay FP32. Add a sample that takes it.")
    notes += _unplanned_weights(program.graph, plan, profile, program.weight_bytes(None))
    if program.device.type == "cuda" and program.is_torch:
        notes.append(GPU_NOTE)
    if metric == CUSTOM_METRIC:
        notes.append("Each output's own figure is its relative L2 error, not the custom metric.")
    how = f"in {tuned.runtime}" if tuned.runtime else None if program.is_torch else "with strict rounding"
    where = ", ".join(filter(None, (str(program.device), how)))
    return Report(
        error=verdict.error,
        tolerance=plan.policy.tolerance,
        metric=metric,
        dtype=" and ".join(plan.integer_dtypes) or plan.policy.dtype,
        target=plan.policy.target,
        outputs=outputs,
        batches=len(verdict.comparisons),
        verified_on=where if verdict.real else "emulated",
        emulated_batches=len(verdict.comparisons) - len(verdict.real),
        held_out_batches=len(tuned.held_out),
        held_out_error=overall([verdict.comparisons[number] for number in tuned.held_out]) if tuned.held_out else None,
        weight_bytes=program.weight_bytes(edits),
        fp32_weight_bytes=program.weight_bytes(None),
        heavy_flops=sum(profile.flops.values()),
        lowered_flops=sum(profile.flops.get(op, 0) for op in lowered),
        packed_flops=sum(profile.flops.get(op, 0) for op in lowered if plan.ops[op].precision is FLOAT16_WEIGHTS),
        lowered_ops=len(lowered),
        fp32_ops=tuple(decision for decision in plan.ops if not decision.lowered),
        rescaled_ops=tuple(decision for decision in plan.ops if decision.rescaled),
        size_limits=tuple(program.size_limits()),
        speedups=tuned.speedups,
        chosen=tuned.chosen,
        runtime=tuned.runtime,
        speedup_over_torch=tuned.speedup_over_torch,
        notes=tuple(notes),
        details=details,
        cache=plan.cache,
        gradients=tuned.gradients,
        frontier=tuned.frontier,
        predicted_error=tuned.predicted_error,
        rows=sum(comparison.rows for comparison in verdict.comparisons) or None,
        integer_flops=dict(integer_flops.most_common()),
        integer_ops=tuple(decision for decision in plan.ops if decision.scheme),
        timing=tuned.timing,
        fp32_timing=tuned.fp32_timing,
        processor=processor_of(program.device) if plan.policy.goal.is_timed and not plan.policy.cpu else None,
    )


def _unplanned_weights(graph: Graph, plan: Plan, profile: Profile, all_bytes: int) -> list[str]:
    """Names the large weights that stay FP32 outside any heavy op, whose work the share of low FLOPs cannot count."""
    sizes = {}
    for root in graph.aliases:
        readers = [graph.ops[op] for op, _ in graph.reads_of(root)]
        if plan.weights.get(graph.values[root].name) == FP32 and graph.origin(root) is Origin.WEIGHT:
            size = 4 * profile.elements.get(root, 0) // profile.runs
            if readers and not any(op.rule.is_heavy or op.rule is Kind.LOOKUP for op in readers):
                sizes[f"{graph.values[root].name} (read by {readers[0].key.name})"] = size
    large = [name for name in sorted(sizes, key=sizes.__getitem__, reverse=True) if sizes[name] > _LARGE * all_bytes]
    if plan.policy.goal.is_timed or sum(sizes.values()) < _WORTH_A_NOTE * all_bytes or not large:
        return []
    return [
        f"{sum(sizes.values()) / all_bytes:.0%} of the weights stay FP32 in ops that are not known as heavy, so the "
        f"share of low FLOPs leaves their work out: {first_few(large)}."
    ]


def op_ranges(graph: Graph, profile: Profile, plan: Plan) -> tuple[OpRange, ...]:
    def peak(values: Sequence[int]) -> float | None:
        return max((profile.peaks[value] for value in values if value in profile.peaks), default=None)

    return tuple(OpRange(decision, peak(op.results)) for op, decision in zip(graph.ops, plan.ops, strict=True))


def metric_used(metric: str, outputs: Sequence[OutputReport]) -> str:
    if metric != "auto":
        return metric
    return "logits" if any(output.top1_agreement is not None for output in outputs) else "l2"


def output_reports(comparisons: Sequence[Comparison]) -> tuple[OutputReport, ...]:
    by_name: dict[str, list[OutputError]] = {}
    for comparison in comparisons:
        for output in comparison.outputs:
            by_name.setdefault(output.name, []).append(output)
    reports = []
    for name, by_batch in by_name.items():
        rows = sum(output.rows for output in by_batch)
        agreement = sum(output.same_top for output in by_batch) / rows if rows else None
        is_pooled = agreement is not None and any(comparison.rows for comparison in comparisons)
        errors = [output.error for output in by_batch]
        error = 1 - (agreement or 0) if is_pooled and max(errors) < math.inf else max(errors)
        reports.append(OutputReport(name, error, agreement))
    return tuple(reports)
