"""The results of `native`, with the real clock or with kernels that a plan gives. test_choices.py has its choices."""

import copy
import platform

import pytest
import torch
from machines import Machine
from models import Cancelling, Mlp, Wrapped, noise, scaled
from oracle import error_of, relative_error, watch
from plans import PACKED, PREPACKED, Linears, Residual, native_plan, with_kernel
from torch import nn

import castplan

needs_packing = pytest.mark.skipif(platform.machine() != "x86_64", reason="packed weights need an x86 CPU")


@pytest.mark.parametrize("dtype", ["auto", "float16", "bfloat16"])
def test_holds_the_tolerance_and_its_plan_reproduces_it(dtype, tmp_path):
    model, samples = Mlp(768), noise(8, 768)
    result = castplan.convert(model, samples, target="native", dtype=dtype)
    assert max(error_of(result.module, model, x) for x in samples) <= 1e-2
    assert all(decision.reason for decision in result.plan.ops if not decision.lowered)
    kernels, layers = watch(result.module, samples[0]), [op for op in result.plan.ops if op.key.name == "aten::linear"]
    names = {"addmm": "default", "linear_dynamic_fp16": PACKED, "_linear_pointwise": PREPACKED}
    names["qlinear_pointwise"] = "prepacked-int8"  # By a real clock, bytes may win too.
    ran = [(names[name], floats[0].dtype) for name, floats, _ in kernels.calls if name in names]
    assert ran == [(op.kernel, getattr(torch, op.dtype)) for op in layers]

    result.plan.save(tmp_path / "plan.json")
    again = castplan.convert(model, samples, plan=tmp_path / "plan.json")
    assert torch.equal(again.module(samples[0]), result.module(samples[0]))


def test_pins_and_ranges_hold_for_packed_weights_too(monkeypatch):
    Machine(monkeypatch, packed=3)

    def forward(m, x):
        return m.huge(x), m.pinned(x), m.plain(x)

    model = Wrapped(
        forward, huge=scaled(nn.Linear(768, 2048), 1e8), pinned=nn.Linear(768, 2048), plain=nn.Linear(768, 2048)
    )
    module = castplan.convert(model, noise(8, 768), target="native", dtype="float16", keep_fp32="pinned").module
    kernels = watch(module, x := torch.randn(8, 768))
    assert relative_error(model(x)[:2], kernels.outputs[:2]) < 1e-5
    assert kernels.count("linear_dynamic_fp16") == (platform.machine() == "x86_64")


def test_a_tolerance_that_no_low_kernel_holds(monkeypatch):
    Machine(monkeypatch, packed=2, float16=3)
    model = Mlp(768)
    result = castplan.convert(model, noise(8, 768), target="native", tolerance=1e-7)
    assert error_of(result.module, model, torch.randn(8, 768)) == 0
    assert str(result.report).startswith("Nothing could be lowered")
    assert "No op holds the tolerance with float16 kernels" in str(result.report)


def test_force_low_holds_even_where_it_is_slower():
    model = Cancelling()
    module = castplan.convert(model, noise(4, 16), target="native", dtype="float16", force_low="last").module
    assert watch(module, torch.randn(4, 16)).dtypes_with(model.last.weight) == {torch.float16}


def test_with_nothing_to_gain_the_result_is_a_copy_of_the_model(tmp_path):
    model = nn.Sequential(nn.LayerNorm(8), nn.Tanh())
    result = castplan.convert(model, noise(4, 8), target="native")
    assert type(result.module) is nn.Sequential
    assert result.module is not model
    assert "no matmul, convolution or attention to speed up" in str(result.report)
    assert result.save(tmp_path / "m.pt2").error == 0


@pytest.fixture
def packed():
    model, samples = Linears(), noise(2, 3, 16)
    return model, with_kernel(model, samples, PACKED)


@needs_packing
def test_packed_weights_replace_the_fp32_ones(packed):
    model, result = packed
    x = torch.randn(3, 7, 16).transpose(0, 1)
    assert watch(result.module, x).count("linear_dynamic_fp16") == 4
    assert 0 < error_of(result.module, model, x) < 1e-3
    assert sum(tensor.nbytes for tensor in result.module.state_dict().values()) == result.report.weight_bytes


