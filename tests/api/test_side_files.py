"""A save replaces the output that was named and the files that belong to it, and nothing else."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from commands import run_command
from loaders import load
from models import Mlp, Wrapped
from oracle import error_of
from torch import nn

import castplan
from castplan.base.folders import replacing_folder
from castplan.base.openvino_import import import_openvino
from castplan.base.scratch import Scratch

pytestmark = [pytest.mark.lengthy, pytest.mark.usefixtures("reload_here")]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def plain():
    return castplan.convert(Mlp(), torch.randn(4, 16))


@pytest.fixture(scope="module")
def stateful():
    model = Wrapped(lambda m, x: m.layer(x + m.total.add_(x.sum(0))), layer=nn.Linear(16, 4), total=torch.ones(16))
    return castplan.convert(model, torch.randn(4, 16))


def contents(folder="."):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def names():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize(("name", "side"), [("m.xml", "m.bin"), ("m.onnx", "m.onnx.state.npz")])
@pytest.mark.parametrize("has_a_model", [False, True])
def test_a_stranger_under_a_side_files_name_is_refused(plain, name, side, has_a_model):
    if has_a_model:
        plain.save(name)
    Path(side).write_text("precious")
    before = contents()
    with pytest.raises(castplan.CastplanError, match="Move that file away"):
        plain.save(name)
    assert contents() == before


def test_an_edit_that_keeps_the_size_is_noticed(plain):
    plain.save("m.xml")
    Path("m.bin").write_bytes(Path("m.bin").read_bytes()[::-1])
    with pytest.raises(castplan.CastplanError, match=r"m\.bin is not as it was saved"):
        plain.save("m.xml")


def test_a_renamed_pair_and_another_tools_pair_are_replaced(plain):
    openvino = import_openvino()
    plain.save("first.xml")
    openvino.save_model(openvino.Core().read_model("first.xml"), "stock.xml")
    for suffix in (".xml", ".bin"):
        Path("first" + suffix).rename("renamed" + suffix)
    saved = [plain.save(name) for name in ("stock.xml", "renamed.xml")]
    assert names() == ["renamed.bin", "renamed.xml", "stock.bin", "stock.xml"]
    assert sum(one.size for one in saved) == sum(map(len, contents().values()))


@pytest.mark.parametrize(("name", "format"), [("m.onnx", None), ("m.xml", None), ("m.so", "tvm")])
def test_a_file_of_state_does_not_outlive_its_model(plain, stateful, name, format):
    assert Path(f"{name}.state.npz") in stateful.save(name, format).files
    assert sorted(file.name for file in plain.save(name, format).files) == names()
    assert f"{name}.state.npz" not in names()


def test_weights_beside_an_onnx_file_go_with_it_and_a_strangers_stay(plain, monkeypatch):
    Path("other.onnx.data").write_text("precious")
    with monkeypatch.context() as patch:
        patch.setattr("castplan.onnxlib.files._LARGEST_SINGLE_FILE", 1000)
        plain.save("m.onnx")
        plain.save("m.onnx")
        with pytest.raises(castplan.CastplanError, match=r"other\.onnx\.data"):
            plain.save("other.onnx")
    plain.save("m.onnx")
    plain.save("other.onnx")
    assert names() == ["m.onnx", "other.onnx", "other.onnx.data"]


@pytest.fixture(scope="module")
def two_saves(tmp_path_factory):
    """Two models of one shape, so that either's graph would load the other's weights."""
    found = []
    for activation in (nn.ReLU(), nn.Tanh()):
        model, folder = nn.Sequential(nn.Linear(16, 16), activation), tmp_path_factory.mktemp("pair")
        castplan.convert(model, torch.randn(4, 16)).save(folder / "m.xml")
        found.append((model, folder))
    return found


REPLACING = """
import os, pathlib, shutil, signal, sys
from castplan.base.files import drafting
from castplan.backends.writing.destinations import put_in_place_with_side_files
from castplan.backends.writing.formats import FORMATS

newer, left, how, rename = sys.argv[1], int(sys.argv[2]), sys.argv[3], os.replace

def counted(*paths):
    global left
    left -= 1
    if left == 0:
        os.kill(os.getpid(), getattr(signal, how))
    rename(*paths)

with drafting(pathlib.Path("m.xml")) as draft:
    shutil.copytree(newer, draft.parent, dirs_exist_ok=True)
    pathlib.Path.replace = counted
    put_in_place_with_side_files(FORMATS["openvino"], draft, pathlib.Path("m.xml"), [draft.with_suffix(".bin")])
