"""The C++ library. One build of tests/cpp serves every test here."""

import os
import platform
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from cpp import python_twins
from models import Mlp
from oracle import relative_error
from plans import PACKED, PREPACKED, with_kernel

import castplan

pytestmark = [pytest.mark.lengthy, pytest.mark.xdist_group("cpp")]

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "tests" / "cpp"
CASES = [name for file in sorted(SOURCES.glob("*.h")) for name in re.findall(r"^CASE\((\w+)\)", file.read_text(), re.M)]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
on_each_device = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.device), pytest.param("cuda", marks=[needs_gpu, pytest.mark.device])],
)

# Each mistake in Python's words and in ours.
MISTAKES = {
    "_scale is None": "before any scale()",
    "unscale_() has already been called": "unscale_() has already been called",
    "unscale_() is being called after step()": "unscale_() is being called after step()",
    "step() has already been called": "step() has already been called",
    "No inf checks were recorded for this optimizer": "no inf checks were recorded for this optimizer",
    "No inf checks were recorded prior to update": "no inf checks were recorded prior to update",
    "unscale FP16 gradients": "unscale FP16 gradients",
}


def run(*command):
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}  # so that sums round as they do here
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def numbers(line):
    return [float(word) for word in line.split()]


def cmake(*arguments):
    for tool in ("cmake", "c++"):
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    run("cmake", *arguments)


def build(source, folder, *options, prefix=""):
    if torch.version.cuda:
        options += (f"-DCMAKE_PROJECT_INCLUDE={SOURCES / 'cuda_wheel.cmake'}", f"-DTORCH_ROOT={torch.__path__[0]}")
    cmake("-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix};{torch.utils.cmake_prefix_path}", *options)
    cmake("--build", folder, "--parallel", min(3, torch.get_num_threads()))
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(SOURCES, tmp_path_factory.mktemp("cpp"), prefix=castplan.get_cmake_dir())


@pytest.fixture
def amp_test(built, tmp_path):
    return lambda name, device: run(built / "amp_test", name, device, tmp_path).splitlines()


@on_each_device
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_case(amp_test, tmp_path, case, device):
    torch.jit.script(torch.nn.Linear(8, 8)).save(tmp_path / "layer.pt")
    assert amp_test(case, device) == []


@pytest.mark.device
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_parameters_on_two_gpus(amp_test):
    assert amp_test("two_gpus", "cuda:1") == []


@on_each_device
@pytest.mark.parametrize(
    ("program", "make_optimizer", "tolerance"),
    [
        pytest.param("train_sgd", partial(torch.optim.SGD, lr=0.05, momentum=0.9, foreach=False), 0, id="sgd"),
        pytest.param("train_adam", partial(torch.optim.Adam, lr=0.01, foreach=False), 1e-4, id="adam"),
        pytest.param("train_adam", partial(python_twins.LibtorchAdam, lr=0.01), 0, id="adam-rounded-alike"),
    ],
)
def test_training_matches_python(amp_test, tmp_path, program, make_optimizer, tolerance, device):
    weights = [torch.randn(shape) / 4 for shape in ((16, 8), 16, (2, 16), 2)]
    inputs = torch.randn(60, 2, 32, 8)  # steps, accumulated parts, rows, features
    data = [inputs, inputs[..., :2].sin()]
    injected = {9: 1e5, 10: torch.nan, 31: torch.inf}
    for step, value in injected.items():
        inputs[step, step % 2, 0, 0] = value
    torch.save(weights, tmp_path / "weights.pt")
    torch.save(data, tmp_path / "data.pt")

    *history, parameters = map(numbers, amp_test(program, device))
    expected_history, expected_parameters = python_twins.train(make_optimizer, weights, data, device)

    assert history == expected_history
    skipped = {step for step, (_, was_skipped) in enumerate(history) if was_skipped}
    assert set(injected) < skipped  # and others, where the scale had grown too far
    assert len(skipped) < 20
    np.testing.assert_allclose(parameters, expected_parameters, rtol=0, atol=tolerance, equal_nan=False)


