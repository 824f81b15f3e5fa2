"""Mixtures of experts, whose weights reach a matmul in groups or through an index."""

import copy

import pytest
import torch
from models import Wrapped, noise
from oracle import error_of, relative_error, weight_bytes
from torch import nn

import castplan


def test_grouped_experts_are_low_in_the_module_and_in_a_served_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "moe_intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(
        vocab_size=32, num_hidden_layers=1, num_experts=4, num_experts_per_tok=4, head_dim=8, **sizes
    )
    model, ids = transformers.Qwen3MoeForCausalLM(config).eval(), torch.randint(32, (3, 11))
    result = castplan.convert(model, {"input_ids": torch.randint(32, (2, 6))})
    served = castplan.apply(copy.deepcopy(model), result.plan)
    for logits in (result.module(input_ids=ids).logits, served(ids).logits):
        assert 0 < relative_error(model(ids).logits, logits) < 1e-2
    assert max(weight_bytes(result.module), weight_bytes(served)) < 0.55 * weight_bytes(model)


def test_experts_that_are_picked_by_an_index_are_low():
    def forward(m, x):
        return torch.bmm(m.experts[m.router(x).argmax(-1)], x[..., None])

    model = Wrapped(forward, router=nn.Linear(16, 8), experts=nn.Parameter(torch.randn(8, 64, 16)))
    module, x = castplan.convert(model, noise(3, 16)).module, torch.randn(2, 16)
    assert module.experts.dtype == torch.float16
    assert error_of(module, model, x) < 1e-2
