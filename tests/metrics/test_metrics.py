import math

import pytest
import torch

from castplan.metrics.outputs import compare

INF = math.inf


@pytest.mark.parametrize(
    ("reference", "outputs", "error"),
    [
        ([3.0, 4.0], [3.0, 4.5], 0.1),
        ([3e30, 4e30], [3e30, 4.5e30], 0.1),
        ([3.0, 4.0, -INF], [3.0, 4.5, -INF], 0.1),
        ([3j, 4.0], [3j, 4.5], 0.1),
        ([0.0], [0.0], 0),
        ([], [], 0),
        ([1, 2], [1, 2], 0),
        ([0.0], [1e-9], INF),
        ([1.0, -INF], [1.0, INF], INF),
        ([1.0, -INF], [1.0, -65504.0], INF),
        ([1.0, 2.0], [1.0, math.nan], INF),
        ([1.0, 1.0], [1.0], INF),
        ([10**6, 2], [10**6, 3], INF),
        ([True], [False], INF),
    ],
)
def test_l2(reference, outputs, error):
    assert compare(torch.tensor(reference), torch.tensor(outputs), "l2").error == pytest.approx(error)


def test_the_worst_output_counts_however_small_it_is():
    reference = {"big": torch.full((99,), 1e3), "small": torch.tensor([1e-3])}
    assert compare(reference, reference | {"small": torch.tensor([2e-3])}, "l2").error == pytest.approx(1)


def test_logits_is_the_probability_moved():
    reference = torch.tensor([[0.5, 0.5], [0.9, 0.1]]).log() + 1000
    outputs = torch.tensor([[0.3, 0.7], [0.9, 0.1]]).log() + 1000
    assert compare(reference, outputs, "auto").error < 1e-3
    assert compare(reference, outputs, "logits").error == pytest.approx(0.1, rel=1e-3)
    (output,) = compare({"logits": reference}, {"logits": outputs}, "auto").outputs
    assert (output.error, output.same_top, output.rows) == (pytest.approx(0.1, rel=1e-3), 1, 2)


def test_nan_from_a_metric_function_is_a_miss():
    assert compare(torch.ones(1), torch.ones(1), lambda reference, outputs: math.nan).error == INF


@pytest.mark.parametrize("axis", [1, 2])
def test_small_columns_beside_large_ones_are_judged_on_their_own(axis):
    boxes, scores = 640 * torch.rand(2, 50, 4), torch.rand(2, 50, 3)
    want, got = (torch.cat([boxes, each], -1).movedim(-1, axis) for each in (scores, 1.2 * scores))
    assert compare(want, got, "l2").error == pytest.approx(0.2, rel=1e-3)


def test_columns_that_are_small_by_chance_or_mostly_zero_are_not():
    few, sparse = torch.tensor([[1.0, 1e-3]]), torch.stack([torch.ones(64), 1e-2 * torch.eye(64)[0]], -1)
    for want in (few, sparse):
        assert compare(want, want * torch.tensor([1.0, 2.0]), "l2").error < 2e-3
