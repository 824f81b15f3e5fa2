"""The OpenVINO format, judged with OpenVINO's own loader."""

import dataclasses
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from models import Mlp, Wrapped, noise
from oracle import error_of, weight_bytes
from torch import nn
from torch.nn import functional

import castplan
from castplan.backends.runtimes import runtimes_for
from castplan.backends.writing.formats import format_of
from castplan.base.openvino_import import import_openvino
from castplan.worker.process import Worker

pytestmark = [pytest.mark.lengthy, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]

openvino = import_openvino()

HEAVY = ("FullyConnected", "Convolution", "MatMul", "Subgraph")


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(4000, 64), nn.Embedding(20, 64)
        self.norm, self.mix, self.out = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 80)
        self.back, self.head = nn.Linear(80, 64), nn.Linear(64, 4000, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        x = self.norm(self.words(ids) + self.places.weight[: ids.shape[1]])
        query, key, value = self.mix(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4).unbind()
        x = functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        return {"logits": self.head(self.back(functional.gelu(self.out(x))))}


def words(rows, length):
    return torch.randint(4000, (rows, length))


def with_float16_weights(model, sample, kernel="widened-float16"):
    plan = castplan.convert(model, sample).plan
    ops = tuple(
        dataclasses.replace(op, dtype="float32", kernel=kernel if is_stored_low(op) else "default") for op in plan.ops
    )
    policy = dataclasses.replace(plan.policy, target="openvino")
    return castplan.convert(model, sample, plan=dataclasses.replace(plan, ops=ops, policy=policy))


def is_stored_low(op):
    return op.key.name in ("aten::linear", "aten::conv2d", "aten::embedding")


def load(path):
    compiled = openvino.compile_model(path, "CPU")
    return lambda *inputs: [torch.tensor(x) for x in compiled([each.numpy() for each in inputs]).to_tuple()]


def is_marked(element):
    names = [attribute.get("name") for attribute in element.findall("rt_info/attribute")]
    return "precise" in names or "DisablePrecisionConversion" in names


def fused_layers(path):
    """The layers after the CPU plugin's own fusions. It lowers those without a mark, on a CPU that can."""
    unscrambled = {"CACHE_ENCRYPTION_CALLBACKS": [lambda text: text, lambda text: text]}
    blob = openvino.compile_model(path, "CPU", unscrambled).export_model().getvalue()
    return list(ElementTree.fromstring(blob[blob.rfind(b"<net ") : blob.rfind(b"</net>") + 6]).find("layers"))


def kernels(path):
    layers = openvino.compile_model(path, "CPU").get_runtime_model().get_ordered_ops()
    return [layer.get_rt_info()["layerType"].astype(str) for layer in layers]


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    torch.manual_seed(0)
    model = Language().eval()
    return model, castplan.convert(model, words(2, 9)).save(tmp_path_factory.mktemp("language") / "m.xml")


def test_the_stock_loader_runs_it_at_other_sizes(language):
    model, saved = language
    assert sorted(each.name for each in saved.path.parent.iterdir()) == ["m.bin", "m.xml"]
    assert str(saved.path.parent) not in saved.path.read_text()
    loaded = load(saved.path)
    assert max(error_of(loaded, model, words(*size)) for size in ((1, 1), (3, 20))) < 2e-3
    read = openvino.Core().read_model(saved.path)
    assert [port.get_names() for port in (*read.inputs, *read.outputs)] == [{"ids"}, {"logits"}]


def test_half_the_size_with_the_tied_weight_once(language):
    model, saved = language
    assert saved.path.with_suffix(".bin").stat().st_size < 0.52 * weight_bytes(model)


def test_size_guards_stop_a_call(language):
    with pytest.raises(RuntimeError, match=r"ids: dimension . must"):
        load(language[1].path)(words(1, 21))


def test_attention_may_be_the_output_and_have_no_heads(tmp_path, reload_here):
    model = Wrapped(
        lambda m, x: {"mixed": functional.scaled_dot_product_attention(*m.mix(x).chunk(3, -1))}, mix=nn.Linear(32, 96)
    )
    path = castplan.convert(model.eval(), torch.randn(2, 9, 32)).save(tmp_path / "m.xml").path
    assert openvino.Core().read_model(path).output(0).get_names() == {"mixed"}
    assert error_of(load(path), model, torch.randn(3, 5, 32)) < 5e-3


def test_float16_never_becomes_bfloat16(language):
    saved = language[1]
    assert saved.load_options["INFERENCE_PRECISION_HINT"] == "f32"
    heavy = [layer for layer in fused_layers(saved.path) if layer.get("type") in HEAVY]
    assert len(heavy) >= 5
    assert all(map(is_marked, heavy))
    assert kernels(saved.path).count("FullyConnected") == 4


@pytest.mark.parametrize("fixed_to", [None, [2, 9]])
def test_weights_that_are_widened_once_keep_their_marks(fixed_to, language, tmp_path, reload_here):
    saved = with_float16_weights(language[0], words(2, 9), "widened-float16-once").save(tmp_path / "m.xml")
    assert saved.path.with_suffix(".bin").stat().st_size < 0.52 * weight_bytes(language[0])
    read = openvino.Core().read_model(saved.path)
    if fixed_to:  # Users do this for speed, and OpenVINO then removes more layers.
        read.reshape(fixed_to)
    assert [is_marked(layer) for layer in fused_layers(read) if layer.get("type") == "FullyConnected"] == [True] * 4


def test_a_failure_is_seen_on_a_single_thread(language):
    path = language[1].path
    (runtime,) = runtimes_for("openvino", path, {})
    session = runtime.open(path, {"load_options": {"INFERENCE_NUM_THREADS": 1}}, Worker(in_process=True))
    session.run(session.arrange([words(1, 20)]))
    with pytest.raises(castplan.CastplanError, match="dimension 1 must be at most 20"):
        session.run(session.arrange([words(1, 21)]))


def test_a_bfloat16_plan_marks_only_its_fp32_layers(tmp_path, reload_here):
    model = Language().eval()
    result = castplan.convert(model, words(2, 9), dtype="bfloat16", keep_fp32="out", tolerance=None)
    saved = result.save(tmp_path / "m.xml")
    linear = [layer for layer in fused_layers(saved.path) if layer.get("type") == "FullyConnected"]
    widths = {layer.findall("output/port/dim")[-1].text: is_marked(layer) for layer in linear}
    assert widths == {"192": False, "80": True, "64": False, "4000": False}
    assert "INFERENCE_PRECISION_HINT" not in saved.load_options
    layers = openvino.Core().read_model(saved.path).get_ordered_ops()
    assert {x.get_type_name() for x in layers if x.get_output_element_type(0) == openvino.Type.bf16} == {"Constant"}
    assert error_of(load(saved.path), model, words(3, 5)) < 2e-2


def test_convolutions_with_float16_weights_fuse(tmp_path, reload_here):
    model = nn.Sequential(nn.Conv2d(16, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()).eval()
    saved = with_float16_weights(model, torch.randn(2, 16, 9, 9)).save(tmp_path / "m.xml")
    assert error_of(load(saved.path), model, torch.randn(1, 16, 12, 7)) < 1e-3
    assert saved.path.with_suffix(".bin").stat().st_size < 0.52 * weight_bytes(model)
    assert kernels(saved.path).count("Convolution") == 2
    assert [is_marked(layer) for layer in fused_layers(saved.path) if layer.get("type") == "Convolution"] == [True] * 2


def test_branches_are_marked_too(tmp_path, reload_here):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            return torch.cond(x.sum() > 0, self.up, self.down, (x,))

    model, x = Branching(), torch.rand(4, 16)
    saved = castplan.convert(model, [x, -x]).save(tmp_path / "m.xml")
    assert max(error_of(load(saved.path), model, each) for each in (x, -x)) < 2e-3
    matmuls = [layer for layer in ElementTree.parse(saved.path).iter("layer") if layer.get("type") == "MatMul"]
    assert list(map(is_marked, matmuls)) == [True, True]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_low_inputs_and_outputs(dtype, tmp_path, reload_here):
    saved = castplan.convert(Mlp(), noise(4, 16), dtype=dtype, io="low", tolerance=3e-2).save(tmp_path / "m.xml")
    read = openvino.Core().read_model(saved.path)
    low = openvino.Type.f16 if dtype == "float16" else openvino.Type.bf16
    assert (read.input().element_type, read.output().element_type) == (low, low)


def test_the_runtime_knows_its_arithmetic_and_misses_the_weights(language, tmp_path):
    path = language[1].path
    (runtime,) = runtimes_for(format_of(path).name, path, {})
    default = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT")
    arithmetic = runtime.open(path, {}, Worker(in_process=True)).low_arithmetic()
    assert ("bfloat16" in arithmetic) == (default == openvino.Type.bf16)
    (tmp_path / "alone.xml").write_bytes(path.read_bytes())
    with pytest.raises(castplan.CastplanError, match=r"alone\.bin, are not beside it"):
        runtime.open(tmp_path / "alone.xml", {}, Worker(in_process=True))


def test_bad_requests_leave_nothing(tmp_path, monkeypatch):
    result = castplan.convert(Mlp(), noise(4, 16))
    with pytest.raises(castplan.CastplanError, match=r"ends in \.xml"):
        result.save(tmp_path / "m.bin", format="openvino")
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(castplan.CastplanError, match=r'needs openvino.*pip install "\.\[openvino\]"'):
        result.save(tmp_path / "m.xml")
    assert not list(tmp_path.iterdir())


def test_a_refused_size_raises_on_a_single_thread_with_the_load_options(language):
    saved = language[1]
    compiled = openvino.compile_model(saved.path, "CPU", saved.load_options | {"INFERENCE_NUM_THREADS": 1})
    compiled(words(1, 20).numpy())
    with pytest.raises(RuntimeError, match="dimension 1 must be at most 20"):
        compiled(words(1, 21).numpy())


@pytest.mark.parametrize("wrong", [4000, -1, 2**32 + 1, -(2**32) + 1])
def test_an_id_that_the_table_lacks_gives_nan_with_no_options_on_a_single_thread(language, wrong):
    model, saved = language
    compiled, ids = openvino.compile_model(saved.path, "CPU", {"INFERENCE_NUM_THREADS": 1}), torch.tensor([[0, 3999]])
    assert error_of(lambda ids: torch.tensor(compiled(ids.numpy())[0]), model, ids) < 2e-3
    assert torch.tensor(compiled(torch.tensor([[wrong, 5]]).numpy())[0]).isnan().all()


def test_the_index_checks_leave_a_reshaped_model_static(language):
    read = openvino.Core().read_model(language[1].path)
    read.reshape([2, 9])
    assert list(read.output(0).shape) == [2, 9, 4000]


def test_fused_norms_stay_fp32_before_every_output(tmp_path, reload_here):
    """On a CPU with bfloat16, OpenVINO keeps in FP32 all that a rotary embedding's angles are computed from."""

    def forward(m, x):
        first, second = (layer(x) for layer in (m.first, m.second))
        normed = (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) for h in (first, second))
        return tuple(m.head(m.scale * h) for h in (next(normed), next(normed)))

    layers = {name: nn.Linear(64, 64) for name in ("first", "second", "head")}
    model = Wrapped(forward, scale=torch.rand(64), **layers)
    saved = castplan.convert(model, torch.randn(2, 5, 64)).save(tmp_path / "m.xml")
    behind = {}
    for layer in openvino.compile_model(saved.path, "CPU").get_runtime_model().get_ordered_ops():
        kind, precision = (layer.get_rt_info()[key].astype(str) for key in ("layerType", "runtimePrecision"))
        sources = () if kind == "ShapeOf" else (behind[value.get_node().get_name()] for value in layer.input_values())
        behind[layer.get_name()] = {(kind, precision, layer.get_name())}.union(*sources)
        if kind == "RoPE":
            held = behind[layer.input_value(1).get_node().get_name()]
    assert [precision for kind, precision, _ in held if kind == "RMS"] == ["f32", "f32"]


def test_a_pooling_keeps_its_mark_before_a_bfloat16_layer(tmp_path, reload_here):
    model = nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)).eval()
    result = castplan.convert(model, x := torch.randn(2, 8, 9, 9), dtype="bfloat16", keep_fp32=["0", "1"])
    path = result.save(tmp_path / "m.xml").path
    assert [is_marked(layer) for layer in fused_layers(path) if layer.get("type") == "MaxPool"] == [True]
    assert error_of(load(path), model, x) < 1e-2


def test_telemetry_is_never_imported(tmp_path, monkeypatch):
    """A package of that name, which comes first on the path, records any import: here or in the worker."""
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(tmp_path / 'seen')!r}, 'w')\nraise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    script = "import castplan, torch; castplan.convert(torch.nn.Linear(8, 8), torch.rand(2, 8)).save('m.xml')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "m.xml").exists()
    assert not (tmp_path / "seen").exists()
    subprocess.run([sys.executable, "-c", "import openvino"], check=True)
    assert (tmp_path / "seen").exists()
