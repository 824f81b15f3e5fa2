"""Random small models under random plans give the same numbers through every frontend, and as an oracle does."""

import copy
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from oracle import relative_error
from torch import nn

import castplan

pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"),
]

WIDTH = 8


class Layer(nn.Module):
    """One heavy op. With `scales` set it is the oracle: it rounds as a plan says, with no help from castplan."""

    def __init__(self, kind, gain):
        super().__init__()
        self.kind, self.dtype, self.scales = kind, torch.float32, None
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH, *([3] if kind == "conv" else [])) * gain / 3)
        self.bias = nn.Parameter(torch.randn(WIDTH))

    def product(self, x, weight, bias):
        if self.kind == "linear":
            return F.linear(x, weight, bias)
        if self.kind == "addmm":
            return torch.addmm(bias, x, weight)
        if self.kind == "conv":
            return F.conv1d(x.t()[None], weight, bias, padding=1)[0].t()
        mask = torch.ones(x.shape[0], x.shape[0], dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(x[None], x[None], x[None], mask)[0]

    def forward(self, x):
        if self.scales is None:
            return self.product(x, self.weight, self.bias)
        first, second = self.scales
        x, weight = (x * first).to(self.dtype), (self.weight * second).to(self.dtype)
        bias = (self.bias * first * second).to(self.dtype)
        return self.product(x, weight, bias).float() / (first * second)


class Random(nn.Module):
    def __init__(self, chance):
        super().__init__()
        kinds = ["linear", *chance.sample(["linear", "addmm", "conv", "attention"], 3)]
        gains = [2e5, 1, 1, 1]  # the first overflows float16 unless it is rescaled
        self.layers = nn.ModuleList(map(Layer, kinds, gains))
        self.steps = [(chance.choice([F.gelu, F.silu, torch.relu]), chance.random() < 0.5) for _ in kinds]

    def forward(self, x):
        for layer, (activation, is_residual) in zip(self.layers, self.steps, strict=True):
            h = activation(F.layer_norm(layer(x), (WIDTH,)))
            x = x + h if is_residual else h
        return x


def is_heavy(op):
    return any(word in op.key.name for word in ("linear", "addmm", "conv", "attention"))


def edited(plan, low):
    """Only the heavy ops of the modules in `low` stay low. A trace names a list's modules by their index alone."""
    low = low | {name.removeprefix("layers.") for name in low}
    fp32 = {"dtype": "float32", "scales": (1.0, 1.0), "rule": "keep_fp32", "reason": "edited"}
    ops = (op if is_heavy(op) and op.key.module in low else replace(op, **fp32) for op in plan.ops)
    return replace(plan, ops=tuple(ops))


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 8))])
@torch.no_grad()
def test_every_frontend_follows_a_plan_as_the_oracle_does(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    model, x = Random(chance).eval(), torch.randn(6, WIDTH)
    options = {"tolerance": None, "dtype": torch.bfloat16 if seed % 3 == 2 else torch.float16}
    low = {"layers.0", *chance.sample(["layers.1", "layers.2", "layers.3"], chance.randint(1, 3))}
    graph = castplan.convert(model, x, plan=edited(castplan.convert(model, x, **options).plan, low), tolerance=None)
    plan = graph.plan  # its weights' dtypes follow from the edited ops

    oracle = copy.deepcopy(model)
    lowered = [op for op in plan.ops if op.lowered]
    assert {op.key.module for op in lowered} == low
    assert any(op.rescaled for op in lowered) == (options["dtype"] == torch.float16)
    for op in lowered:
        layer = oracle.get_submodule(op.key.module)
        layer.dtype, layer.scales = options["dtype"], op.scales

    traced = torch.jit.trace(model, x)
    script_plan = edited(castplan.convert(traced, x, **options).plan, low)
    modules = {
        "graph": graph.module,
        "TorchScript": castplan.convert(traced, x, plan=script_plan, tolerance=None).module,
        "eager": castplan.apply(copy.deepcopy(model), plan),
    }
    # Leaving the plan out altogether would be a hundred times further from the oracle than is allowed.
    limit = relative_error(oracle(x), model(x)) / 100
    assert limit > 0
    with torch.jit.optimized_execution(False):  # TorchScript's optimiser splits addmm in two, and so rounds twice
        errors = {name: relative_error(oracle(x), module(x)) for name, module in modules.items()}
    assert max(errors.values()) <= limit, (errors, [layer.kind for layer in model.layers], low)
