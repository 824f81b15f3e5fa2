"""What the samples show of each channel of a layer's input."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from castplan.weights.feedback import Feedback, second_moments

FEWEST_ROWS = 96  # Fewer say too little of a channel to shape anything by.
_DAMPINGS = (0.1, 0.5)
_WORTH_FEEDBACK = 0.9  # Feedback is used only if it leaves less than this share of the squared error.
_ROWS_TO_JUDGE_BY = 192
_EXTREMES = 16
_ROWS_FOR_A_MEDIAN = 255


@dataclass(frozen=True)
class Channels:
    least: Tensor
    most: Tensor
    median: Tensor
    mean: Tensor
    variance: Tensor
    extremes: Tensor  # The rows that lie farthest from the median.
    remaining: Tensor  # The share of each variance through which rounded weights reach the result, after feedback.
    damping: float | None = None  # The damping for error feedback, or None if feedback does not help.

    @staticmethod
    def of(rows: Tensor) -> "Channels":
        median, mean = evenly(rows, _ROWS_FOR_A_MEDIAN).median(0).values, rows.mean(0)
        variance = (rows - mean).square_().mean(0)
        return Channels(
            rows.amin(0), rows.amax(0), median, mean, variance, extremes_of(rows, median), torch.ones_like(mean)
        )

    def with_feedback(self, rows: Tensor, unseen: Tensor) -> "Channels":
        """A copy with the damping that does best on the `unseen` rows, unless feedback gains too little."""
        moments, centred = second_moments(rows - self.mean), unseen - self.mean
        before = centred.square().mean(0)
        after = {damping: Feedback(moments, damping).remaining(centred) for damping in _DAMPINGS}
        damping = min(after, key=lambda damping: float(after[damping].sum()))
        if not after[damping].sum() < _WORTH_FEEDBACK * before.sum():
            return self
        slack = before.mean() / 100  # The ratio of two tiny variances is noise.
        return replace(self, remaining=(after[damping] + slack) / (before + slack), damping=damping)


def extremes_of(rows: Tensor, median: Tensor) -> Tensor:
    """The rows farthest from the median, by peak and by length, both as they are and with each channel at one size."""
    plain = (rows - median).abs_()
    sizes = plain.mean(0)
    alike = plain / (sizes + sizes.mean() + torch.finfo(rows.dtype).tiny)
    measures = torch.stack([plain.amax(1), plain.norm(dim=1), alike.amax(1), alike.norm(dim=1)])
    return rows[measures.topk(min(_EXTREMES, len(rows))).indices.unique()]


def split_for_judging(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows to learn from, and some to judge by. Those are the last, and so come from other samples."""
    learning = len(rows) - len(rows) // 4
    return rows[:learning], evenly(rows[learning:], _ROWS_TO_JUDGE_BY)


def evenly(rows: Tensor, count: int) -> Tensor:
    return rows if len(rows) <= count else rows[torch.linspace(0, len(rows) - 1, count).long()]
