"""`hf:` models, from tiny checkpoints that the tests save."""

import json
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
import transformers
from commands import run_command
from PIL import Image
from text_models import tokenizer_of

import castplan
from castplan.cli.loading import loaded
from castplan.cli.preprocessors import MOST_TOKENS
from castplan.cli.subject import Subject

pytestmark = pytest.mark.lengthy

SIZES = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.txt").write_text("a b a\n")


def save(model, folder="m", without=(), **config):
    """Saves the model with a tokenizer, and then edits the checkpoint and its config."""
    model.eval().save_pretrained(folder)
    tokenizer_of().save_pretrained(folder)
    weights = safetensors.torch.load_file(f"{folder}/model.safetensors")
    kept = {name: weight.clone() for name, weight in weights.items() if not name.startswith(without)}
    safetensors.torch.save_file(kept, f"{folder}/model.safetensors")
    settings = Path(folder, "config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    return model


def load(name="hf:m", samples="p.txt", weights=None):
    with loaded(Subject(name, [Path(samples)], (), weights)) as subject:
        return subject


def bert(model_class):
    return model_class(transformers.BertConfig(**SIZES))


def assert_same_logits(subject, model):
    arguments = subject.batches[0].kwargs
    torch.testing.assert_close(subject.model(**arguments).logits, model(**arguments).logits)


def test_a_class_with_an_old_name_keeps_its_head(capfd):
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    save(transformers.T5ForConditionalGeneration(config), architectures=["T5WithLMHeadModel"])
    assert type(load().model) is transformers.T5ForConditionalGeneration
    assert "so AutoModelForSeq2SeqLM loads it" in capfd.readouterr().err
    model = save(bert(transformers.BertForTokenClassification), architectures=["BERTForTokenClassification"])
    assert_same_logits(load(), model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["OwnRanker"]}, "names the class OwnRanker, which transformers does not have"),
        ({"architectures": ["BertModel"]}, "BertModel would leave unused: classifier.bias, classifier.weight"),
        ({"architectures": None}, "BertModel would leave unused: classifier.bias"),
        ({"num_hidden_layers": 1}, r"would leave unused: bert\.encoder\.layer\.1"),
        ({"num_hidden_layers": 3}, r"would be random: bert\.encoder\.layer\.2"),
        ({"without": ("classifier",)}, "would be random: classifier.bias, classifier.weight"),
        ({"vocab_size": 9}, r"word_embeddings.weight in the shape \(8, 8\)"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_class_is_refused(changes, message):
    save(bert(transformers.BertForSequenceClassification), **changes)
    with pytest.raises(castplan.CastplanError, match=message):
        load()


def test_the_ways_out_of_a_checkpoint_that_does_not_fit(capfd):
    model = save(bert(transformers.BertForSequenceClassification), "v@2", architectures=None)
    assert_same_logits(load("hf:v@2#BertForSequenceClassification"), model)
    assert type(load("hf:v@2#AutoModel").model) is transformers.BertModel
    assert "BertModel does not use these weights of hf:v@2: classifier.bias" in capfd.readouterr().err
    torch.save(save(model, without=("classifier",)).state_dict(), "w.pt")
    assert_same_logits(load(weights=Path("w.pt")), model)


def test_parts_that_are_left_from_pretraining_are_no_error(capfd):
    save(bert(transformers.BertForPreTraining), architectures=["BertForMaskedLM"])
    assert type(load().model) is transformers.BertForMaskedLM
    assert "does not use these weights of hf:m: bert.pooler" in capfd.readouterr().err


def test_a_missing_weight_that_only_training_reads_is_no_error(capfd):
    layers = {"conv_dim": [4], "conv_kernel": [4], "conv_stride": [4], "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SIZES, **layers))
    save(model, without=("wav2vec2.masked_spec_embed",))
    numpy.savez("s.npz", input_values=torch.randn(1, 64))
    subject = load(samples="s.npz")
    assert_same_logits(subject, model)
    assert all(weight.isfinite().all() for weight in subject.model.parameters())
    assert "lead to no output on the samples: wav2vec2.masked_spec_embed" in capfd.readouterr().err


def test_a_missing_weight_that_the_samples_only_happen_to_mask_is_an_error():
    layers = {"conv_dim": [4], "conv_kernel": [4], "conv_stride": [4], "num_conv_pos_embedding_groups": 2}
    save(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**SIZES, **layers)), without=("masked_spec_embed",))
    numpy.savez("s.npz", input_values=torch.randn(1, 64), mask_time_indices=numpy.zeros((1, 16), bool))
    with pytest.raises(castplan.CastplanError, match="would be random: masked_spec_embed"):
        load(samples="s.npz")


@pytest.mark.parametrize(
    ("config", "length"),
    [
        (transformers.BertConfig(**SIZES, max_position_embeddings=32), 32),
        (transformers.RobertaConfig(**SIZES, max_position_embeddings=34), 32),
        (transformers.XLNetConfig(vocab_size=8, d_model=8, n_layer=1, n_head=2, d_inner=8), 50),
    ],
    ids=["from 0", "after padding", "no limit"],
)
def test_a_line_is_cut_to_what_the_model_takes(config, length):
    save(transformers.AutoModel.from_config(config))
    Path("p.txt").write_text("a b " * 25)
    model, (batch, *_), _ = load()
    assert model(**batch.kwargs).last_hidden_state.shape[1] == length


