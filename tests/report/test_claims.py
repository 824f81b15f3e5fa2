"""A report claims only what is so."""

import pytest
import torch
import transformers
from language_models import language_model
from machines import Machine
from models import Mlp, Wrapped
from torch import nn

import castplan


def test_a_generic_result_has_no_speed():
    report = castplan.convert(Mlp(), torch.randn(4, 16)).report
    assert report.speedup_over_torch is None
    assert "not measured" in str(report)


def test_a_lone_logit_has_no_top_class():
    def forward(m, x):
        return {"score_logits": m.score(x), "class_logits": m.classes(x)}

    model = Wrapped(forward, score=nn.Linear(8, 1), classes=nn.Linear(8, 3))
    outputs = castplan.convert(model, torch.randn(16, 8)).report.outputs
    assert [output.top1_agreement for output in outputs] == [None, 1]


def test_a_cpu_with_no_bfloat16_arithmetic_is_not_said_to_have_its_kernels(monkeypatch):
    machine = Machine(monkeypatch, bfloat16=2)
    machine.fast_dtypes = lambda ask: []
    report = castplan.convert(Mlp(), torch.randn(16, 16), target="openvino", dtype="bfloat16", tolerance=5e-2).report
    assert report.chosen == "bfloat16 weights, with FP32 arithmetic on this CPU"
    assert "kernels" not in str(report)


@pytest.mark.lengthy
def test_only_a_model_that_generates_gets_advice_about_its_cache():
    sizes = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = transformers.BertModel(transformers.BertConfig(intermediate_size=8, **sizes)).eval()
    ids = {"input_ids": torch.randint(16, (2, 5))}
    assert "cache" not in str(castplan.convert(encoder, ids).report)
    assert "key-value cache is off" in str(castplan.convert(language_model("gpt2"), ids).report)
