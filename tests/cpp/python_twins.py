"""What parity.h does in C++, with torch.autocast and torch.amp.GradScaler."""

import math
import random

import torch
from torch.nn import functional


class LibtorchAdam(torch.optim.Optimizer):
    """Adam, rounding as libtorch's does: Python's uses `lerp_` for the first moment."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            steps, mean, square = self.state.get(weight, (0, torch.zeros_like(weight), torch.zeros_like(weight)))
            self.state[weight] = (steps := steps + 1), mean, square
            mean.mul_(0.9).add_(weight.grad, alpha=1 - 0.9)
            square.mul_(0.999).addcmul_(weight.grad, weight.grad, value=1 - 0.999)
            spread = (square.sqrt() / math.sqrt(1 - 0.999**steps)).add_(1e-8)
            weight.addcdiv_(mean, spread, value=-self.defaults["lr"] / (1 - 0.9**steps))


def train(make_optimizer, weights, data, device):
    """(scale, skipped) for each step, and the final parameters."""
    weights = [weight.to(device, copy=True).requires_grad_() for weight in weights]
    optimizer, scaler = make_optimizer(weights), torch.amp.GradScaler(device, growth_interval=4)
    history = []
    for inputs, targets in zip(*(each.to(device) for each in data), strict=True):
        optimizer.zero_grad()
        for x, y in zip(inputs, targets, strict=True):
            with torch.autocast(device, torch.float16):
                hidden = functional.linear(x, *weights[:2]).relu()
                loss = functional.mse_loss(functional.linear(hidden, *weights[2:]), y)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_value_(weights, 0.5)
        before = weights[-1].clone()
        scaler.step(optimizer)
        scaler.update()
        history.append([scaler.get_scale(), torch.equal(before, weights[-1])])
    return history, values_of(weights)


def values_of(tensors):
    return [value for tensor in tensors for value in tensor.flatten().tolist()]


def random_calls(seed):
    """Well-formed iterations, with calls dropped and stray ones put in."""
    rng = random.Random(seed)
    iteration = [(name, which) for name in ("zero_grad", "backward", "step") for which in (0, 1)] + [("update", 0)]
    strays = "backward backward_half zero_grad unscale unscale step update update_to set_factors set_interval resume"
    calls = [("new", int(seed % 10 != 0))]
    for call in iteration * 10:
        if rng.random() < 0.25:
            calls.append((rng.choice(strays.split()), rng.randrange(2)))
        if rng.random() < 0.9:
            calls.append(call)
    finite = [0.5, 1.0, 3.0, 0.7]
    slopes = finite * 4 + [math.inf, math.nan]
    return [(name, which, rng.choice(slopes if name == "backward" else finite)) for name, which in calls]


class Replay:
    def __init__(self, enabled, device):
        brain = torch.bfloat16 if device == "cpu" else torch.float32  # CUDA has no kernel to unscale bfloat16
        dtypes = (torch.float32, torch.float32, torch.float64, brain, torch.float16, torch.float32)
        *self.weights, unused = (torch.ones(2, 1, dtype=dtype, device=device, requires_grad=True) for dtype in dtypes)
        groups = ([*self.weights[:2], unused], self.weights[2:])
        self.optimizers = [torch.optim.SGD(group, 0.125, foreach=False) for group in groups]
        self.options = {"device": device, "init_scale": 24.0, "growth_interval": 2, "enabled": enabled}
        self.scaler = torch.amp.GradScaler(**self.options)

    def call(self, name, which, number):
        dense, table, wide, brain, half = self.weights
        scaler, optimizer = self.scaler, self.optimizers[which]
        match name, which:
            case "backward", 0:
                rows = functional.embedding(torch.tensor([0, 0, 1], device=table.device), table, sparse=True)
                scaler.scale(dense.sum() + rows.sum() * number).backward()
            case "backward", 1:
                torch.autograd.backward(scaler.scale([wide.sum() * number, brain.sum()]))
            case "backward_half", _:
                scaler.scale(half.sum()).backward()
            case "zero_grad", _:
                optimizer.zero_grad()
            case "unscale", _:
                scaler.unscale_(optimizer)
            case "step", _:
                scaler.step(optimizer)
            case "update", _:
                scaler.update()
            case "update_to", _:
                scaler.update(torch.tensor(number, device=table.device) if which else number)
            case "set_factors", 0:
                scaler.set_growth_factor(1 + number)
            case "set_factors", 1:
                scaler.set_backoff_factor(1 / (1 + number))
            case "set_interval", _:
                scaler.set_growth_interval(which + 2)
            case "resume", _:
                self.scaler = torch.amp.GradScaler(**self.options)
                self.scaler.load_state_dict(scaler.state_dict())

    def state(self):
        return [self.scaler.get_scale(), self.scaler.state_dict().get("_growth_tracker", 0), *values_of(self.weights)]


def replay(calls, device):
    """The error's text, or "", and the state after each call."""
    for name, which, number in calls:
        message = ""
        if name == "new":
            run = Replay(bool(which), device)
        else:
            try:
                run.call(name, which, number)
            except (AssertionError, RuntimeError, ValueError) as error:
                message = str(error)
        yield message, run.state()
