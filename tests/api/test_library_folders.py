"""Folders of models that do not generate. The oracle is Optimum, in a process with no castplan."""

import json
import subprocess
from pathlib import Path

import numpy
import pytest
import torch
import transformers
from commands import run_command
from optimum_client import PYTHON
from text_models import save_bert

import castplan

pytestmark = pytest.mark.lengthy

PAIRS = [["a b a", "b"], ["b b", "a a b a"]]
CLIENT = """
import json, sys, torch, transformers
found = []
for lines in json.loads(sys.argv[1]):
    exec("\\n".join(lines))
    if model.config.model_type == "bert":
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        inputs = tokenizer(*json.loads(sys.argv[2]), padding=True, return_tensors="pt")
    else:
        inputs = {"pixel_values": torch.linspace(-1, 1, 1536).view(2, 3, 16, 16)}
    found.append(model(**inputs).logits.tolist())
print(json.dumps(found))
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_optimum_runs_the_lines_that_save_gives():
    if not PYTHON.exists():
        pytest.skip("needs Optimum's environment: make optimum")
    tagger, tokenizer = save_bert(transformers.BertForTokenClassification)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    classifier, images = transformers.ResNetForImageClassification(config).eval(), torch.linspace(-1, 1, 1536)
    text = castplan.convert(tagger, dict(tokenizer(["a b", "a"], ["b a b", "b"], padding=True, return_tensors="pt")))
    vision = castplan.convert(classifier, torch.randn(4, 3, 16, 16))
    saved = [
        result.save(f"{name}-{format}", format=format)
        for name, result in {"text": text, "vision": vision}.items()
        for format in ("onnx", "openvino")
    ]
    arguments = json.dumps([each.how_to_load for each in saved]), json.dumps(PAIRS)
    client = subprocess.run([PYTHON, "-I", "-c", CLIENT, *arguments], capture_output=True, text=True, check=False)
    assert client.returncode == 0, client.stderr
    tags = tagger(**tokenizer(*PAIRS, padding=True, return_tensors="pt")).logits
    labels = classifier(images.view(2, 3, 16, 16)).logits
    for found, expected in zip(json.loads(client.stdout.splitlines()[-1]), (tags, tags, labels, labels), strict=True):
        assert (torch.tensor(found) - expected).norm() < 1e-2 * expected.norm()


def test_a_factory_gets_a_folder_which_can_be_checked_and_replaced(capfd, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    _, tokenizer = save_bert(transformers.BertForTokenClassification)
    Path("tagger.py").write_text(
        "import transformers\nmodel = transformers.BertForTokenClassification.from_pretrained('m')"
    )
    numpy.savez("p.npz", **tokenizer(*PAIRS, padding=True, return_tensors="np"))
    for _ in range(2):
        status, _, err = run_command(
            capfd, "convert tagger:model --samples p.npz --target generic --format onnx -o out"
        )
        assert status == 0, err
    assert not list(Path("out").glob(".*"))
    assert run_command(capfd, "check out --against hf:m --samples p.npz")[0] == 0
    assert run_command(capfd, "check out --against hf:m --samples p.npz --tolerance 1e-9")[0] == 1


def test_a_folder_that_would_ignore_an_input_is_refused():
    model, _ = save_bert(transformers.BertModel)
    result = castplan.convert(model, torch.tensor([[1, 4, 5], [1, 5, 4]]))
    with pytest.raises(castplan.CastplanError, match="no token_type_ids or attention_mask"):
        result.save("out", format="onnx")
    assert not Path("out").exists()
