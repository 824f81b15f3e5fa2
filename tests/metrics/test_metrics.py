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
