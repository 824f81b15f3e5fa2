"""How far one run's outputs are from FP32's."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median_low
from typing import Any

import torch

from castplan.base.embeddings import EMBEDDING
from castplan.base.errors import CastplanError, summary
from castplan.inputs.containers import boxed, unboxed
from castplan.inputs.episodes import Steps
from castplan.metrics.answers import Answers, answers_in, unread_among
from castplan.metrics.columns import small_columns
from castplan.metrics.detections import aligned
from castplan.metrics.distances import AVERAGED, DISTANCES, check_metric_fits, distance, has_rows
from castplan.metrics.pieces import by_row, finite, norm
from castplan.metrics.spectral import is_waveform, magnitudes
from castplan.process._compat import leaves_with_paths, pytree
from castplan.process.devices import with_float64

Metric = str | Callable[[Any, Any], float]

_RIVALS, _MOVED_AMONG_RIVALS = 10, 0.7  # So many top classes, if level, move this share of their errors' spread.
_NEAR_ZERO = 0.5  # As a share of the output's usual size. Above it, the error is the plain relative one.


@dataclass(frozen=True)
class OutputError:
    name: str
    error: float
    discrete: bool = False  # Whether it holds integers or booleans, which must be equal.
    same_top: int = 0  # How many of the `rows` rows of logits keep FP32's top class.
    rows: int = 0
    numbers: int = 0  # How many the error was taken over.
    if_undecided: float = 0.0  # For logits: about the error that they would have if several classes were level.


@dataclass(frozen=True)
class Comparison:
    error: float
    outputs: tuple[OutputError, ...]
    steps: tuple[float, ...] = ()  # For an episode, the error at each step.
    rows: int = 0  # If the error is a share of rows, how many there are. Such errors are pooled over the batches.
    if_undecided: float = 0.0  # It is given if the error depends on how sure the model is, and this does not.
    answers: Answers | None = field(default=None, compare=False, repr=False)  # Those of the output that is read most.
    divergence: float | None = None  # For an episode of logits: the mean KL divergence, whatever the metric.


def overall(comparisons: Sequence[Comparison]) -> float:
    """The worst error, or the share of all the rows."""
    worst = max((comparison.error for comparison in comparisons), default=0.0)
    if not (rows := sum(comparison.rows for comparison in comparisons)) or worst == math.inf:
        return worst
    pooled = sum(comparison.error * comparison.rows for comparison in comparisons) / rows
    return max(pooled, *(comparison.error * (not comparison.rows) for comparison in comparisons))


def power_of(metric: str) -> int:
    """Independent roundings add up in this power of the error. A divergence and a cosine are squares already."""
    return 1 if metric in ("kl", "cosine") else 2


def named_outputs(outputs: Any) -> list[tuple[str, Any]]:
    """The leaves of a model's result, under names such as `output`, `output[1]` and `logits`."""
    named = []
    for path, leaf in leaves_with_paths(boxed(outputs)):
        head = getattr(path[0], "key", getattr(path[0], "name", None)) if path else None
        name = head + pytree.keystr(path[1:]) if isinstance(head, str) else "output" + pytree.keystr(path)
        named.append((name, leaf))
    return named


def logits_among(names: Sequence[str], metric: Metric) -> list[str]:
    """The outputs that `metric` reads as logits."""
    named = [name for name in names if name.rstrip("']").endswith("logits")]
    if metric in ("logits", "kl", "top1"):
        return named or list(names)
    return named if metric == "auto" else []


def check_fits(metric: Metric, reference: Any) -> None:
    named = named_outputs(reference[0] if isinstance(reference, Steps) else reference)
    read = logits_among([name for name, _ in named], metric) if metric in ("kl", "top1") else dict(named)
    check_metric_fits(metric, [(name, leaf) for name, leaf in named if name in read])


def rows_in(reference: Any) -> int:
    """How many rows `top1` counts in these outputs."""
    return compare(reference, reference, "top1").rows


def compare(reference: Any, outputs: Any, metric: Metric, scales: Mapping[str, float] | None = None) -> Comparison:
    """An output that is smaller than its root mean square in `scales` is judged against that instead."""
    if isinstance(reference, Steps):
        return _compare_steps(reference, outputs, metric)
    return _compare_call(reference, outputs, metric, scales or {}, with_answers=True)


