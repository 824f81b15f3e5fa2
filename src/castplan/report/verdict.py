"""What a person decides on. The summary and the page both open with it."""

from castplan.base.errors import figure
from castplan.base.sizes import size
from castplan.report.data import ReportData

_NOT_TIMED = (
    "not measured. This result is for size: on most CPUs torch runs it more slowly than FP32",
    'for speed, name the runtime: target="native", "onnxruntime" or "openvino"',
)


def headline(report: ReportData) -> str:
    if not report.lowered_ops:
        return "Nothing could be lowered: the result computes in FP32 throughout."
    start = f"Converted to {report.dtype} ({report.target}) with error {figure(report.error)}"
    if report.tolerance is None:
        return f"{start}, and no tolerance set."
    relation = "within" if report.error <= report.tolerance else "above"
    return f"{start}, {relation} the tolerance {figure(report.tolerance)}."


def rows(report: ReportData) -> list[tuple[str, str]]:
    speed, *more = _speed_lines(report)
    weights = f"{size(report.weight_bytes)}, {report.weight_ratio:.2f} of FP32's {size(report.fp32_weight_bytes)}"
    return [
        ("Samples", _samples(report)),
        *(report.agreement.rows() if report.agreement else []),
        ("Speed", speed),
        *(("", line) for line in more),
        ("Weights", weights),
        *([("Memory", memory)] if (memory := _memory(report)) else []),
        *([("Measured on", report.processor)] if report.processor else []),
    ]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.1 else f"{seconds * 1000:.0f} ms"


def pace(prompt_seconds: float | None, tokens_per_second: float | None) -> str:
    """Describes the speed of a folder that generates."""
    steps = f"{tokens_per_second:.1f} tokens a second, after " if tokens_per_second else ""
    return f"{steps}{milliseconds(prompt_seconds or 0)} for the prompt"


def _samples(report: ReportData) -> str:
    if not report.unseen_samples or report.held_out_error is None:
        return f"{report.samples:,}, and none of them is known to be unseen. Run castplan check on others"
    return f"{report.samples:,}, with error {figure(report.held_out_error)} on the {report.unseen_samples:,} unseen"


def _memory(report: ReportData) -> str | None:
    own, fp32 = (timing and timing.memory_bytes for timing in (report.timing, report.fp32_timing))
    if not own:
        return None
    return f"{size(own)} for a process that runs the file" + (f", and {size(fp32)} for FP32's" if fp32 else "")


def _speed_lines(report: ReportData) -> list[str]:
    own, fp32, runtime = report.timing, report.fp32_timing, report.runtime or "torch"
    if own and fp32 is None:
        is_one_call = own.prompt_seconds is None
        alone = pace(own.prompt_seconds, own.tokens_per_second)
        return [f"{milliseconds(own.seconds)} for a typical batch" if is_one_call else alone, "FP32 was not timed"]
    if own is None or fp32 is None:
        if report.target == "generic":
            return list(_NOT_TIMED)
        if report.speedups:
            return ["not measured, since the result is for another CPU"]
        return ["that of the FP32 model" if report.chosen else "not measured here"]
    if own.prompt_seconds is not None:
        ours, theirs = (pace(timing.prompt_seconds, timing.tokens_per_second) for timing in (own, fp32))
        return [ours, f"FP32 in {runtime}: {theirs}"]
    times = f"{milliseconds(own.seconds)} for a typical batch, and {milliseconds(fp32.seconds)} for FP32 in {runtime}"
    return [f"{times}: {fp32.seconds / own.seconds:.2f}x"]
