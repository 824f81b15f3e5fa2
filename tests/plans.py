"""Plans with kernels that no clock chose, and models that give those kernels something to fuse."""

import dataclasses

import torch
from torch import nn

import castplan

PACKED, PREPACKED = "packed-float16", "prepacked"
LAYERS = ("aten::conv2d", "aten::linear", "aten::addmm", "aten::matmul")


class Linears(nn.Module):
    """Each spelling of a linear layer."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.matrix, self.bias = nn.Parameter(torch.randn(16, 32) / 4), nn.Parameter(torch.randn(32))

    def forward(self, x):
        h = torch.addmm(self.bias, self.layer(x + self.layer(x)).flatten(0, 1), self.matrix)
        return h @ self.matrix.t()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.dense, self.squeeze = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1, groups=4)
        self.head = nn.Sequential(nn.Linear(8, 8), nn.GELU())

    def forward(self, x):
        h = self.stem(x)
        out = self.dense(h)
        out += h
        out = out.relu_()
        out = self.squeeze(out.mean((2, 3), keepdim=True)) + out  # it broadcasts, so it cannot be fused
        return out, self.head(out.view(out.shape[0], 8, -1).mean(-1))


def native_plan(model, samples, change):
    plan = castplan.convert(model, samples, dtype="bfloat16", tolerance=0.1).plan
    ops = tuple(dataclasses.replace(op, **change(op)) for op in plan.ops)
    return dataclasses.replace(plan, ops=ops, policy=dataclasses.replace(plan.policy, target="native"))


def with_kernel(model, samples, kernel, dtype="float32"):
    """A native result that runs every layer with this kernel."""

    def change(op):
        return {"dtype": dtype if op.lowered else op.dtype, "kernel": kernel if op.key.name in LAYERS else op.kernel}

    return castplan.convert(model, samples, plan=native_plan(model, samples, change))