def test_a_line_past_our_own_limit_is_named():
    save(transformers.XLNetModel(transformers.XLNetConfig(vocab_size=8, d_model=8, n_layer=1, n_head=2, d_inner=8)))
    Path("p.txt").write_text("a\n\n" + "b " * (MOST_TOKENS + 1))
    with pytest.raises(castplan.CastplanError, match=r"line 3 of p\.txt\. It has more than 32768 tokens"):
        load()


def test_a_greyscale_model_gets_one_channel(capfd):
    config = transformers.ViTConfig(**SIZES, image_size=8, patch_size=4, num_channels=1)
    transformers.ViTForImageClassification(config).save_pretrained("m")
    settings = {"image_processor_type": "ViTImageProcessor", "size": 8, "image_mean": [0.5], "image_std": [0.5]}
    Path("m/preprocessor_config.json").write_text(json.dumps(settings | {"do_convert_rgb": True}))
    Image.new("RGB", (8, 8), (51, 51, 51)).save("i.png")
    torch.testing.assert_close(load(samples="i.png").batches[0].kwargs["pixel_values"], torch.full((1, 1, 8, 8), -0.6))
    Path("cut.png").write_bytes(Path("i.png").read_bytes()[:50])
    assert "Cannot read cut.png" in run_command(capfd, "convert hf:m --samples i.png cut.png")[2]
    assert "Cannot use line 1 of p.txt. hf:m takes images" in run_command(capfd, "convert hf:m --samples p.txt")[2]


def test_a_timm_model_keeps_its_classifier_and_its_transform():
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=5).eval()
    timm.models._hub.save_for_hf(model, "m", safe_serialization=True)
    image = Image.fromarray(numpy.random.default_rng(0).integers(0, 256, (40, 50, 3), numpy.uint8))
    image.save("i.png")
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
    subject = load(samples="i.png")
    torch.testing.assert_close(subject.model(*subject.batches[0].args), model(pixels))

    weights = {name: weight for name, weight in model.state_dict().items() if name != "fc.bias"}
    safetensors.torch.save_file(weights, "m/model.safetensors")
    with pytest.raises(castplan.CastplanError, match=r"fc\.bias"):
        load(samples="i.png")


def test_without_timm_its_models_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    Path("m").mkdir()
    Path("m/config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    with pytest.raises(castplan.CastplanError, match=r'needs timm.*pip install "\.\[timm\]"'):
        load()


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `v1` as that revision of `team/open`. Any other repository is gated."""

    COMMIT = "1" * 40

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path = self.path.partition("?")[0]
        file = Path("v1", path.rpartition("/")[2])
        if "team/open" not in path:
            return self.answer(401, error="GatedRepo")
        if not {"v1", self.COMMIT} & set(path.split("/")):
            return self.answer(404, error="RevisionNotFound")
        if path.startswith("/api/"):
            about = [] if "/tree/" in path else {"id": "team/open", "sha": self.COMMIT}
            return self.answer(200, json.dumps(about).encode())
        return self.answer(200, file.read_bytes()) if file.is_file() else self.answer(404, error="EntryNotFound")

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"X-Repo-Commit": self.COMMIT, "ETag": abs(hash(body)), "Content-Length": len(body)}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body


LOAD_EACH = """
import pathlib, sys, castplan
from castplan.cli.loading import loaded
from castplan.cli.subject import Subject
for name in sys.argv[1:]:
    try:
        with loaded(Subject(name, [pathlib.Path("p.txt")], (), None)) as subject:
            pass
        print(subject.model(**subject.batches[0].kwargs).logits.tolist())
    except castplan.CastplanError as error:
        print(error)
"""


@pytest.mark.slow
def test_revisions_and_gated_repositories():
    model = save(bert(transformers.BertForSequenceClassification), "v1")
    names = ["hf:team/open@v1", "hf:team/open@v2", "hf:team/closed"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # The hub's client reads these when it is imported, so it runs in a process of its own.
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": "home", "NO_PROXY": "127.0.0.1"}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | settings
        run = partial(subprocess.run, env=environment, capture_output=True, text=True, check=True)
        try:
            found, unknown, gated = run([sys.executable, "-c", LOAD_EACH, *names]).stdout.splitlines()
        finally:
            server.shutdown()
    assert found.startswith("[["), found
    torch.testing.assert_close(torch.tensor(json.loads(found)), model(torch.tensor([[4, 5, 4]])).logits)
    assert 'has no revision "v2"' in unknown
    assert "hf:team/closed is a gated repository. Accept its terms" in gated


def test_a_huge_line_is_cut_before_it_is_tokenised():
    save(bert(transformers.BertModel))
    Path("p.txt").write_text("b a " * 2_500_000)
    assert load().batches[0].kwargs["input_ids"].tolist() == [[5, 4] * 256]
    Path("p.txt").write_text("b" + " " * 32 * 512 + "a")
    assert load().batches[0].kwargs["input_ids"].tolist() == [[5]]
