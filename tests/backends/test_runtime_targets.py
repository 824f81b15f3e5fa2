"""The targets for other runtimes. The files really run there, and a made-up clock says how fast."""

from xml.etree import ElementTree

import onnx
import pytest
import torch
from loaders import load
from machines import Machine
from models import Cancelling, Mlp, Wrapped, noise, scaled
from oracle import error_of, relative_error, watch, weight_bytes
from torch import nn

import castplan
from castplan.backends.writing.job import resized_case
from castplan.base.openvino_import import import_openvino


def stored_dtypes(path):
    matrices = (each for each in onnx.load(path).graph.initializer if len(each.dims) > 1)
    return {onnx.helper.tensor_dtype_to_np_dtype(each.data_type).name for each in matrices}


def test_with_no_faster_arithmetic_the_file_is_half_the_size_and_says_so(tmp_path, monkeypatch):
    Machine(monkeypatch, widened=0.99, torch=0.5)
    model = nn.Sequential(nn.Embedding(500, 128), Mlp(128)).eval()
    result = castplan.convert(model, [torch.randint(500, (2, 9)) for _ in range(3)], target="onnxruntime")
    saved, unseen = result.save(tmp_path / "m.onnx"), torch.randint(500, (5, 3))
    assert saved.path.stat().st_size < 0.53 * weight_bytes(model)
    assert 0 < error_of(load(saved.path), model, unseen) < 1e-3
    assert watch(result.module, unseen).dtypes("addmm", "add", "native_layer_norm") == {torch.float32}
    for words in ("0.99x FP32 in ONNX Runtime (chosen)", "1.98x the speed of FP32 in torch", "computes in FP32"):
        assert words in str(result.report)

    result.plan.save(tmp_path / "plan.json")
    again = castplan.convert(model, unseen, plan=tmp_path / "plan.json")
    assert torch.equal(again.module(unseen), result.module(unseen))
    with pytest.raises(castplan.CastplanError, match="saves only in the onnx format, not as pt2"):
        result.save(tmp_path / "m.pt2")


def test_a_smaller_file_that_is_clearly_slower_loses(tmp_path, monkeypatch):
    Machine(monkeypatch, widened=0.8)
    saved = castplan.convert(Mlp(64), noise(4, 64), target="onnxruntime").save(tmp_path / "m.onnx")
    assert stored_dtypes(saved.path) == {"float32"}


@pytest.mark.parametrize("tolerances", [(5e-2, 1e-2), (1e-2, 5e-2)])
def test_each_tolerance_judges_the_error_at_other_sizes_anew(tolerances, tmp_path, monkeypatch):
    def off_by_two_percent(batch, reference, metric, scales, plan):
        return resized_case(batch, reference * (1.02 if plan.lowers_anything else 1), metric, scales, plan)

    Machine(monkeypatch)
    monkeypatch.setattr("castplan.backends.writing.job.resized_case", off_by_two_percent)
    first = castplan.convert(nn.Linear(64, 64).eval(), noise(4, 64), target="onnxruntime", tolerance=tolerances[0])
    for result, tolerance in zip((first, first.at(tolerance=tolerances[1])), tolerances, strict=True):
        assert result.plan.lowers_anything == (tolerance > 2e-2)
        assert result.save(tmp_path / "m.onnx").error < tolerance


def test_weights_that_float16_cannot_hold_stay_fp32(tmp_path, monkeypatch):
    Machine(monkeypatch)
    parts = {"huge": scaled(nn.Linear(64, 64), 1e7), "kept": nn.Linear(64, 64), "plain": nn.Linear(64, 64)}
    model = Wrapped(lambda m, x: (m.huge(x), m.kept(x), m.plain(x)), **parts)
    module = castplan.convert(model, noise(4, 64), target="onnxruntime", keep_fp32="kept").module
    assert [getattr(module, name).weight.dtype for name in parts] == [torch.float32, torch.float32, torch.float16]


def test_fast_arithmetic_is_used_where_it_holds_the_tolerance(tmp_path, monkeypatch):
    Machine(monkeypatch, float16=3)
    model, samples = Cancelling(), noise(4, 16)
    result = castplan.convert(model, samples, target="onnxruntime")
    dtypes = [floats[0].dtype for name, floats, _ in watch(result.module, samples[0]).calls if name == "addmm"]
    assert dtypes == [torch.float16, torch.float32, torch.float16]
    assert error_of(load(result.save(tmp_path / "m.onnx").path), model, torch.randn(7, 16)) <= 1e-2


