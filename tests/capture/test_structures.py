"""The kinds of program that convert."""

import copy
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from models import Wrapped, fp32_rules, noise, scaled
from oracle import error_of, relative_error, watch, weight_bytes
from torch import nn

import castplan

Pair = namedtuple("Pair", ["left", "right"])


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, parts, extras, *, scale=1.0, mask=None):
        h = self.layer(parts[0] + parts[1]) * scale + extras["shift"]
        return {"pair": Pair(h, [h.relu(), None]), "rows": h.shape[0], "positive": extras["shift"] > 0}


def nested_batch(rows):
    return {"parts": noise(rows, 8, count=2), "extras": {"shift": torch.randn(8), "name": "a"}, "scale": 2.0}


def test_nested_inputs_outputs_and_keywords():
    model = Nested()
    module = castplan.convert(model, [nested_batch(3), nested_batch(4)]).module
    batch = nested_batch(7)
    outputs = module(batch["parts"], dict(reversed(batch["extras"].items())), scale=2.0, mask=None)
    assert isinstance(outputs["pair"], Pair)
    assert outputs["rows"] == 7
    assert outputs["pair"].left.dtype == torch.float32
    assert 0 < relative_error(model(**batch), outputs) < 1e-2


def test_star_args_and_star_kwargs():
    samples = [(torch.randn(3, 4), torch.randn(3, 4))]
    plain = Wrapped(lambda m, a, b: a[..., None] @ b[:, None])
    assert 0 < error_of(castplan.convert(plain, samples).module, plain, *noise(5, 6, count=2)) < 1e-2

    class Named(nn.Module):
        def forward(self, first, **named):
            return first[..., None] @ named["matrix"][:1]

    module = castplan.convert(Named(), {"matrix": torch.randn(4, 2), "first": torch.randn(3, 4)}).module
    assert 0 < error_of(module, Named(), torch.randn(6, 5), matrix=torch.randn(5, 3)) < 1e-2


def masked_in_place(m, x):
    scores = m.first(x)
    scores.masked_fill_(x > 1, -1e9)
    return m.last(scores.softmax(-1))


def read_before_and_after_a_write(m, x):
    h = m.first(x)
    before = h.exp()
    h[:, :4] += 1
    return m.last(before + h.exp())


def written_through_an_older_view(m, x):
    h = m.first(x)
    half = h.view(-1, 2, 4)[:, 0]
    h.mul_(3)
    half.exp_()
    return m.last(h)


def written_after_casts_that_do_nothing(m, x):
    h = m.first(x)
    F.dropout(h, 0.5, training=False).to(x.dtype).float().type_as(x).add_(5)
    return m.last(h.exp())


def written_through_its_bits(m, x):
    h = m.first(x)
    h.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    return m.last(h)


def written_through_chunks(m, x):
    h = m.first(x)
    left, right = h.chunk(2, -1)
    left.sigmoid_()
    right.cumsum_(1)
    return m.last(h)


def filled_piece_by_piece(m, x):
    out = x.new_empty(x.shape[0], 8)
    out[:, :4], out[:, 4:] = m.first(x)[:, :4], x[:, 4:]
    return m.last(out)


def in_grad_regions(m, x):
    with torch.no_grad():
        h = m.first(x)
    with torch.enable_grad():
        return m.last(h)


def through_float64_and_complex(m, x):
    h = (m.first(x).double() * 3).float()
    return m.last(torch.view_as_real(torch.view_as_complex(h.view(-1, 4, 2)) * 1j).flatten(1))


def with_data_dependent_sizes(m, x):
    h = m.first(x)
    return m.last(h[x[:, 0] > 0])


def with_random_numbers(m, x):
    h = m.first(x)
    return m.last(h + 0 * torch.randn_like(h) + torch.ones_like(h))


def with_einsum_and_sorting(m, x):
    h = torch.einsum("bi,oi->bo", x, m.first.weight) + m.first(x)
    return m.last(h.sort(-1).values + h.max(-1, keepdim=True).values)


