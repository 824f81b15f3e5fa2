"""Seeded random models with branches, state and free sizes. A call is right, or it is a `CastplanError`."""

import copy
import random
from collections import Counter

import pytest
import torch
from oracle import relative_error
from torch import nn

import castplan

pytestmark = pytest.mark.lengthy

WIDTH = 6


def on_sizes(dice):
    axis, edge = dice.randrange(2), dice.choice([0, 1, 2, 5])
    return dice.choice(
        [
            lambda m, h, parts: h.shape[axis] == edge,
            lambda m, h, parts: h.shape[axis] > edge,
            lambda m, h, parts: h.shape[axis] % 3 == 0,
            lambda m, h, parts: h.numel() <= edge * WIDTH,
            lambda m, h, parts: h.shape[0] == h.shape[1],
        ]
    )


def on_the_call(dice):
    return dice.choice(
        [
            lambda m, h, parts: parts["left"] is parts["right"],
            lambda m, h, parts: next(iter(parts)) == "left",
            lambda m, h, parts: not torch.compiler.is_compiling() and bool((parts["left"].abs() > 20).any()),
        ]
    )


def branch(dice):
    test = dice.choice([on_sizes, on_sizes, on_the_call])(dice)
    taken = dice.choice([torch.Tensor.contiguous, torch.Tensor.neg, lambda h: h + 1])
    return lambda m, h, parts: taken(h) if test(m, h, parts) else h


def state(dice):
    limit = dice.choice([2, 9])

    def in_a_buffer(m, h, parts):
        m.total.mul_(0.5).add_(h.sum((0, 1)).tanh())
        return h + m.total

    def in_an_attribute(m, h, parts):
        m.last = m.last * 0.5 + h.sum((0, 1)).tanh()
        return h + m.last

    def in_a_counter(m, h, parts):
        m.calls += 1
        return -h if m.calls > limit else h

    def only_recorded(m, h, parts):
        m.history.append(h)
        return h

    return dice.choice([in_a_buffer, in_a_buffer, only_recorded, only_recorded, in_an_attribute, in_a_counter])


class RandomModel(nn.Module):
    def __init__(self, dice):
        super().__init__()
        self.steps = [dice.choice([branch, branch, state])(dice) for _ in range(2)]
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in self.steps)
        self.register_buffer("total", torch.zeros(WIDTH))
        self.last, self.calls, self.history = torch.zeros(WIDTH), 0, []

    def forward(self, parts):
        h = parts["left"].tanh() - parts["right"].sigmoid()
        for layer, step in zip(self.layers, self.steps, strict=True):
            h = step(self, layer(h), parts)
        return torch.cat([h.flatten(), h.new_ones(1)])  # Even an empty batch gives something to compare.


def random_call(dice, sizes):
    left, right = torch.randn(2, dice.choice(sizes), dice.choice(sizes), WIDTH) * dice.choice([1, 1, 1, 100])
    right = left if dice.random() < 0.2 else right
    return {"right": right, "left": left} if dice.random() < 0.2 else {"left": left, "right": right}


def outcomes(seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    model = RandomModel(dice).eval()
    left, right = torch.randn(2, dice.choice([1, 2, 4]), dice.choice([1, 3, 4]), WIDTH)
    try:
        module = castplan.convert(model, ({"left": left, "right": right},)).module
    except castplan.CastplanError:
        module = None
    assert (model.calls, model.history, model.total.any(), model.last.any()) == (0, [], False, False)
    if module is None:
        return Counter(["refused model"])

    counts, original = Counter(), copy.deepcopy(model)
    for _ in range(60):
        call = random_call(dice, range(8))
        try:
            actual = module(call)
        except castplan.CastplanError:
            counts["refused call"] += 1
            continue
        with torch.no_grad():
            assert relative_error(original(call), actual) < 2e-2, (seed, call["left"].shape, list(call))
        counts["right"] += 1
    return counts


@pytest.mark.parametrize("seeds", [range(8), range(8, 16)], ids=str)
def test_no_call_is_wrong_without_an_error(seeds):
    counts = sum(map(outcomes, seeds), Counter())
    assert counts["right"] > 100  # Refusing everything would be no answer.
    assert counts["refused call"] > 0
