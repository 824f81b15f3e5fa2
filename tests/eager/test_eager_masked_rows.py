"""In eager mode too, a row that a finite constant masks throughout is as in FP32."""

from contextlib import nullcontext

import pytest
import torch
from models import Wrapped
from oracle import relative_error, watch
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

import castplan

FLASH = "_scaled_dot_product_flash_attention_for_cpu"
CONSTANTS = (-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x, mask):
        projected = self.project(x)
        return functional.scaled_dot_product_attention(projected, x, projected, attn_mask=mask)


@pytest.fixture(scope="module", params=["float16", "bfloat16"])
def planned(request):
    torch.manual_seed(0)
    model, x = Attention().eval(), torch.randn(2, 2, 5, 8)
    return model, x, castplan.convert(model, (x, torch.zeros(5, 5)), dtype=request.param, tolerance=None).plan


def running(way, model, plan):
    if way == "apply":
        return castplan.apply(model, plan), nullcontext()
    if way == "plan":
        return model, castplan.autocast(model, plan)
    return model, castplan.autocast(model, dtype=plan.policy.dtype)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("way", ["apply", "plan", "rules"])
def test_a_masked_row(planned, way, is_compiled):
    model, x, plan = planned
    masks = [torch.zeros(5, 5).index_fill(0, torch.tensor([0, 3]), constant) for constant in CONSTANTS]
    expected = [model(x, mask) for mask in masks]
    module, region = running(way, model, plan)
    torch.compiler.reset()
    with region:
        assert watch(module, x, masks[0]).dtypes(FLASH) == {getattr(torch, plan.policy.dtype)}
        call = torch.compile(module, backend="eager") if is_compiled else module
        for mask, wanted in zip(masks, expected, strict=True):
            assert relative_error(wanted, call(x, mask)) < 2e-2


@pytest.mark.parametrize("way", ["apply", "plan", "rules"])
def test_masks_that_are_not_additive(planned, way):
    model, x, plan = planned
    masks = [None, torch.ones(5, 5, dtype=torch.bool).tril(), causal_lower_right(5, 5)]
    expected = [model(x, mask) for mask in masks]
    module, region = running(way, model, plan)
    with region:
        for mask, wanted in zip(masks, expected, strict=True):
            assert 1e-5 < relative_error(wanted, module(x, mask)) < 2e-2


def test_a_learned_mask_gets_its_gradient():
    model, x = (
        Wrapped(lambda m, x: m.layer(x, m.bias.weight), layer=Attention(), bias=nn.Linear(5, 5)),
        torch.randn(2, 5, 8),
    )
    (expected,) = torch.autograd.grad(model(x).square().sum(), model.bias.weight)
    with castplan.autocast(model, dtype="bfloat16"):
        loss = model(x).square().sum()
    assert 1e-5 < relative_error(expected, torch.autograd.grad(loss, model.bias.weight)[0]) < 3e-2