def test_a_dtype_that_the_runtime_cannot_load_is_left_out_with_a_note(monkeypatch):
    Machine(monkeypatch, bfloat16=3)
    report = castplan.convert(Mlp(64), noise(4, 64), target="onnxruntime", tolerance=5e-2).report
    assert report.chosen == "float16 weights"
    assert "The candidate with bfloat16 kernels is not used" in str(report)


def test_a_tolerance_that_not_even_the_fp32_file_holds():
    def strict(expected, outputs):
        return 1.0

    with pytest.raises(castplan.ToleranceError, match=r"the onnx file's error is still 1\.0e0"):
        castplan.convert(Mlp(), noise(4, 16), target="onnxruntime", metric=strict)


def weights_in_memory(path):
    layers = import_openvino().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).get_runtime_model()
    matrices = (each for each in layers.get_ordered_ops() if each.get_rt_info()["layerType"] == "FullyConnected")
    return {each.get_input_element_type(1).get_type_name() for each in matrices}


def marked_as_fp32(path):
    return {each.get("type") for each in ElementTree.parse(path).iterfind(".//*[@name='precise']/../..")}


def test_openvino_widens_the_weights_as_it_loads_them_if_that_is_faster(tmp_path, monkeypatch):
    Machine(monkeypatch, widened=0.95, once=1.02)
    model = Mlp(256)
    saved = castplan.convert(model, noise(4, 256), target="openvino").save(tmp_path / "m.xml")
    assert saved.path.with_suffix(".bin").stat().st_size < 0.53 * weight_bytes(model)
    assert weights_in_memory(saved.path) == {"f32"}
    assert "MatMul" in marked_as_fp32(saved.path)
    assert "decompression" not in saved.path.read_text()


@pytest.mark.parametrize("tolerance", [5e-2, 1e-3])
def test_openvinos_own_default_wins_only_within_the_tolerance(tolerance, tmp_path, monkeypatch):
    Machine(monkeypatch, bfloat16=2, throughout=2.5)
    model = nn.Sequential(nn.Linear(16, 64), nn.Softmax(-1), nn.Linear(64, 8), nn.Softmax(-1), nn.Linear(8, 8)).eval()
    options = {"dtype": "bfloat16", "keep_fp32": "3", "tolerance": tolerance}
    result = castplan.convert(model, noise(4, 16), target="openvino", **options)
    softmaxes = [floats[0].dtype for name, floats, _ in watch(result.module, torch.rand(2, 16)).calls if "soft" in name]
    assert softmaxes == [torch.bfloat16 if tolerance == 5e-2 else torch.float32, torch.float32]
    assert ("The candidate with bfloat16 throughout is not used" in str(result.report)) == (tolerance == 1e-3)
    saved = result.save(tmp_path / "m.xml")
    marks = [
        each.find("rt_info") is not None for each in ElementTree.parse(saved.path).iterfind(".//*[@type='SoftMax']")
    ]
    assert marks == [tolerance == 1e-3, True]


def test_a_file_has_the_weights_that_the_module_has_when_it_is_saved(tmp_path, monkeypatch):
    Machine(monkeypatch)
    result = castplan.convert(Mlp(64), noise(4, 64), target="onnxruntime")
    result.module.head.weight = nn.Parameter(torch.zeros_like(result.module.head.weight))
    with pytest.raises(castplan.ToleranceError, match="was not written"):
        result.save(tmp_path / "m.onnx")


def test_a_buffer_that_is_changed_before_saving_reaches_the_file_too(tmp_path, monkeypatch):
    Machine(monkeypatch, widened=2)
    model, x = Wrapped(lambda m, x: m.layer(x) * m.gain, layer=nn.Linear(64, 64)), torch.randn(4, 64)
    model.register_buffer("gain", torch.rand(64) + 1)
    result = castplan.convert(model, x, target="onnxruntime")
    result.module.gain.mul_(2)
    with pytest.raises(castplan.ToleranceError, match="was not written"):
        result.save(tmp_path / "m.onnx")


def test_attention_that_is_written_out_keeps_its_precision_in_openvinos_bfloat16_mode(tmp_path):
    def forward(m, x):
        query, key, value = (part.unflatten(-1, (4, 16)).transpose(1, 2) for part in m.layer(x).chunk(3, -1))
        return ((query @ key.mT).softmax(-1) @ value).transpose(1, 2).flatten(2)

    model = Wrapped(forward, layer=scaled(nn.Linear(64, 192), 3))
    path = castplan.convert(model, noise(2, 24, 64)).save(tmp_path / "m.xml").path
    x = torch.randn(2, 24, 64).numpy()
    exact, low = (
        torch.from_numpy(import_openvino().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": hint})(x)[0])
        for hint in ("f32", "bf16")
    )
    assert relative_error(exact, low) < 1e-4
