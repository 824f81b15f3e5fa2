import copy
import gc
import json
import math
import os
import pickle
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch
from commands import run_command
from models import Cancelling, Mlp, noise, scaled
from oracle import error_of
from playwright.sync_api import expect, sync_playwright
from torch import nn

import castplan
from castplan.core.graph import OpKey
from castplan.report.details import Details, Prevented
from castplan.report.samples import WorstSample

pytestmark = pytest.mark.lengthy

MARKUP = "</script><img src=x onerror=document['title']='run'>[bold]\x1b[31m"


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium: make browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def shown(html):
        (tmp_path / "page.html").write_text(html, "utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield shown
    page.close()
    assert not errors
    assert set(requests) == {(tmp_path / "page.html").as_uri()}


@pytest.fixture(scope="module")
def cancelling():
    torch.manual_seed(0)
    model, x = Cancelling(), torch.randn(8, 16)
    return model, x, castplan.convert(model, x)


def test_the_figures_match_real_runs(cancelling):
    model, x, result = cancelling
    measured = result.report.details.measured()
    half = copy.deepcopy(model).half()
    assert measured.baselines[".half()"].error == pytest.approx(error_of(lambda x: half(x.half()), model, x), rel=0.05)
    autocast = torch.autocast("cpu", torch.float16)(model)
    assert measured.baselines["autocast"].error == pytest.approx(error_of(autocast, model, x), rel=0.05)
    assert measured.baselines[".half()"].weight_bytes * 2 == measured.baselines["autocast"].weight_bytes

    fragile = [op.key.module for op in result.plan.ops].index("fragile")
    ops = [replace(op, dtype="float16") if op.key.module == "fragile" else op for op in result.plan.ops]
    unpinned = castplan.convert(model, x, plan=replace(result.plan, ops=tuple(ops)), tolerance=None)
    assert dict(measured.prevented)[fragile,] == pytest.approx(error_of(unpinned.module, model, x), rel=0.05)
    last = len(ops) - 1
    assert measured.depth[last] == pytest.approx(result.report.error, rel=0.05)
    assert measured.depth_all_low[fragile] < 1e-3 < 1e-1 < measured.depth_all_low[last]


@pytest.mark.parametrize("form", ["module", "exported", "scripted", "file"])
def test_a_rescaled_op_is_shown_to_overflow_without_its_scale(form, tmp_path):
    model = nn.Sequential(scaled(nn.Linear(16, 16), 1e5), nn.LayerNorm(16)).eval()
    x = 3 * torch.randn(8, 16)
    given = {"module": model, "exported": torch.export.export(model, (x,)), "scripted": torch.jit.script(model)}
    given["file"] = tmp_path / "m.pt2"
    torch.export.save(given["exported"], given["file"])
    report = castplan.convert(given[form], x).report
    measured = report.details.measured()
    assert report.details.ops[0].decision.rescaled
    assert report.details.ops[0].peak == pytest.approx(model[0](x).abs().max().item())
    assert dict(measured.prevented)[0,] == measured.baselines[".half()"].error == math.inf
    assert measured.depth[0] < 1e-3


def test_a_report_does_not_keep_the_model_alive_and_says_what_it_lacks():
    model = Mlp()
    reports = [castplan.convert(model, noise(4, 16)).report for _ in range(2)]
    assert "no link" in pickle.loads(pickle.dumps(reports[0])).to_html()
    assert "measure=False" in reports[0].to_html(measure=False)
    scaled(model.head, 2)
    assert "has changed" in reports[0].to_html()
    link = weakref.ref(model)
    del model
    gc.collect()
    assert link() is None
    assert "no longer exists" in reports[1].to_html()


def test_the_page_in_a_browser(show, cancelling):
    page = show(cancelling[2].report.to_html())
    expect(page.locator("#verdict")).to_contain_text("within the tolerance 1.0e-2")
    expect(page.locator("#options th:first-child")).to_have_text(["", "castplan", ".half()", "autocast", "FP32"])
    expect(page.locator("#options .bad")).to_have_count(2)
    pin = page.locator("#pins .held", has_text="fragile")
    expect(pin).to_contain_text("models.py:")
    assert float(pin.locator(".bad").inner_text()) > 0.1

    op = page.locator("#tree .op[data-module=fragile]")
    expect(op).to_be_hidden()
    page.get_by_role("button", name="fragile").click()
    expect(op).to_be_visible()

    page.fill("#search", "fp32 LINEAR")
    expect(page.locator("#matches .op code")).to_have_text(["fragile"])
    plot = page.locator(".plot").first
    plot.hover(position={"x": plot.bounding_box()["width"] - 20, "y": 50})
    expect(page.locator(".readout").first).to_contain_text("last")
    plot.click(position={"x": 70, "y": 50})
    expect(page.locator("#tree .found")).to_be_visible()
    expect(page.locator("#tree .found")).to_have_attribute("data-module", "first")


def test_a_notebook_shows_it_inline(show, cancelling):
    frame = show(cancelling[2].report._repr_html_()).frame_locator("iframe")
    frame.locator("#search").fill("fragile")
    expect(frame.locator("#matches .op")).to_have_count(1)


def test_names_are_only_text(show):
    report = castplan.convert(torch.nn.Sequential(Mlp()), noise(4, 16), keep_fp32="0.head").report
    renamed = [op._replace(decision=replace(op.decision, key=OpKey(MARKUP, MARKUP, 0))) for op in report.details.ops]
    report = replace(report, fp32_ops=[op.decision for op in renamed], notes=[MARKUP], details=Details(MARKUP, renamed))
    assert "[bold]?[31m" in str(report)
    assert "\x1b" not in str(report)
    page = show(report.to_html())
    page.fill("#search", "onerror")
    expect(page.locator("#matches .op code").first).to_contain_text("</script><img")
    expect(page.locator("img")).to_have_count(0)


def test_samples_are_only_text_and_the_page_fits_a_phone(show, cancelling):
    words = MARKUP + "w" * 300
    report = replace(cancelling[2].report, worst_samples=[WorstSample(words, 1e-3, words, words, words)])
    assert "\x1b" not in str(report)
    page = show(report.to_html())
    expect(page.locator("#worst dd")).to_contain_text(["</script><img"] * 3)
    expect(page.locator("img")).to_have_count(0)
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("#decision")).to_be_in_viewport(ratio=1)


