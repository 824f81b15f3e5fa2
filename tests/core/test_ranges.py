"""One test for each rule that holds an op in FP32, on data that the samples did not show where that matters."""

import pytest
import torch
import torch.nn.functional as F
from models import Wrapped, fp32_rules, noise, scaled
from oracle import error_of, watch
from torch import nn

import castplan


def by_rules(model, samples, **options):
    return castplan.convert(model, samples, tolerance=None, **options)


@pytest.mark.parametrize(
    ("rule", "kernel", "function"),
    [
        ("sum", "sum", lambda h: h.sum(0)),
        ("exponential", "exp", torch.exp),
        ("division", "div", lambda h: h / h.flip(0)),
        ("softmax", "_softmax", lambda h: h.softmax(-1)),
        ("norm", "var", lambda h: h.var(0)),
        ("loss", "mse_loss", lambda h: F.mse_loss(h, h.flip(0), reduction="none")),
        ("angle", "sin", torch.sin),
        ("decision", "sign", torch.sign),
        ("unknown", "digamma", torch.digamma),
    ],
)
def test_sensitive_ops_get_fp32_between_low_layers(rule, kernel, function):
    model = Wrapped(lambda m, x: m.last(function(m.first(x))), first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    result = by_rules(model, torch.randn(4, 8))
    kernels = watch(result.module, torch.randn(4, 8))
    assert kernels.dtypes(kernel) == {torch.float32}
    assert kernels.dtypes_with(model.first.weight) == {torch.float16}
    assert rule in set().union(*fp32_rules(result).values())


def test_batch_norm_takes_low_activations_and_fp32_statistics():
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)).eval()
    kernels = watch(by_rules(model, torch.randn(2, 2, 4, 4)).module, torch.randn(2, 2, 4, 4))
    ((activation, *statistics),) = (floats for name, floats, _ in kernels.calls if "batch_norm" in name)
    assert activation.dtype == torch.float16
    assert {tensor.dtype for tensor in statistics} == {torch.float32}


def test_fused_norm_is_low_only_where_its_input_and_its_readers_are():
    for before, dtype in ((torch.relu, torch.float16), (torch.exp, torch.float32)):
        model = Wrapped(
            lambda m, x: m.last(m.norm(m.before(m.first(x)))),
            first=nn.Linear(8, 8),
            before=before,
            norm=nn.LayerNorm(8),
            last=nn.Linear(8, 8),
        )
        assert watch(by_rules(model, torch.randn(4, 8)).module, torch.randn(4, 8)).dtypes("native_layer_norm") == {
            dtype
        }


