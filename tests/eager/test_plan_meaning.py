"""A served model follows edits of its plan and writes to its weights, or refuses them."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
from models import Mlp, Wrapped, noise, scaled
from oracle import error_of, relative_error, watch
from torch import nn

import castplan


def test_an_op_that_is_edited_to_fp32_reads_unrounded_weights():
    model, ids = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 4)).eval(), torch.arange(9)
    plan = castplan.convert(model, ids).plan
    edited = replace(plan, ops=tuple(op if op.key.module == "2" else replace(op, dtype="float32") for op in plan.ops))
    served = castplan.apply(model, edited)
    assert torch.equal(served[:2](ids), model[:2](ids))
    assert watch(served, ids).dtypes_with(model[2].weight) == {torch.float16}


def test_the_plan_says_which_op_reads_which_weight():
    """One module has three linear ops, and their weights belong to a child that is never called."""

    def forward(m, x):
        return [nn.functional.linear(x, weight) for weight in m.matrices]

    matrices = nn.ParameterList([torch.randn(8, 8), 1e6 * torch.randn(9, 8), torch.randn(10, 8)])
    model, x = Wrapped(forward, matrices=matrices), torch.randn(4, 8)
    plan = castplan.convert(model, x).plan
    assert [op.reads for op in plan.ops] == [("matrices.0",), ("matrices.1",), ("matrices.2",)]
    assert [op.rescaled for op in plan.ops] == [False, True, False]
    served = castplan.apply(model, replace(plan, ops=(*plan.ops[:2], replace(plan.ops[2], dtype="float32"))))
    assert [weight.dtype for weight in served.matrices] == [torch.float16, torch.float16, torch.float32]
    for run in (served, torch.compile(served, backend="eager", fullgraph=True)):
        low, rescaled, exact = map(relative_error, model(x), run(x))
        assert exact == 0
        assert 1e-4 < min(low, rescaled) <= max(low, rescaled) < 2e-3
    assert [floats[0].dtype for name, floats, _ in watch(served, x).calls if name == "mm"] == [
        torch.float16,
        torch.float16,
        torch.float32,
    ]


@pytest.mark.parametrize("selector", ["body", "Linear", "aten::linear"])
def test_a_policy_that_contradicts_its_ops_is_refused(selector):
    model, samples = Mlp(), noise(4, 16)
    plan = castplan.convert(model, samples).plan
    edited = replace(plan, policy=replace(plan.policy, keep_fp32=(selector,)))
    for use in (
        lambda: castplan.convert(model, samples, plan=edited),
        lambda: castplan.apply(model, edited),
        lambda: castplan.autocast(model, edited).__enter__(),
    ):
        with pytest.raises(castplan.CastplanError, match=f'keeps "{selector}" in FP32, but the plan lowers'):
            use()


WRITES = [
    lambda layer, new: layer.weight.copy_(new),
    lambda layer, new: layer.weight.data.copy_(new),
    lambda layer, new: layer.weight.detach()[2:].add_(new[2:]),
    lambda layer, new: layer.weight.__setitem__(1, new[1]),
    lambda layer, new: setattr(layer.weight, "data", new.clone()),
    lambda layer, new: setattr(layer.weight, "data", layer.weight.data + new),
]


@pytest.mark.parametrize("kind", ["rescaled", "packed"])
def test_a_write_to_a_served_weight_is_seen(kind):
    model, x = nn.Sequential(scaled(nn.Linear(8, 8), 1e6 if kind == "rescaled" else 1)).eval(), torch.randn(4, 8)
    plan = castplan.convert(model, x).plan
    if kind == "packed":
        if "fbgemm" not in torch.backends.quantized.supported_engines:
            pytest.skip("this build of torch cannot pack float16 weights")
        plan = replace(plan, ops=tuple(replace(op, dtype="float32", kernel="packed-float16") for op in plan.ops))
    else:
        assert plan.ops[0].scales[1] != 1
    for write in WRITES:
        served, changed = castplan.apply(model, plan), copy.deepcopy(model)
        served(x)
        with torch.no_grad():
            for each in (served, changed):
                write(each[0], model[0].weight.detach().flip(0) / 2)
        assert error_of(served, changed, x) < 1e-2
        assert relative_error(changed[0].weight, served[0].weight.float()) < 1e-3
    with pytest.raises(castplan.CastplanError, match="too large for the scale"):
        served[0].weight.data = torch.full((8, 8), 1e12)


@pytest.mark.lengthy
def test_save_pretrained_gives_a_folder_that_loads_right(tmp_path):
    config = transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (2, 6))
    mlp = model.transformer.h[0].mlp
    scaled(mlp.c_fc, 1e4), scaled(mlp.c_proj, 1e4)
    castplan.apply(model, castplan.convert(model, {"input_ids": ids}).plan).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(model(ids).logits, loaded(ids).logits) < 1e-2


def test_a_model_in_bfloat16_is_served_with_its_batch_norm():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)).eval().bfloat16()
    x = torch.randn(8, 16).bfloat16()
    served = castplan.apply(model, castplan.convert(model, x).plan)
    assert model[1].running_var.dtype == torch.bfloat16
    assert 0 < relative_error(model.float()(x.float()), served(x)) < 1e-2


def test_code_outside_forward_can_multiply_by_a_transposed_weight():
    model, x = nn.Sequential(nn.Linear(16, 16)).eval(), torch.randn(8, 16)
    served = castplan.apply(model, castplan.convert(model, x).plan)
    assert 0 < relative_error(x @ model[0].weight.T, x @ served[0].weight.T) < 1e-2
