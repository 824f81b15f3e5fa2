import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import Mlp, Wrapped, noise
from oracle import error_of
from torch import nn
from torch.export import Dim

import castplan

pytestmark = pytest.mark.lengthy


def test_a_size_of_one_in_the_samples_stays_free():
    model = Mlp()
    result = castplan.convert(model, torch.randn(1, 1, 16))
    assert error_of(result.module, model, torch.randn(3, 5, 16)) < 1e-2
    assert result.report.size_limits == ("x: dimension 2 must be 16",)


@pytest.mark.parametrize("sample_shape", [(2, 5, 16), (1, 5, 16), (1, 1, 16)])
def test_attention_takes_sizes_of_one_whatever_the_samples_had(sample_shape):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    module = castplan.convert(model, torch.randn(sample_shape)).module
    for shape in ((1, 1, 16), (1, 7, 16), (4, 1, 16), (3, 9, 16)):
        assert error_of(module, model, torch.randn(shape)) < 1e-2


def test_a_test_for_length_one_that_changes_nothing_is_lifted():
    def forward(m, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=bool(x.shape[1] > 1))

    model = Wrapped(forward)
    module = castplan.convert(model, torch.randn(2, 5, 8)).module
    assert error_of(module, model, torch.randn(2, 1, 8)) < 1e-2


def test_an_encoder_with_a_table_of_positions_takes_one_token():
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)).eval()

    def text(length):
        return {"input_ids": torch.arange(2 * length).reshape(2, -1), "attention_mask": torch.ones(2, length).long()}

    module = castplan.convert(model, text(9), tolerance=None).module
    torch.testing.assert_close(module(**text(1))[0], model(**text(1))[0], atol=2e-2, rtol=0)


@pytest.mark.parametrize(
    ("doubles", "sample", "other_branch"),
    [
        (lambda x: x.shape[0] == 1, (4, 3, 8), (1, 3, 8)),
        (lambda x: x.shape[0] == 1, (1, 3, 8), (4, 3, 8)),
        (lambda x: x.shape[1] > 10, (4, 3, 8), (4, 11, 8)),
        (lambda x: x.shape[1] % 2 == 0, (4, 3, 8), (4, 6, 8)),
        (lambda x: x.shape[0] == 1 and x.shape[1] > 10, (4, 3, 8), (1, 11, 8)),
    ],
)
def test_a_branch_on_a_size_is_refused_outside_what_was_captured(doubles, sample, other_branch):
    model = Wrapped(lambda m, x: m.layer(x) * (2 if doubles(x) else 1), layer=nn.Linear(8, 8))
    result = castplan.convert(model, torch.randn(sample))
    assert error_of(result.module, model, torch.randn(sample)) < 1e-2
    with pytest.raises(castplan.CastplanError, match=r"dimension . must .* has shape"):
        result.module(torch.randn(other_branch))
    assert any("dimension 0" in limit or "dimension 1" in limit for limit in result.report.size_limits)


@pytest.mark.parametrize("sample_sizes", [(1, 6, 1), pytest.param((4, 4, 4), marks=pytest.mark.slow)])
def test_an_encoder_decoder_takes_every_mix_of_ones(sample_sizes):
    from transformers import T5Config, T5ForConditionalGeneration

    model = T5ForConditionalGeneration(T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=32, num_layers=1)).eval()

    def batch(rows, length, decoded):
        ids = torch.randint(99, (rows, length))
        return {
            "input_ids": ids,
            "attention_mask": ids * 0 + 1,
            "decoder_input_ids": torch.randint(99, (rows, decoded)),
        }

    module = castplan.convert(model, batch(*sample_sizes)).module
    for sizes in itertools.product((1, 5), (1, 7), (1, 9)):
        assert error_of(module, model, **batch(*sizes), use_cache=False) < 1e-2


def test_dynamic_shapes_are_obeyed_and_reported():
    model = Mlp()
    result = castplan.convert(model, noise(4, 3, 16), dynamic_shapes={"x": {0: Dim("rows", min=3, max=8)}})
    assert error_of(result.module, model, torch.randn(8, 3, 16)) < 1e-2
    assert {"x: dimension 0 must be from 3 to 8", "x: dimension 1 must be 3"} <= set(result.report.size_limits)
    for shape in ((9, 3, 16), (1, 3, 16), (4, 2, 16)):
        with pytest.raises(castplan.CastplanError, match=r"x: dimension . must be"):
            result.module(torch.randn(shape))


def test_a_free_integer_argument():
    model = Wrapped(lambda m, x, times: m.layer(x).repeat(times, 1), layer=nn.Linear(8, 8))
    module = castplan.convert(model, (torch.randn(4, 8), 3), dynamic_shapes=((None, Dim.DYNAMIC),)).module
    assert error_of(module, model, torch.randn(4, 8), 5) < 1e-2


def test_an_exported_program_keeps_its_own_sizes(tmp_path):
    model = Mlp()
    program = torch.export.export(model, (torch.randn(4, 16),), dynamic_shapes=({0: Dim("rows", max=64)},))
    torch.export.save(program, tmp_path / "m.pt2")
    for source in (program, tmp_path / "m.pt2", str(tmp_path / "m.pt2")):
        module = castplan.convert(source, [torch.randn(5, 16), {"x": torch.randn(2, 16)}]).module
        assert 0 < error_of(module, model, x=torch.randn(64, 16)) < 1e-2
        with pytest.raises(castplan.CastplanError, match="x: dimension 0 must be at most 64"):
            module(torch.randn(65, 16))


def test_inputs_that_are_not_contiguous():
    model = Wrapped(lambda m, x: m.layer(x.contiguous().view(-1, 8)), layer=nn.Linear(8, 8))
    module = castplan.convert(model, torch.randn(4, 16)).module
    assert error_of(module, model, torch.randn(16, 4).t()) < 1e-2


def test_a_limit_that_follows_from_the_others_is_not_listed():
    model = Wrapped(lambda m, x: m.layer(x.unflatten(-1, (-1, 16))).mean(1), layer=nn.Linear(16, 4))
    limits = castplan.convert(model, torch.randn(3, 64)).report.size_limits
    assert limits == ("inputs_0: dimension 1 must be a multiple of 16",)