def test_exact_path_holds_the_layer_whose_result_is_rounded():
    model = Wrapped(lambda m, x: m.last((8 * m.first(x)).round()), first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    module = by_rules(model, torch.randn(1, 8)).module
    assert watch(module, torch.randn(4, 8)).dtypes_with(model.last.weight) == {torch.float16}
    assert error_of(module, model, torch.randn(4000, 8)) < 1e-3


def test_overflow_leaves_headroom_for_larger_data():
    model = Wrapped(lambda m, x: m.layer(x) * 20000, layer=nn.Linear(8, 8))
    x = torch.randn(4, 8)
    assert 65504 / 4 < model(x).abs().max() < 65504
    result = by_rules(model, x)
    assert fp32_rules(result) == {"mul": {"overflow"}}
    assert error_of(result.module, model, 4 * x) < 1e-2


def test_bfloat16_has_the_range_of_fp32():
    model = Wrapped(lambda m, x: m.big(x), big=scaled(nn.Linear(8, 8), 1e9))
    module = by_rules(model, torch.randn(4, 8), dtype="bfloat16").module
    assert watch(module, torch.randn(4, 8)).dtypes("addmm") == {torch.bfloat16}


def test_underflow_ignores_a_negligible_bias():
    model = nn.Linear(8, 8)
    nn.init.constant_(model.bias, 1e-9)
    assert watch(by_rules(model, torch.randn(4, 8)).module, torch.randn(4, 8)).dtypes("addmm") == {torch.float16}


def test_mask_constant_that_the_samples_never_used():
    def forward(m, x, keep):
        scores = m.score(x) + (1 - keep) * torch.finfo(torch.float32).min
        return (scores * 0.5 + 1).softmax(-1)

    model = Wrapped(forward, score=nn.Linear(8, 6))
    result = by_rules(model, (torch.randn(4, 8), torch.ones(4, 6)))
    assert "mask" in fp32_rules(result)["add"]
    assert error_of(result.module, model, torch.randn(4, 8), torch.zeros(4, 6)) < 1e-2


@pytest.mark.parametrize("blocked", [torch.finfo(torch.float32).min, -torch.inf])
def test_attention_stays_low_under_an_additive_mask(blocked):
    def forward(m, x, keep):
        h = m.project(x)
        return F.scaled_dot_product_attention(h, h, h, attn_mask=torch.where(keep, 0.0, blocked))

    model = Wrapped(forward, project=nn.Linear(8, 8))
    x, keep = torch.randn(1, 2, 5, 8), torch.ones(5, 5, dtype=torch.bool).tril()
    module = castplan.convert(model, (x, keep)).module
    assert watch(module, x, keep).low_share() == 1
    assert error_of(module, model, x, keep) < 1e-2
    keep[0] = False
    assert module(x, keep).isfinite().all()
    assert torch.equal(module(x, keep) == 0, model(x, keep) == 0)


def test_epsilon_that_the_samples_never_needed():
    def forward(m, x):
        h = m.first(x)
        return m.last(h * ((h * h).amax(-1, keepdim=True) + 1e-12).rsqrt())

    model = Wrapped(forward, first=nn.Linear(8, 8, bias=False), last=nn.Linear(8, 8))
    result = by_rules(model, torch.randn(4, 8))
    assert "epsilon" in fp32_rules(result)["mul"]
    assert error_of(result.module, model, torch.zeros(4, 8)) < 1e-2


def write_label(m, x, label):
    row = m.layer(x)
    row[:, -1] = label
    return row.flip(0).flip(0).repeat(1, 2)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x, label: torch.cat([m.layer(x), label[:, None]], -1),
        lambda m, x, label: torch.cat([m.layer(x), label.float()[:, None]], -1).flip(0).flip(0).clone(),
        lambda m, x, label: torch.stack([m.layer(x)[:, 0], label.to(x.dtype) + 0], -1),
        write_label,
    ],
)
def test_integers_stay_exact_beyond_the_samples(forward):
    model = Wrapped(forward, layer=nn.Linear(8, 8))
    x = torch.randn(4, 8)
    module = castplan.convert(model, (x, torch.tensor([3, 1, 4, 15]))).module
    label = torch.tensor([2049, 4097, 70001, 5])
    kernels = watch(module, x, label)
    assert torch.equal(kernels.outputs[:, -1], label.float())
    assert kernels.dtypes("addmm") == {torch.float16}


def test_exact_path_holds_for_positions_beyond_the_samples():
    def forward(m, x, position):
        return m.layer(x) * (position[:, None].to(x.dtype) @ m.rate).cos()

    model = Wrapped(forward, layer=nn.Linear(8, 4), rate=torch.rand(1, 4))
    result = castplan.convert(model, (torch.randn(4, 8), torch.arange(4)))
    assert fp32_rules(result)["matmul"] == {"exact-path"}
    assert error_of(result.module, model, torch.randn(4, 8), torch.arange(4) + 5001) < 1e-2


def test_a_layer_on_whole_pixels_is_low_even_before_a_comparison():
    model = Wrapped(lambda m, x: (h := m.layer(x.float())) * (h > 0), layer=nn.Linear(8, 8))
    pixels = torch.randint(256, (4, 8), dtype=torch.uint8)
    assert watch(castplan.convert(model, pixels).module, pixels).dtypes("addmm") == {torch.float16}


def test_author_float_calls_hold_only_ops_that_read_nothing_else():
    def forward(m, x):
        h = m.layer(x.float())
        return h.float() @ h.tanh().float().t()

    model = Wrapped(forward, layer=nn.Linear(8, 8))
    result = castplan.convert(model, noise(4, 8))
    kernels = watch(result.module, torch.randn(4, 8))
    assert (kernels.dtypes("addmm"), kernels.dtypes("mm")) == ({torch.float16}, {torch.float32})
    assert fp32_rules(result)["matmul"] == {"author"}


def test_unseen_branch_stays_fp32_and_the_report_says_so():
    def forward(m, x, rare):
        return torch.cond(rare, lambda h: m.rare(h), lambda h: m.usual(h), (x,)).softmax(-1)

    model = Wrapped(forward, usual=nn.Linear(8, 8), rare=scaled(nn.Linear(8, 8), 1e6))
    x = torch.randn(4, 8)
    result = castplan.convert(model, (x, torch.tensor(False)))
    assert watch(result.module, x, torch.tensor(False)).dtypes("addmm") == {torch.float16}
    assert error_of(result.module, model, x, torch.tensor(True)) < 1e-6
    assert "No sample took a branch" in str(result.report)