def test_ten_thousand_ops(show, cancelling):
    report = cancelling[2].report
    few, measured = report.details.ops, report.details.measured()
    ops = [
        op._replace(decision=replace(op.decision, key=OpKey(f"stage.{n // 100}.layer{n}", op.decision.key.name, 0)))
        for n in range(10_000)
        for op in [few[n % len(few)]]
    ]
    depth = dict.fromkeys(range(len(ops)), 1e-3)
    measured = replace(measured, depth=depth, depth_all_low=depth, prevented=[Prevented((n,), 0.5) for n in depth])
    html = replace(report, details=Details("large", ops, measured)).to_html()
    page = show(html)
    assert len(html) < 8e6
    assert page.locator("svg *").count() < 100
    page.fill("#search", "layer")
    expect(page.locator("#matches")).to_contain_text("10000 of 10000 ops match")
    expect(page.locator("#matches .op")).to_have_count(200)
    page.fill("#search", "layer9999")
    expect(page.locator("#matches .op")).to_have_count(1)


def test_the_command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    numpy.save("x.npy", torch.randn(8, 16))
    status, out, _ = run_command(capfd, "explain models:Cancelling --samples x.npy --json")
    assert (status, json.loads(out)["fp32_ops"][0]["module"]) == (0, "fragile")
    assert "Not measured" not in Path("report.html").read_text("utf-8")
    for mistake in ("-o x.npy", "-o none/r.html", "--keep-fp32 none -o r.html", "-o " + "r" * 300):
        assert run_command(capfd, f"explain models:Cancelling --samples x.npy {mistake}")[:2] == (2, "")
    assert sorted(os.listdir()) == ["report.html", "x.npy"]
