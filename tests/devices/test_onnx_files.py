"""ONNX files for a GPU. What needs ONNX Runtime's CUDA provider skips where that is missing."""

import json

import pytest
import torch
from commands import run_command
from models import Mlp, noise
from on_device import DEVICE, MARKS, need_format, need_onnx_on_the_device, needs_gpu, onnx_runs_on_the_device
from oracle import relative_error

import castplan

pytestmark = MARKS


@pytest.fixture
def check_against_onnx(tmp_path, monkeypatch, capfd):
    need_format("onnx")
    monkeypatch.chdir(tmp_path)
    x = torch.randn(4, 16)
    torch.save(x, "x.pt")
    torch.onnx.export(Mlp().eval(), (x,), "fp32.onnx", verbose=False)
    castplan.convert("fp32.onnx", x).save("m.onnx", device=DEVICE.type)
    return lambda: run_command(capfd, f"check m.onnx --against fp32.onnx --samples x.pt --device {DEVICE.type} --json")


def test_check_runs_a_file_against_an_onnx_model(check_against_onnx):
    need_onnx_on_the_device()
    status, out, err = check_against_onnx()
    assert status == 0, err
    assert 0 < json.loads(out)["error"] < 1e-2


@needs_gpu
def test_check_does_not_pass_a_file_on_the_cpu_in_place_of_the_gpu(check_against_onnx):
    if onnx_runs_on_the_device():
        pytest.skip("needs the plain onnxruntime")
    status, _, err = check_against_onnx()
    assert status == 2
    assert "no working CUDA provider" in err


def test_the_lines_that_load_a_file_run_it_on_the_device(tmp_path):
    need_onnx_on_the_device()
    model, x, names = Mlp().to(DEVICE), torch.randn(5, 16), {}
    exec("\n".join(castplan.convert(model, noise(4, 16)).save(tmp_path / "m.onnx").how_to_load), names)
    session = names["session"]
    assert session.get_providers()[0] == f"{DEVICE.type.upper()}ExecutionProvider"
    assert 0 < relative_error(model(x.to(DEVICE)), torch.tensor(session.run(None, {"x": x.numpy()})[0])) < 1e-2


@needs_gpu
def test_the_cuda_provider_verifies_a_bfloat16_file(tmp_path):
    need_onnx_on_the_device()
    model = torch.nn.Linear(16, 16).eval().to(DEVICE)
    saved = castplan.convert(model, noise(4, 16), dtype="bfloat16").save(tmp_path / "m.onnx")
    assert 1e-4 < saved.errors["in ONNX Runtime"] < 1e-2
