"""Contracts on real C++ kernels: one of each kind, built here, and the `sru` package."""

import os
import sys
import warnings
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from models import Wrapped, noise
from oracle import error_of, relative_error, watch
from torch import nn
from torch.utils import cpp_extension

import castplan

pytestmark = pytest.mark.lengthy

FP32, HALF = torch.float32, torch.float16


@pytest.fixture(scope="module", autouse=True)
def _build_tools(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        # Versions of torch share one cache, where a lock file from 2.14 makes the older ones wait for ever.
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("extensions")))
        yield


@pytest.fixture(scope="module")
def extension():
    source = Path(__file__).with_name("test_contracts_kernels.cpp")
    return cpp_extension.load("castplan_test_kernels", [str(source)], extra_cflags=["-O0"])


def around(kernel):
    parts = {"before": nn.Linear(8, 8), "after": nn.Linear(8, 8), "other": torch.rand(4, 8)}
    return Wrapped(lambda m, x: m.after(kernel(m.before(x), m.other)), **parts)


def under_autocast(model, *inputs):
    with torch.autocast("cpu", HALF):
        return watch(model, *inputs)


@pytest.mark.parametrize(("name", "kind", "in_autocast"), [("gate", "any", {HALF, FP32}), ("blend", "match", {FP32})])
def test_a_kernel_that_accepts_low_inputs_gets_them(extension, name, kind, in_autocast):
    model, x = around(getattr(torch.ops.cpp_kernels, name)), torch.randn(4, 8)
    if kind == "match":
        with pytest.raises(RuntimeError, match="expected scalar type"):
            under_autocast(model, x)
    castplan.op_contract(f"cpp_kernels::{name}", kind)
    assert under_autocast(model, x).dtypes(name) == in_autocast
    module = castplan.convert(model, noise(4, 8)).module
    assert watch(module, x).dtypes(name, "addmm") == {HALF}
    assert error_of(module, model, x) < 1e-2


@pytest.mark.parametrize("binding", ["pybind", "operator"])
def test_an_fp32_kernel_reaches_onnx_through_its_reference(extension, binding, tmp_path):
    kernel = extension.running_sum if binding == "pybind" else torch.ops.cpp_kernels.running_sum
    model, x = around(lambda h, _: kernel(h)), torch.randn(7, 8)
    with pytest.raises(RuntimeError, match="expected scalar type Float"):
        under_autocast(model, x)
    if binding == "pybind":
        kernel = castplan.contract(FP32, reference=lambda x: x.cumsum(-1))(kernel)
    else:
        castplan.op_contract(kernel, FP32, reference=lambda x: x.cumsum(-1))
    expected = watch(model, x).outputs
    assert relative_error(expected, under_autocast(model, x).outputs) < 1e-2

    castplan.convert(model, noise(4, 8)).save(file := tmp_path / "model.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load(file)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    assert {types[node.output[0]] for node in graph.node if node.op_type == "CumSum"} == {onnx.TensorProto.FLOAT}
    assert {types[node.output[0]] for node in graph.node if node.op_type in ("Gemm", "MatMul")} == {
        onnx.TensorProto.FLOAT16
    }
    (output,) = onnxruntime.InferenceSession(file).run(None, {graph.input[0].name: x.numpy()})
    assert relative_error(expected, torch.from_numpy(output)) < 1e-2


def sru_recurrence(u, x, weight, bias, state, mask, length, batch, width, k, activation, skips, scale, is_custom):
    """For the default options, with as many inputs as outputs."""
    (forget_weight, reset_weight), (forget_bias, reset_bias), outputs = weight.view(2, -1), bias.view(2, -1), []
    for gates, skipped in zip(u.view(length, batch, width, k), x * scale, strict=True):
        forget = (gates[..., 1] + forget_weight * state + forget_bias).sigmoid()
        reset = (gates[..., 2] + reset_weight * state + reset_bias).sigmoid()
        state = torch.lerp(gates[..., 0], state, forget)
        outputs.append(torch.lerp(skipped, state, reset))
    return [torch.stack(outputs), state]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_sru():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it looks for CUDA
        import sru

    model, x = sru.SRU(16, 16, num_layers=2).eval(), torch.randn(5, 3, 16)
    expected = watch(model, x).outputs
    with pytest.raises(RuntimeError, match="expected scalar type Float but found Half"):
        under_autocast(model, x)

    castplan.op_contract("sru_cpu::cpu_forward", FP32)
    kernels = under_autocast(model, x)
    assert kernels.dtypes("mm") == {HALF}
    assert relative_error(expected, kernels.outputs) < 1e-2
    with torch.inference_mode(), torch.autocast("cpu", HALF):
        assert relative_error(expected, model(x)) < 1e-2

    for reference in (None, sru_recurrence):  # through TorchScript, then through torch.export
        castplan.op_contract("sru_cpu::cpu_forward", FP32, reference=reference)
        kernels = watch(castplan.convert(model, noise(5, 3, 16)).module, x)
        assert kernels.dtypes("mm") == {HALF}
        assert relative_error(expected, kernels.outputs) < 1e-2
