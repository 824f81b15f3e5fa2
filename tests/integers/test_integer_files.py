"""Each scheme in each runtime: the stock loader runs the planned kernel, and it gives what the module does."""

import copy
import json
import os
import subprocess
import sys
from collections import Counter

import numpy
import onnx
import onnxruntime
import pytest
import torch
from integer_models import WIDTH, WORDS, image_model, images, plan_with, text_model, texts, with_scheme
from loaders import load
from oracle import relative_error, watch
from packaging.version import Version
from torch import nn

import castplan
from castplan.base.openvino_import import import_openvino

pytestmark = [pytest.mark.lengthy, pytest.mark.usefixtures("reload_here")]

SUFFIXES = {"onnxruntime": ".onnx", "openvino": ".xml", "native": ".pt"}
IN_BYTES = ["int8 by token", "rotated int8 with fixed scales"]
slow = pytest.mark.slow
# Before 2026.5, OpenVINO drops the mark of a layer with integer weights, which then has the CPU's default arithmetic.
KEEPS_MARKS = Version(import_openvino().get_version().partition("-")[0]) >= Version("2026.5")
DEFAULT_ARITHMETIC = import_openvino().Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
ON_FLOATS = "f32" if KEEPS_MARKS else DEFAULT_ARITHMETIC


def saved_with(tmp_path, target, scheme, kernel="default", build=text_model, samples=texts):
    model = build(width=128) if "wide" in scheme else build()
    result = with_scheme(model, samples(), target, scheme, kernel)
    return model, result, result.save(tmp_path / f"m{SUFFIXES[target]}").path


def assert_is_the_module(model, result, path, x, limit):
    """A runtime that lacked a part of the scheme would be as far from the module as FP32 is."""
    error = relative_error(model(x), load(path)(x))
    assert 1e-4 < error < limit
    assert relative_error(result.module(x), load(path)(x)) < 0.6 * error


def optimised_ops(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def compiled_products(path):
    """The kind of each product in OpenVINO's own graph, with the types of its input and its weights."""
    layers = import_openvino().compile_model(path, "CPU").get_runtime_model().get_ordered_ops()
    kinds = ((layer.get_rt_info()["layerType"].astype(str), layer) for layer in layers)
    return Counter(
        (kind, *(layer.get_input_element_type(port).get_type_name() for port in (0, 1)))
        for kind, layer in kinds
        if kind in ("FullyConnected", "Convolution", "MatMul")
    )


@pytest.mark.parametrize(
    ("scheme", "op", "limit"),
    [
        ("int8 by token", "MatMulIntegerToFloat", 0.03),
        ("rotated int8 with fixed scales", "MatMulIntegerToFloat", 0.03),
        ("int8 by group", "MatMulNBits", 0.02),
        ("int4 by group", "MatMulNBits", 0.25),
        ("int4 by wide group", "MatMulNBits", 0.3),
    ],
)
def test_onnx_runtime(tmp_path, scheme, op, limit):
    if scheme == "int8 by group" and Version(onnxruntime.__version__) < Version("1.23"):
        with pytest.raises(castplan.CastplanError, match=r"needs ONNX Runtime 1\.23 or newer"):
            saved_with(tmp_path, "onnxruntime", scheme)
        return
    model, result, path = saved_with(tmp_path, "onnxruntime", scheme)
    assert_is_the_module(model, result, path, texts(rows=3, length=9, seed=2)[0], limit)
    assert optimised_ops(path)[op] == 4
    tables = [weight for weight in onnx.load(path).graph.initializer if weight.dims[:1] == [WORDS]]
    assert sum(len(weight.raw_data) >= WORDS * WIDTH // 2 for weight in tables) == 1  # It is tied to the head.


@pytest.mark.parametrize(
    ("scheme", "kernel", "product", "limit"),
    [
        ("int8 by token", "default", ("FullyConnected", "u8", "i8"), 0.03),
        ("rotated int8 by token", "convolution", ("Convolution", "u8", "i8"), 0.03),
        ("int8 with fixed scales", "convolution", ("Convolution", "u8", "i8"), 0.04),
        pytest.param("rotated int8 with fixed scales", "default", ("FullyConnected", "u8", "i8"), 0.03, marks=slow),
        ("int8 by row and group", "default", ("FullyConnected", "f32", "i8"), 0.02),
        pytest.param("int8 by group", "default", ("FullyConnected", "f32", "i8"), 0.02, marks=slow),
        ("int4 by group", "default", ("FullyConnected", "f32", "i4"), 0.25),
        pytest.param("int4 by wide group", "default", ("FullyConnected", "f32", "i4"), 0.3, marks=slow),
        ("int4 by row and group", "default", ("FullyConnected", "f32", "i4"), 0.3),
    ],
)
def test_openvino(tmp_path, scheme, kernel, product, limit):
    model, result, path = saved_with(tmp_path, "openvino", scheme, kernel)
    x = texts(rows=3, length=9, seed=2)[0]
    if product[1] == "u8":
        assert_is_the_module(model, result, path, x, limit)
    assert relative_error(model(x), load(path)(x)) < limit
    as_signed = Counter({(*key[:2], key[2].replace("u", "i")): n for key, n in compiled_products(path).items()})
    assert as_signed[product[0], ON_FLOATS if product[1] == "f32" else product[1], product[2]] == 4
    tables = path.with_suffix(".bin").read_bytes().count(bytes(_stored_table(result, scheme)))
    assert tables == 1
    assert load(path)(torch.full((1, 2), WORDS))[0].isnan().all()


def _stored_table(result, scheme):
    stored = next(
        value
        for name, value in result.module.state_dict().items()
        if name.endswith(scheme.replace(" ", "_")) and len(value) == WORDS
    )
    return (stored ^ 0x88 if stored.dtype == torch.uint8 else stored).numpy().data


def test_openvinos_convolutions(tmp_path):
    model, result, path = saved_with(tmp_path, "openvino", "int8 with fixed scales", build=image_model, samples=images)
    assert_is_the_module(model, result, path, images(side=15, seed=2)[0], 0.04)
    assert compiled_products(path) == {("Convolution", "u8", "i8"): 2}


def odd_convolutions():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 9, (3, 2), (1, 2), (2, 1), (2, 1)), nn.ReLU(), nn.Conv2d(9, 16, 1, 2, bias=False)]
    return nn.Sequential(*layers, nn.Conv2d(16, 8, 3, padding=1)).eval().requires_grad_(False)


