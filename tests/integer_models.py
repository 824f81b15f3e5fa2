"""Small models with the outliers of real ones, and plans that give all their layers one integer scheme."""

import dataclasses

import torch
from models import Wrapped
from torch import nn

import castplan
from castplan.core.precisions import DEFAULT

WIDTH, WORDS = 64, 96
_LAYERS = ("aten::linear", "aten::addmm", "aten::matmul", "aten::conv2d", "onnx::MatMul", "onnx::Gemm", "onnx::Conv")
_LOOKUPS = ("aten::embedding", "onnx::Gather")


def _forward(m, tokens):
    h = m.table(tokens)
    normed = m.norm(h)
    inner = nn.functional.gelu(m.up(normed)) * m.gate(normed).sigmoid()
    h = h + torch.addmm(m.bias, inner.flatten(0, 1), m.down).view_as(h)
    return m.head(h)


def text_model(seed=0, width=WIDTH):
    """A table that is tied to the head, two layers on one input after a norm, and a weight that is (in, out)."""

    torch.manual_seed(seed)
    model = Wrapped(
        _forward,
        table=nn.Embedding(WORDS, width),
        norm=nn.LayerNorm(width),
        up=nn.Linear(width, 2 * width),
        gate=nn.Linear(width, 2 * width, bias=False),
        down=nn.Parameter(torch.randn(2 * width, width) / 16),
        bias=nn.Parameter(torch.randn(width)),
        head=nn.Linear(width, WORDS, bias=False),
    )
    model.head.weight = model.table.weight
    with torch.no_grad():
        model.norm.weight[::16], model.norm.bias[1::16] = 12, 8
        model.up.weight[:, ::16] /= 12
        model.gate.weight[:, ::16] /= 12
    return model.requires_grad_(False)


def texts(count=4, rows=4, length=16, seed=1):
    random = torch.Generator().manual_seed(seed)
    return [torch.randint(WORDS, (rows, length), generator=random) for _ in range(count)]


def image_model():
    """The first filter reads signed numbers and pads them, and the second reads what a ReLU gives."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, (1, 0), bias=False)
    return nn.Sequential(*layers).eval().requires_grad_(False)


def images(count=4, side=12, seed=1):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(2, 3, side, side, generator=random) + 1 for _ in range(count)]


def plan_with(model, samples, target, scheme, kernel=DEFAULT, tolerance=0.5):
    plan = castplan.convert(model, samples, dtype="int8", tolerance=None).plan

    def changed(op):
        is_layer = op.key.name in _LAYERS
        if op.scheme and (is_layer or op.key.name in _LOOKUPS):
            return dataclasses.replace(op, scheme=scheme, kernel=kernel if is_layer else DEFAULT)
        return op

    policy = dataclasses.replace(plan.policy, target=target, tolerance=tolerance, integers=None)
    return dataclasses.replace(plan, ops=tuple(map(changed, plan.ops)), policy=policy)


def with_scheme(model, samples, target, scheme, kernel=DEFAULT):
    return castplan.convert(model, samples, plan=plan_with(model, samples, target, scheme, kernel))
