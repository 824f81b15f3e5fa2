"""Runs the examples in the manual's pages on eager mode, in order."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["custom-kernels.md", "eager.md", "training.md"])
def test_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    examples, printed = (re.findall(rf"```{kind}\n(.*?)```", text, re.DOTALL) for kind in ("python", "text"))
    assert len(examples) >= 4
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "examples.py").write_text("\n".join(examples))
    exec(compile(script.read_text(), script, "exec"), {"__name__": "examples"})
    assert capsys.readouterr().out == "".join(printed)
