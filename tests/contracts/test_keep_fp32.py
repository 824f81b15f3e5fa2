"""`castplan.keep_fp32`: one pin, in every mode."""

import copy
import io
import pickle

import onnx
import pytest
import torch
from models import Mlp, Wrapped, noise
from oracle import Kernels, relative_error, watch
from torch import nn

import castplan
from castplan import CastplanError

FP32, HALF = torch.float32, torch.float16


def autocast(**options):
    return torch.autocast("cpu", HALF, **options)


def pinned():
    model = Mlp().eval()
    castplan.keep_fp32(model, "body.2")
    return model


def assert_pinned(module, model):
    kernels = watch(module, torch.randn(3, 16))
    assert kernels.dtypes_with(model.body[2].weight) == {FP32}
    assert kernels.dtypes_with(model.body[0].weight) == kernels.dtypes_with(model.head.weight) == {HALF}


@pytest.mark.parametrize("selector", ["body.2", "body.[2]", lambda model: model.body[2]])
def test_holds_under_autocast_until_removed(selector):
    model = Mlp()
    keys, attributes = list(model.state_dict()), set(vars(model.body[2]))
    handle = castplan.keep_fp32(model, selector(model) if callable(selector) else selector)
    assert list(model.state_dict()) == keys
    assert type(model.body[2]) is nn.Linear
    with autocast():
        assert_pinned(model, model)
        handle.remove()
        assert watch(model, torch.randn(3, 16)).dtypes("addmm") == {HALF}
    assert set(vars(model.body[2])) == attributes


def test_two_pins_are_removed_one_by_one():
    model = Mlp()
    first, second = castplan.keep_fp32(model, "body.2"), castplan.keep_fp32(model, "body.2")
    first.remove()
    with autocast():
        assert_pinned(model, model)
        second.remove()
        assert watch(model, torch.randn(3, 16)).dtypes("addmm") == {HALF}


@pytest.mark.parametrize("inside", [False, True])
def test_backward_is_fp32_even_inside_the_autocast_block(inside):
    model = pinned()
    with autocast():
        loss = model(torch.randn(3, 16)).float().square().sum()
    with autocast(enabled=inside), Kernels() as kernels:
        loss.backward()
    dtypes = [floats[0].dtype for name, floats, _ in kernels.calls if name == "mm"]
    assert dtypes == [HALF, HALF, FP32, FP32, HALF]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_pinned_and_uses_its_own_weights(duplicate):
    twin = duplicate(pinned())
    nn.init.normal_(twin.body[2].weight)
    with autocast():
        assert_pinned(twin, twin)


@pytest.mark.parametrize("selector", ["body.2", nn.Linear, "aten::linear"])
def test_compiles_as_one_graph(selector):
    model, x = Mlp().eval(), torch.randn(3, 16)
    castplan.keep_fp32(model, selector)
    torch.compiler.reset()
    with autocast():
        assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


def test_a_compiled_backward_is_fp32():
    model = pinned()
    torch.compiler.reset()
    with torch._functorch.config.patch(backward_pass_autocast="same_as_forward"), autocast():
        loss = torch.compile(model, backend="aot_eager", fullgraph=True)(torch.randn(3, 16)).float().sum()
    with Kernels() as kernels:
        loss.backward()
    assert [floats[0].dtype for name, floats, _ in kernels.calls if name == "mm"] == [HALF, HALF, FP32, FP32, HALF]


def test_an_op_name_pins_that_op_alone():
    model = Wrapped(lambda m, x: (h := m.layer(x)) @ h.T, layer=nn.Linear(8, 8))
    castplan.keep_fp32(model, "aten::matmul")
    with autocast():
        eager = watch(model, torch.randn(3, 8))
    converted = watch(castplan.convert(model, noise(3, 8)).module, torch.randn(3, 8))
    for kernels in (eager, converted):
        assert (kernels.dtypes("addmm"), kernels.dtypes("mm")) == ({HALF}, {FP32})


def test_half_leaves_the_weights_and_the_model_runs():
    model, x = pinned(), torch.randn(3, 16)
    expected, weight = model(x), model.body[2].weight.clone()
    kernels = watch(model.half(), x.half())
    assert torch.equal(model.body[2].weight, weight)
    assert kernels.dtypes_with(weight) == {FP32}
    assert relative_error(expected, kernels.outputs) < 1e-2
    assert model.float()(x).dtype == FP32


