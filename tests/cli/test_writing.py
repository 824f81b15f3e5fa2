"""What a command may overwrite, and what it leaves when it is stopped or misused."""

import json
import os
import signal
import stat
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch
from commands import run_command
from models import Mlp

import castplan

PLAN = Path(__file__).parents[1] / "released/version-1/mlp.json"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    numpy.savez("a.npz", x=torch.randn(4, 16))
    Path("plan.json").write_bytes(PLAN.read_bytes())


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_overwriting_keeps_the_mode_and_follows_links():
    Path("store").mkdir()
    castplan.convert(Mlp(), torch.randn(4, 16)).save("store/m.xml")
    older = set(contents().values())
    for name, mode in {"m.xml": 0o600, "m.bin": 0o640}.items():
        Path("store", name).chmod(mode)
        Path(name).symlink_to(f"store/{name}")
    castplan.convert(Mlp(), torch.randn(4, 16)).save("m.xml")
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in Path("store").iterdir()} == {
        "m.xml": 0o600,
        "m.bin": 0o640,
    }
    assert all(Path(name).is_symlink() and Path(name).read_bytes() not in older for name in ("m.xml", "m.bin"))


def test_a_link_to_a_file_that_is_not_there_yet():
    Path("latest.json").symlink_to("v2.json")
    castplan.Plan.load(PLAN).save("latest.json")
    assert castplan.Plan.load("v2.json") == castplan.Plan.load(PLAN)


def test_paths_that_cannot_be_replaced():
    os.mkfifo("pipe")
    Path("loop").symlink_to("loop")
    Path("astray").symlink_to("gone/plan.json")
    for name, message in {"pipe": "a device or a pipe", "loop": "form a loop", "astray": "does not exist"}.items():
        with pytest.raises(castplan.CastplanError, match=message):
            castplan.Plan.load(PLAN).save(name)
    assert Path("pipe").is_fifo()


def test_a_linked_file_is_not_parted_from_its_weights():
    result = castplan.convert(Mlp(), torch.randn(4, 16))
    result.save("v1.xml")
    Path("m.xml").symlink_to("v1.xml")
    before = contents()
    with pytest.raises(castplan.CastplanError, match="would be left without its weights"):
        result.save("m.xml")
    assert contents() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("own:build --plan plan.json --report plan.json", "plan.json is already an input"),
        ("own:build --plan plan.json --save-plan link.json", "link.json is already an input"),
        ("own:build --report own.py", "own.py is already an input"),
        ("own:build --import package.ops --report package/ops.py", "ops.py is already an input"),
        ("own:build --report hard.html", "hard.html is already an input"),
        ("own:build --weights m.bin -o m.xml", "m.bin, where the weights of m.xml may go, is already an input"),
        ("own:build -o n.xml --report n.bin", "n.bin, where the weights of n.xml may go, is already an output"),
        ("own:build -o m.onnx --save-plan m.onnx.data", "weights of m.onnx may go, is already an output"),
        ("own:build --report out --save-plan package/../out", "is already an output"),
        ("hf:package --save-plan package/config.json", "config.json is already an input"),
    ],
)
def test_no_output_overwrites_an_input_or_another_output(capfd, arguments, message):
    Path("package").mkdir()
    for name in ("own.py", "m.bin", "package/ops.py", "package/config.json"):
        Path(name).write_text("precious")
    Path("link.json").symlink_to("plan.json")
    Path("hard.html").hardlink_to("a.npz")
    before = contents()
    status, _, err = run_command(capfd, f"convert {arguments} --samples a.npz")
    assert (status, message in err) == (2, True), err
    assert contents() == before


STOPPED = """
import pathlib, signal, sys
from castplan.base.files import replacing
with replacing(pathlib.Path("plan.json")) as draft:
    draft.write_text("half")
    signal.raise_signal(int(sys.argv[1]))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_program_that_is_stopped_while_it_writes_leaves_the_older_file(number):
    before = sorted(Path().iterdir()), contents()
    default = partial(signal.signal, number, signal.SIG_DFL)  # The tests may themselves run under nohup.
    stopped = subprocess.run([sys.executable, "-c", STOPPED, str(int(number))], preexec_fn=default, check=False)
    assert stopped.returncode == -number
    assert (sorted(Path().iterdir()), contents()) == before


@pytest.mark.lengthy
def test_a_command_that_is_stopped_cleans_up():
    Path("own.py").write_text(
        "import signal, torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x): signal.raise_signal(signal.SIGTERM)\n"
    )
    before = sorted(Path().iterdir())
    line = "-B -m castplan convert own:Model --samples a.npz -o m.pt2 --save-plan new.json --report r.html"
    stopped = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True, check=False)
    assert (stopped.returncode, "Traceback" in stopped.stderr) == (-signal.SIGTERM, False)
    assert sorted(Path().iterdir()) == before


def test_names_in_notes_and_errors_lose_their_control_characters(capsys):
    result = castplan.convert(Mlp(), torch.randn(4, 16))
    assert "The weights are in m?[2J?.bin. Keep it beside the file." in result.save("m\x1b[2J\n.xml").notes
    assert "\x1b" not in capsys.readouterr().err
    with pytest.raises(castplan.CastplanError, match=r"the name m\?\[2J"):
        result.save("m\x1b[2J")


WITHOUT_TORCH = """
import contextlib, io, json, sys
sys.modules["torch"] = None
from castplan.cli.app import main
for line in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            main(line.split())
        except SystemExit as stop:
            print(json.dumps([stop.code, err.getvalue()]))
"""


def test_bad_usage_is_reported_before_torch_is_imported():
    Path("p.txt").write_text("hello")
    Path("m.onnx").write_bytes(b"\x08")
    convert, check = "convert own:build --samples a.npz", "check m.onnx --against own:build --samples a.npz"
    mistakes = {
        "convert resnet --samples a.npz": "is not a model",
        "convert gone.pt2 --samples a.npz": "no model file",
        "convert hf:a@b@c --samples a.npz": "Write hf:ID, hf:ID@REV",
        "convert hf:.@main --samples a.npz": "only a hub name has revisions",
        f"{convert} gone.npz": "no samples file",
        f"{convert} plan.json": "plan.json needs a preprocessor",
        f"{convert} p.txt": "needs a preprocessor",
        f"{convert} --weights gone.pt": "no weights file",
        f"{convert} --dtype int3": "dtype must be",
        f"{convert} --metric custom": "--metric must be",
        f"{convert} --tolerance -1": "tolerance must be",
        f"{convert} --io half": "io must be",
        f"{convert} --target fast": "target must be",
        f"{convert} --target openvino -o m.pt2": "saves only in the openvino format",
        f"{convert} --plan p.txt": "Cannot load the plan",
        f"{convert} --plan plan.json --target native": "conflicts with the plan",
        f"{convert} -o m.what": "Cannot tell a format",
        f"{convert} -o gone/m.pt2": "does not exist",
        "explain own:build --samples a.npz -o a.npz": "already an input",
        f"{check} --metric l3": "--metric must be",
        f"{check} --tolerance nan": "--tolerance must be",
        "check gone.onnx --against own:build --samples a.npz": "no file gone.onnx",
    }
    out = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *mistakes], capture_output=True, text=True, check=True)
    for (line, message), (status, err) in zip(mistakes.items(), map(json.loads, out.stdout.splitlines()), strict=True):
        assert (status, message in err) == (2, True), (line, err)
