"""Values that outgrow the samples: each model is converted on small ones, and judged on far larger ones."""

import pytest
import torch
from models import Wrapped, fp32_rules, noise
from oracle import error_of, relative_error, watch
from torch import nn
from torch.nn import functional

import castplan

LINEAR_ATTENTION = {
    "matmul": lambda q, k, v: q @ (k.mT @ v),
    "einsum": lambda q, k, v: torch.einsum("bnd,bde->bne", q, torch.einsum("bnd,bne->bde", k, v)),
    "scores first": lambda q, k, v: (q @ k.mT) @ v,
    "running sum": lambda q, k, v: q * (k * v * 20).cumsum(1),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("attend", LINEAR_ATTENTION.values(), ids=LINEAR_ATTENTION)
def test_a_sum_over_a_free_length_has_room_until_it_is_normalised(attend, is_traced):
    def forward(m, x):
        return m.out(m.norm(attend(*(m.mix(x).relu() + 3).chunk(3, -1))))

    model = Wrapped(forward, mix=nn.Linear(8, 24), norm=nn.LayerNorm(8), out=nn.Linear(8, 8))
    source = torch.jit.trace(model, torch.randn(2, 6, 8)) if is_traced else model
    result, long = castplan.convert(source, noise(2, 6, 8), tolerance=None), torch.randn(1, 1500, 8)
    assert error_of(result.module, model, long) < 2e-2
    kernels = watch(result.module, long[:, :9])
    assert kernels.dtypes_with(model.mix.weight) == kernels.dtypes_with(model.out.weight) == {torch.float16}


def test_softmax_attention_is_an_average_and_stays_low():
    model = Wrapped(lambda m, x: (m.mix(x) @ x.mT).softmax(-1) @ x, mix=nn.Linear(8, 8))
    result = castplan.convert(model, noise(2, 6, 8))
    assert watch(result.module, torch.randn(2, 5, 8)).dtypes("bmm") == {torch.float16}


def test_a_buffer_that_accumulates_is_read_in_fp32():
    def forward(m, x):
        m.total.add_(100 * m.mix(x).abs().mean(0))
        return functional.normalize(m.out(m.total), dim=-1)

    model, x = Wrapped(forward, mix=nn.Linear(8, 8), out=nn.Linear(8, 8), total=torch.zeros(8)), torch.randn(4, 8)
    module = castplan.convert(model, x).module
    with torch.no_grad():
        assert max(relative_error(model(x), module(x)) for _ in range(3000)) < 1e-2
    assert model.total.max() > 65504


@pytest.mark.parametrize(
    "step",
    [lambda m, x, kept: kept * 0.9999 + 1e-4 * m.mix(x).tanh(), lambda m, x, kept: m.cell(x, kept)],
    ids=["by hand", "stock cell"],
)
def test_state_that_is_fed_back_is_not_rounded_at_every_step(step):
    model = Wrapped(step, mix=nn.Linear(4, 8), cell=nn.GRUCell(4, 8))
    model.cell.bias_ih.data[8:16] = 9.0  # The update gate keeps nearly all of the old state.
    result = castplan.convert(model, [(torch.randn(2, 4), torch.rand(2, 8)) for _ in range(4)])
    assert "carried" in set().union(*fp32_rules(result).values())
    ours = theirs = torch.ones(2, 8)
    with torch.no_grad():
        for x in torch.randn(2000, 2, 4):
            ours, theirs = result.module(x, ours), model(x, theirs)
    assert relative_error(theirs, ours) < 2e-3


def test_the_way_to_a_sampling_grid_is_exact_at_any_image_size():
    def forward(m, image, first, second):
        rows, columns = (torch.arange(size) * 2 / (size - 1) - 1 for size in image.shape[2:])
        points = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        return functional.grid_sample(image, (points @ (first @ second))[None], align_corners=True)

    model, turns = Wrapped(forward), torch.eye(2) + 0.1 * torch.randn(2, 2, 2)
    result = castplan.convert(model, (torch.randn(1, 1, 6, 8), *turns.clone()), tolerance=None)
    assert error_of(result.module, model, torch.randn(1, 1, 700, 900), *turns) < 1e-3
