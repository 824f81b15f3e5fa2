"""The report as one HTML page that needs no network. Every name reaches it through Jinja's escaping."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jinja2

from castplan.base.characters import printable
from castplan.base.errors import figure
from castplan.base.sizes import size
from castplan.core.graph import plain_name
from castplan.core.plan import Decision
from castplan.core.precisions import FLOAT16
from castplan.report import plots, text, verdict
from castplan.report.data import ReportData
from castplan.report.details import Baseline, Measured, NotMeasured, Prevented

KINDS = ("low", "rescaled", "fp32")
_LARGEST_EXPONENT = 9  # Larger values are mask constants, which would flatten the rest of the plot.


@dataclass(frozen=True)
class Row:
    number: int
    decision: Decision
    peak: float | None
    error: float | None
    prevented: Prevented | None

    @property
    def kind(self) -> str:
        return "rescaled" if self.decision.rescaled else "low" if self.decision.lowered else "fp32"


@dataclass
class Branch:
    name: str
    counts: Counter[str] = field(default_factory=Counter)  # How many ops of each kind are in it and below it.
    rows: list[Row] = field(default_factory=list)
    children: dict[str, "Branch"] = field(default_factory=dict)


def render(report: ReportData, title: str, outcome: Measured | NotMeasured) -> str:
    measured = outcome if isinstance(outcome, Measured) else None
    prevented = {op: group for group in measured.prevented for op in group.ops} if measured else {}
    rows = [
        Row(number, *op, measured.depth.get(number) if measured else None, prevented.get(number))
        for number, op in enumerate(report.details.ops)
    ]
    held = [row for row in rows if row.kind != "low"]
    by_rule: dict[str, list[Row]] = {}
    for row in held:
        if not text.is_pin(row.decision):
            by_rule.setdefault(row.decision.rule, []).append(row)
    peaks = {kind: {row.number: row.peak for row in rows if row.kind == kind and row.peak} for kind in KINDS}
    largest = max((peak for by_op in peaks.values() for peak in by_op.values()), default=1.0)

    page = _template().render(
        title=title,
        report=report,
        headline=verdict.headline(report),
        verdict=verdict.rows(report),
        facts=text.facts(report),
        measured=measured,
        why_not=None if isinstance(outcome, Measured) else outcome.why,
        pins=[row for row in held if text.is_pin(row.decision)],
        by_rule=by_rule,
        tree=_tree(rows),
        peaks=peaks,
        ranges=plots.Plot(len(rows), -6, min(max(math.ceil(math.log10(largest)), 6), _LARGEST_EXPONENT)),
        errors=plots.Plot(len(rows), -6, 1),
        tradeoffs=_tradeoffs(report, measured),
    )
    return printable(page)


def _tradeoffs(report: ReportData, measured: Measured | None) -> dict[str, plots.Scatter]:
    """Error against size, and against speed if the target is timed. The stock options are not timed."""
    if not report.frontier:
        return {}
    kinds = {True: "verified", False: "predicted"}
    points = [(point, "castplan" if point.is_verified else "") for point in report.frontier]
    sizes = [plots.Mark(point.error, point.weight_bytes, kinds[point.is_verified], name) for point, name in points]
    sizes += [plots.Mark(0, report.fp32_weight_bytes, "stock", "FP32")]
    for name, baseline in measured.baselines.items() if measured else ():
        sizes += (
            [plots.Mark(baseline.error, baseline.weight_bytes, "stock", name)] if isinstance(baseline, Baseline) else []
        )
    speeds = [
        plots.Mark(point.error, point.speedup, kinds[point.is_verified], name)
        for point, name in points
        if point.speedup
    ]
    found = {"Weights": plots.Scatter(sizes, report.tolerance, size)}
    if speeds:
        speeds += [plots.Mark(0, 1, "stock", "FP32")]
        found["Speed over FP32"] = plots.Scatter(speeds, report.tolerance, "{:.2f}x".format)
    return found


def _tree(rows: Sequence[Row]) -> Branch:
    root = Branch("")
    for row in rows:
        branch = root
        branch.counts[row.kind] += 1
        for name in filter(None, row.decision.key.module.split("/" if "/" in row.decision.key.module else ".")):
            branch = branch.children.setdefault(name, Branch(name))
            branch.counts[row.kind] += 1
        branch.rows.append(row)
    return root


def _error(value: float) -> str:
    return "NaN or mismatch" if value == math.inf else figure(value)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("castplan.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Any] = {"error": _error, "figure": figure, "size": size, "precision": text.precision}
    environment.filters |= filters | {"op_name": plain_name, "percent": "{:.1%}".format}
    environment.globals |= {"KINDS": KINDS, "FLOAT16": FLOAT16, "plots": plots}
    return environment.get_template("page.html")
