"""A file holds nothing of the user's but the model, and is right or fails however it is loaded and called."""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy
import onnx
import onnx.reference
import pytest
import torch
from loaders import called_like_torch, load
from models import Mlp, Wrapped
from oracle import error_of, relative_error
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import castplan

pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("reload_here"),
]
FILES = {"pt2": "m.pt2", "torchscript": "m.pt", "onnx": "m.onnx", "openvino": "m.xml", "aoti": "a.pt2", "tvm": "m.so"}
HOSTILE = 'é🙂\x1b"\\??/'


class Everything(nn.Module):
    """One model with every trap, since compiling takes long. `fragile` is ruined by any rounding of its input."""

    def __init__(self):
        super().__init__()
        self.words, self.fragile = nn.Embedding(50, 8), nn.Conv1d(8, 8, 1)
        self.fragile.weight.data -= self.fragile.weight.data.mean(1, keepdim=True)
        self.add_module(HOSTILE, nn.Linear(8, 8))

    def forward(self, ids, classes, picks, mask):
        x = self.words(ids) + functional.one_hot(classes, 8)
        x = self.fragile(x.mT + 300).mT.gather(2, picks)[:, None]
        mixed = functional.scaled_dot_product_attention(x, x, x, mask)
        return getattr(self, HOSTILE)(mixed)


def batch_for(rows=3):
    ids, classes, picks = torch.randint(50, (rows, 6)), torch.randint(8, (rows, 6)), torch.randint(8, (rows, 6, 8))
    return ids, classes, picks, torch.randn(6, 6)


@pytest.fixture(scope="module")
def converted():
    torch.manual_seed(0)
    model, batch = Everything().eval(), batch_for()
    return model, batch, castplan.convert(model, batch)


@pytest.fixture(scope="module", params=FILES)
def everything(request, converted, tmp_path_factory):
    model, batch, result = converted
    saved = result.save(tmp_path_factory.mktemp("everything") / FILES[request.param], request.param)
    return model, batch, saved, load(saved.path, saved.format)