@pytest.mark.parametrize(
    "forward",
    [
        masked_in_place,
        read_before_and_after_a_write,
        written_through_an_older_view,
        written_after_casts_that_do_nothing,
        written_through_its_bits,
        written_through_chunks,
        filled_piece_by_piece,
        in_grad_regions,
        through_float64_and_complex,
        with_data_dependent_sizes,
        with_random_numbers,
        with_einsum_and_sorting,
    ],
)
@pytest.mark.lengthy
def test_right_with_both_layers_low_and_no_help_from_the_search(forward):
    model = Wrapped(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    module = castplan.convert(model, noise(6, 8), tolerance=None).module
    x = torch.randn(9, 8)
    assert error_of(module, model, x) < 1e-2
    assert watch(module, x).dtypes("addmm") == {torch.float16}


def test_in_place_ops_stay_in_place_and_low():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8))
    kernels = watch(castplan.convert(model, noise(4, 8)).module, torch.randn(4, 8))
    assert kernels.dtypes("relu_") == {torch.float16}
    assert kernels.count("_to_copy") == 2


def test_a_tensor_is_cast_once_for_all_its_readers():
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    model = Wrapped(lambda m, x: sum(layer(x) for layer in m.layers), layers=layers)
    assert watch(castplan.convert(model, noise(4, 8)).module, torch.randn(4, 8)).count("_to_copy") == 2


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(8))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.calls += 1
        self.total = self.total + self.layer(x).abs().amax(0)
        return self.total / self.calls


def test_state_carries_over_many_calls_and_starts_where_the_model_did():
    model = Counter()
    result = castplan.convert(model, noise(4, 8))
    assert model.calls == 0
    assert not model.total.any()
    assert fp32_rules(result)["copy_"] == {"state"}
    x = torch.randn(4, 8)
    assert max(error_of(result.module, model, x) for _ in range(3000)) < 1e-2
    assert result.module.calls == 3000


def test_a_write_to_an_input_reaches_the_caller():
    model = Wrapped(lambda m, x: m.layer(x.mul_(2)), layer=nn.Linear(8, 8))
    sample = torch.ones(4, 8) / 3
    module = castplan.convert(model, sample).module
    assert torch.equal(sample, torch.ones(4, 8) / 3)
    module(sample)
    assert torch.equal(sample, torch.ones(4, 8) / 3 * 2)


def test_a_parameter_that_forward_changes_is_left_alone():
    def forward(m, x):
        m.layer.weight.mul_(2)
        return m.layer(x)

    model = Wrapped(forward, layer=nn.Linear(8, 8).requires_grad_(False))
    before = copy.deepcopy(model)
    module = castplan.convert(model, noise(4, 8)).module
    assert torch.equal(model.layer.weight, before.layer.weight)
    assert max(error_of(module, before, x) for x in noise(4, 8)) < 1e-2


def tied_model():
    model = Wrapped(
        lambda m, ids: m.out(m.table(ids).tanh()), table=nn.Embedding(500, 16), out=nn.Linear(16, 500, False)
    )
    model.out.weight = model.table.weight
    return model


def test_tied_weights_are_stored_once():
    module = castplan.convert(tied_model(), torch.arange(6)).module
    assert module.out.weight is module.table.weight
    assert weight_bytes(module) == 500 * 16 * 2


def test_a_tied_weight_with_a_pinned_reader_is_stored_once_in_fp32_and_never_cast():
    model = tied_model()
    module = castplan.convert(model, torch.arange(6), keep_fp32="out").module
    assert weight_bytes(module) == 500 * 16 * 4
    assert error_of(module, model, torch.arange(9)) == 0


def test_a_weight_tied_to_a_transpose_is_stored_once():
    model = nn.Sequential(nn.Linear(8, 32, False), nn.Linear(32, 8, False))
    model[1].weight = nn.Parameter(model[0].weight.t())
    result = castplan.convert(model, noise(4, 8))
    assert weight_bytes(result.module) == result.report.weight_bytes == 8 * 32 * 2
    assert error_of(result.module, model, torch.randn(4, 8)) < 1e-2


def test_a_small_table_is_low_even_before_a_norm():
    model = nn.Sequential(nn.Embedding(10, 16), nn.LayerNorm(16))
    module = castplan.convert(model, torch.randint(10, (8, 64))).module
    assert module.state_dict()["0.weight"].dtype == torch.float16


