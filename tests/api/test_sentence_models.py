"""Embedders and rerankers. The oracle is sentence-transformers itself."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from commands import run_command
from loaders import load
from optimum_client import PYTHON
from oracle import relative_error
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense
from text_models import save_bert, save_embedder, texts

import castplan
from castplan.api.checking import reference
from castplan.cli.loading import loaded
from castplan.cli.subject import Subject

pytestmark = pytest.mark.lengthy

PAIRS = list(zip(texts(8), reversed(texts(8)), strict=True))
CLIENT = """
import json, sys
found = []
for lines, inputs in json.loads(sys.argv[1]):
    exec("\\n".join(lines))
    found.append((model.predict if hasattr(model, "predict") else model.encode)(inputs).tolist())
print(json.dumps(found))
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.txt").write_text("\n".join(texts(8)))


@pytest.mark.parametrize("pooling", [{}, {"pooling_mode": "cls"}, {"include_prompt": False}], ids=str)
def test_a_checkpoint_gives_what_encode_does_with_its_prompts_and_its_limit(pooling):
    save_embedder(pooling=pooling, prompts={"query": "user b ", "document": ""}, default_prompt_name="query")
    lines = ["a b", "b a", "a " * 20]
    Path("p.txt").write_text("\n".join(lines))
    names = ["query", "query" if "include_prompt" in pooling else "document", "query"]
    library = SentenceTransformer("m")
    if "include_prompt" in pooling:
        with pytest.raises(castplan.CastplanError, match="convert hf:FOLDER"):
            castplan.convert(library, lines)
    with loaded(Subject("hf:m", [Path("p.txt")], (), None)) as (model, batches, _):
        for line, name, batch in zip(lines, names, batches, strict=False):
            expected = library.encode([line], prompt_name=name, convert_to_tensor=True)
            torch.testing.assert_close(model(**batch.kwargs)["sentence_embedding"], expected)


def test_an_embedder_is_judged_on_its_embedding_in_any_folder(capfd, monkeypatch):
    save_embedder()
    command = "convert hf:m --samples p.txt --metric cosine --target generic --format onnx -o out -o one.onnx --json"
    status, out, err = run_command(capfd, f"{command} --save-plan plan.json")
    assert status == 0, err
    assert run_command(capfd, "convert hf:m --samples p.txt --plan plan.json")[0] == 0
    assert [output["name"] for output in json.loads(out)["outputs"]] == ["sentence_embedding"]
    assert "SentenceTransformer(path, backend='onnx')" in err
    library = SentenceTransformer("m")
    _, embeddings = load(Path("one.onnx"))(**library.tokenizer(["a b b", "b"], padding=True, return_tensors="pt"))
    assert 0 < relative_error(library.encode(["a b b", "b"], convert_to_tensor=True), embeddings) < 1e-2

    for name in ("hub", "pooled-otherwise", "no-norm"):
        shutil.copytree("out", name)
    Path("hub/onnx").mkdir()
    Path("hub/model.onnx").rename("hub/onnx/model_O2.onnx")
    Path("pooled-otherwise/1_Pooling/config.json").write_text('{"embedding_dimension": 32, "pooling_mode": "cls"}')
    Path("no-norm/modules.json").unlink()
    runs, run = [], reference.run_eagerly
    monkeypatch.setattr(reference, "run_eagerly", lambda *call: runs.append(call) or run(*call))
    against = "--against hf:m --samples p.txt --metric cosine --tolerance 1e-4 --json"
    status, out, _ = run_command(capfd, f"check out one.onnx hub pooled-otherwise {against}")
    files = json.loads(out)["files"]
    assert (status, [file["passed"] for file in files]) == (1, [True, True, True, False])
    assert files[2]["path"] == "hub/onnx/model_O2.onnx"
    assert len(runs) == files[0]["batches"]
    status, _, err = run_command(capfd, f"check no-norm {against}")
    assert status == 1
    assert "the model has Pooling and Normalize" in err


def test_a_plan_or_a_file_for_the_token_states_still_serves(capfd):
    save_embedder()
    assert run_command(capfd, "convert hf:m#AutoModel --samples p.txt --save-plan bare.json -o bare.onnx")[0] == 0
    status, out, err = run_command(capfd, "convert hf:m --samples p.txt --plan bare.json --json")
    assert status == 0, err
    assert json.loads(out)["outputs"][-1]["name"] == "pooler_output"
    status, out, _ = run_command(capfd, "check bare.onnx --against hf:m --samples p.txt")
    assert status == 0
    assert "the model's own pooling" in out


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"type": "os.system"}, "code of its own"), ({"path": "../x"}, "no folder beside it"), ({"path": 3}, "damaged")],
)
def test_a_list_of_modules_that_cannot_be_followed_is_refused(change, cause, capfd):
    save_embedder()
    modules = json.loads(Path("m/modules.json").read_text())
    Path("m/modules.json").write_text(json.dumps([modules[0], modules[1] | change]))
    status, _, err = run_command(capfd, "convert hf:m --samples p.txt")
    assert status == 2
    assert cause in err


@pytest.mark.slow
def test_objects_are_saved_as_folders_that_the_library_loads():
    if not list(PYTHON.parents[1].glob("lib/*/site-packages/sentence_transformers")):
        pytest.skip("needs Optimum's environment, with sentence-transformers: make optimum")
    save_embedder()
    embedder = SentenceTransformer("m", prompts={"query": "user "}, default_prompt_name="query").append(Dense(32, 8))
    embedder.max_seq_length = 4
    save_bert(transformers.BertForSequenceClassification, "r", num_labels=1, initializer_range=0.3)
    reranker = CrossEncoder("r", activation_fn=torch.nn.Tanh())
    with pytest.raises(castplan.CastplanError, match="takes a list of pairs"):
        castplan.convert(reranker, texts(8))
    saved = [
        (castplan.convert(embedder, texts(8)).save("e", format="openvino").how_to_load, texts(30)),
        (castplan.convert(reranker, [reranker.preprocess(PAIRS)]).save("c", format="onnx").how_to_load, PAIRS[2:]),
    ]
    assert not list(Path("e").glob("*.safetensors"))
    client = subprocess.run(
        [PYTHON, "-I", "-c", CLIENT, json.dumps(saved)], capture_output=True, text=True, check=False
    )
    assert client.returncode == 0, client.stderr
    embeddings, scores = map(torch.tensor, json.loads(client.stdout.splitlines()[-1]))
    assert 0 < relative_error(embedder.encode(texts(30), convert_to_tensor=True), embeddings) < 1e-2
    assert 0 < relative_error(reranker.predict(PAIRS[2:], convert_to_tensor=True), scores) < 1e-2
