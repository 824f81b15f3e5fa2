"""Folders of models that do not generate. The oracle is Optimum, in a process with no castplan."""

import json
import subprocess
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from commands import run_command
from optimum_client import PYTHON

import castplan

pytestmark = pytest.mark.lengthy

SIZES = {"vocab_size": 8, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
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


def checkpoint(model_class):
    torch.manual_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "|": 1, "a": 4, "b": 5}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing("| $A", "| $A | $B:1", [("|", 1)])
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_input_names=names)
    tokenizer.save_pretrained("m")
    model_class(transformers.BertConfig(**SIZES)).save_pretrained("m")
    return model_class.from_pretrained("m"), tokenizer


def test_optimum_runs_the_lines_that_save_gives():
    if not PYTHON.exists():
        pytest.skip("needs Optimum's environment: make optimum")
    tagger, tokenizer = checkpoint(transformers.BertForTokenClassification)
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


def test_an_embedder_keeps_its_pooling_and_can_be_checked_and_replaced(capfd):
    checkpoint(transformers.BertModel)
    modules = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Normalize"}]
    Path("m/modules.json").write_text(json.dumps(modules))
    Path("m/1_Pooling").mkdir()
    Path("m/1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    Path("p.txt").write_text("a b a\nb a\n")
    for _ in range(2):
        status, _, err = run_command(capfd, "convert hf:m --samples p.txt --target generic --format onnx -o out")
        assert status == 0, err
    assert "SentenceTransformer(path, backend='onnx')" in err
    for name in ("modules.json", "1_Pooling/config.json"):
        assert Path("out", name).read_bytes() == Path("m", name).read_bytes()
    assert not list(Path("out").glob(".*"))
    assert run_command(capfd, "check out --against hf:m --samples p.txt")[0] == 0
    assert run_command(capfd, "check out --against hf:m --samples p.txt --tolerance 1e-9")[0] == 1


def test_a_folder_that_would_ignore_an_input_is_refused():
    model, _ = checkpoint(transformers.BertModel)
    result = castplan.convert(model, torch.tensor([[1, 4, 5], [1, 5, 4]]))
    with pytest.raises(castplan.CastplanError, match="no token_type_ids or attention_mask"):
        result.save("out", format="onnx")
    assert not Path("out").exists()