def test_onnx_runtimes_convolutions(tmp_path):
    scheme, x = "int8 with fixed scales", images(side=15, seed=2)[0]
    model, result, path = saved_with(tmp_path, "onnxruntime", scheme, build=odd_convolutions, samples=images)
    assert_is_the_module(model, result, path, x, 0.04)
    assert optimised_ops(path)["MatMulIntegerToFloat"] == 3


def test_torchs_convolutions(tmp_path):
    scheme, x = "int8 with fixed scales", images(side=15, seed=2)[0]
    model, result, path = saved_with(tmp_path, "native", scheme, "prepacked-int8", odd_convolutions, images)
    plain = with_scheme(model, images(), "openvino", scheme).module
    served = castplan.apply(odd_convolutions(), result.plan, samples=images())
    for module in (load(path), served, copy.deepcopy(served)):
        assert 1e-4 < relative_error(model(x), module(x)) < 0.04
        assert relative_error(plain(x), module(x)) < 1e-3
        assert watch(module, x).count("qlinear_pointwise") == 3
    assert served(x).is_contiguous()


@pytest.mark.parametrize("scheme", IN_BYTES)
def test_torch(tmp_path, scheme):
    model, result, path = saved_with(tmp_path, "native", scheme, "prepacked-int8")
    x = texts(rows=3, length=9, seed=2)[0]
    assert 1e-4 < relative_error(model(x), load(path)(x)) < 0.03
    assert relative_error(result.module(x), load(path)(x)) < 1e-5
    kernels = watch(load(path), x)
    assert kernels.count("qlinear_pointwise") == 4
    assert kernels.count("_to_copy") <= 3 + 2  # Two layers share their bytes, and the lookup casts too.


@pytest.mark.parametrize(("dtype", "bits"), [("int8", 8), ("int4", 4.5)])
def test_generic_files_are_small_and_standard(tmp_path, dtype, bits):
    model = nn.Sequential(nn.Embedding(512, 256), nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)).eval()
    result, x = castplan.convert(model, texts(), dtype=dtype, tolerance=0.3), texts(seed=2)[0]
    weights = sum(weight.numel() for weight in model.parameters())
    for suffix in (".onnx", ".pt2", ".pt", ".xml"):
        saved = result.save(tmp_path / f"m{suffix}")
        assert saved.size < weights * bits / 8 + 150_000
        assert relative_error(result.module(x), load(saved.path)(x)) < 1e-2 * (1 if suffix == ".xml" else 1e-2)
        assert relative_error(model(x), load(saved.path)(x)) < 0.3
    assert {node.domain for node in onnx.load(tmp_path / "m.onnx").graph.node} == {""}
    with pytest.raises(castplan.CastplanError, match=f"float schemes alone, and this result has {dtype}"):
        result.save(tmp_path / "m.so", "tvm")


