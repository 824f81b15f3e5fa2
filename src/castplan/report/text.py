"""The report as plain text."""

import math
from collections.abc import Sequence

from castplan.base.characters import one_line
from castplan.base.errors import figure
from castplan.base.sizes import size
from castplan.core.graph import plain_name
from castplan.core.plan import Decision
from castplan.metrics.gradients import GradientReport
from castplan.ops.aten import kind_of
from castplan.report import verdict
from castplan.report.data import OutputReport, ReportData
from castplan.report.samples import WorstSample
from castplan.search.frontier import Point

_MOST_ROWS = 24
_MOST_LINES = 6
_POINTS_EACH_SIDE = 2
_WORTH_NAMING = 0.0005  # A smaller share would be shown as 0.0%.
_ALWAYS_LISTED = ("keep_fp32", "measured", "gradient", "non-finite")


def render(report: ReportData) -> str:
    sections = [[verdict.headline(report)], table(verdict.rows(report)), worst_section(report.worst_samples)]
    sections += [["Details", *table(facts(report))], _frontier_section(report)]
    sections += [_listing("Rescaled to stay low", report.rescaled_ops)]
    sections += [_gradient_section(report.gradients)] if report.gradients else []
    sections += _fp32_sections(report.fp32_ops)
    notes = [f"Note: {note}" for note in report.notes]
    sections.insert(len(sections) if report.lowered_ops else 1, notes)
    return paragraphs(sections)


def paragraphs(sections: Sequence[Sequence[str]]) -> str:
    """Each line stays one line, whatever names it holds."""
    return "\n\n".join("\n".join(map(one_line, lines)) for lines in sections if lines)


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def worst_section(samples: Sequence[WorstSample]) -> list[str]:
    lines = []
    for sample, line in zip(samples, table([(figure(worst.error), worst.origin) for worst in samples]), strict=True):
        shown = {"text": sample.text, "FP32": sample.fp32_answer, "this": sample.answer}
        lines += [line, *table([(name, " ".join(text.split())) for name, text in shown.items() if text], " " * 6)]
    return ["Worst samples", *lines] if lines else []


def facts(report: ReportData) -> list[tuple[str, str]]:
    share = f"{report.lowered_share:.1%} lowered" if report.heavy_flops else "none"
    if report.packed_flops > _WORTH_NAMING * report.heavy_flops:
        share += f" ({report.packed_flops / report.heavy_flops:.1%} as float16 weights with FP32 arithmetic)"
    rows = f" over {report.rows} rows" if report.rows else ""
    checked = f"{_count(report.batches, 'batch')}, metric {report.metric}{rows}, {_where(report)}"
    if report.held_out_error is not None:
        checked += f"; {figure(report.held_out_error)} on the {report.held_out_batches} kept out of the search"
    return [
        *labelled("Cache", [report.cache] if report.cache else []),
        ("Heavy FLOPs", share),
        *labelled(
            "Integers", [f"{flops / report.heavy_flops:.1%} {name}" for name, flops in report.integer_flops.items()]
        ),
        *labelled("Candidates", _speed_lines(report)),
        ("Verified", checked),
        *labelled("Outputs", output_lines(report.outputs)),
        *(_gradient_facts(report.gradients) if report.gradients else []),
        *labelled("Sizes", report.size_limits or ["all free"]),
    ]


def _frontier_section(report: ReportData) -> list[str]:
    points = [point for point in report.frontier if point.error or point.is_verified]  # FP32 needs no row.
    own = next((number for number, point in enumerate(points) if point.is_verified), None)
    if own is None or len(points) == 1:
        return []

    def some(side: Sequence[Point]) -> list[Point]:
        """The farthest, and others evenly on the way to it."""
        steps = {math.ceil(len(side) * step / _POINTS_EACH_SIDE) for step in range(1, _POINTS_EACH_SIDE + 1)}
        return [side[step - 1] for step in sorted(steps) if step]

    shown = [*reversed(some(points[:own][::-1])), points[own], *some(points[own + 1 :])]
    rows = [
        (
            f"error {figure(point.error)}",
            *([] if point.speedup is None else [f"{point.speedup:.2f}x FP32"]),
            size(point.weight_bytes),
            "this result" if point.is_verified else "predicted",
        )
        for point in shown
    ]
    return ["What another tolerance would give", *table(rows)]