def test_a_layer_that_is_already_half_computes_in_fp32_and_keeps_its_statistics():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 2)).half()
    castplan.keep_fp32(model, "1")
    with Kernels() as kernels:
        model(torch.randn(8, 4).half()).sum().backward()
    assert kernels.dtypes_with(model[1][0].weight) == kernels.dtypes("native_batch_norm") == {FP32}
    assert model[1][0].weight.grad.dtype == HALF
    assert model[1][1].running_mean.any()


def test_reaches_containers_and_fused_layers():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = Wrapped(lambda m, x: m.heads[0](m.layer(x)), layer=layer, heads=nn.ModuleList([nn.Linear(16, 3)]))
    castplan.keep_fp32(model, "heads", "layer.linear2", "*.out_proj")
    with autocast():
        kernels = watch(model, torch.randn(2, 5, 16))
    for weight in (model.heads[0].weight, layer.linear2.weight):
        assert kernels.dtypes_with(weight) == {FP32}
    assert kernels.dtypes("_native_multi_head_attention", "_scaled_dot_product_flash_attention_for_cpu") == {FP32}
    assert kernels.dtypes_with(layer.linear1.weight) == {HALF}


@pytest.mark.parametrize("route", ["module", "exported"])
def test_convert_sees_the_pin(route):
    model, samples = pinned(), noise(3, 16)
    source = model if route == "module" else torch.export.export(model, (samples[0],))
    assert_pinned(castplan.convert(source, samples).module, model)


def test_force_low_and_an_older_plan_cannot_undo_a_pin():
    model, samples = Mlp().eval(), noise(3, 16)
    plan = castplan.convert(model, samples).plan
    castplan.keep_fp32(model, "body.2")
    with pytest.raises(CastplanError, match="both select"):
        castplan.convert(model, samples, force_low="body")
    with pytest.raises(CastplanError, match="a pin or a contract"):
        castplan.convert(model, samples, plan=plan)
    assert_pinned(castplan.apply(model, plan), model)
    with castplan.autocast(model, plan):
        assert_pinned(model, model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_trace_and_freeze_keep_the_pin_and_script_refuses():
    model = pinned()
    with autocast(cache_enabled=False), torch.no_grad():
        traced = torch.jit.trace(model, torch.randn(3, 16))
    for module in (traced, torch.jit.freeze(traced)):
        for _ in range(3):  # the optimiser runs after the first calls
            assert_pinned(module, model)
    with pytest.raises(CastplanError, match=r"cannot keep the keep_fp32 pin on body\.2"):
        torch.jit.script(model)


def matmul_types(proto):
    graph = onnx.shape_inference.infer_shapes(proto).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return [types[node.output[0]] for node in graph.node if node.op_type in ("Gemm", "MatMul")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("lowering", ["autocast", "half"])
def test_stock_onnx_export_keeps_the_pin(dynamo, lowering):
    model, x, file = pinned(), torch.randn(3, 16), io.BytesIO()
    if lowering == "half":
        model, x = model.half(), x.half()
    else:
        model = Wrapped(autocast(cache_enabled=False)(lambda m, x: m.inner(x)), inner=model)
    program = torch.onnx.export(model, (x,), None if dynamo else file, dynamo=dynamo)
    proto = program.model_proto if dynamo else onnx.load_from_string(file.getvalue())
    assert matmul_types(proto) == [onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16]


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("heads", 'Did you mean "head"'),
        (nn.Conv2d, "matches no module"),
        ("aten::softmux", "aten::softmax"),
        (3, "not a selector"),
    ],
)
def test_a_bad_selector_pins_nothing(selector, message):
    model = Mlp()
    with pytest.raises(CastplanError, match=message):
        castplan.keep_fp32(model, "body", selector)
    with autocast():
        assert watch(model, torch.randn(3, 16)).dtypes("addmm") == {HALF}


def test_data_parallel_copies_are_refused():
    with pytest.raises(CastplanError, match="DistributedDataParallel"):
        pinned().body[2]._replicate_for_data_parallel()
