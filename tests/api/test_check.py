import json
import math
from functools import partial
from pathlib import Path

import numpy
import onnx
import pytest
import torch
from commands import run_command
from loaders import load
from models import scaled
from oracle import error_of
from torch import nn

import castplan

pytestmark = pytest.mark.lengthy


class Overflowing(nn.Module):
    """The hidden values pass 65504, and the output is small again."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = scaled(nn.Linear(16, 16), 1e5), scaled(nn.Linear(16, 4), 1e-2)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Pair(nn.Module):
    """Swapping its inputs or its outputs gives other numbers of the same shape."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(16, 4)

    def forward(self, x, y):
        return {"first": self.layer(x - 2 * y), "second": self.layer(y)}


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    x, y = numpy.random.default_rng(0).normal(size=(2, 8, 16))
    numpy.savez("x.npz", x=3 * x)
    numpy.savez("xy.npz", y=y, x=x)


@pytest.fixture
def run(capfd):
    return partial(run_command, capfd)


@pytest.fixture
def check(run):
    def checked(file, model="Pair", samples="xy.npz", options=""):
        against = model if "." in model else f"{__name__}:{model}"
        status, out, err = run(f"check {file} --against {against} --samples {samples} --json {options}")
        assert status != 2, err
        assert json.loads(out)["passed"] == (status == 0)
        return json.loads(out)

    return checked


def pair(dtype=torch.float32):
    return torch.randn(8, 16, dtype=dtype), torch.randn(8, 16, dtype=dtype)


def to_onnx(model, example, path, **names):
    torch.onnx.export(model.eval(), example, path, dynamo=True, verbose=False, external_data=False, **names)


def test_an_all_float16_onnx_file_that_only_looks_right_on_x86(run, check):
    to_onnx(Overflowing().half(), (torch.randn(8, 16).half(),), "half.onnx")
    checked = check("half.onnx", "Overflowing", "x.npz")
    assert (checked["passed"], checked["errors"]["with strict rounding"]) == (False, "inf")
    first_node = onnx.load("half.onnx").graph.node[0]
    assert checked["first_overflow"].startswith(f"{first_node.name} (Gemm)")
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        stock = load(Path("half.onnx"))
        x = torch.from_numpy(numpy.load("x.npz")["x"]).float()
        assert error_of(lambda x: stock(x.half())[0].float(), Overflowing(), x) < 1e-2
        assert checked["errors"]["in ONNX Runtime"] < 1e-2
    status, out, _ = run(f"check half.onnx --against {__name__}:Overflowing --samples x.npz")
    assert (status, out[:4], first_node.name in out) == (1, "FAIL", True)


@pytest.mark.parametrize(
    ("name", "options"),
    [("m.pt2", {}), ("m.pt", {}), ("m.onnx", {}), ("m.so", {"format": "tvm"})],
)
def test_our_own_files_under_any_name(check, name, options):
    x, y = pair()
    castplan.convert(Pair(), {"y": y, "x": x}).save(name, **options)
    Path(name).rename("model.bin")
    checked = check("model.bin", options="--time")
    assert 0 < checked["error"] < 2e-3
    assert_timed(checked)


def assert_timed(checked):
    speed = checked["speed"]
    (how,) = speed["seconds"]
    assert [how, *speed["not_timed"]] == list(checked["errors"])
    assert all(0 < seconds < math.inf for seconds in (speed["fp32_seconds"], speed["seconds"][how]))
    assert speed["speedups"] == {how: speed["fp32_seconds"] / speed["seconds"][how]}


def test_speed_and_steps_are_shown_only_when_asked_for(run):
    to_onnx(Pair(), pair(), "m.onnx")
    line = f"check m.onnx --against {__name__}:Pair --samples xy.npz"
    _, out, err = run(f"{line} --time -v")
    assert "times FP32's in ONNX Runtime" in out
    assert "not timed with strict rounding" in out
    assert "Opening m.onnx in the runtime onnxruntime.session" in err
    assert "Traceback" in run(f"{line} --verbose --metric l3")[2]
    _, out, err = run(line)
    assert ("Speed" in out, "Opening" in err) == (False, False)


