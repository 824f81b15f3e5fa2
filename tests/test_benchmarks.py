"""The benchmark command keeps what it measures, and the manual shows what is kept."""

import json
import sys

import pytest

from benchmarks import __main__ as command
from benchmarks import manual, results
from benchmarks.cases import NAMES

PAGES = sorted(manual.FOLDER.glob("*.md"))


def test_the_manual_has_each_case_once_with_its_kept_figures():
    marked = [found["case"] for page in PAGES for found in manual.MARKED.finditer(page.read_text())]
    assert sorted(marked) == sorted(NAMES)
    for page in PAGES:
        assert manual.updated(page.read_text()) == page.read_text(), "run python -m benchmarks docs"


@pytest.mark.lengthy
def test_a_run_can_fail_on_one_model_and_be_split(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "quieten", lambda: None)  # It would silence the logs of later tests.
    quickly = ["benchmarks", "gpu", "--device", "cpu", "--eager-only", "--rounds", "1", "--results", str(tmp_path)]
    results.keep(tmp_path, "streams", "8 Hz", {"size": 0.5, "error": 2e-4, "worst step": 3e-3}, results.this_machine())
    results.keep(tmp_path, "gpu", "earlier", {}, results.this_machine())
    monkeypatch.setattr(sys, "argv", [*quickly, "--scale", "0.04", "--models", "misspelt", "convnet"])
    with pytest.raises(SystemExit, match=r"gpu failed on misspelt\.$"):
        command.main()
    kept = json.loads((tmp_path / "gpu.json").read_text())
    assert list(kept) == ["earlier", "convnet on cpu"]
    assert 0 < kept["convnet on cpu"]["figures"]["options"]["castplan"]["l2"] < 1e-2

    page = "<!-- benchmarks: streams -->\nOld.\n<!-- end -->\nProse.\n<!-- benchmarks: cost -->\nKept.\n<!-- end -->\n"
    new = manual.updated(page, tmp_path)
    assert "| 8 Hz | 0.50 | 2.0e-4 | 3.0e-3 |" in new
    assert "Old." not in new
    assert new.endswith(page[page.index("<!-- end -->") :])