def test_cond_with_different_precisions_in_its_branches():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda h: (m.big(h), h + 1), lambda h: (m.small(h), h - 1), (x,))

    model = Wrapped(forward, big=scaled(nn.Linear(8, 8), 1e6), small=nn.Linear(8, 8))
    result = castplan.convert(model, [torch.rand(4, 8), -torch.rand(4, 8)], keep_fp32="big")
    for x, dtype in ((torch.rand(6, 8), torch.float32), (-torch.rand(6, 8), torch.float16)):
        assert watch(result.module, x).dtypes("addmm") == {dtype}
        assert error_of(result.module, model, x) < 1e-2
    assert [op.key.module for op in result.plan.ops if op.key.name == "aten::linear"] == ["big", "small"]


def test_while_loop_for_more_trips_than_any_sample():
    def forward(m, x, trips):
        def body(step, total):
            return step + 1, total + m.layer(x).abs()

        return torch.while_loop(lambda step, _: step < trips, body, (torch.tensor(0), torch.zeros_like(x)))[1]

    model = Wrapped(forward, layer=nn.Linear(8, 8))
    result = castplan.convert(model, [(torch.randn(4, 8), torch.tensor(trips)) for trips in (0, 2, 3)])
    assert fp32_rules(result)["while_loop"] == {"loop"}
    assert watch(result.module, torch.randn(4, 8), torch.tensor(2)).dtypes("addmm") == {torch.float16}
    assert error_of(result.module, model, torch.randn(5, 8), torch.tensor(3000)) < 1e-2


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(8, 6, num_layers=2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(8, 6, proj_size=4),
        lambda: nn.GRU(8, 6),
        lambda: nn.RNN(8, 6, nonlinearity="relu"),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_rnns_are_low_at_any_length(build):
    model = build().eval()
    module = castplan.convert(model, [torch.randn(5, 3, 8), torch.randn(7, 2, 8)]).module
    assert {weight.dtype for weight in module.parameters()} == {torch.float16}
    for shape in ((11, 4, 8), (1, 1, 8)):
        assert 0 < error_of(module, model, torch.randn(shape)) < 1e-2


@pytest.mark.lengthy
def test_transformer_with_masks():
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True).eval()

    def batch(rows, length):
        padding = torch.arange(length) >= torch.arange(length, length - rows, -1)[:, None]
        source, target = torch.randn(rows, length, 16), torch.randn(rows, 3, 16)
        return {
            "src": source,
            "tgt": target,
            "src_key_padding_mask": padding,
            "memory_key_padding_mask": padding,
        }

    module = castplan.convert(model, [batch(2, 5), batch(3, 6)]).module
    unseen = batch(4, 9)
    kernels = watch(module, **unseen)
    assert kernels.low_share() == 1
    assert relative_error(model(**unseen), kernels.outputs) < 1e-2


@torch.library.custom_op("structures::double_", mutates_args=["target"])
def double_(target: torch.Tensor) -> None:
    assert target.dtype == torch.float32
    target *= 2


@torch.library.custom_op("structures::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


def test_a_custom_operator_that_writes_to_its_argument():
    def forward(m, x):
        h = m.layer(x)
        double_(h)
        return m.layer(h)

    model = Wrapped(forward, layer=nn.Linear(8, 8))
    module = castplan.convert(model, noise(4, 8), tolerance=None).module
    assert 0 < error_of(module, model, torch.randn(4, 8)) < 1e-2
    assert watch(module, torch.randn(4, 8)).dtypes("addmm") == {torch.float16}


def test_a_custom_operator_is_low_only_when_force_low_names_it():
    model = Wrapped(lambda m, x: halve(m.layer(x)), layer=nn.Linear(8, 8))
    for selector, dtype in (("*", torch.float32), ("structures::halve", torch.float16)):
        module = castplan.convert(model, noise(4, 8), force_low=selector).module
        assert watch(module, torch.randn(4, 8)).dtypes("halve") == {dtype}


def test_an_enabled_autocast_region_keeps_its_meaning():
    def forward(m, x):
        h = m.first(x)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return m.last(h).float()

    model = Wrapped(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    kernels = watch(castplan.convert(model, noise(4, 8), tolerance=5e-2).module, torch.randn(4, 8))
    assert kernels.dtypes_with(model.first.weight) == {torch.float16}
    assert kernels.dtypes_with(model.last.weight) == {torch.bfloat16}
