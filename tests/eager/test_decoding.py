"""A served language model under a native plan: one copy of each weight, and one graph when it is compiled."""

import copy
import dataclasses
import functools
import gc
import pickle
import platform

import pytest
import torch
from language_models import language_model, prompts_for
from optimum_client import reference_for
from oracle import Kernels, relative_error
from plans import PACKED

import castplan

pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="packed weights need an x86 CPU"),
]


@functools.cache
def planned(kind):
    model = language_model(kind)
    model.resize_token_embeddings(2500, mean_resizing=False)  # The table then takes several blocks.
    generic = castplan.convert(model, prompts_for(model, 6, 4)).plan
    return model, {"generic": generic, "native": all_packed(generic)}


def all_packed(plan):
    packed = {"dtype": "float32", "kernel": PACKED}
    ops = (
        dataclasses.replace(op, **packed) if op.key.name in ("aten::linear", "aten::addmm") else op for op in plan.ops
    )
    return dataclasses.replace(plan, ops=tuple(ops), policy=dataclasses.replace(plan.policy, target="native"))


def plain_bytes(module):
    """Of the matrices that are held as ordinary tensors, read past the class that would bring them back."""
    gc.collect()
    with torch._C.DisableTorchFunctionSubclass():
        return sum(each.untyped_storage().nbytes() for each in module.parameters() if each.dim() == 2)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@torch.no_grad()
def test_a_packed_weight_is_held_once_and_still_acts_as_a_weight(kind):
    model, plans = planned(kind)
    served = castplan.apply(model, plans["native"])
    prompt = prompts_for(model, 9, 2)
    prompt["input_ids"][0, :3] = torch.tensor([1023, 1024, 2499])
    before = plain_bytes(served)
    with Kernels() as kernels:
        first = served(**prompt).logits
    assert not kernels.count("addmm") + kernels.count("mm")
    del kernels  # It holds the tensors that it saw.
    assert relative_error(model(**prompt).logits, first) < 3e-3
    assert torch.equal(served(**prompt).logits, first)
    assert plain_bytes(served) < before / 10
    assert torch.equal(served(**prompt).logits, first)
    assert reference_for(model, prompt, 1).error(reference_for(served, prompt, 1).logits) < 3e-3
    with pytest.raises(IndexError):
        served(torch.tensor([[2500]]))

    for twin in (copy.deepcopy(served), pickle.loads(pickle.dumps(served))):
        assert torch.equal(twin(**prompt).logits, first)
    state = served.state_dict()
    assert torch.equal(state["lm_head.weight"], model.lm_head.weight.half())
    served(**prompt)
    state["lm_head.weight"].mul_(2)  # A tensor that the user still holds is still the weight.
    del state
    doubled = copy.deepcopy(model)
    doubled.lm_head.weight.mul_(2)
    assert relative_error(doubled(**prompt).logits, served(**prompt).logits) < 3e-3
    assert plain_bytes(served) < before / 10


@pytest.mark.parametrize(
    ("kind", "target"),
    [("llama", "native"), pytest.param("gpt2", "native", marks=pytest.mark.slow), ("llama", "generic")],
)
@torch.no_grad()
def test_a_served_model_compiles_as_one_graph(kind, target):
    model, plans = planned(kind)
    served, prompt = castplan.apply(model, plans[target]), prompts_for(model, 5, 3)
    torch.compiler.reset()
    compiled = torch.compile(served, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**prompt).logits, served(**prompt).logits)
    assert not torch.equal(compiled(**prompt).logits, model(**prompt).logits)


@torch.no_grad()
def test_a_pin_on_a_served_model_holds_when_it_is_compiled():
    model, plans = planned("llama")
    served, prompt = castplan.apply(model, plans["generic"]), prompts_for(model, 5)
    unpinned = served(**prompt).logits
    castplan.keep_fp32(served, "model.layers.0.mlp")
    torch.compiler.reset()
    assert torch.equal(torch.compile(served, backend="aot_eager")(**prompt).logits, served(**prompt).logits)
    assert not torch.equal(served(**prompt).logits, unpinned)


class Tied(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table, self.middle = torch.nn.Embedding(2051, width), torch.nn.Linear(width, width)
        self.head = torch.nn.Linear(width, 2051)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.middle(self.table(tokens)))


@pytest.mark.parametrize("width", [576, 700, 768, 896])
@torch.no_grad()
def test_columns_that_the_kernel_would_pad_give_the_same_product_and_the_same_rows(width):
    model, tokens = Tied(width).eval(), torch.tensor([[0, 1024, 1025], [1026, 2049, 2050]])
    served = castplan.apply(model, all_packed(castplan.convert(model, [(tokens,)]).plan))
    rounded = copy.deepcopy(model)
    for weight in (rounded.table.weight, rounded.middle.weight):
        weight.copy_(weight.half())
    for batch in (tokens, tokens, tokens[:1, :1], tokens[1:, 2]):
        assert relative_error(rounded(batch), served(batch)) < 2e-5
    assert plain_bytes(served) < 100
    with pytest.raises(IndexError):
        served(torch.tensor([[2051]]))
    for name in ("table.weight", "middle.weight"):
        assert torch.equal(served.state_dict()[name], model.state_dict()[name].half())
