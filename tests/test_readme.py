"""The README's examples run as they are written: on tiny models under the real ones' names, and on the real ones."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import transformers
from commands import run_command
from language_models import language_model
from loaders import load
from optimum_client import PYTHON
from oracle import relative_error
from text_models import save_bert, save_embedder, tokenizer_of

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()
SLOW = pytest.mark.slow


def fenced(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


@pytest.fixture(autouse=True)
def _in_a_clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")


@pytest.mark.lengthy
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=[SLOW, pytest.mark.hub])], ids=["tiny", "real"])
def test_the_first_command(is_real, capfd):
    [command] = re.findall(r"^castplan (.*)", fenced("sh")[0].replace("\\\n", ""), re.MULTILINE)
    if not is_real:
        save_embedder(re.search(r"hf:(\S+)", command)[1])
    status, out, err = run_command(capfd, command)
    assert status == 0, err
    assert "for FP32 in OpenVINO" in out
    assert "Neighbours" in out
    if is_real:
        script = f"{fenced('py')[0]}assert abs((embeddings**2).sum(1) - 1).max() < 1e-4"
        subprocess.run([PYTHON, "-I", "-c", script], check=True)


@pytest.mark.lengthy
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=[SLOW, pytest.mark.hub])], ids=["tiny", "real"])
def test_the_python_example(is_real):
    [example], names = fenced("python"), {}
    if not is_real:
        save_bert(transformers.BertForSequenceClassification, re.search(r'name = "(.*)"', example)[1])
    exec(example, names)
    model, batch = names["model"], names["samples"][0]
    assert names["result"].report.target == "native"
    assert relative_error(model(**batch).logits, names["logits"]) < 1e-2
    assert relative_error(model(**batch).logits, load(Path("classifier.pt"))(**batch)["logits"]) < 1e-2


@SLOW
def test_the_commands_in_the_table(capfd):
    """Those for other hardware, and for the reader's own files, have tests of their own."""
    commands = [line for line in re.findall(r"\| `castplan (.*?)` \|", README) if "examples/" in line]
    commands = [line for line in commands if "--device" not in line]
    assert len(commands) >= 4
    for name, kind in {"google/flan-t5-small": "t5", "distilbert/distilgpt2": "gpt2"}.items():
        language_model(kind).save_pretrained(name)
        tokenizer_of(pad_token="?").save_pretrained(name)
    for command in commands:
        status, _, err = run_command(capfd, command)
        assert status == 0, err
