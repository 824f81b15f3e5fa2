"""`convert(loss=...)` and `pin_nonfinite`."""

import copy
import json
from contextlib import nullcontext

import pytest
import torch
from models import Wrapped, noise
from oracle import Kernels, relative_error
from torch import nn

import castplan
from castplan import CastplanError, ToleranceError

FP32, HALF = torch.float32, torch.float16
pytestmark = pytest.mark.filterwarnings("ignore:The model's weights are not those")


def mean_square(outputs):
    return outputs.square().mean()


def gradients(model, x, plan=None, scale=1.0):
    torch.manual_seed(1)
    model.zero_grad()
    with castplan.autocast(model, plan) if plan else nullcontext():
        loss = mean_square(model(x))
    (loss * scale).backward()
    return {name: weight.grad / scale for name, weight in model.named_parameters()}


class Steep(nn.Module):
    """The first layer's gradients are `factor` times what they would be, and its values are ordinary."""

    def __init__(self, factor):
        super().__init__()
        self.first, self.middle, self.last, self.factor = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), factor

    def forward(self, x):
        h = self.first(x).tanh()
        return self.last(self.middle(h.detach() + (h - h.detach()) * self.factor).tanh())


@pytest.mark.parametrize(("factor", "cause"), [(1e-12, "too small"), (1e-7, "too small"), (3e4, "too large")])
def test_gradients_far_from_the_others_are_right(factor, cause):
    model, x = Steep(factor), torch.randn(16, 8)
    expected = gradients(model, x)
    unchecked = castplan.convert(model, noise(16, 8)).plan
    assert relative_error(expected, gradients(model, x, unchecked, 2.0**10)) > 0.05

    result = castplan.convert(model, noise(16, 8), loss=mean_square)
    assert [(op.key.module, cause in op.reason) for op in result.plan.ops if op.rule == "gradient"] == [("first", True)]
    least, largest = result.report.gradients.loss_scales
    assert least <= 2**10 < largest
    for scale in (2.0**10, largest / 4):
        with Kernels() as kernels:
            assert relative_error(expected, gradients(model, x, result.plan, scale)) < 5e-2
        assert kernels.dtypes_with(model.last.weight) == {HALF}
    assert relative_error(expected, gradients(model, x, result.plan, largest * 4)) == torch.inf
    with pytest.raises(ToleranceError, match=r"gradient of first\."):
        castplan.convert(model, noise(16, 8), plan=unchecked, loss=mean_square)


def test_the_search_pins_what_no_range_shows():
    """In training alone, the layer's result is a small difference of large numbers."""

    def forward(m, x):
        shift = 3e3 if m.training else 0
        return m.last(m.fragile(m.first(x) + torch.full((8,), shift)) - m.fragile.weight.sum(1) * shift)

    model, x = Wrapped(forward, **{name: nn.Linear(8, 8) for name in ("first", "fragile", "last")}), torch.randn(16, 8)
    plan = castplan.convert(model, noise(16, 8), loss=mean_square, dtype="bfloat16", tolerance=None).plan
    assert "fragile" in {op.key.module for op in plan.ops if op.rule == "gradient"}
    assert plan.weights["last.weight"] == "bfloat16"
    expected = gradients(model.train(), x)
    with Kernels() as kernels:
        assert relative_error(expected, gradients(model, x, plan)) < 5e-2
    assert kernels.dtypes_with(model.last.weight) == {torch.bfloat16}


def noisy():
    """The biases of the key and of the convolution have no gradient in exact arithmetic."""

    def forward(m, x):
        h = nn.functional.scaled_dot_product_attention(m.query(x), m.key(x), x, dropout_p=0.2 * m.training)
        return m.last(m.dropout(m.norm(m.convolution(h)).tanh()))

    layers = {name: nn.Linear(8, 8) for name in ("query", "key", "last")}
    return Wrapped(forward, convolution=nn.Conv1d(5, 5, 1), norm=nn.BatchNorm1d(5), dropout=nn.Dropout(0.5), **layers)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.lengthy
