"""What the summary opens with. Each figure is worked out again from the module's own outputs."""

import json
import shlex
from itertools import combinations
from pathlib import Path

import numpy
import pytest
import torch
import transformers
from commands import run_command
from machines import Machine
from models import Mlp, Wrapped, noise
from text_models import save_bert, texts
from torch import nn

import castplan
from castplan.inputs.samples import read_batches
from castplan.inputs.sources import Source, Sourced

ROUGHLY = {"dtype": "int4", "tolerance": None}  # So that some answers change.


def outputs_of(model, samples):
    with torch.no_grad():
        return torch.cat([next(iter(model(batch).values())) for batch in samples])


def named(output, width):
    return Wrapped(lambda m, x: {output: m.layer(x)}, layer=nn.Linear(64, width))


def test_an_embedder_has_its_cosine_its_neighbours_and_its_worst_row():
    model, samples = named("sentence_embedding", 8), noise(10, 64, count=4)
    result = castplan.convert(model, samples, metric="cosine", **ROUGHLY)
    exact, rounded = (nn.functional.normalize(outputs_of(module, samples)) for module in (model, result.module))
    nearest = [(vectors @ vectors.T).topk(11).indices[:, 1:].tolist() for vectors in (exact, rounded)]
    kept = sum(len(set(want) & set(got)) for want, got in zip(*nearest, strict=True)) / 400
    cosine, worst = (exact * rounded).sum(1).min(0)
    report = result.report
    assert report.agreement.neighbours_kept == pytest.approx(kept)
    assert kept < 1
    assert report.agreement.least_cosine == pytest.approx(cosine.item(), abs=1e-5)
    assert report.worst_samples[0].origin == f"row {worst % 10 + 1} of batch {worst // 10 + 1}"
    assert (report.samples, report.unseen_samples) == (40, 10)


def test_a_reranker_is_ranked_within_each_query():
    model, samples = named("logits", 1), noise(12, 64, count=4)
    sources = [[Source("a row", (f"query {batch}", "a passage"))] * 12 for batch in range(4)]
    result = castplan.convert(model, Sourced(read_batches(samples, None), sources), **ROUGHLY)
    exact, rounded = (outputs_of(module, samples).view(4, 12) for module in (model, result.module))
    pairs = [(query, *pair) for query in range(4) for pair in combinations(range(12), 2)]
    kept = sum(bool(exact[q, a] > exact[q, b]) == bool(rounded[q, a] > rounded[q, b]) for q, a, b in pairs)
    assert result.report.agreement.ranking_agreement == pytest.approx(kept / len(pairs))
    assert kept < len(pairs)


def test_a_tagger_counts_the_labels_that_changed_outside_the_padding():
    class Tagger(nn.Linear):
        def forward(self, x, attention_mask):
            return {"logits": super().forward(x)}

    model, mask = Tagger(64, 9), torch.arange(50) < torch.tensor([[50], [20]])
    samples = [{"x": x, "attention_mask": mask} for x in noise(2, 50, 64)]
    result = castplan.convert(model, samples, **ROUGHLY)
    moved = [model(**batch)["logits"].argmax(-1) != result.module(batch)["logits"].argmax(-1) for batch in samples]
    changed = sum(int(rows[mask].sum()) for rows in moved)
    assert changed
    assert f"{changed} of 210 changed" in str(result.report)


def test_times_stand_beside_those_of_fp32_with_their_cpu(monkeypatch):
    Machine(monkeypatch, packed=2)
    report = castplan.convert(Mlp(768), noise(8, 768), target="native", dtype="float16").report
    assert report.fp32_timing.seconds / report.timing.seconds == pytest.approx(report.speedups[report.chosen])
    opening = str(report).split("\n\n")[1]
    assert "for FP32 in torch" in opening
    assert report.processor in opening
    assert castplan.convert(Mlp(), noise(4, 16)).report.timing is None


@pytest.mark.parametrize("target", ["generic", "native"])
def test_the_module_takes_a_batch_as_the_samples_gave_it(target):
    class Two(nn.Module):
        def forward(self, x, y):
            return x.tanh() + y

    x, y = noise(4, 8, count=2)
    for batch in ((x, y), transformers.BatchEncoding({"x": x, "y": y})):
        module = castplan.convert(Two(), [batch], target=target).module
        torch.testing.assert_close(module(batch), module(x, y=y))


@pytest.mark.lengthy
def test_samples_are_named_by_file_and_row_and_shown_only_on_request(tmp_path, capfd):
    save_bert(transformers.BertForSequenceClassification, tmp_path / "m", id2label={0: "calm", 1: "cross"})
    (tmp_path / "rows.csv").write_text(
        "\n".join(["text", *(f"secret{n} {text}" for n, text in enumerate(texts(8), 2))])
    )
    start = f"explain hf:{tmp_path}/m --samples {tmp_path}/rows.csv -o {tmp_path}/page.html --json"
    _, out, _ = run_command(capfd, start)
    page = (tmp_path / "page.html").read_text()
    assert json.loads(out)["worst_samples"][0]["origin"] in page
    assert "secret" not in page + out
    assert str(tmp_path) not in page
    _, out, _ = run_command(capfd, f"{start} --show-samples")
    worst = json.loads(out)["worst_samples"][0]
    assert worst["origin"] == f"row {worst['text'][6]} of rows.csv"
    assert worst["fp32_answer"] in ("calm", "cross")
    assert worst["text"] in (tmp_path / "page.html").read_text()


@pytest.mark.lengthy
@pytest.mark.parametrize("fp32_seconds", [1e-9, 1e3])
def test_a_slow_generic_file_ends_with_the_command_for_a_fast_one(fp32_seconds, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("castplan.cli.faster.seconds_of_model", lambda *_: fp32_seconds)
    numpy.save("x.npy", torch.randn(8, 16))
    _, out, _ = run_command(capfd, "convert models:Mlp -o m.pt2 --samples x.npy --target=generic")
    program, *arguments = shlex.split(out.splitlines()[-1])
    assert (program == "castplan") == (fp32_seconds < 1)
    if program == "castplan":
        status, out, _ = run_command(capfd, " ".join([*arguments, "--json"]))
        assert (status, json.loads(out)["target"]) == (0, "native")
        assert Path("m-fast.pt").exists()
