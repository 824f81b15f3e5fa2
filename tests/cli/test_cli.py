import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy
import pytest
import safetensors.numpy
import skimage.data
import soundfile
import torch
from commands import run_command
from loaders import load
from models import Mlp, RoundedTwice
from oracle import error_of, relative_error
from PIL import Image

import castplan
from castplan.cli.doctor import advice_for

FACTORIES = """
import torch
from models import Cancelling, Mlp

def mlp():
    print("building")
    torch.manual_seed(0)
    return torch.nn.Sequential(Mlp(), torch.nn.Dropout())

def broken():
    raise KeyError("weights")
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("factories.py").write_text(FACTORIES)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    numpy.savez("a.npz", x=numpy.random.default_rng(0).normal(size=(4, 16)).astype("float32"))


@pytest.fixture
def run(capfd):
    return partial(run_command, capfd)


def test_a_pt2_file_to_a_pt2_file_and_a_plan(run):
    model = Mlp()
    torch.export.save(torch.export.export(model, (torch.randn(4, 16),)), "in.pt2")
    status, out, err = run(
        "convert in.pt2 --samples a.npz -o out.pt2 --save-plan plan.json --keep-fp32 head --progress"
    )
    assert status == 0
    assert all(text in out for text in ('keep_fp32 "head"', "Wrote out.pt2", "Wrote the plan"))
    assert "Observing" in err
    assert 0 < error_of(torch.export.load("out.pt2").module(), model, torch.randn(4, 16)) < 1e-2
    assert castplan.Plan.load("plan.json").policy.keep_fp32 == ("head",)
    assert 'keep_fp32 "head"' in run("convert in.pt2 --samples a.npz --plan plan.json")[1]


def test_a_factory_with_every_kind_of_array_file(run):
    x = numpy.load("a.npz")["x"]
    numpy.savez("named.npz", input=x)
    numpy.savez_compressed("positional.npz", x.astype("float64"))
    numpy.save("plain.npy", numpy.asfortranarray(x).astype(">f4"))
    safetensors.numpy.save_file({"input": x}, "b.safetensors")
    files = ["named.npz", "positional.npz", "plain.npy", "b.safetensors"]
    reports = [
        json.loads(run(f"convert factories:mlp --json --samples {name}")[1]) for name in (*files, " ".join(files))
    ]
    assert [report["batches"] for report in reports] == [1, 1, 1, 1, 4]
    assert len({report["error"] for report in reports}) == 1
    assert 0 < reports[0]["error"] < 1e-2


def test_an_unreachable_tolerance_exits_with_1(run):
    status, out, err = run("convert factories:Cancelling --samples a.npz --force-low fragile -o m.pt2")
    assert (status, out) == (1, "")
    assert "out of reach" in err
    assert not Path("m.pt2").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("factories:Mlp", "Missing option '--samples'"),
        ("factories:Mlp --samples none.npz", "no samples file"),
        ("factories:Mlp --samples empty", "holds no sample file"),
        ("factories:Mlp --samples cut.npz", "truncated"),
        ("factories:Mlp --samples pickled.npz", "Cannot read pickled.npz"),
        ("factories:Mlp --samples wrong.npz", 'no argument "y"'),
        ("factories:Mlp --samples prompts.txt", "needs a preprocessor"),
        ("factories:Mlp --samples factories.py", "Cannot tell what"),
        ("factories:Mlp --samples a.npz --keep-fp32 haed", 'Did you mean "head"'),
        ("factories:Mlp --samples a.npz --tolerance tiny", "--tolerance must be"),
        ("factories:Mlp --samples a.npz --dtype int3", "dtype must be"),
        ("factories:Mlp --samples a.npz --plan cut.npz", "Cannot load the plan"),
        ("factories:Mlp --samples a.npz -o m.bin", "Cannot tell a format"),
        ("factories:Mlp --samples a.npz -o none/m.pt2", "does not exist"),
        ("factories:Mlp --samples a.npz --import nothing", 'Cannot import "nothing"'),
        ("factories:mpl --samples a.npz", 'Did you mean "mlp"'),
        ("factories:broken --samples a.npz", 'raise KeyError("weights")'),
        ("sys:exit --samples a.npz", "SystemExit"),
        ("os:getcwd --samples a.npz", "must return an nn.Module"),
        ("cut.pt2 --samples a.npz", "truncated"),
        ("cut.pt2 --samples a.npz -o cut.pt2", "already an input"),
        ("resnet --samples a.npz", "is not a model"),
        ("hf:. --samples a.npz", "Cannot load hf:."),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(run, arguments, message):
    for name in ("cut.npz", "cut.pt2"):
        Path(name).write_bytes(Path("a.npz").read_bytes()[:100])
    numpy.savez("pickled.npz", x=numpy.array([{}]))
    numpy.savez("wrong.npz", y=numpy.ones((4, 16)))
    Path("prompts.txt").write_text("hello")
    Path("empty").mkdir()
    before = sorted(Path().iterdir())
    status, out, err = run(f"convert {arguments} -o out.pt2 --save-plan plan.json")
    assert (status, out) == (2, "")
    assert message in err
    assert "Traceback" not in err
    assert sorted(Path().iterdir()) == before


@pytest.mark.lengthy
def test_the_demo_shows_half_breaking_and_ends_with_a_file_that_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    out = subprocess.run([sys.executable, "-m", "castplan", "demo"], capture_output=True, text=True, check=True).stdout
    rows = {line[:20].strip(): line[20:].split() for line in out.partition("measured just now")[2].splitlines()}
    assert rows["FP32"][:2] == ["0", "0%"]
    assert rows[".half()"][0] == rows["autocast float16"][0] == "NaN"
    assert float(rows["castplan's file"][0]) < 1e-2
    assert rows["castplan's file"][1] == "0%"
    assert float(rows["castplan at 1.0e-4"][0]) < 1e-4
    names = {"torch": torch}
    exec(out.splitlines()[-1].strip(), names)
    assert names["model"](1000 * torch.randn(3, 512)).isfinite().all()


def test_doctor_measures_and_says_what_to_install(run, monkeypatch):
    monkeypatch.setenv("PATH", "")
    status, out, _ = run("doctor --json")
    found = json.loads(out)
    assert status == 0
    assert found["devices"][0]["speedups"]["float16"]["linear, many rows"] > 0
    assert "--target" in found["devices"][0]["advice"]
    assert "missing: sudo apt-get install qemu-user" in run("doctor")[1]


@pytest.mark.parametrize(
    ("float16", "bfloat16", "packed", "words"),
    [(4, 4.2, 1, "--dtype float16"), (0.4, 4, 2, "bfloat16"), (0.1, 0.3, 2, "packs"), (0.1, None, 1, "nothing was")],
)
def test_the_advice_follows_the_measurements(float16, bfloat16, packed, words):
    gains = {"float16": float16, "bfloat16": bfloat16, "packed float16": packed}
    assert words in advice_for({kernel: {"linear, many rows": gain} for kernel, gain in gains.items()})


@pytest.mark.parametrize(("int8", "bfloat16", "words"), [(3, 0.3, "int8"), (2, 3, "bfloat16"), (1, 0.3, "nothing was")])
def test_the_advice_names_integers_where_they_are_the_fastest(int8, bfloat16, words):
    gains = {"float16": 0.1, "bfloat16": bfloat16, "int8 by token": int8}
    assert words in advice_for({kernel: {"linear, many rows": gain} for kernel, gain in gains.items()})


def test_only_json_reaches_standard_output_when_native_code_prints(run):
    Path("chatty.py").write_text("import os\nos.write(1, b'from native code')")
    status, out, err = run("convert factories:Mlp --import chatty --samples a.npz --json")
    assert (status, json.loads(out)["batches"]) == (0, 1)
    assert "from native code" in err


def test_a_hub_folder_cannot_run_its_own_code(run):
    Path("remote").mkdir()
    Path("remote/own.py").write_text("open('ran', 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    Path("remote/config.json").write_text(json.dumps(config))
    status, _, err = run("convert hf:remote --samples a.npz")
    assert (status, Path("ran").exists()) == (2, False)
    assert "code of its own" in err


def test_help_does_not_import_torch():
    code = "import sys; sys.modules['torch'] = None; from castplan.cli.app import main; main(['convert', '--help'])"
    assert (
        "--samples" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.hub
def test_a_language_model_from_text_to_a_file(run):
    import transformers

    Path("prompts.txt").write_text("The weather today is\nOnce upon a time there was a small village\n")
    assert run("convert hf:distilbert/distilgpt2 --samples prompts.txt -o m.pt2")[0] == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    module = torch.export.load("m.pt2").module()
    for text in ("Hello", "A sentence of another length, which the search never saw."):
        tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, return_tensors="pt")
        assert relative_error(model(**tokens).logits, module(**tokens)["logits"]) < 1e-2
    assert Path("m.pt2").stat().st_size < 0.51 * sum(weight.nbytes for weight in model.parameters())


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "prompts.txt"),
        pytest.param("facebook/dinov2-small", "cat.JPG grey.png", marks=pytest.mark.slow),
        pytest.param("openai/whisper-tiny", "sweep.wav", marks=pytest.mark.slow),
    ],
)
def test_encoders_image_and_speech_models(run, name, files):
    Path("prompts.txt").write_text("A short one.\nA rather longer sentence than the first.\n")
    Image.fromarray(skimage.data.chelsea()).save("cat.JPG", "JPEG")
    Image.fromarray(skimage.data.camera()).save("grey.png")
    soundfile.write("sweep.wav", 0.5 * numpy.sin(numpy.arange(22050) ** 1.3 / 100), 22050)
    status, out, err = run(f"convert hf:{name} --samples {files} --json")
    assert status == 0, err
    report = json.loads(out)
    assert 0 < report["error"] <= 1e-2
    assert report["lowered_share"] > 0.9
    assert report["weight_ratio"] < 0.56


@pytest.mark.hub
@pytest.mark.slow
def test_samples_of_the_wrong_kind_for_the_model(run):
    Path("prompts.txt").write_text("hello")
    status, _, err = run("convert hf:facebook/dinov2-small --samples prompts.txt")
    assert status == 2
    assert "takes images, not text" in err


@pytest.mark.lengthy
def test_several_formats_in_one_run_with_weights_from_a_checkpoint(run):
    trained = torch.nn.Sequential(Mlp())
    torch.save({"epoch": 3, "state_dict": trained.state_dict()}, "checkpoint.pt")
    numpy.save("x.npy", numpy.load("a.npz")["x"])
    status, out, _ = run(
        "convert factories:mlp --weights checkpoint.pt --samples x.npy --device cpu "
        "-o m.pt -o m.onnx -o m.bin --format pt2"
    )
    assert status == 0
    assert out.count("Converted to") == 1
    assert "with strict rounding" in out
    Path("m.bin").rename("m.pt2")
    for name in ("m.pt", "m.onnx", "m.pt2"):
        assert 0 < error_of(load(Path(name)), trained, torch.randn(9, 16)) < 1e-2
    assert run("convert m.pt --samples x.npy")[0] == 2  # it is already in half


def test_weights_formats_and_devices_that_do_not_fit(run):
    torch.save(Mlp().state_dict(), "bare.pt")
    torch.save(torch.nn.Sequential(Mlp(8)).state_dict(), "narrow.pt")
    torch.save(Mlp(), "pickled.pt")
    for options, message in (
        ("--weights bare.pt", "the file lacks 0.body.0.weight and 7 more"),
        ("--weights narrow.pt", "has another shape for"),
        ("--weights pickled.pt", "must hold tensors alone"),
        ("--weights missing.pt", "no weights file"),
        ("--device gpu", "is not a device"),
        ("-o a.pt -o b.onnx --format aoti", "Cannot tell which output"),
        ("-o a.pt --cpu neoverse-n1", "--cpu is for TVM"),
    ):
        status, _, err = run(f"convert factories:mlp --samples a.npz {options}")
        assert (status, message in err) == (2, True), err


@pytest.mark.lengthy
def test_a_file_that_misses_in_its_runtime_gets_a_tighter_search(run):
    x = torch.from_numpy(numpy.load("a.npz")["x"])
    result = castplan.convert(RoundedTwice(), x)
    tolerance = 4 * result.report.error
    line = f"convert models:RoundedTwice --samples a.npz --tolerance {tolerance} --json -o m.onnx"
    result.plan.save("loose.json")
    assert run(f"{line} --plan loose.json")[0] == 1
    status, out, err = run(f"{line} --save-plan plan.json")
    report = json.loads(out)
    assert (status, "Searching again" in err, "search was repeated" in report["notes"][-1]) == (0, True, True)
    assert report["files"][0]["error"] <= report["tolerance"] == tolerance
    assert castplan.Plan.load("plan.json").policy.tolerance == tolerance
