"""The options of `convert`, and the module that it returns."""

import copy
import inspect
import io
import random
import subprocess
import sys
import threading

import pytest
import torch
from models import Cancelling, Mlp, Wrapped, noise
from oracle import error_of, relative_error, watch, weight_bytes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import castplan


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, "float16", "bfloat16"])
def test_dtype(dtype):
    model = Mlp(64)
    result = castplan.convert(model, noise(8, 64), dtype=dtype)
    low = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    assert watch(result.module, torch.randn(8, 64)).dtypes("addmm") == {low}
    assert result.report.weight_bytes == weight_bytes(result.module) < 0.51 * weight_bytes(model)
    assert result.report.lowered_share == 1


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: (x,),
        lambda x: {"x": x},
        lambda x: [x, (x,), [x], {"x": x}],
        lambda x: iter([x, x]),
        lambda x: DataLoader(TensorDataset(x), batch_size=3),
    ],
)
def test_forms_of_samples(form):
    model = Mlp()
    assert 0 < error_of(castplan.convert(model, form(torch.randn(4, 16))).module, model, torch.randn(5, 16)) < 1e-2


def test_a_loader_that_reuses_its_buffer():
    def batches():
        buffer = torch.empty(4, 16)
        for gain in (1e6, 1):
            yield buffer.copy_(torch.randn(4, 16) * gain)

    model = Mlp()
    assert error_of(castplan.convert(model, batches()).module, model, torch.randn(4, 16) * 1e6) < 1e-2


@pytest.mark.parametrize(
    "selector",
    [
        lambda model: "body",
        lambda model: "body.*",
        lambda model: ["body.0", "body.2"],
        lambda model: nn.Sequential,
        lambda model: "Sequential",
        lambda model: model.body,
    ],
)
def test_keep_fp32_selectors(selector):
    model = Mlp()
    result = castplan.convert(model, noise(4, 16), keep_fp32=selector(model))
    kernels = watch(result.module, torch.randn(4, 16))
    assert kernels.dtypes_with(model.body[0].weight) == kernels.dtypes_with(model.body[2].weight) == {torch.float32}
    assert kernels.dtypes_with(model.head.weight) == {torch.float16}


def test_selectors_by_op_name_and_by_class_of_an_exported_program():
    program = torch.export.export(Mlp(), (torch.randn(4, 16),))
    module = castplan.convert(program, noise(4, 16), keep_fp32="aten::relu", force_low=nn.LayerNorm).module
    kernels = watch(module, torch.randn(4, 16))
    assert kernels.dtypes("relu") == {torch.float32}
    assert kernels.dtypes("native_layer_norm") == {torch.float16}


def test_keep_fp32_on_a_layer_that_is_used_functionally():
    model = nn.MultiheadAttention(8, 2).eval()
    batch = tuple(noise(3, 2, 8))
    state = castplan.convert(model, batch, keep_fp32="out_proj").module.state_dict()
    assert (state["out_proj.weight"].dtype, state["in_proj_weight"].dtype) == (torch.float32, torch.float16)


def test_keep_fp32_on_a_layer_with_two_names():
    layer = nn.Linear(8, 8)
    model = Wrapped(lambda m, x: m.other(m.one(x)), one=layer, other=layer)
    for name in ("one", "other"):
        assert error_of(castplan.convert(model, noise(4, 8), keep_fp32=name).module, model, torch.randn(4, 8)) == 0


def test_io_low():
    model = Mlp()
    module = castplan.convert(model, noise(4, 16), io="low").module
    x = torch.randn(4, 16)
    kernels = watch(module, x.half())
    assert kernels.outputs.dtype == torch.float16
    assert kernels.count("_to_copy") == 0
    assert relative_error(model(x), kernels.outputs) < 1e-2
    assert torch.equal(module(x), kernels.outputs)


def test_io_low_keeps_a_pinned_end_fp32():
    module = castplan.convert(Mlp(), noise(4, 16), io="low", keep_fp32="head").module
    assert module(torch.randn(4, 16).half()).dtype == torch.float32


def test_a_metric_function_sees_the_outputs_in_their_structure():
    model = Wrapped(lambda m, x: {"scores": m.inner(x)}, inner=Cancelling())
    samples = noise(4, 16)

    def largest_gap(reference, outputs):
        return (reference["scores"] - outputs["scores"]).abs().max()

    result = castplan.convert(model, samples, metric=largest_gap, tolerance=2e-3)
    assert 0 < result.report.error == max(largest_gap(model(x), result.module(x)) for x in samples) <= 2e-3