def test_a_file_with_an_operator_that_only_this_process_knows(check):
    @torch.library.custom_op("checking::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    same.register_fake(torch.empty_like)
    model = Overflowing()
    model.register_forward_hook(lambda module, args, output: same(output))
    torch.export.save(torch.export.export(model, (torch.randn(8, 16),)), "m.pt2")
    checked = check("m.pt2", "Overflowing", "x.npz")
    assert checked["error"] == 0
    assert "run in this process" in checked["notes"][0]


def test_a_bfloat16_onnx_file_says_how_it_was_checked(check):
    castplan.convert(Pair(), pair(), dtype="bfloat16").save("m.onnx")
    checked = check("m.onnx")
    assert list(checked["errors"]) == ["with strict rounding"]
    assert "only strict rounding" in checked["notes"][0]


def test_stock_half_files_get_half_inputs(check):
    torch.export.save(torch.export.export(Pair().half(), pair(torch.float16)), "half.pt2")
    torch.jit.script(Pair().half()).save("half.pt")
    torch.export.save(torch.export.export(Pair(), pair()), "fp32.pt2")
    torch.jit.script(Pair()).save("fp32.pt")
    errors = {check(file, model)["error"] for file in ("half.pt2", "half.pt") for model in ("fp32.pt2", "fp32.pt")}
    assert len(errors) == 1
    assert 0 < errors.pop() < 2e-3
    assert "cast to float16" in check("half.pt")["notes"][0]


@pytest.mark.slow
def test_a_stock_aotinductor_package(run, check):
    program = torch.export.export(Pair().half(), pair(torch.float16))
    torch._inductor.aoti_compile_and_package(program, package_path="package.pt2")
    checked = check("package.pt2", options="--time")
    assert_timed(checked)
    assert checked["format"] == "aoti"
    assert 0 < checked["error"] < 2e-3
    numpy.savez("short.npz", x=numpy.ones((2, 16)), y=numpy.ones((2, 16)))
    assert run(f"check package.pt2 --against {__name__}:Pair --samples short.npz")[0] == 2


def test_names_win_over_positions(check):
    to_onnx(Pair(), pair(), "plain.onnx", input_names=["a", "b"], output_names=["output_1", "output_2"])
    checked = check("plain.onnx")
    assert checked["passed"]
    assert "The file's input b is y, by position." in checked["notes"]
    to_onnx(Pair(), pair(), "inputs.onnx", input_names=["y", "x"], output_names=["first", "second"])
    to_onnx(Pair(), pair(), "outputs.onnx", input_names=["x", "y"], output_names=["second", "first"])
    assert not check("inputs.onnx")["passed"]
    assert not check("outputs.onnx")["passed"]


def test_a_file_with_only_some_of_the_outputs(run, check):
    for name in ("second", "result"):
        to_onnx(Pair(), pair(), f"{name}.onnx", output_names=["first", name])
        model = onnx.load(f"{name}.onnx")
        del model.graph.output[0]
        onnx.save(model, f"{name}.onnx")
    checked = check("second.onnx")
    assert (checked["passed"], checked["notes"]) == (True, ["Not compared, because the file does not give it: first."])
    status, _, err = run(f"check result.onnx --against {__name__}:Pair --samples xy.npz")
    assert (status, "Cannot match the outputs" in err) == (2, True)


def test_other_weights_fail_and_the_tolerance_decides(run):
    model = Pair()
    scaled(model.layer, 1.1)
    torch.jit.script(model).save("m.pt")
    line = f"check m.pt --against {__name__}:Pair --samples xy.npz"
    assert [run(f"{line} {option}")[0] for option in ("", "--tolerance 0.2")] == [1, 0]


def share_of_other_signs(reference, outputs):
    return (reference["second"].sign() != outputs["second"].sign()).float().mean()


def test_several_files_a_metric_function_and_a_least_speed(run, check):
    model = Pair()
    torch.jit.script(model).save("same.pt")
    scaled(model.layer, -1)
    torch.jit.script(model).save("negated.pt")
    checked = check("same.pt negated.pt", options=f"--metric {__name__}:share_of_other_signs")
    assert [(file["passed"], file["metric"]) for file in checked["files"]] == [(True, "custom"), (False, "custom")]
    assert checked["files"][0]["error"] == 0
    assert 0.5 < checked["files"][1]["error"] <= 1

    line = f"check same.pt negated.pt --against {__name__}:Pair --samples xy.npz"
    status, out, _ = run(f"{line} --min-speedup 1e6")
    assert status == 1
    assert "times FP32's speed, below 1e+06." in out.splitlines()[0]
    assert [row.split()[:2] for row in out.splitlines()[-2:]] == [["FAIL", "same.pt"], ["FAIL", "negated.pt"]]
    assert check("same.pt", options="--min-speedup 1e-6")["passed"]

    status, _, err = run(f"{line} --metric {__name__}:share_of_other_sign")
    assert status == 2
    assert "share_of_other_signs" in err
    status, out, _ = run(f"convert {__name__}:Pair --samples xy.npz --metric {__name__}:share_of_other_signs")
    assert status == 0
    assert "metric custom" in out


def test_state_starts_afresh_for_each_batch(check):
    torch.jit.script(Counting()).save("m.pt")
    assert [check("m.pt", model, "x.npz x.npz")["error"] for model in ("Counting", "m.pt")] == [0, 0]


def test_mistakes_exit_with_2(run):
    torch.export.save(torch.export.export(Pair(), pair()), "m.pt2")
    torch.export.save(torch.export.export(Pair().half(), pair(torch.float16)), "half.pt2")
    to_onnx(Pair(), pair(), "m.onnx")
    torch.save(Pair().state_dict(), "weights.pt")
    for name in ("m.pt2", "m.onnx"):
        Path(f"cut-{name}").write_bytes(Path(name).read_bytes()[:300])
    Path("empty.onnx").touch()
    Path("cut.so").write_bytes(b"\x7fELF")
    numpy.savez("short.npz", x=numpy.ones((2, 16)), y=numpy.ones((2, 16)))
    numpy.savez("nan.npz", x=numpy.full((8, 16), numpy.nan), y=numpy.ones((8, 16)))
    for arguments, message in (
        ("none.onnx", "no file none.onnx"),
        ("empty.onnx", "truncated"),
        ("cut-m.pt2", "truncated"),
        ("cut-m.onnx", "truncated"),
        ("cut.so", "another kind of CPU"),
        ("weights.pt", "no graph"),
        ("m.pt2 --samples short.npz", "does not run on these samples"),
        ("m.onnx --samples short.npz", "invalid dimensions"),
        ("m.pt2 --samples nan.npz", "gives NaN"),
        ("m.pt2 --samples x.npz", "Batch 2 does not fit"),
        ("m.pt2 --against half.pt2", "already in half"),
        ("m.pt2 --tolerance nan", "finite number"),
        ("m.onnx --device cuda:99", "no cuda:99"),
        ("m.pt2 --metric l3", "--metric must be"),
    ):
        status, out, err = run(f"check --against {__name__}:Pair --samples xy.npz --json {arguments}")
        assert (status, out, message in err) == (2, "", True), err
    assert "Cannot match the inputs" in run(f"check m.onnx --against {__name__}:Overflowing --samples x.npz")[2]
