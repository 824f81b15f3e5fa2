"""`kl`, `cosine`, `top1` and `absolute`, against torch's own functions and through `convert` and `check`."""

import math

import pytest
import torch
from models import Mlp, Wrapped, noise
from torch import nn
from torch.nn import functional

import castplan
from castplan.api.checking.gate import check
from castplan.metrics.outputs import compare

ORACLES = {
    "kl": lambda want, got: functional.kl_div(
        got.double().log_softmax(-1), want.double().log_softmax(-1), reduction="batchmean", log_target=True
    ),
    "cosine": lambda want, got: (1 - functional.cosine_similarity(want.double(), got.double(), dim=-1)).max(),
    "top1": lambda want, got: (want.argmax(-1) != got.argmax(-1)).double().mean(),
    "absolute": lambda want, got: (want - got).abs().max(),
}


@pytest.mark.parametrize("metric", ORACLES)
def test_each_is_what_its_name_says(metric):
    want = torch.randn(200, 7)
    got = want + 0.3 * torch.randn(200, 7)
    assert compare(want, got, metric).error == pytest.approx(float(ORACLES[metric](want, got)), rel=1e-5)
    assert compare(want, want, metric).error == 0


@pytest.mark.parametrize("metric", ORACLES)
def test_none_lets_nan_or_a_changed_integer_pass(metric):
    want, labels = torch.randn(5, 7), torch.arange(5)
    assert compare(want, want.index_fill(1, torch.tensor(3), math.nan), metric).error == math.inf
    assert compare((want, labels), (want, labels + 1), metric).error == math.inf
    masked = want.index_fill(1, torch.tensor(3), -math.inf)
    assert compare(masked, masked.clone(), metric).error == 0


@pytest.mark.parametrize("metric", ORACLES)
def test_a_tolerance_in_each_holds_on_new_data_and_in_the_file(metric, tmp_path):
    torch.manual_seed(0)
    layers = (layer for _ in range(6) for layer in (nn.Linear(32, 32, bias=False), nn.GELU()))
    model, samples = nn.Sequential(*layers, nn.Linear(32, 32, bias=False)).eval(), noise(1000, 32, count=6)
    for layer in model[::2]:
        layer.weight.data *= 2.5
    unseen, options = torch.randn(20_000 if metric == "top1" else 1000, 32), {"dtype": "bfloat16", "metric": metric}
    bold = castplan.convert(model, samples, tolerance=None, **options)
    tolerance = 0.8 * bold.report.error
    result = bold.at(tolerance=tolerance)
    with torch.no_grad():
        assert 0 < ORACLES[metric](model(unseen), result.module(unseen)) <= tolerance
    result.plan.save(tmp_path / "plan.json")
    assert castplan.Plan.load(tmp_path / "plan.json").policy.metric == metric
    saved = result.save(tmp_path / "m.pt")
    assert check(saved.path, model, [unseen], tolerance, metric).passed
    assert not check(saved.path, model, [unseen], tolerance / 50, metric).passed


def test_top1_says_how_many_rows_it_needs():
    with pytest.raises(castplan.CastplanError, match=r"needs 300 rows .* the samples have 12"):
        castplan.convert(Mlp(), noise(4, 16, count=3), metric="top1")
    assert "metric top1 over 600 rows" in str(castplan.convert(Mlp(), noise(200, 16, count=3), metric="top1").report)


@pytest.mark.parametrize("metric", ["kl", "cosine", "top1"])
def test_a_metric_that_does_not_fit_names_those_that_do(metric):
    with pytest.raises(castplan.CastplanError, match=r'\[4, 1\]. Those that fit are "absolute" or "l2"'):
        castplan.convert(nn.Linear(16, 1), noise(4, 16), metric=metric)


def test_a_score_near_zero_is_judged_against_its_usual_size(tmp_path):
    torch.manual_seed(0)
    model, samples = Wrapped(lambda m, x: m.layer(x), layer=nn.Linear(64, 1, bias=False)), noise(1, 64, count=9)
    weight = model.layer.weight.detach()
    samples[0] -= (1 - 1e-4) * (samples[0] @ weight.T) * weight / weight.square().sum()
    result = castplan.convert(model, samples, tolerance=2e-2)
    assert result.report.lowered_share == 1
    assert abs(result.module(samples[0]) / model(samples[0]) - 1) > 0.1
    assert check(result.save(tmp_path / "m.pt").path, model, samples, 2e-2, "auto").passed
    assert not check(tmp_path / "m.pt", model, samples[:1], 2e-2, "auto").passed


def test_a_moved_row_among_the_few_that_a_file_is_run_on_counts_as_one_of_all(tmp_path):
    model = nn.Linear(4, 4, bias=False)
    model.weight.data = torch.eye(4)
    near_tie, clear = torch.tensor([[1, 1 + 1e-5, 0, 0]]), torch.tensor([[3.0, 0, 0, 0]])
    result = castplan.convert(model, [near_tie, *[clear] * 499], metric="top1")
    assert (result.report.lowered_share, result.report.error) == (1, pytest.approx(1 / 500))
    assert result.save_as_planned(tmp_path / "m.pt").error == pytest.approx(1 / 500)
