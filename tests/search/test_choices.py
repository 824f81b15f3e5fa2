"""What the tuner chooses on each kind of machine, as the kernels show it."""

import platform

import pytest
from machines import Machine
from models import Cancelling, Mlp, noise
from oracle import error_of, watch

import castplan

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="packed weights need an x86 CPU")


def kernels_of(model, rows=128, width=64, **options):
    """The heavy kernels that the native result runs, in order, each with the dtype of its first operand."""
    samples = noise(rows, width)
    result = castplan.convert(model, samples, target="native", **options)
    assert error_of(result.module, model, samples[0]) <= options.get("tolerance", 1e-2)
    calls = watch(result.module, samples[0]).calls
    names = {"addmm": "", "linear_dynamic_fp16": "packed ", "_linear_pointwise": "prepacked "}
    found = [names[name] + str(floats[0].dtype).removeprefix("torch.") for name, floats, _ in calls if name in names]
    return found, result.report


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [
        ({}, "float32"),
        ({"float16": 3}, "float16"),
        ({"bfloat16": 3}, "bfloat16"),
        ({"float16": 3, "bfloat16": 3}, "float16"),  # It has more digits, so it wins a tie.
        ({"float16": 0.99}, "float16"),  # So small a loss is noise, and the weights are half the size.
        ({"float16": 0.9}, "float32"),
        pytest.param({"packed": 2}, "packed float32", marks=on_x86),
        pytest.param({"prepacked_float32": 2}, "prepacked float32", marks=on_x86),
        pytest.param({"packed": 2, "bfloat16": 4}, "bfloat16", marks=on_x86),
        pytest.param({"packed": 4, "bfloat16": 2}, "packed float32", marks=on_x86),
    ],
    ids=str,
)
def test_the_fastest_kernel_is_chosen(speeds, expected, monkeypatch):
    Machine(monkeypatch, **speeds)
    kernels, report = kernels_of(Mlp(64), tolerance=5e-2)
    assert kernels == [expected] * 3
    assert (report.chosen == "FP32") == (expected == "float32")


def test_a_kernel_must_pay_for_its_casts(monkeypatch):
    Machine(monkeypatch, cast_seconds=1e-6, float16=3)
    assert kernels_of(Mlp(64))[0] == ["float32"] * 3


@pytest.mark.parametrize(("dtype", "expected"), [("float16", "float32"), ("bfloat16", "bfloat16")])
def test_only_the_dtype_that_was_asked_for_is_used(dtype, expected, monkeypatch):
    Machine(monkeypatch, bfloat16=3)
    assert kernels_of(Mlp(64), dtype=dtype, tolerance=5e-2)[0] == [expected] * 3


def test_speed_is_never_bought_with_the_tolerance(monkeypatch):
    Machine(monkeypatch, float16=2, bfloat16=20)
    assert "float16" in kernels_of(Mlp(64), tolerance=2e-3)[0]
    assert kernels_of(Mlp(64), tolerance=1e-5)[0] == ["float32"] * 3


@on_x86
def test_a_pinned_op_falls_back_to_low_weights_and_not_to_fp32(monkeypatch):
    Machine(monkeypatch, float16=6, packed=2)
    assert kernels_of(Cancelling(), width=16)[0] == ["float16", "packed float32", "float16"]


@on_x86
def test_what_the_user_keeps_has_the_kernel_that_it_had(monkeypatch):
    Machine(monkeypatch, packed=3, prepacked_float32=2)
    assert kernels_of(Mlp(64), keep_fp32="head")[0] == ["packed float32", "packed float32", "float32"]


@on_x86
@pytest.mark.parametrize(("rows", "expected"), [(8, "packed float32"), (128, "prepacked float32")])
def test_on_a_few_rows_packed_weights_win_a_near_tie(rows, expected, monkeypatch):
    Machine(monkeypatch, packed=1.8, prepacked_float32=2)
    assert kernels_of(Mlp(64), rows)[0] == [expected] * 3
