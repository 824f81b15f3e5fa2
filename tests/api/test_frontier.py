"""Other budgets for one conversion: the frontier, `at` and `max_size`."""

import copy
import json

import pytest
import torch
from machines import Machine
from models import Cancelling, Mlp, Wrapped, noise
from oracle import error_of, watch, weight_bytes
from plans import Residual
from torch import nn

import castplan
from castplan.base.sizes import bytes_in


@pytest.fixture(scope="module")
def deep():
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(64, 64, bias=False), nn.GELU()))).eval()
    samples = noise(32, 64, count=6)
    return model, samples, castplan.convert(model, samples)


def test_the_frontier_trades_error_for_size_and_has_the_result_on_it(deep):
    model, _, result = deep
    points = result.report.frontier
    assert [point.error for point in points] == sorted(point.error for point in points)
    assert [point.weight_bytes for point in points] == sorted({point.weight_bytes for point in points}, reverse=True)
    assert (points[0].error, points[0].weight_bytes) == (0, weight_bytes(model))
    (own,) = (point for point in points if point.is_verified)
    assert (own.error, own.weight_bytes, own.speedup) == (result.report.error, weight_bytes(result.module), None)
    assert json.loads(json.dumps(result.report.to_dict()))["frontier"][-1]["is_verified"]
    assert "What another tolerance would give" in str(result.report)


def test_a_predicted_point_comes_true(deep):
    model, _, result = deep
    point = result.report.frontier[len(result.report.frontier) // 2]
    other = result.at(max_size=point.weight_bytes)
    assert weight_bytes(other.module) == point.weight_bytes
    assert point.error / 2 < error_of(other.module, model, torch.randn(64, 64)) < 2 * point.error
    assert result.report.error / 2 < result.report.predicted_error < 2 * result.report.error


def test_at_neither_captures_again_nor_changes_the_first_result(deep, caplog, tmp_path):
    model, samples, result = deep
    before, tolerance = result.module(samples[0]), result.report.error / 2
    with caplog.at_level("INFO", "castplan"):
        tighter = result.at(tolerance=tolerance)
    assert not any(message.startswith("Captured") for message in caplog.messages)
    assert 0 < error_of(tighter.module, model, torch.randn(32, 64)) <= tolerance == tighter.plan.policy.tolerance
    assert weight_bytes(result.module) < weight_bytes(tighter.module) < weight_bytes(model)
    assert torch.equal(result.module(samples[0]), before)
    assert tighter.save(tmp_path / "m.pt").error <= tolerance
    assert weight_bytes(tighter.at(tolerance=1e-2).module) == weight_bytes(result.module)


def test_with_a_size_alone_the_bytes_go_to_the_fragile_layer():
    model = Cancelling()
    most = weight_bytes(model) - weight_bytes(model.first) // 2
    result = castplan.convert(model, noise(4, 16), tolerance=None, max_size=most)
    assert weight_bytes(result.module) <= most
    assert watch(result.module, torch.randn(4, 16)).dtypes_with(model.fragile.weight) == {torch.float32}


def test_an_impossible_budget_gives_the_nearest_possible_ones(deep):
    model, _, result = deep
    with pytest.raises(castplan.CastplanError, match=r"the smallest take 65\.5 kB"):
        result.at(max_size="10kB")
    nearest = r"The smallest within it takes 1[0-3]\d\.\d kB, and the least error at that size is \d\.\de-[34]"
    with pytest.raises(castplan.ToleranceError, match=nearest):
        result.at(tolerance=result.report.error / 3, max_size=0.55 * weight_bytes(model))


@pytest.mark.lengthy
def test_a_size_rules_out_a_faster_file_that_is_larger(monkeypatch):
    Machine(monkeypatch, widened=0.5)
    model = Mlp(64)
    result = castplan.convert(model, noise(4, 64), target="onnxruntime")
    assert result.report.chosen == "FP32"
    assert any(point.speedup < 1 and point.weight_bytes < 0.6 * weight_bytes(model) for point in result.report.frontier)
    assert weight_bytes(result.at(tolerance=1e-2, max_size=0.6 * weight_bytes(model)).module) < 0.6 * weight_bytes(
        model
    )


@pytest.mark.parametrize("change", [lambda weight: weight.mul_(2), lambda weight: weight.data.mul_(2)])
def test_at_refuses_a_model_that_has_changed(change):
    model = Mlp()
    result = castplan.convert(model, noise(4, 16))
    with torch.no_grad():
        change(model.head.weight)
    with pytest.raises(castplan.CastplanError, match="changed since it was converted"):
        result.at(tolerance=1e-3)


def test_bad_budgets_are_refused(deep):
    model, samples, result = deep
    for action, message in (
        (result.at, "needs a tolerance, a max_size or both"),
        (lambda: result.at(tolerance=-1), "tolerance must be"),
        (lambda: copy.deepcopy(result).at(tolerance=1), "is a copy"),
        (lambda: castplan.convert(model, samples, plan=result.plan, max_size="1GB"), "Leave out max_size"),
    ):
        with pytest.raises(castplan.CastplanError, match=message):
            action()


@pytest.mark.parametrize(
    ("written", "count"), [("90MB", 9e7), (" 90 mb ", 9e7), ("1.5GiB", 1.5 * 2**30), ("2k", 2000), ("1e6", 1e6), (7, 7)]
)
def test_sizes_are_read_as_people_write_them(written, count):
    assert bytes_in(written) == count


@pytest.mark.parametrize("written", ["1,5GB", "MB", "-1", 0, True, float("nan"), "90 megabytes"])
def test_a_size_that_is_not_clear_is_refused(written):
    with pytest.raises(castplan.CastplanError, match="max_size must be"):
        bytes_in(written)


def test_the_page_tells_predicted_points_from_verified_ones(deep):
    page = deep[2].report.to_html()
    assert page.count('<circle class="verified"') == 1
    assert page.count('<circle class="predicted"') == len(deep[2].report.frontier) - 1
    assert page.count('<circle class="stock"') == 3  # FP32, .half() and autocast.


def test_the_error_of_a_convolutional_model_is_predicted():
    torch.manual_seed(0)
    report = castplan.convert(Residual().eval(), noise(2, 3, 16, 16)).report
    assert report.error / 2 < report.predicted_error < 2 * report.error


def test_a_large_layer_that_needs_fp32_arithmetic_keeps_small_weights():
    model = Wrapped(lambda m, x: m.layer(x) - 1000, layer=nn.Linear(1024, 1024))
    model.layer.bias.data += 1000
    module = castplan.convert(model, noise(4, 1024)).module
    assert weight_bytes(module) < 0.51 * weight_bytes(model)
    assert error_of(module, model, torch.randn(4, 1024)) < 1e-3