@on_each_device
def test_random_scaler_calls_match_python(amp_test, tmp_path, device):
    calls = [call for seed in range(200) for call in python_twins.random_calls(seed)]
    (tmp_path / "calls.txt").write_text("".join(f"{name} {which} {number}\n" for name, which, number in calls))

    seen = set()
    outcomes = zip(amp_test("replay", device), python_twins.replay(calls, device), strict=True)
    for index, (line, (expected_error, expected_state)) in enumerate(outcomes):
        error, state = line.split("|")
        mistakes = {words for words, ours in MISTAKES.items() if ours in error}
        where = f"call {index}, {calls[index]}: {error!r} against {expected_error!r}"
        assert bool(error) == bool(expected_error) == bool(mistakes), where
        assert all(words in expected_error for words in mistakes), where
        assert np.array_equal(numbers(state), expected_state, equal_nan=True), where
        seen |= mistakes
    assert seen == set(MISTAKES)


def test_the_training_example_learns_and_resumes_exactly(built, tmp_path):
    train = partial(run, built / "examples" / "train")
    whole = train(200, tmp_path / "whole.pt")
    first, second = train(70, tmp_path / "parts.pt"), train(200, tmp_path / "parts.pt")
    assert second == "resumed after step 70\n" + whole.removeprefix(first)
    losses = numbers(" ".join(re.findall(r"loss (\S+)", whole)))
    assert losses[-1] < losses[0] / 2
    assert "skipped" in whole


@pytest.mark.parametrize(
    ("name", "expected_audit"),
    [("model.pt", ["aten::addmm  Half  x2"]), pytest.param("model.pt2", [], marks=pytest.mark.slow)],
)
def test_the_inference_example_runs_a_converted_model(built, tmp_path, name, expected_audit):
    reference = run(sys.executable, ROOT / "examples" / "convert_model.py", tmp_path / name)
    *audit, output = run(built / "examples" / "infer", tmp_path / name).splitlines()
    expected, actual = (torch.tensor(numbers(line.rpartition(":")[2])) for line in (reference, output))
    assert 1e-5 < relative_error(expected, actual) < 1e-2
    assert audit == expected_audit


@pytest.mark.skipif(torch.__version__ < "2.12", reason="AOTInductor writes C++ for the mask that does not compile")
def test_the_generation_example_gives_fp32s_tokens(built, tmp_path):
    from language_models import language_model, prompts_for  # `make gpu` may run where transformers is missing.

    model = language_model("gpt2")
    with torch.no_grad():  # Otherwise a random model repeats one token.
        model.transformer.wpe.weight.mul_(5)
    prompt = prompts_for(model, 5)
    saved = castplan.convert(model, prompt, task="generate").save(tmp_path / "folder", "aoti")
    expected = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, 5:].tolist()
    assert len(set(expected)) > 3
    assert numbers(run(built / "examples" / "generate", saved.path, 12, *prompt["input_ids"][0].tolist())) == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="packed weights need an x86 CPU")
@pytest.mark.parametrize("kernel", [PACKED, PREPACKED])
def test_the_inference_example_runs_a_native_file(built, tmp_path, kernel):
    model, x = Mlp(), torch.linspace(-2, 2, 2 * 16).reshape(2, 16)
    saved = with_kernel(model, x, kernel).save(tmp_path / "model.pt")
    output = run(built / "examples" / "infer", saved.path).splitlines()[-1]
    assert relative_error(model(x).flatten(), torch.tensor(numbers(output.rpartition(":")[2]))) < 1e-3


@pytest.mark.parametrize("route", ["add_subdirectory", "FetchContent", "install"])
def test_cmake_finds_the_library_without_python(tmp_path, route):
    prefix = tmp_path / "prefix"
    if route == "install":
        cmake("-S", ROOT, "-B", tmp_path / "castplan")
        cmake("--install", tmp_path / "castplan", "--prefix", prefix)
    folder = build(SOURCES / "consumer", tmp_path / "build", f"-DROUTE={route}", f"-DCHECKOUT={ROOT}", prefix=prefix)
    assert "growth_interval must be" in run(folder / "consumer")


def test_asking_for_the_headers_imports_no_torch():
    script = "import castplan, sys; print(castplan.get_include()); assert 'torch' not in sys.modules"
    assert (Path(run(sys.executable, "-c", script).strip()) / "castplan" / "amp.h").is_file()