def test_dropout_and_zero_gradients_need_no_pins_and_nothing_changes(is_training, tmp_path):
    model, samples = noisy().train(is_training), noise(6, 5, 8)
    model.last.weight.grad = marker = torch.ones(8, 8)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = castplan.convert(model, samples, loss=mean_square)
    report, page = result.report, result.report.to_html()
    assert torch.equal(random, torch.get_rng_state())
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert [each.grad for each in model.parameters() if each.grad is not None] == [marker]
    assert marker.eq(1).all()
    assert {module.training for module in model.modules()} == {is_training}

    assert not [op for op in result.plan.ops if op.rule == "gradient"]
    assert 0 < report.gradients.error < 5e-2
    assert {layer.module for layer in report.gradients.layers} == {"query", "key", "last", "convolution", "norm"}
    assert "Loss scale" in str(report)
    assert "Gradients by layer" in str(report)
    assert 'id="gradients"' in page
    assert 'id="not-measured"' not in page
    assert json.loads(json.dumps(report.to_dict()))["gradients"]["tolerance"] == 5e-2
    result.plan.save(tmp_path / "plan.json")
    assert castplan.convert(model, samples, plan=tmp_path / "plan.json", loss=mean_square).report.gradients


def test_a_low_base_is_judged_against_its_fp32_copy():
    model = Steep(1e-12).bfloat16().requires_grad_(False)
    model.first.float().requires_grad_()
    report = castplan.convert(model, noise(16, 8), loss=mean_square).report
    assert [layer.module for layer in report.gradients.layers] == ["first"]
    assert report.gradients.error < 5e-2


BAD = {
    r"scalar, and its shape is \(16, 8\)": {"loss": lambda y: y},
    "it is 1.0": {"loss": lambda y: 1.0},
    "the loss is nan": {"loss": lambda y: y.sum() * torch.nan},
    "the gradient of first.weight is not finite": {"loss": lambda y: (y * 0).sqrt().sum()},
    "reaches no weight": {"loss": lambda y: y.detach().sum()},
    "reaches no weight that": {"loss": lambda y: torch.ones((), requires_grad=True)},
    "fails on the model's outputs: AttributeError": {"loss": lambda y: y.loss},
    "must be a function": {"loss": "mse"},
    "needs a loss": {"gradient_tolerance": 0.1},
    "must be a finite number": {"loss": mean_square, "gradient_tolerance": -1},
    "is for serving": {"loss": mean_square, "target": "native"},
    "Leave outputs out": {"loss": mean_square, "outputs": 0},
    "Narrow force_low": {"loss": mean_square, "force_low": "first"},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    model = Steep(1e-12)
    with pytest.raises(CastplanError, match=message):
        castplan.convert(model, noise(16, 8), **BAD[message])
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())


@pytest.fixture(scope="module")
def plan():
    torch.manual_seed(0)
    return castplan.convert(Steep(1.0), noise(16, 8)).plan


def test_a_forward_overflow_is_named_and_pinned(plan, tmp_path):
    model, x = Steep(1.0), torch.randn(16, 8)
    model.last.weight.data *= 1e6

    def loss(outputs):
        return mean_square(outputs / 1e6)

    repair = castplan.pin_nonfinite(model, plan, x, loss=loss)
    assert (repair.first.module, repair.first.phase, repair.is_finite) == ("last", "forward", True)
    assert repair.pinned == (("last", "aten::linear"),)
    assert "Pinned to FP32: aten::linear in last" in str(repair)
    repair.plan.save(tmp_path / "plan.json")
    with castplan.autocast(model, tmp_path / "plan.json"):
        assert model(x).isfinite().all()
    assert castplan.apply(model, repair.plan)(x).isfinite().all()
    assert all(weight.grad is None for weight in model.parameters())


def test_a_backward_overflow_is_named_and_pinned(plan):
    model, x = Steep(3e4), torch.randn(16, 8)
    assert castplan.pin_nonfinite(model, plan, x, loss=mean_square, loss_scale=1 / 16).first is None
    repair = castplan.pin_nonfinite(model, plan, x, loss=mean_square, loss_scale=2.0**14)
    assert repair.first.phase == "backward"
    assert repair.pinned == (("first", "aten::linear"),)
    assert relative_error(gradients(model, x), gradients(model, x, repair.plan, 2.0**14)) < 5e-2


def test_no_pin_helps_a_step_that_fails_in_fp32(plan):
    repair = castplan.pin_nonfinite(Steep(1.0), plan, torch.randn(16, 8), loss=lambda y: y.log().sum())
    assert (repair.first.op, repair.plan, repair.is_finite) == ("aten::log", plan, False)
    assert "FP32 either" in str(repair)
    with pytest.raises(CastplanError, match="one batch"):
        castplan.pin_nonfinite(Steep(1.0), plan, noise(16, 8), loss=mean_square)
