"""The manual's examples run, its links lead somewhere, and its rule table is the code's."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from capture.test_onnx_input import layers
from capture.test_torchscript_input import Stateful
from language_models import language_model, prompts_for
from loaders import load
from machines import Machine
from models import noise
from oracle import error_of
from torch import nn

import castplan

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*.md")]


# For each page: the conversions that its examples make, and the files that they write.
MADE = {
    "docs/start.md": (["result"], ["model.onnx"]),
    "docs/api.md": (["result", "scripted"], ["model.pt2", "plan.json", "report.html"]),
    "docs/plans.md": (["again"], ["plan.json"]),
    "docs/formats.md": ([], ["model.onnx", "model.pt", "model.pt2"]),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("page", MADE)
def test_examples_make_what_they_say(page, tmp_path, monkeypatch):
    Machine(monkeypatch, widened=2)  # By a real clock, FP32 may win the race on so small a model.
    monkeypatch.chdir(tmp_path)
    model, samples = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), noise(4, 8)
    torch.jit.script(Stateful().eval()).save("scripted.pt")
    given = castplan.convert(model, samples)  # some pages go on from an earlier conversion
    names = {"castplan": castplan, "torch": torch, "model": model, "samples": samples, "result": given}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(example, names)

    conversions, files = MADE[page]
    assert sorted(path.name for path in tmp_path.iterdir()) == [*files, "scripted.pt"]
    for made in map(names.get, conversions):
        assert made is not given
        if isinstance(made.module, torch.jit.ScriptModule):
            assert 0 < error_of(made.module.encode, torch.jit.load("scripted.pt").encode, samples[0]) < 1e-2
        else:
            assert 0 < error_of(made.module, model, samples[0]) < 1e-2
    for file in files:
        if file.startswith("model."):
            assert 0 < error_of(load(tmp_path / file), model, samples[0]) < 1e-2
    if "plan.json" in files:
        assert castplan.Plan.load("plan.json").to_json() == names[conversions[0]].plan.to_json()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each).replace(" ", "-").lower() for each in headings]


def test_the_rule_table_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/make_rules.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python docs/make_rules.py"


@pytest.mark.slow
def test_the_pages_on_streams_and_generation_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = language_model("gpt2")
    for page in ("streams.md", "generation.md"):
        names = {"castplan": castplan, "model": model, "prompts": [prompts_for(model, 5, 3)]}
        exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)), names)
        assert 0 < names["result"].report.error < 1e-2
    assert names["tokens"].shape == (2, 13)
    assert (tmp_path / "folder" / "openvino_model.xml").is_file()


def test_the_page_on_onnx_files_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = noise(4, 32)[0]
    layers(tmp_path / "model.onnx")
    names = {"castplan": castplan, "x": x}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/onnx-input.md").read_text(), re.DOTALL)[0], names)
    assert names["outputs"]["y"].shape == (4, 8)
    assert (tmp_path / "model.fp16.onnx").stat().st_size < 0.6 * (tmp_path / "model.onnx").stat().st_size