def _compare_call(
    reference: Any, outputs: Any, metric: Metric, scales: Mapping[str, float], with_answers: bool
) -> Comparison:
    reference, outputs = boxed(reference), boxed(outputs)
    expected, actual = named_outputs(reference), pytree.tree_leaves(outputs)
    if len(expected) != len(actual):
        return Comparison(math.inf, ())
    if metric == "detections":
        return _compare_detections(reference, pytree.tree_structure(reference).unflatten(actual))
    names = [name for name, _ in expected]
    logits, unread = logits_among(names, metric), unread_among(names)
    judged = [
        (name, want, got)
        for (name, want), got in zip(expected, actual, strict=True)
        if name not in unread or not _are_alike(want, got)
    ]
    found = tuple(
        OutputError(name, _relative_l2(magnitudes(want), magnitudes(got.to(want.device))))
        if metric == "spectral" and _are_sounds(want, got)
        else _by_metric(metric, name in logits, want, got, scales.get(name, 0.0), name)
        for name, want, got in judged
    )
    answers = _answers(judged, found, metric, logits) if with_answers else None
    if not isinstance(metric, str):
        return Comparison(_call_metric(metric, reference, actual), found, answers=answers)
    rows = max((output.rows for output in found), default=0) if metric == "top1" else 0
    error = max((output.error for output in found), default=0.0)
    undecided = max((output.if_undecided or output.error for output in found), default=0.0)
    return Comparison(error, found, (), rows, undecided if metric in ("auto", "logits") else 0.0, answers)


def _answers(
    judged: Sequence[tuple[str, Any, Any]], errors: Sequence[OutputError], metric: Metric, logits: Sequence[str]
) -> Answers | None:
    """The answers of the embedding, or else of the first logits, or else of the output with the most error."""
    logits = logits or logits_among([name for name, _, _ in judged], "auto")
    ranked = [
        ((name == EMBEDDING, name in logits, 0.0 if name in logits else output.error), name, want, got)
        for (name, want, got), output in zip(judged, errors, strict=True)
        if _are_alike(want, got) and want.is_floating_point() and want.dim() and want.numel()
    ]
    if not ranked or any(output.error == math.inf for output in errors):
        return None
    _, name, want, got = max(ranked, key=lambda entry: entry[0])
    return answers_in(name, want, got, metric, name in logits and name != EMBEDDING)


def _are_alike(want: Any, got: Any) -> bool:
    return isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor) and want.shape == got.shape


def _by_metric(metric: Metric, are_logits: bool, want: Any, got: Any, scale: float, name: str) -> OutputError:
    """Whatever the metric, shapes, infinities and discrete outputs must agree."""
    found = _compare_output(name, want, got, are_logits, scale)
    if not isinstance(metric, str) or metric not in DISTANCES or found.discrete or not isinstance(want, torch.Tensor):
        return found
    got = got.to(want.device)
    if want.is_complex() or not want.numel() or (metric != "absolute" and not has_rows(want)):
        return found
    if found.error == math.inf and (want.any() or not got.isfinite().all()):  # No error is small beside zeros.
        return found
    is_judged = are_logits or metric not in ("kl", "top1")
    return replace(found, error=distance(metric, with_float64(want), with_float64(got)) if is_judged else 0.0)


def _are_sounds(want: Any, got: Any) -> bool:
    return is_waveform(want) and _are_alike(want, got)


def _compare_steps(reference: Steps, outputs: Steps, metric: Metric) -> Comparison:
    """The worst step counts, so that an error which builds up is not averaged away."""
    scales = scales_of(reference)
    steps = [_compare_call(*pair, metric, scales, with_answers=False) for pair in zip(reference, outputs, strict=True)]
    together: Any = fmean if metric in AVERAGED else max  # These are defined over all the rows.
    by_name = defaultdict(list)
    for output in (output for step in steps for output in step.outputs):
        by_name[output.name].append(output)
    merged = (
        OutputError(
            name,
            together(output.error for output in alike),
            any(output.discrete for output in alike),
            sum(output.same_top for output in alike),
            sum(output.rows for output in alike),
            sum(output.numbers for output in alike),
        )
        for name, alike in by_name.items()
    )
    errors = tuple(step.error for step in steps)
    whole = Comparison(together(errors), tuple(merged), errors, sum(step.rows for step in steps))
    if list(by_name) != ["logits"] or whole.error == math.inf or not whole.outputs[0].rows:
        return whole
    divergence = whole.error if metric == "kl" else fmean(map(_divergence, reference, outputs))
    return replace(whole, divergence=divergence)


def _divergence(reference: Any, outputs: Any) -> float:
    want, got = (with_float64(pytree.tree_leaves(side)[0]) for side in (reference, outputs))
    return distance("kl", want, got.to(want.device))


def scales_of(steps: Sequence[Any]) -> dict[str, float]:
    """A step's output may pass through zero, where any error would be huge beside it."""
    squares: dict[str, list[float]] = defaultdict(list)
    for name, leaf in (pair for step in steps for pair in named_outputs(step)):
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel():
            squares[name].append(norm(finite, leaf) ** 2 / leaf.numel())
    return {name: math.sqrt(fmean(by_batch)) for name, by_batch in squares.items()}


