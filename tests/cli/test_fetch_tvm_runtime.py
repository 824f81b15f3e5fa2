"""`castplan fetch-tvm-runtime`, in the cases that download nothing."""

import sys
from pathlib import Path

import pytest
from commands import run_command

from castplan.base.tools import RUNTIME_FILES, arm_runtime, runtime_folder


def test_it_prints_the_folder_of_a_runtime_that_is_there(tmp_path, monkeypatch, capfd):
    pytest.importorskip("tvm")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = arm_runtime().install_command
    runtime_folder().mkdir(parents=True)
    for files in RUNTIME_FILES.values():
        for file in files:
            (runtime_folder() / Path(file).name).touch()
    status, out, _ = run_command(capfd, command.removeprefix("castplan "))
    assert (status, out) == (0, f"{runtime_folder()}\n")


def test_without_tvm_it_says_what_to_install(monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "tvm", None)
    status, _, err = run_command(capfd, "fetch-tvm-runtime")
    assert status == 2
    assert 'pip install ".[tvm]"' in err