def all_bytes(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(name.encode() + archive.read(name) for name in archive.namelist())


def private_paths(saved):
    content = b"".join(map(all_bytes, saved.files))
    places = Path(__file__).parent, Path(torch.__file__).parent, sys.base_prefix, saved.path.parent, os.getcwd()
    return [place for place in (*places, Path(tempfile.gettempdir(), "torchinductor")) if bytes(Path(place)) in content]


def is_refused(module, *batch):
    try:
        return all(output.isnan().all() for output in tree_leaves(module(*batch)))
    except Exception:
        return True


def test_it_holds_no_sample_and_no_path(everything):
    _, batch, saved, _ = everything
    assert not private_paths(saved)
    assert not any(tensor.numpy().tobytes()[:48] in all_bytes(file) for tensor in batch for file in saved.files)


@pytest.mark.parametrize("origin", ["script", "trace", "onnx"])
def test_the_paths_in_the_users_own_file_are_not_passed_on(origin, tmp_path):
    model, x = Mlp().eval(), torch.randn(4, 16)
    if origin == "onnx":
        torch.onnx.export(model, (x,), source := tmp_path / "source.onnx", verbose=False)
    else:
        scripted = torch.jit.script(model) if origin == "script" else torch.jit.trace(model, x)
        scripted.save(source := tmp_path / "source.pt")
    assert bytes(Path(torch.__file__).parent) in all_bytes(source)
    saved = castplan.convert(source, x).save(source.with_stem("m"))
    assert not private_paths(saved)
    assert x.numpy().tobytes() not in all_bytes(saved.path)
    assert error_of(load(saved.path), model, x) < 1e-2


def test_inside_autocast_it_is_right_or_says_why_not(everything):
    model, batch, saved, module = everything
    expected = model(*batch)
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(expected, model(*batch)) > 0.1
        for _ in range(4):  # TorchScript optimises after its first calls.
            if saved.format in ("torchscript", "pt2"):
                with pytest.raises((torch.jit.Error, AssertionError), match="autocast would lower"):
                    module(*batch)
            else:
                assert relative_error(expected, module(*batch)) < 1e-2
    assert relative_error(expected, module(*batch)) < 1e-2


def test_a_query_that_sees_no_key_gives_what_torch_does(everything):
    model, (*others, mask), _, module = everything
    assert error_of(module, model, *others, mask.tril(-1).masked_fill(mask.tril(-1) == 0, -torch.inf)) < 1e-2


@pytest.mark.parametrize(("place", "wrong"), [(0, 50), (0, -1), (1, 8), (1, -1), (2, 8), (2, -1)])
def test_an_index_that_torch_refuses_is_not_answered(everything, place, wrong):
    model, _, _, module = everything
    batch = batch_for()
    assert error_of(module, model, *batch) < 1e-2
    batch[place].view(-1)[7] = wrong
    assert is_refused(model, *batch)
    assert is_refused(module, *batch)


def test_openvino_fails_for_a_bad_index_where_the_answer_cannot_be_nan(tmp_path):
    model = Wrapped(lambda m, ids: m.head(m.words(ids)).argmax(-1), words=nn.Embedding(9, 8), head=nn.Linear(8, 3))
    module, ids = load(castplan.convert(model, torch.arange(9)).save(tmp_path / "m.xml").path), torch.arange(9)
    assert error_of(module, model, ids) == 0
    with pytest.raises(RuntimeError, match="An index is out of range"):
        module(ids + 1)


def test_a_package_refuses_numbers_that_its_loader_would_ignore(tmp_path):
    result = castplan.convert(Wrapped(lambda m, x, t: m.layer(x) / t, layer=nn.Linear(8, 8)), (torch.randn(4, 8), 2.0))
    with pytest.raises(castplan.CastplanError, match="Pass that as a tensor"):
        result.save(tmp_path / "m.pt2", "aoti")


@pytest.mark.parametrize("format", ["pt2", "torchscript", "aoti"])
def test_writes_reach_the_caller_and_one_tensor_is_not_taken_for_two(format, tmp_path):
    def forward(m, x, y, total):
        return total.add_(m.layer(x) if x is y else m.layer(x) + y) * 2

    model, (x, y) = Wrapped(forward, layer=nn.Linear(8, 8)), torch.randn(2, 4, 8)
    saved = castplan.convert(model, (x, y, torch.zeros(4, 8))).save(tmp_path / FILES[format], format)
    module, (ours, theirs) = load(saved.path, format), torch.zeros(2, 4, 16)
    with torch.no_grad():
        if format == "aoti":
            with pytest.raises(RuntimeError):
                module(x, y, ours[:, :8])
            ours, theirs = ours[:, :8].clone(), theirs[:, :8].clone()
        module(x, y, ours[:, :8]), model(x, y, theirs[:, :8])
        assert relative_error(theirs, ours) < 1e-2
        assert is_refused(module, x, x, torch.zeros(4, 8))


@pytest.mark.parametrize("suffix", [".pt2", ".pt", ".onnx", ".xml"])
def test_accents_in_arguments_keys_and_fixed_text(suffix, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tête = nn.Linear(8, 8)

        def forward(self, entrée, langue):
            return {"résultat\n\x1b": self.tête(entrée) * len(langue)}

    model, batch = Model(), (torch.randn(4, 8), "français")
    result = castplan.convert(model, batch)
    assert error_of(load(result.save(tmp_path / f"m{suffix}").path), model, *batch) < 1e-2
    assert "résultat??" in str(result.report)


def test_a_name_cannot_start_a_line_of_an_error():
    with pytest.raises(castplan.CastplanError, match="PASS: forged") as refusal:
        castplan.convert(Mlp(), torch.randn(4, 16), keep_fp32="x\nPASS: forged")
    assert not re.search("^PASS", str(refusal.value), re.MULTILINE)


def with_float16_sums(path):
    class MatMul(onnx.reference.op_run.OpRun):
        def _run(self, left, right):
            return (numpy.cumsum(left[..., None] * right, -2)[..., -1, :],)

    class Conv(onnx.reference.op_run.OpRun):
        def _run(self, image, filters, *_, **__):
            return (numpy.cumsum(image[:, None] * filters[None], 2)[:, :, -1],)

    evaluator = onnx.reference.ReferenceEvaluator(str(path), new_ops=[MatMul, Conv])
    return called_like_torch(evaluator.run, evaluator.input_names)


@pytest.mark.parametrize("origin", ["torch", "onnx"])
@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_long_sums_are_widened_for_cpus_and_only_those(kind, origin, tmp_path):
    long = nn.Linear(4096, 8, bias=False) if kind == "linear" else nn.Conv1d(4096, 8, 1, bias=False)
    model = nn.Sequential(long, nn.Linear(8, 8, bias=False)).eval()
    long.weight.data.abs_()
    x = torch.rand(2, 3, 4096) if kind == "linear" else torch.rand(2, 4096, 8)
    if origin == "onnx":
        torch.onnx.export(model, (x,), tmp_path / "source.onnx", verbose=False)
    result = castplan.convert(model if origin == "torch" else tmp_path / "source.onnx", x)
    for_cpus, for_gpus = result.save(tmp_path / "cpu.onnx"), result.save(tmp_path / "gpu.onnx", device="cuda:7")
    assert (
        error_of(with_float16_sums(for_cpus.path), model, x)
        < 1e-2
        < error_of(with_float16_sums(for_gpus.path), model, x)
    )
    assert any(note.startswith("1 of 2 float16 products") for note in for_cpus.notes)
    assert for_cpus.size < 1.05 * for_gpus.size
    assert "verified on cpu alone" in for_gpus.notes[-1]


def test_onnx_runtime_starts_with_its_telemetry_off():
    script = """
import os, sys
def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        os._exit(7 if os.environ.get("ORT_DISABLE_TELEMETRY") == "1" else 1)
sys.addaudithook(watch)
import castplan.onnxlib.kernels
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 7


def test_a_scripted_model_refuses_autocast_too(tmp_path):
    model, x = nn.Sequential(OrderedDict(tête=nn.Linear(8, 8))), torch.randn(4, 8)
    result = castplan.convert(torch.jit.script(model), x)
    for module in (result.module, load(result.save(tmp_path / "m.pt").path)):
        assert max(error_of(module, model, x) for _ in range(4)) < 1e-2
        with torch.autocast("cpu"), pytest.raises(torch.jit.Error, match="autocast would lower"):
            module(x)