def own_scales(outputs: Any) -> dict[str, float]:
    """What one sample says of each output's usual size. Steps are judged against each other, so they say nothing."""
    return {} if isinstance(outputs, Steps) else scales_of([outputs])


def floors_of(sizes: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """From the `own_scales` of each batch: the size that an output is judged against, if it is smaller itself."""
    names = dict.fromkeys(name for batch in sizes for name in batch)
    return {name: _NEAR_ZERO * median_low(batch[name] for batch in sizes if name in batch) for name in names}


def _compare_detections(reference: Any, outputs: Any) -> Comparison:
    expected, actual, unmatched = aligned(reference, outputs)
    errors = (_compare_output("", want, got, False).error for want, got in zip(expected, actual, strict=True))
    error = max(unmatched, *errors)
    return Comparison(error, (OutputError("detections", error),))


def difference(expected: Any, actual: Any) -> float:
    """The L2 error between two FP32 runs. NaN from the model has an error of its own, later."""
    expected, actual = pytree.tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.masked_fill(tensor.isnan(), 0) if tensor.sum().isnan() else tensor,
        (expected, actual),
    )
    return compare(expected, actual, "l2").error


def _call_metric(metric: Callable[[Any, Any], float], reference: Any, actual: list[Any]) -> float:
    expected, structure = pytree.tree_flatten(reference)
    # Copies, in the reference's dtypes: the metric may write to them, and io="low" gives low outputs.
    copies = [
        (want.clone(), got.to(want.device, want.dtype, copy=True)) if isinstance(want, torch.Tensor) else (want, got)
        for want, got in zip(expected, actual, strict=True)
    ]
    try:
        error = float(metric(*(unboxed(structure.unflatten(side)) for side in zip(*copies, strict=True))))
    except Exception as failure:
        raise CastplanError(
            f"The metric failed ({summary(failure)}). It is called as metric(reference_outputs, outputs) "
            "and must return one number, where lower is better."
        ) from failure
    return math.inf if math.isnan(error) else error


def _compare_output(name: str, want: Any, got: Any, as_logits: bool, scale: float = 0.0) -> OutputError:
    if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
        if isinstance(want, float) and isinstance(got, float):
            return _compare_output(name, torch.tensor(want), torch.tensor(got), False)
        return OutputError(name, 0.0 if type(want) is type(got) and want == got else math.inf, discrete=True)
    if want.shape != got.shape:
        return OutputError(name, math.inf, discrete=True)
    got = got.to(want.device)
    if want.is_complex():
        want, got = (torch.view_as_real(tensor.resolve_conj()) for tensor in (want, got))
    if not want.is_floating_point():
        return OutputError(name, 0.0 if torch.equal(want, got) else math.inf, discrete=True)

    got = got.to(want.dtype)
    error = _relative_l2(want, got, scale)
    for axis, group in small_columns(want) if 0 < error < math.inf and not as_logits else ():
        error = max(error, _relative_l2(want.index_select(axis, group), got.index_select(axis, group)))
    if not as_logits or want.dim() == 0 or want.numel() == 0 or want.shape[-1] == 1:  # A lone score has no rivals.
        return OutputError(name, error, numbers=want.numel())
    moved = by_row(_probability_moved, want, got).mean().item()
    same_top = want.max(-1).indices == got.max(-1).indices
    rivals = want.topk(min(_RIVALS, want.shape[-1])).indices
    spread = (got.gather(-1, rivals) - want.gather(-1, rivals)).nan_to_num(0, 0, 0).std(-1).mean().item()
    counts = int(same_top.sum()), same_top.numel(), want.numel()
    return OutputError(name, max(error, moved), False, *counts, if_undecided=max(error, _MOVED_AMONG_RIVALS * spread))


def _probability_moved(want: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """A row that is all -inf has no softmax. The L2 check has already required the same of `got`."""
    return (want.softmax(-1) - got.softmax(-1)).abs().sum(-1).nan_to_num(0.0) / 2


def _relative_l2(want: torch.Tensor, got: torch.Tensor, scale: float = 0.0) -> float:
    difference = norm(torch.sub, got, want)
    if not math.isfinite(difference):
        is_finite = want.isfinite()
        if not torch.equal(want[~is_finite], got[~is_finite]) or not got[is_finite].isfinite().all():
            return math.inf
        want, got = want[is_finite], got[is_finite]
        difference = norm(torch.sub, got, want)
    if difference == 0:
        return 0.0
    size = max(norm(torch.positive, want), scale * math.sqrt(want.numel()))
    return difference / size if size else math.inf
