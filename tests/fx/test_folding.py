"""The rewritten graph does no work twice, and none that depends on weights alone."""

from dataclasses import replace

import pytest
import torch
from models import Wrapped, noise
from oracle import error_of, watch, weight_bytes
from torch import nn

import castplan


def trained(norm, variance=1.0):
    with torch.no_grad():
        for tensor in (*norm.parameters(), norm.running_mean):
            tensor.normal_()
        norm.running_var.uniform_(0.5 * variance, 2 * variance)
    return norm.eval()


def norms_run(module, x):
    return sum("batch_norm" in name for name, _, _ in watch(module, x).calls)


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (lambda: nn.Conv2d(8, 8, 3, bias=False), lambda: nn.BatchNorm2d(8), (2, 8, 6, 6)),
        (lambda: nn.Conv2d(8, 8, 3, stride=2, groups=8), lambda: nn.BatchNorm2d(8, affine=False), (2, 8, 6, 6)),
        (lambda: nn.Conv1d(8, 8, 3, padding="same"), lambda: nn.BatchNorm1d(8), (2, 8, 6)),
        (lambda: nn.Linear(8, 8), lambda: nn.BatchNorm1d(8), (4, 8)),
    ],
)
def test_batch_norm_is_folded_in_fp32(layer, norm, shape):
    model = nn.Sequential(layer(), trained(norm()), nn.ReLU(inplace=True))
    module, x = castplan.convert(model, noise(*shape), io="low").module, torch.randn(shape)
    assert norms_run(module, x) == 0
    assert {tensor.dtype for tensor in module.state_dict().values()} == {torch.float16}
    assert error_of(module, model, x) < 2e-3


def test_batch_norm_stays_where_folding_would_be_wrong():
    shared = Wrapped(lambda m, x: m.norm(h := m.conv(x)) + h, conv=nn.Conv1d(8, 8, 1), norm=trained(nn.BatchNorm1d(8)))
    other_axis = nn.Sequential(nn.Linear(8, 8), trained(nn.BatchNorm1d(8)))
    transposed = nn.Sequential(nn.ConvTranspose1d(8, 8, 3), trained(nn.BatchNorm1d(8)))
    for model in (shared, other_axis, transposed):
        module, x = castplan.convert(model, noise(2, 8, 8), io="low").module, torch.randn(2, 8, 8)
        assert norms_run(module, x) == 1
        assert error_of(module, model, x) < 2e-3


def test_a_pinned_batch_norm_is_not_folded():
    model = nn.Sequential(nn.Conv1d(8, 8, 1), trained(nn.BatchNorm1d(8)), nn.Conv1d(8, 8, 1))
    module = castplan.convert(model, noise(2, 8, 8), keep_fp32=nn.BatchNorm1d).module
    assert watch(module, torch.randn(2, 8, 8)).dtypes("native_batch_norm") == {torch.float32}


def test_weight_norm_is_folded_and_stored_low():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    module, x = castplan.convert(model, noise(4, 64), io="low").module, torch.randn(4, 64)
    assert [name for name, _, _ in watch(module, x.half()).calls if name != "t"] == ["addmm"]
    assert weight_bytes(module) <= weight_bytes(model) / 2
    assert error_of(module, model, x) < 2e-3


def test_folding_never_makes_the_weights_much_larger():
    model = Wrapped(lambda m, x: x @ (m.left @ m.right), left=torch.randn(256, 2), right=torch.randn(2, 256))
    assert weight_bytes(castplan.convert(model, noise(4, 256)).module) == weight_bytes(model) / 2


def test_a_constant_that_is_written_or_returned_is_made_anew_for_each_call():
    def forward(m, x):
        total = m.start * 2
        total += m.layer(x).sum(0)
        return total, m.start + 1

    model = Wrapped(forward, start=torch.randn(8), layer=nn.Linear(8, 8))
    module, x = castplan.convert(model, noise(4, 8)).module, torch.randn(4, 8)
    module(x)[1].zero_()
    assert error_of(module, model, x) < 1e-2


def test_no_cast_pair_or_repeated_cast_survives():
    def forward(m, x, counts):
        return m.a(x.flatten(1)) + m.b(x.flatten(1)) + m.c(counts.float())

    model = Wrapped(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 8))
    batch = torch.randn(4, 2, 4), torch.randint(2, (4, 8))
    module = castplan.convert(model, batch).module
    assert watch(module, *batch).count("_to_copy") == 3  # each input and the output
    assert error_of(module, model, *batch) < 2e-3


@pytest.mark.parametrize("is_gelu", [True, False])
def test_a_spelled_out_gelu_becomes_one_op(is_gelu):
    def forward(m, x):
        h = m.first(x)
        cubic = h + 0.044715 * torch.pow(h if is_gelu else x, 3.0)
        return m.last(0.5 * h * (1.0 + torch.tanh((2 / torch.pi) ** 0.5 * cubic)))

    model = Wrapped(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    module, x = castplan.convert(model, noise(4, 8)).module, torch.randn(4, 8)
    assert watch(module, x).dtypes("gelu") == ({torch.float16} if is_gelu else set())
    assert error_of(module, model, x) < 2e-3


def test_float16_weights_stay_float16_under_fp32_arithmetic(tmp_path):
    layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Flatten(), nn.Linear(256, 64)
    model, samples = nn.Sequential(*layers).eval(), noise(2, 3, 4, 4)
    plan = castplan.convert(model, samples).plan
    kernels = dict.fromkeys(["aten::conv2d", "aten::linear"], "widened-float16")
    ops = tuple(replace(op, dtype="float32", kernel=kernels.get(op.key.name, "default")) for op in plan.ops)
    replace(plan, ops=ops, policy=replace(plan.policy, target="onnxruntime")).save(tmp_path / "plan.json")
    result = castplan.convert(model, samples, plan=tmp_path / "plan.json")
    assert not watch(result.module, samples[0]).count("native_batch_norm")
    for module in (result.module, castplan.apply(model, result.plan)):
        assert {weight.dtype for weight in module.parameters() if weight.dim() > 1} == {torch.float16}
        assert watch(module, samples[0]).dtypes("convolution", "addmm") == {torch.float32}
        assert 0 < error_of(module, model, samples[0]) < 1e-3
    with pytest.raises(castplan.CastplanError, match="saves only in the onnx format"):
        result.save(tmp_path / "m.pt")
