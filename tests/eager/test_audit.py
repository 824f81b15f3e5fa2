"""`castplan.audit`, against what the oracle sees."""

import contextlib

import pytest
import torch
from models import Mlp, Wrapped, noise, scaled
from oracle import watch
from torch import nn

import castplan

FP32, HALF = torch.float32, torch.float16


@torch.library.custom_op("audit_tests::scale", mutates_args=())
def scale(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return x * gain


def audited(model, *inputs, backward=False):
    with castplan.audit(model) as audit:
        with torch.autocast("cpu", HALF):
            outputs = model(*inputs)
        if backward:
            outputs.float().sum().backward()
    return audit


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_dtypes_flops_and_casts_by_module(mode):
    model, x = Mlp(), torch.randn(3, 16)
    castplan.keep_fp32(model, "body.2")
    with mode():
        audit = audited(model, x)
    with torch.autocast("cpu", HALF):
        kernels = watch(model, x)
    assert (audit.modules["body.0"].dtypes, audit.modules["body.2"].dtypes) == ({HALF}, {FP32})
    assert audit.low_share == pytest.approx(kernels.low_share())
    assert audit.casts == kernels.count("_to_copy")
    assert audit.modules["body.2"].casts == {(HALF, FP32): 1}
    assert (audit.first_nonfinite, audit.undone_floats, audit.mixed_dtypes) == (None, [], [])
    assert str(audit).startswith("Mixed precision is on: 53% of heavy FLOPs ran low")


def test_says_when_mixed_precision_is_off_and_changes_nothing():
    model, x = Mlp(), torch.randn(3, 16)
    with castplan.audit(model) as audit:
        outputs = model(x)
    assert torch.equal(outputs, model(x))
    assert str(audit).startswith("Mixed precision is off")


def test_first_overflow_forward_is_not_the_mask():
    def forward(m, x):
        weights = m.safe(x).masked_fill(torch.eye(8, dtype=torch.bool), -torch.inf).softmax(-1)
        return m.last(m.hot(weights * 1e3))

    model = Wrapped(forward, safe=nn.Linear(8, 8), hot=scaled(nn.Linear(8, 8), 1e4), last=nn.Linear(8, 8))
    audit = audited(model, torch.randn(8, 8))
    assert audit.first_nonfinite[:3] == ("hot", "aten::addmm", "forward")
    assert "test_audit.py" in str(audit)


def test_first_overflow_backward():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), scaled(nn.Linear(8, 8), 1e4), scaled(nn.Linear(8, 8), 1e3))
    nn.init.zeros_(model[1].bias)
    audit = audited(model, torch.randn(4, 8) * 1e-4, backward=True)
    assert audit.first_nonfinite[:3] == ("1", "aten::mm", "backward")


@pytest.mark.parametrize("source", [lambda m, x: m.first(x), lambda m, x: x])
def test_a_float_that_autocast_undid(source):
    model = Wrapped(lambda m, x: m.last(source(m, x).float().flatten(1)), first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    (finding,) = audited(model, torch.randn(4, 1, 8)).undone_floats
    assert (finding.module, finding.op) == ("last", "aten::linear")
    castplan.keep_fp32(model, "last")
    assert not audited(model, torch.randn(4, 1, 8)).undone_floats


def test_a_custom_op_with_mixed_dtypes():
    model = Wrapped(lambda m, x: scale(m.layer(x), m.gain), layer=nn.Linear(8, 8), gain=torch.rand(8))
    audit = audited(model, torch.randn(4, 8))
    assert [finding.op for finding in audit.mixed_dtypes] == ["audit_tests::scale"]
    assert "float16 and float32" in str(audit)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript():
    model = Mlp().eval()
    scaled(model.head, 2e5)
    audit = audited(torch.jit.script(model), torch.randn(30, 16))
    assert audit.low_share == 1
    assert audit.modules["body.0"].heavy_dtypes == {HALF}
    assert audit.first_nonfinite.module == "head"


def test_plans_in_every_form():
    model, x = Mlp().eval(), torch.randn(3, 16)
    result = castplan.convert(model, noise(3, 16), keep_fp32="head")
    share = watch(result.module, x).low_share()
    for module in (result.module, castplan.apply(model, result.plan)):
        with castplan.audit(module) as audit:
            module(x)
        assert audit.low_share == pytest.approx(share)
    with castplan.audit(model) as outer, castplan.autocast(model, result.plan), castplan.audit(model) as inner:
        model(x)
    for audit in (outer, inner):
        assert audit.low_share == pytest.approx(share)
        assert not audit.undone_floats
