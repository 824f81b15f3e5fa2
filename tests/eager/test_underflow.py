"""float16 gradients that underflow for want of loss scaling are refused, and all others are not."""

import copy
from contextlib import nullcontext

import pytest
import torch
from models import Mlp, Wrapped, noise
from oracle import relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint

import castplan
from castplan import CastplanError

HALF = torch.float16
on_each_way = pytest.mark.parametrize("way", ["rules", "plan", "attached"])


@pytest.fixture(scope="module")
def measured():
    torch.manual_seed(0)
    model = Mlp().eval()
    return model, castplan.convert(model, noise(8, 16)).plan


def prepared(model, plan, way):
    """A copy of the model, and a function that gives its block."""
    model = copy.deepcopy(model).train()
    if way == "attached":
        castplan.attach(model, plan)
        return model, nullcontext
    return model, lambda: castplan.autocast(model, **({"plan": plan} if way == "plan" else {"dtype": HALF}))


def loss_in(block, model, x, weight):
    with block():
        return model(x).float().square().mean() * weight


def gradients_of(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()))


@on_each_way
def test_unscaled_gradients_are_right_or_refused(measured, way):
    (model, block), x = prepared(*measured, way), torch.randn(8, 16)
    for weight in (1, 1e-2, 0):
        expected = gradients_of(loss_in(nullcontext, measured[0], x, weight), measured[0])
        assert relative_error(expected, gradients_of(loss_in(block, model, x, weight), model)) < 5e-2
    for weight in (1e-5, 1e-7, 1e-20):
        with pytest.raises(CastplanError, match="GradScaler"):
            loss_in(block, model, x, weight).backward()
    (loss_in(block, model, x, 1e-7) * 2**20).backward()
    assert model.head.weight.grad.any()


@on_each_way
def test_a_scaler_decides_for_itself_and_skips_overflows(measured, way):
    (model, block), x = prepared(*measured, way), torch.randn(8, 16)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    has_moved = []
    for weight in (1e-4, 1e4, 1e-20):
        before = model.head.bias.clone()
        optimizer.zero_grad()
        scaler.scale(loss_in(block, model, x, weight)).backward()
        scaler.step(optimizer)
        scaler.update()
        has_moved.append(not torch.equal(before, model.head.bias))
    assert (has_moved, scaler.get_scale()) == ([True, False, False], 2**15)
    with pytest.raises(CastplanError, match="GradScaler"):
        torch.amp.GradScaler("cpu", enabled=False).scale(loss_in(block, model, x, 1e-7)).backward()


@on_each_way
@pytest.mark.parametrize("weight", [3e-6, 1e-12])
def test_one_head_that_underflows_is_refused(way, weight):
    model = Wrapped(lambda m, x: (m.main(x), m.side(x)), main=nn.Linear(8, 8), side=nn.Linear(8, 8))
    model, block = prepared(model, castplan.convert(model, noise(8, 8)).plan, way)
    with block():
        main, side = (output.float().square().mean() for output in model(torch.randn(8, 8)))
    with pytest.raises(CastplanError, match="GradScaler"):
        (main + weight * side).backward()


@on_each_way
@pytest.mark.parametrize("last", [nn.LayerNorm(8), nn.Softmax(-1), nn.BatchNorm1d(8)], ids=type)
def test_a_loss_that_the_last_norm_makes_constant_is_no_underflow(way, last):
    model = nn.Sequential(nn.Linear(8, 8), last).eval()
    (model, block), x = prepared(model, castplan.convert(model, noise(8, 8)).plan, way), torch.randn(8, 8)
    for _ in range(2):
        with block():
            output = model(x).float()
        (output.sum() * 0.3).backward()
    assert model[0].weight.grad.abs().max() < 1e-2
    with block(), pytest.raises(CastplanError, match="GradScaler"):
        ((model(x).float() * x).sum() * 1e-7).backward()


@on_each_way
def test_an_error_that_a_norm_amplifies_is_refused(way):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.LayerNorm(8), nn.Linear(8, 8)).eval()
    model[0].weight.data *= 1e-2
    model[2].weight.data *= 1e-2
    (model, block), x = prepared(model, castplan.convert(model, noise(8, 8)).plan, way), torch.randn(8, 8)
    with block(), pytest.raises(CastplanError, match="GradScaler"):
        ((model(x).float() * x).sum() * 2e-5).backward()


def test_a_loss_outside_the_block_that_leaves_only_zeros_is_refused(measured):
    model, block = prepared(*measured, "rules")

    def step():
        with block():
            output = model(torch.randn(8, 16))
        (output.float().sum() * 1e-12).backward()

    step()
    with pytest.raises(CastplanError, match="GradScaler"):
        step()


@on_each_way
@pytest.mark.parametrize("wrapper", ["checkpoint", "compile"])
def test_recomputed_and_compiled_passes(measured, way, wrapper):
    (model, block), x = prepared(*measured, way), torch.randn(8, 16, requires_grad=True)
    torch.compiler.reset()
    run = torch.compile(model, backend="aot_eager", fullgraph=True)
    run = run if wrapper == "compile" else lambda x: checkpoint(model, x, use_reentrant=True)
    loss_in(block, run, x, 1).backward()
    torch.amp.GradScaler("cpu").scale(loss_in(block, run, x, 1e-11)).backward()
    with pytest.raises(CastplanError, match="GradScaler"):
        loss_in(block, run, x, 1e-6).backward()
