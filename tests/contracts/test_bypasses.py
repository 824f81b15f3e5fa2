"""A pin that would do nothing is refused, and so is a reference that would start from a failed kernel's writes."""

import pytest
import torch
from models import Wrapped
from oracle import watch
from torch import nn
from torch.nn import functional

import castplan
from castplan import CastplanError

X = torch.ones(2, 8)


def with_head(forward):
    return Wrapped(forward, body=nn.Linear(8, 8), head=nn.Sequential(nn.Linear(8, 8))).eval()


@pytest.mark.parametrize(
    ("forward", "advice"),
    [
        (lambda m, x: functional.linear(m.body(x), m.head[0].weight), "the whole model"),
        (lambda m, x: m.body(x) @ m.head[0].weight.T, "the whole model"),
        (lambda m, x: m.head[0](m.body(x)), r'"head\.\*"'),
    ],
)
def test_a_layer_that_is_read_but_never_called(forward, advice):
    model = with_head(forward)
    with castplan.keep_fp32(model, "head"):
        for call in (model, model, lambda x: castplan.convert(model, x)):
            with torch.autocast("cpu"), pytest.raises(CastplanError, match=f'^keep_fp32 cannot hold "head".*{advice}'):
                call(X)
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.body(x.to(m.head[0].weight.dtype)),
        lambda m, x: m.head(m.body(x)) + m.head[0].weight.norm(),
    ],
)
def test_asking_for_a_dtype_or_also_calling_is_fine(forward):
    model = with_head(forward)
    expected = model(X)
    castplan.keep_fp32(model, "head")
    assert torch.equal(model(X), expected)


def test_a_tied_layer_may_run_without_the_pinned_one():
    model = with_head(lambda m, x: m.body(x))
    model.body.weight = model.head[0].weight
    expected = model(X)
    castplan.keep_fp32(model, "head")
    assert torch.equal(model(X), expected)


def test_the_first_call_keeps_a_fused_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(layer, nn.Linear(8, 2)).eval()
    castplan.keep_fp32(model, "1")
    assert watch(model, X[None]).count("_transformer_encoder_layer_fwd") == 1


def test_weights_with_no_forward():
    model = Wrapped(lambda m, x: x @ m.matrices[0], matrices=nn.ParameterList([torch.eye(8)]))
    with pytest.raises(CastplanError, match="has weights but no forward"):
        castplan.keep_fp32(model, "matrices")
    castplan.keep_fp32(model, "*")
    with torch.autocast("cpu"):
        assert model(X).dtype == torch.float32


def test_a_kernel_that_fails_after_writing():
    @castplan.contract(torch.float32, reference=lambda x: x.mul_(2).cumsum(-1))
    def scan(x):
        x.numpy()[...] *= 2
        raise RuntimeError("the second step needs a GPU")

    with pytest.raises(CastplanError, match="after it had written to its arguments"):
        scan(X.clone())