@needs_packing
def test_a_packed_module_is_copied_and_reloaded(packed):
    module, x = packed[1].module, torch.randn(2, 3, 16)
    twin = copy.deepcopy(module)
    twin.load_state_dict({name: torch.zeros_like(tensor) for name, tensor in module.state_dict().items()})
    assert not twin(x).any()
    twin.load_state_dict(module.state_dict())
    assert torch.equal(twin(x), module(x))


@needs_packing
def test_a_packed_module_says_why_it_cannot_be_exported_or_moved(packed, tmp_path):
    result = packed[1]
    for action in (lambda: result.save(tmp_path / "m.pt2"), lambda: result.module.to("meta")):
        with pytest.raises(castplan.CastplanError, match=r'packed.*target="generic"'):
            action()
    assert not list(tmp_path.iterdir())


@needs_packing
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_prepacked_kernels_fuse_what_follows_them(dtype, limit, tmp_path):
    if dtype == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 kernels for this CPU")

    def change(op):
        kernel = PREPACKED if op.key.name in ("aten::conv2d", "aten::linear") else op.kernel
        return {"dtype": dtype if op.lowered else op.dtype, "kernel": kernel}

    model, samples, x = Residual().eval(), noise(2, 3, 8, 8), torch.randn(3, 3, 12, 10)
    native_plan(model, samples, change).save(tmp_path / "plan.json")
    module = castplan.convert(model, samples, plan=tmp_path / "plan.json").module
    kernels = watch(module, x)
    assert (kernels.count("_convolution_pointwise"), kernels.count("_linear_pointwise")) == (3, 1)
    assert not any(map(kernels.count, ("relu_", "add_", "gelu", "native_batch_norm", "convolution")))
    assert kernels.outputs[0].is_contiguous()
    with castplan.audit(module) as audit:
        module(x)
    assert audit.low_share == (dtype == "bfloat16")
    assert error_of(module, model, x) < limit
    assert error_of(copy.deepcopy(module), module, x) == 0


def test_a_residual_sum_is_fused_into_its_linear_layer():
    model, x = Linears().eval(), torch.randn(5, 1, 16)
    module = with_kernel(model, noise(2, 3, 16), PREPACKED).module
    assert (watch(model, x).count("add"), watch(module, x).count("add")) == (1, 0)
    assert error_of(module, model, x) < 1e-5


def test_float16_and_bfloat16_in_one_plan(tmp_path):
    model, samples = Mlp(), noise(4, 16)
    plan = native_plan(model, samples, lambda op: {"dtype": "float16"} if op.key.module == "head" else {})
    plan.save(tmp_path / "plan.json")
    for module in (
        castplan.convert(model, samples, plan=tmp_path / "plan.json").module,
        castplan.apply(model, castplan.convert(model, samples, plan=plan).plan),
    ):
        kernels = watch(module, samples[0])
        assert kernels.dtypes_with(model.head.weight) == {torch.float16}
        assert kernels.dtypes_with(model.body[0].weight) == {torch.bfloat16}
        assert error_of(module, model, samples[0]) < 2e-2


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "verdict"), [(2, "The result is compiled"), (1, "The compiled code is not used")])
def test_compiled_code_is_kept_only_if_it_is_faster(gain, verdict, monkeypatch):
    machine = Machine(monkeypatch)
    compare = machine.compare
    machine.compare = lambda calls, *args, **kwargs: (
        {"compiled": 1, "plain": gain} if "compiled" in calls else compare(calls, *args, **kwargs)
    )
    model, samples = Mlp(64), noise(8, 64, count=1)
    result = castplan.convert(model, samples, target="native", compile=True)
    assert error_of(result.module, model, torch.randn(8, 64)) <= 1e-2
    assert verdict in str(result.report)
    assert any(hasattr(module, "_orig_mod") for module in result.module.modules()) == (gain > 1)
    with pytest.raises(castplan.CastplanError, match='is for target="native"'):
        castplan.convert(model, samples, compile=True)