@pytest.mark.parametrize(
    ("target", "kernel"), [("onnxruntime", "default"), ("openvino", "convolution"), ("native", "prepacked-int8")]
)
def test_a_rows_answer_is_its_own_and_a_row_of_zeros_has_one(tmp_path, target, kernel):
    def rows(count=4):
        return [torch.randn(40, 64) for _ in range(count)]

    def build():
        return nn.Linear(64, 32).eval()

    model, _, path = saved_with(tmp_path, target, "int8 by token", kernel, build, rows)
    x = torch.randn(3, 64) * torch.tensor([[1], [1e4], [0]])
    together, alone = (torch.as_tensor(load(path)(part)[0]).reshape(-1, 32) for part in (x, x[:1]))
    assert torch.allclose(together[0], alone[0], atol=1e-5)
    last = load(path)(x[2:])[0].flatten()
    assert relative_error(model.bias, last) < 0.02


HELD_TO_AVX2 = """
import json, pathlib, sys, torch
from loaders import load
results = (load(pathlib.Path(path))(torch.full((64, 64), 9.0))[0] for path in sys.argv[1:])
print(json.dumps([result.flatten()[:32].tolist() for result in results]))
"""


def test_bytes_do_not_saturate_without_vnni(tmp_path):
    """Every weight is large and positive, and every input is the largest byte."""

    def build():
        layer = nn.Linear(64, 32, bias=False).eval().requires_grad_(False)
        layer.weight.uniform_(0.9, 1)
        return layer

    def rows():
        return [torch.randn(40, 64) for _ in range(4)]

    paths, expected = [], []
    for number, (target, kernel) in enumerate(
        [("openvino", "convolution"), ("openvino", "default"), ("native", "prepacked-int8"), ("onnxruntime", "default")]
    ):
        (folder := tmp_path / str(number)).mkdir()
        model, _, path = saved_with(folder, target, "int8 by token", kernel, build, rows)
        paths.append(str(path))
        expected.append(model(torch.full((64,), 9.0)))
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", HELD_TO_AVX2, *paths], env=environment, capture_output=True, check=True
    )
    assert relative_error(expected, list(torch.tensor(json.loads(done.stdout)))) < 0.01


@pytest.mark.parametrize(
    ("target", "scheme", "opset"),
    [
        ("onnxruntime", "rotated int8 by token", 17),
        ("openvino", "int8 with fixed scales", 11),
        ("generic", "int4 weights", 13),
    ],
)
def test_an_onnx_file_as_the_model(tmp_path, target, scheme, opset):
    def weight(name, *shape):
        return onnx.numpy_helper.from_array(
            numpy.random.default_rng(len(name)).normal(size=shape).astype("f") / 8, name
        )

    nodes = [
        onnx.helper.make_node("Gather", ["table", "tokens"], ["rows"]),
        onnx.helper.make_node("Gemm", ["rows", "up", "bias"], ["wide"], transB=1),
        onnx.helper.make_node("Relu", ["wide"], ["inner"]),
        onnx.helper.make_node("Gemm", ["inner", "down_"], ["narrow"]),
        onnx.helper.make_node("Gemm", ["narrow", "table"], ["y"], transB=1),
    ]
    weights = [weight("table", WORDS, 64), weight("up", 128, 64), weight("bias", 128), weight("down_", 128, 64)]
    ends = [[onnx.helper.make_tensor_value_info(*each)] for each in (("tokens", 7, ["n"]), ("y", 1, ["n", WORDS]))]
    graph = onnx.helper.make_graph(nodes, "g", *ends, weights)
    path = tmp_path / "fp32.onnx"
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=8), path)
    result = with_scheme(path, [batch.flatten() for batch in texts()], target, scheme)
    saved, x = result.save(tmp_path / f"m{SUFFIXES.get(target, '.onnx')}"), texts(seed=2)[0].flatten()
    error = relative_error(load(path)(x), load(saved.path)(x))
    assert 1e-3 < error < (0.3 if "int4" in scheme else 0.05)
    assert relative_error(result.module(x), load(saved.path)(x)) < 0.6 * error
    assert result.report.weight_bytes < 0.45 * result.report.fp32_weight_bytes


def test_a_runtime_that_is_too_old_names_the_version(tmp_path, monkeypatch):
    monkeypatch.setattr("castplan.backends.onnxruntime.integers.VERSION", "1.21.0")
    result = castplan.convert(
        text_model(), texts(), plan=plan_with(text_model(), texts(), "onnxruntime", "int8 by group")
    )
    with pytest.raises(castplan.CastplanError, match=r"needs ONNX Runtime 1\.23 or newer, and this is 1\.21"):
        result.save(tmp_path / "m.onnx")