def test_the_model_and_the_callers_state_are_left_alone():
    def forward(m, x):
        m.seen.append(1)
        m.calls += 1
        return m.inner(x + 0 * torch.randn_like(x))

    model = Wrapped(forward, inner=Cancelling(), seen=[], calls=0).train()
    weights, samples = (
        copy.deepcopy(model.state_dict()),
        DataLoader(torch.randn(8, 16), batch_size=4, shuffle=True),
    )
    generators = torch.get_rng_state(), random.getstate()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        module = castplan.convert(model, samples).module
        assert torch.is_autocast_enabled("cpu")
    assert torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]
    assert (model.seen, model.calls, model.training) == ([], 0, True)
    assert all(torch.equal(weights[name], tensor) for name, tensor in model.state_dict().items())
    assert all(weight.requires_grad for weight in model.parameters())
    assert not {w.data_ptr() for w in model.parameters()} & {w.data_ptr() for w in module.parameters()}
    assert error_of(module, model, torch.randn(4, 16)) < 1e-2


def test_under_inference_mode():
    with torch.inference_mode():
        model = nn.Sequential(Mlp(), nn.BatchNorm1d(4)).eval()
        module = castplan.convert(model, noise(4, 16)).module
    assert 0 < error_of(module, model, torch.randn(4, 16)) < 1e-2


def test_the_result_ignores_autocast():
    module = castplan.convert(Cancelling(), noise(4, 16)).module
    x = torch.randn(4, 16)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        inside = module(x)
    assert torch.equal(inside, module(x))


def test_the_result_is_an_ordinary_module():
    model = Mlp()
    module = castplan.convert(model, noise(4, 16)).module
    x = torch.randn(4, 16)
    assert module.eval() is module.to("cpu") is module
    assert inspect.signature(module.forward) == inspect.signature(model.forward)
    assert module.state_dict().keys() == model.state_dict().keys()

    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    twins = [
        copy.deepcopy(module),
        torch.load(file, weights_only=False),
        torch.compile(module, backend="eager", fullgraph=True),
        torch.export.export(module, (x,)).module(),
    ]
    expected = module(x)
    assert all(torch.equal(twin(x), expected) for twin in twins)
    twins[0].head.weight.zero_()
    assert torch.equal(module(x), expected)
    assert not torch.equal(twins[0](x), expected)


def with_factories():
    return Wrapped(
        lambda m, x: m.layer(x + torch.arange(8, device=x.device) / 8 + torch.tensor(0.5)),
        layer=nn.Linear(8, 8),
    )


def test_the_result_moves_with_the_devices_written_in_its_graph():
    module = castplan.convert(with_factories(), noise(4, 8)).module
    moved = copy.deepcopy(module).to("meta")
    assert moved(torch.randn(4, 8, device="meta")).is_meta
    assert module(torch.randn(4, 8)).is_cpu


WITH_NO_EXTRA = """
import sys
extras = "onnx onnx_ir onnxruntime onnxscript openvino tvm tvm_ffi ml_dtypes pyarrow transformers huggingface_hub PIL"
sys.modules.update(dict.fromkeys(extras.split()))
import castplan, castplan.cli.check, castplan.cli.convert, castplan.cli.demo, castplan.cli.doctor, torch
model, samples = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()), list(torch.randn(4, 8, 64))
assert castplan.convert(model, samples).save("m.pt2").error < 1e-2
assert castplan.convert(model, samples, dtype="int8", tolerance=0.1).report.weight_ratio < 0.4
"""


@pytest.mark.lengthy
def test_converting_and_saving_need_no_extra(tmp_path):
    subprocess.run([sys.executable, "-c", WITH_NO_EXTRA], cwd=tmp_path, check=True)


def test_the_log_tells_of_trials_and_of_caught_exceptions(caplog):
    model = Cancelling()
    model.lock = threading.Lock()  # So it cannot be copied, which `native` tries.
    with caplog.at_level("DEBUG", "castplan"):
        castplan.convert(model, noise(4, 16))
        castplan.convert(model, noise(4, 16), target="native", tolerance=0)
    assert any(record.message.startswith("A trial of") for record in caplog.records)
    assert any("cannot be copied" in record.message and record.exc_info[0] is TypeError for record in caplog.records)


def test_the_page_of_a_model_with_a_pin_of_its_own():
    model = Mlp()
    castplan.keep_fp32(model, "head")
    assert "a pin on the model" in castplan.convert(model, noise(4, 16)).report.to_html()
