"""A row that a finite constant masks throughout is as in FP32, although no sample has one."""

import pytest
import torch
import torch.nn.functional as F
from loaders import load
from oracle import error_of
from torch import nn

import castplan

LOWEST = torch.finfo(torch.float32).min


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x, mask):
        projected = self.project(x)
        return F.scaled_dot_product_attention(projected, x, projected, mask)


class WithOptionalMask(Fused):
    def forward(self, x, mask: torch.Tensor | None):
        projected = self.project(x)
        return F.scaled_dot_product_attention(projected, x, projected, mask)


class WrittenOut(Fused):
    def forward(self, x, mask):
        projected = self.project(x)
        return ((projected @ x.mT + mask) + 0.5).softmax(-1) @ projected


class FromOnesAndZeros(WrittenOut):
    def forward(self, x, mask):
        return super().forward(x, (mask < 0).float() * -1e4)


def masks():
    for constant in (-1e4, -1e9, LOWEST, -torch.inf):
        yield torch.zeros(5, 5).index_fill(0, torch.tensor([0, 3]), constant)
    yield torch.full((5, 5), LOWEST).triu(1) - 1e9  # Two masks, of which the weaker covers everything.


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("kind", "is_scripted"),
    [(Fused, False), (Fused, True), (WithOptionalMask, True), (WrittenOut, False), (FromOnesAndZeros, False)],
)
def test_in_the_module(kind, is_scripted, dtype):
    model, x = kind().eval(), torch.randn(2, 2, 5, 8)
    source = torch.jit.script(model) if is_scripted else model
    result = castplan.convert(source, (x, torch.zeros(5, 5)), dtype=dtype, tolerance=None)
    assert result.report.lowered_share == 1
    for mask in (mask for mask in masks() if model(x, mask).isfinite().all()):
        assert 1e-5 < error_of(result.module, model, x, mask) < 2e-2


@pytest.mark.parametrize("suffix", [".pt2", ".pt", ".onnx"])
@pytest.mark.parametrize("is_scripted", [False, True])
def test_in_a_file(tmp_path, suffix, is_scripted):
    model, x = WithOptionalMask().eval(), torch.randn(2, 2, 5, 8)
    result = castplan.convert(torch.jit.script(model) if is_scripted else model, (x, torch.zeros(5, 5)))
    file = load(result.save(tmp_path / f"model{suffix}").path)
    for mask in masks():
        assert error_of(file, model, x, mask) < 1e-2
