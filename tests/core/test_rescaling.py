"""A heavy op whose values leave float16's range stays low, scaled by powers of two."""

import json

import pytest
import torch
from models import Wrapped, fp32_rules, noise, scaled
from oracle import error_of, watch, weight_bytes
from torch import nn

import castplan


def all_heavy_ops_are_low(module, *inputs):
    return watch(module, *inputs).dtypes("addmm", "mm", "bmm", "convolution") == {torch.float16}


@pytest.mark.parametrize(
    ("gain", "size"),
    [(1e5, 1), (1e7, 1), (1, 1e6), (1e4, 1e4), (1e-8, 1), (1, 1e-7), (1e-7, 1e7), (1e-4, 1e-4)],
)
@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_large_and_tiny_weights_inputs_and_outputs(kind, gain, size):
    layer = scaled(nn.Linear(64, 64) if kind == "linear" else nn.Conv1d(64, 64, 3), gain)
    with torch.no_grad():
        layer.bias *= gain * size
    result = castplan.convert(layer, [size * x for x in noise(2, 64, 64)], tolerance=None)
    unseen = 3 * size * torch.randn(5, 64, 64)
    assert all_heavy_ops_are_low(result.module, unseen)
    assert error_of(result.module, layer, unseen) < 1e-3
    assert weight_bytes(result.module) == weight_bytes(layer) / 2
    assert set(result.plan.weights.values()) == {"float16"}


def test_a_scale_on_a_weight_costs_nothing_at_run_time():
    model = scaled(nn.Linear(64, 64), 1e5)
    result = castplan.convert(model, noise(4, 64))
    assert watch(result.module, torch.randn(4, 64)).count("mul") == 1  # the result, on its way back
    assert "Rescaled to stay low" in str(result.report)
    assert "float16 x(1, 2^-" in str(result.report)
    with pytest.raises(RuntimeError, match="Missing key"):
        result.module.load_state_dict(model.state_dict())


def test_a_product_of_two_activations():
    model = Wrapped(lambda m, a, b: a.view(-1, 32) @ b.view(32, -1))  # A free length would stay FP32.
    a, b = 300 * torch.randn(8, 32), 300 * torch.randn(32, 8)
    module = castplan.convert(model, (a, b)).module
    assert all_heavy_ops_are_low(module, a, b)
    assert error_of(module, model, a, b) < 1e-3


def test_a_shared_weight_is_stored_once_and_unscaled():
    model = Wrapped(lambda m, x: (m.layer(x), m.layer(x * 1e5)), layer=nn.Linear(64, 64, bias=False))
    module = castplan.convert(model, noise(4, 64)).module
    assert watch(module, torch.randn(4, 64)).dtypes_with(model.layer.weight) == {torch.float16}
    assert weight_bytes(module) == weight_bytes(model) / 2
    assert error_of(module, model, torch.randn(4, 64)) < 1e-3


def test_an_op_whose_small_values_matter_too_is_still_pinned():
    layer = nn.Linear(8, 8, bias=False)
    with torch.no_grad():
        layer.weight[0] *= 1e10
        layer.weight[1:] *= 1e-2
    model = Wrapped(lambda m, x: m.layer(x)[:, 1:], layer=layer)
    result = castplan.convert(model, noise(4, 8))
    assert fp32_rules(result) == {"linear": {"measured"}}
    assert error_of(result.module, model, torch.randn(4, 8)) == 0


def test_a_result_that_is_then_written_in_place():
    model = Wrapped(lambda m, x: m.big(x).relu_(), big=scaled(nn.Linear(8, 8), 1e6))
    module = castplan.convert(model, noise(4, 8)).module
    assert all_heavy_ops_are_low(module, torch.randn(4, 8))
    assert error_of(module, model, torch.randn(4, 8)) < 1e-2


def test_scales_survive_the_plan_file_and_bad_ones_are_refused(tmp_path):
    model, samples, path = scaled(nn.Linear(8, 8), 1e6), noise(4, 8), tmp_path / "plan.json"
    result = castplan.convert(model, samples)
    result.plan.save(path)
    assert castplan.Plan.load(path) == result.plan
    assert torch.equal(castplan.convert(model, samples, plan=path).module(samples[0]), result.module(samples[0]))

    data = json.loads(path.read_text())
    for scales in ([1, 0.3], [1], [1, "2"], [0, 1], [1, -2]):
        data["ops"][0]["scales"] = scales
        path.write_text(json.dumps(data))
        with pytest.raises(castplan.CastplanError, match="two powers of two"):
            castplan.Plan.load(path)
