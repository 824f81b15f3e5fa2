"""Small models that several test files share."""

import torch
from torch import nn


class Wrapped(nn.Module):
    """A model written as a function of itself and its inputs, with layers and buffers given by keyword."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Mlp(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 4)

    def forward(self, x):
        return self.head(self.norm(x + self.body(x)))


class Cancelling(nn.Module):
    """Every value fits float16, but `fragile` adds an offset that is taken off again: only a search finds it."""

    def __init__(self):
        super().__init__()
        self.first, self.fragile, self.last = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4)
        with torch.no_grad():
            self.fragile.bias += 1000

    def forward(self, x):
        return self.last(self.fragile(self.first(x)) - 1000)


class RoundedTwice(nn.Module):
    """Its bias cancels most of the product. Torch rounds their sum, and ONNX rounds the product too."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        weight = torch.rand(16, 16, generator=torch.Generator().manual_seed(0)).half().float()
        self.layer.load_state_dict({"weight": weight, "bias": (-8 * weight.sum(1)).half().float()})

    def forward(self, x):
        return self.layer(x.round()[None] + 8)


def noise(*shape, count=3):
    return [torch.randn(*shape) for _ in range(count)]


def scaled(layer, gain):
    with torch.no_grad():
        layer.weight *= gain
    return layer


def fp32_rules(result):
    """The rules that held ops in FP32, by the ops' names."""
    found = {}
    for decision in result.plan.ops:
        if not decision.lowered:
            found.setdefault(decision.key.name.partition("::")[2], set()).add(decision.rule)
    return found
