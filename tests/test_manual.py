"""The manual's examples run, its links lead somewhere, and its rule table is the code's."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from frontends.test_torchscript_input import Stateful
from models import noise
from oracle import error_of
from torch import nn

import castplan

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*.md")]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/plans.md", "docs/formats.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, samples = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), noise(4, 8)
    torch.jit.script(Stateful().eval()).save("scripted.pt")
    names = {"castplan": castplan, "torch": torch, "model": model, "samples": samples}
    names["result"] = castplan.convert(model, samples)
    first, *others = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec(first, names)
    assert 0 < error_of(names["result"].module, model, samples[0]) < 1e-2
    for example in others:
        exec(example, names)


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