def _gradient_facts(gradients: GradientReport) -> list[tuple[str, str]]:
    limit = "no tolerance set" if gradients.tolerance is None else f"tolerance {figure(gradients.tolerance)}"
    window = " to ".join(f"2^{math.log2(scale):.0f}" for scale in gradients.loss_scales or ())
    return [
        ("Gradients", f"error {figure(gradients.error)} at the worst weight, {limit}"),
        ("Loss scale", f"safe from {window}" if window else "none is needed"),
    ]


def _gradient_section(gradients: GradientReport) -> list[str]:
    layers = gradients.worst_first
    rows = [(layer.module or "(model)", figure(layer.error), figure(layer.norm)) for layer in layers[:_MOST_ROWS]]
    more = [f"  and {len(layers) - _MOST_ROWS} more; the page lists them all"] if len(layers) > _MOST_ROWS else []
    return ["Gradients by layer: the error, and the norm in FP32", *table(rows), *more]


def _speed_lines(report: ReportData) -> list[str]:
    lines = [
        f"{name}: {speedup:.2f}x FP32 in {report.runtime or 'torch'}" + (" (chosen)" if name == report.chosen else "")
        for name, speedup in report.speedups.items()
    ]
    if report.speedup_over_torch is not None:
        return [*lines, f"the file runs at {report.speedup_over_torch:.2f}x the speed of FP32 in torch"]
    return lines


def output_lines(outputs: Sequence[OutputReport]) -> list[str]:
    return [
        f"{output.name} {figure(output.error)}"
        + ("" if output.top1_agreement is None else f", top-1 agrees on {output.top1_agreement:.1%}")
        for output in outputs
    ]


def _where(report: ReportData) -> str:
    if report.emulated_batches == report.batches:
        return "emulated"
    emulated = f" ({report.emulated_batches} of them emulated)" if report.emulated_batches else ""
    return f"on {report.verified_on}{emulated}"


def labelled(label: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    shown = [
        *lines[:_MOST_LINES],
        *([f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []),
    ]
    return [("" if number else label, line) for number, line in enumerate(shown)]


def _fp32_sections(decisions: Sequence[Decision]) -> list[list[str]]:
    """Heavy ops and pins get a row each. The rest, of which there are hundreds, get a row for each rule."""
    listed = []
    by_rule: dict[str, list[Decision]] = {}
    for decision in decisions:
        if is_pin(decision):
            listed.append(decision)
        else:
            by_rule.setdefault(decision.rule, []).append(decision)

    listed.sort(key=lambda decision: not _is_heavy(decision))
    groups = table([(f"{len(group):>4}", rule, *_row(group[0])) for rule, group in by_rule.items()], indent="")
    return [
        _listing("Heavy ops and pins in FP32", listed),
        ["Other FP32 ops: how many, the rule, and the first of each", *groups] if groups else [],
    ]


def _listing(title: str, decisions: Sequence[Decision]) -> list[str]:
    rows = table([_row(decision) for decision in decisions[:_MOST_ROWS]])
    if len(decisions) > _MOST_ROWS:
        rows.append(f"  and {len(decisions) - _MOST_ROWS} more; the saved plan lists them all")
    return [title, *rows] if rows else []


def precision(decision: Decision) -> str:
    """`FP32`, `float16`, or with each factor's scale, `float16 x(1, 2^-4)`."""
    if not decision.rescaled:
        return "FP32" if not decision.lowered else decision.precision.name
    scales = ("1" if scale == 1 else f"2^{math.log2(scale):.0f}" for scale in decision.scales)
    return f"{decision.dtype} x({', '.join(scales)})"


def is_pin(decision: Decision) -> bool:
    """Whether an op that is FP32 or rescaled matters enough to be listed on its own."""
    return decision.rule in _ALWAYS_LISTED or (_is_heavy(decision) and decision.rule != "timing")


def _is_heavy(decision: Decision) -> bool:
    return kind_of(decision.key.name).is_heavy


def _row(decision: Decision) -> tuple[str, ...]:
    return (
        decision.key.module or "(model)",
        plain_name(decision.key.name),
        precision(decision),
        decision.reason,
        decision.source,
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "es")