"""


@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM"])
@pytest.mark.parametrize("has_older", [True, False])
def test_a_stop_at_any_rename_mixes_nothing_and_the_next_save_works(two_saves, how, has_older):
    (older, older_folder), (newer, newer_folder) = two_saves

    def replace(stopping_at):
        return subprocess.run([sys.executable, "-c", REPLACING, newer_folder, str(stopping_at), how]).returncode

    for renames in itertools.count(1):
        for name in names():
            Path(name).unlink()
        if has_older:
            shutil.copytree(older_folder, ".", dirs_exist_ok=True)
        before = contents()
        if (status := replace(renames)) == 0:
            break
        assert status == -getattr(signal, how)
        if how == "SIGTERM" or renames == 1:
            assert contents() == before
        else:
            with pytest.raises(RuntimeError):
                load(Path("m.xml"))
        assert replace(0) == 0
        assert names() == ["m.bin", "m.xml"]
    x = torch.randn(4, 16)
    assert renames > 3
    assert error_of(load(Path("m.xml")), newer, x) < 1e-2 < error_of(load(Path("m.xml")), older, x)


def test_data_is_on_disk_before_it_gets_its_name(plain, monkeypatch):
    synced, early, sync, rename = set(), [], os.fsync, os.replace

    def watched(source, target):
        if Path(target).name in ("m.xml", "m.bin"):
            early.append(os.stat(source).st_ino not in synced)
        rename(source, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: (synced.add(os.fstat(descriptor).st_ino), sync(descriptor)))
    monkeypatch.setattr(Path, "replace", watched)
    plain.save("m.xml")
    assert early == [False] * 3
    assert Path().stat().st_ino in synced


def test_a_draft_that_is_in_use_is_left_alone():
    with Scratch(Path()) as live:
        (live / "half").write_text("half")
        script = "import pathlib, castplan.base.scratch as s; s.Scratch(pathlib.Path()).close()"
        subprocess.run([sys.executable, "-c", script], check=True)
        Scratch(Path()).close()
        assert (live / "half").exists()
    assert not names()


def write_folder():
    with replacing_folder(Path("out")) as draft:
        (draft / "templates").mkdir()
        for name in ("config.json", "templates/tools.jinja"):
            (draft / name).write_text("saved")


@pytest.mark.parametrize(
    ("name", "message"),
    [("config.json", "were changed"), ("templates/tools.jinja", "were changed"), ("templates/mine", "did not write")],
)
def test_a_folder_is_replaced_only_if_it_is_as_it_was_saved(name, message):
    write_folder()
    write_folder()
    Path("out", name).write_text("yours")
    with pytest.raises(castplan.CastplanError, match=f"{message}.*{name}"):
        write_folder()
    assert Path("out", name).read_text() == "yours"


def test_a_folder_whose_manifest_has_no_digests_is_judged_by_its_times():
    Path("out").mkdir()
    Path("out/config.json").write_text("saved")
    Path("out/castplan.json").write_text(json.dumps({"files": ["config.json"]}))
    shutil.copytree("out", "unchanged")
    os.utime("out/castplan.json", (0, 0))
    with pytest.raises(castplan.CastplanError, match="were changed"):
        write_folder()
    shutil.rmtree("out")
    Path("unchanged").rename("out")
    write_folder()
    assert Path("out/templates/tools.jinja").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"-o {'n' * 300}.onnx", "shorter name"),
        ("-o /proc/m.onnx", "Cannot write /proc/m.onnx"),
        ("-o m.pt2 --report /proc/r.html", "Cannot write /proc/r.html"),
        ("--task generate --format onnx -o /proc/out", "Cannot write /proc/out"),
        ("-o taken.xml", "Move that file away"),
        ("-o \udcff.onnx", "valid UTF-8"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused_before_the_model_is_built(capfd, arguments, message):
    Path("unbuilt.py").write_text("raise SystemExit('the model was built')")
    Path("taken.bin").write_text("precious")
    numpy.savez("a.npz", x=torch.randn(4, 16))
    status, _, err = run_command(capfd, f"convert unbuilt:build --samples a.npz {arguments}")
    assert (status, message in err) == (2, True), err


def test_another_suffix_is_refused_for_openvino_once_the_model_is_known_to_have_no_folder(capfd):
    Path("plain.py").write_text("import torch\ndef build(): return torch.nn.Linear(16, 4)")
    numpy.savez("a.npz", x=torch.randn(4, 16))
    status, _, err = run_command(capfd, "convert plain:build --samples a.npz --format openvino -o m.model")
    assert (status, "ends in .xml" in err) == (2, True), err


def test_a_late_failure_keeps_the_plan_and_the_page(capfd, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(torch.export, "save", full)
    numpy.savez("a.npz", x=torch.randn(4, 16))
    status, _, err = run_command(
        capfd, "convert models:Mlp --samples a.npz -o m.pt2 --save-plan p.json --report r.html"
    )
    assert (status, names()) == (2, ["a.npz", "p.json", "r.html"])
    assert "free space" in err
    assert "Already written: p.json, r.html" in err
    assert castplan.Plan.load("p.json").lowers_anything


def test_a_full_temporary_folder_is_named(monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("onnx_ir.save", full)
    with pytest.raises(castplan.CastplanError, match="TMPDIR"):
        castplan.convert(Mlp(), torch.randn(4, 16), target="onnxruntime")
