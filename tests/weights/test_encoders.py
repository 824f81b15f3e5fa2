"""The encoders on made-up layers, judged on inputs that they never saw."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import relative_error

from castplan.core.precisions import INT4_WEIGHTS, INT8_BY_TOKEN, INT8_FIXED, INTEGER_PRECISIONS, ROTATED_BY_TOKEN
from castplan.weights.encoder import Encoder, Seen
from castplan.weights.layers import integer_linear
from castplan.weights.rounding import unpacked

each_precision = pytest.mark.parametrize("precision", INTEGER_PRECISIONS.values(), ids=INTEGER_PRECISIONS)


def encoder_for(weight, rows):
    read = None if rows is None else lambda: Seen(rows.clone(), rows.amin(0), rows.amax(0))
    return Encoder({"weight": weight}, read, is_table=False)


def result_of(weight, rows, precision, x):
    encoded = encoder_for(weight, rows).encode(precision.integers)["weight"]
    return integer_linear(encoded.shaping.of(x), encoded.stored, encoded.scales, encoded.offset, precision.name, "")


def error_of(weight, rows, precision, x):
    return relative_error(x @ weight.T, result_of(weight, rows, precision, x))


def correlated(count, width=128):
    mixing = torch.randn(16, width, generator=torch.Generator().manual_seed(7))
    return torch.randn(count, 16) @ mixing + 0.3 * torch.randn(count, width)


@each_precision
def test_the_predicted_noise_is_the_real_one(precision):
    weight, rows, x = torch.randn(64, 128), correlated(800), correlated(400)
    real = (result_of(weight, rows, precision, x) - x @ weight.T).square().mean()
    predicted = encoder_for(weight, rows).noise("weight", torch.arange(64), x, precision.integers).mean()
    assert 0.4 < predicted / real < 2.5


@pytest.mark.parametrize(
    ("precision", "made", "gain"),
    [
        pytest.param(INT8_BY_TOKEN, lambda x: x + 200 * (torch.arange(128) % 32 == 0), 4, id="centring"),
        pytest.param(INT8_BY_TOKEN, lambda x: x * (1 + 40 * (torch.arange(128) % 32 == 0)), 1.4, id="smoothing"),
        pytest.param(INT4_WEIGHTS, lambda x: x, 2, id="feedback"),
    ],
)
def test_each_step_beats_plain_rounding_where_it_applies(precision, made, gain):
    weight, rows, x = torch.randn(64, 128), made(correlated(800)), made(correlated(400))
    assert gain * error_of(weight, rows, precision, x) < error_of(weight, None, precision, x)


def test_a_rotation_helps_where_the_outliers_move_from_channel_to_channel():
    def spiky(count):
        return torch.randn(count, 128).scatter_(1, torch.randint(128, (count, 1)), 60)

    weight, rows, x = torch.randn(64, 128), spiky(800), spiky(400)
    assert 1.7 * error_of(weight, rows, ROTATED_BY_TOKEN, x) < error_of(weight, rows, INT8_BY_TOKEN, x)


@pytest.mark.parametrize("count", [1, 20, 100, 400])
def test_with_few_rows_or_nothing_to_learn_it_is_no_worse_than_plain_rounding(count):
    weight, x = torch.randn(64, 128), torch.randn(400, 128)
    encoded = encoder_for(weight, rows := torch.randn(count, 128)).encode(INT8_BY_TOKEN.integers)["weight"]
    assert encoded.gain is None
    assert encoded.shift is None
    assert error_of(weight, rows, INT8_BY_TOKEN, x) < 1.05 * error_of(weight, None, INT8_BY_TOKEN, x)


@each_precision
@pytest.mark.parametrize(
    "kind", ["dead and constant channels", "rank one", "all zeros", "all constant", "huge", "tiny"]
)
def test_degenerate_inputs_and_weights_give_no_nan(precision, kind):
    weight, rows = torch.randn(8, 128), torch.randn(200, 128)
    weight[0], weight[:, 5] = 0, 0
    rows[:, 0], rows[:, 1] = 0, 3
    rows = {
        "rank one": torch.randn(200, 1) * torch.randn(128),
        "all zeros": rows * 0,
        "all constant": rows * 0 + 2,
        "huge": rows * 1e12,
        "tiny": rows * 1e-12,
    }.get(kind, rows)
    result = result_of(weight, rows, precision, rows)
    limit = 0.3 if precision.weights == "int4" else 0.05
    assert (result - rows @ weight.T).norm() <= limit * (rows @ weight.T).norm() + 1e-3 * (kind == "all zeros")


def test_a_channel_that_was_quiet_may_wake_up():
    weight, rows, x = torch.randn(64, 128), torch.randn(800, 128), torch.randn(400, 128)
    rows[:, :8] *= 1e-4
    for precision in (INT8_BY_TOKEN, INT8_FIXED):
        assert error_of(weight, rows, precision, x) < 0.05


def test_fixed_scales_have_room_beyond_the_samples():
    weight, rows = torch.randn(64, 128), torch.randn(800, 128)
    assert error_of(weight, rows, INT8_FIXED, 1.2 * rows) < 0.02


@settings(max_examples=30, deadline=None)
@given(st.integers(1, 70), st.integers(0, 1000), st.sampled_from([0.0, 5.0]))
def test_no_two_neighbours_can_saturate_sixteen_bits(width, seed, mean):
    torch.manual_seed(seed)
    encoded = encoder_for(torch.randn(9, width) + mean, correlated(200, width)).encode(INT8_FIXED.integers)["weight"]
    pairs = torch.nn.functional.pad(unpacked(encoded.stored), (0, width % 2)).unflatten(1, (-1, 2))
    assert 255 * pairs.clamp(min=0).sum(-1).max() <= 32767
    assert 255 * pairs.clamp(max=0).sum(-1).min() >= -32768
