"""The copy of the model that stands in when no plan is faster computes in FP32, like any other result."""

import copy
import io
import pickle

import pytest
import torch
from oracle import watch
from torch import nn

import castplan
from castplan.capture.unchanged import held_in_fp32


class Noting(nn.Linear):
    def forward(self, x):
        self.precision = torch.backends.mkldnn.matmul.fp32_precision
        return super().forward(x)


@pytest.fixture
def _bfloat16_for_fp32():
    before, torch.backends.mkldnn.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision, "bf16"
    yield
    torch.backends.mkldnn.matmul.fp32_precision = before


@pytest.mark.usefixtures("_bfloat16_for_fp32")
def test_the_callers_switches_do_not_reach_it():
    model, x = nn.Sequential(nn.Linear(8, 8)).eval(), torch.randn(2, 8)
    unchanged = castplan.convert(model, x, target="native", keep_fp32="0").module
    assert type(unchanged) is nn.Sequential
    unchanged.append(Noting(8, 8))
    for module in (unchanged, copy.deepcopy(unchanged), pickle.loads(pickle.dumps(unchanged))):
        with torch.autocast("cpu"):
            assert module(x).dtype == torch.float32
        assert module[1].precision == "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"


def test_it_stays_fused_and_can_be_scripted_exported_and_compiled():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    held = held_in_fp32(copy.deepcopy(model).requires_grad_(False))
    assert watch(held, x).count("_transformer_encoder_layer_fwd") == 1
    scripted = torch.jit.script(held)
    torch.jit.save(scripted, io.BytesIO())
    compiled = torch.compile(held, backend="eager", fullgraph=True)
    for module in (scripted, torch.jit.trace(held, x), torch.export.export(held, (x,)).module(), compiled):
        torch.testing.assert_close(module(x), model(x))
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(x), held(x))
