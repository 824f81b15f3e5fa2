"""What trains under `torch.autocast` trains under castplan's, although its dtypes differ from torch's."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from models import Wrapped
from oracle import relative_error
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import castplan

BRAIN = torch.bfloat16
ROWS, COLUMNS, MASK = torch.arange(8).flip(0), torch.arange(8).expand(8, 8), torch.ones(8, 8, dtype=torch.bool).tril()
_keeps_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
selectively = partial(checkpoint, use_reentrant=False, context_fn=_keeps_products)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, left, right):
        context.save_for_backward(left, right)
        return left @ right

    @staticmethod
    def backward(context, gradient):
        left, right = context.saved_tensors
        return gradient @ right.T, left.T @ gradient


def assigned(m, low, gate):
    low = low.clone()
    low[ROWS[:3]] = gate[:3]
    return low * gate


def into_out(m, low, gate):
    return low * torch.index_select(gate.detach(), 0, ROWS, out=torch.empty_like(low)) + gate


# Each is given a low tensor, and a softmax that torch leaves low on a CPU.
CODE = {
    "index_put_": lambda m, low, gate: low.clone().index_put_((ROWS,), gate, accumulate=True),
    "scatter_add_": lambda m, low, gate: low.clone().scatter_add_(1, COLUMNS, src=gate),
    "masked_scatter": lambda m, low, gate: low.masked_scatter(MASK, gate),
    "lerp": lambda m, low, gate: low.clone().lerp_(-low, gate) + torch.lerp(low, gate, gate),
    "addmm_": lambda m, low, gate: low.clone().addmm_(gate, low),
    "assignment": assigned,
    "out": into_out,
    "weighted bags": lambda m, low, gate: functional.embedding_bag(COLUMNS, low, per_sample_weights=gate, mode="sum"),
    "autograd Function": lambda m, low, gate: Product.apply(low, gate),
    "selective checkpoints": lambda m, low, gate: (
        m.layer(gate) * selectively(m.layer, gate) + selectively(m.gate, gate)
    ),
}
LAYERS = {
    "spectral norm": parametrizations.spectral_norm,
    "older spectral norm": nn.utils.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "checkpoint wrapper": checkpoint_wrapper,
}


@pytest.mark.parametrize("case", [*CODE, *LAYERS])
@pytest.mark.lengthy
def test_gradients_are_those_of_fp32(case):
    code, x = CODE.get(case, lambda m, low, gate: low * gate), torch.randn(8, 8)

    def build():
        torch.manual_seed(0)
        layers = {name: LAYERS.get(case, lambda layer: layer)(nn.Linear(8, 8)) for name in ("layer", "gate")}
        return Wrapped(lambda m, x: code(m, m.layer(x), m.gate(x).softmax(-1)), **layers)

    def gradients(block):
        model = build().train()
        with block(model):
            loss = model(x).float().square().mean()
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])

    plan, expected = castplan.convert(build(), x, dtype=BRAIN, tolerance=None).plan, gradients(nullcontext)
    for block in (
        lambda model: castplan.autocast(model, dtype=BRAIN),
        lambda model: castplan.autocast(model, plan),
        lambda model: nullcontext(castplan.attach(model, plan)),
    ):
        assert 0 < relative_error(expected, gradients(block)) < 5e-2


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("way", ["plan", "rules"])
@pytest.mark.lengthy
def test_torchs_attention_layer_trains_when_it_is_compiled(way, breaks):
    def forward(m, x):
        for _ in range(2):  # A break in a loop makes the compiler leave this whole function to Python.
            x = m.attention(x, x, x)[0] * x.dim()
            assert x.dtype.is_floating_point
            if breaks:
                torch._dynamo.graph_break()
        return x

    model, x = Wrapped(forward, attention=nn.MultiheadAttention(8, 2, batch_first=True)), torch.randn(2, 4, 8)
    plan = castplan.convert(model, x, dtype=BRAIN, tolerance=None).plan if way == "plan" else None
    weight = model.train().attention.in_proj_weight
    torch.compiler.reset()
    with castplan.autocast(model, plan, dtype=BRAIN):
        output = torch.compile(model, backend="eager", fullgraph=not breaks)(x)
    gradients = [torch.autograd.grad(result.float().square().sum(), weight) for result in (model(x), output)]
    assert 0 < relative_error(*gradients) < 5e-2
