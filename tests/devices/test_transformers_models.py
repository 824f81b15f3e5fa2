"""Small transformers models on the GPU, or on the CPU if there is none."""

import json
from pathlib import Path

import pytest
import torch
from commands import run_command
from on_device import DEVICE, MARKS, need, need_format, onnx_runs_on_the_device
from oracle import error_of, relative_error, watch

import castplan

need("transformers")

import tokenizers  # noqa: E402
import transformers  # noqa: E402
from language_models import VOCABULARY, language_model, prompts_for  # noqa: E402

pytestmark = MARKS


def prompts(model, *lengths):
    return {name: tensor.to(DEVICE) for name, tensor in prompts_for(model, *lengths).items()}


def encoder():
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    return transformers.BertModel(transformers.BertConfig(vocab_size=VOCABULARY, **sizes)).eval().to(DEVICE)


@pytest.mark.parametrize(
    ("target", "format", "name"), [("generic", "pt2", "m.pt2"), ("native", None, "m.pt"), ("generic", "aoti", "m.pt2")]
)
def test_an_encoder_with_padding(target, format, name, tmp_path):
    need_format(format)
    model = encoder()
    result = castplan.convert(model, [prompts(model, 9, 4), prompts(model, 6, 6, 2)], target=target)
    for module in (result.module, castplan.apply(model, result.plan)):
        for later in (prompts(model, 17, 3, 11), prompts(model, 1)):
            assert error_of(module, model, **later) < 1e-2
            assert target == "native" or torch.float16 in watch(module, **later).dtypes("addmm")
    assert result.save(tmp_path / name, format).error < 1e-2


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "whisper"])
def test_generation(kind):
    model = language_model(kind).to(DEVICE)
    batch = prompts(model, 5, 3)
    served = castplan.convert(model, [batch], task="generate").module
    options = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert 0 < relative_error(*(one.generate(**batch, **options).logits for one in (model, served))) < 1e-2
    assert served.generate(**batch, min_new_tokens=6, max_new_tokens=6).shape[1] >= 6


def test_a_served_decoder_compiles():
    model = language_model("llama").to(DEVICE)
    batch = prompts(model, 7, 4) | {"use_cache": False}
    served = castplan.apply(model, castplan.convert(model, [batch]).plan)
    assert 0 < error_of(torch.compile(served, fullgraph=True), model, **batch) < 1e-2


@pytest.mark.parametrize("format", ["onnx", "aoti"])
def test_a_folder(format, tmp_path):
    need_format(format)
    if format == "aoti" and torch.__version__ < "2.12" and DEVICE.type == "cpu":
        pytest.skip("needs torch>=2.12, because AOTInductor writes C++ for the mask that does not compile")
    model = language_model("gpt2").to(DEVICE)
    saved = castplan.convert(model, [prompts(model, 5, 3)], task="generate").save(tmp_path / "folder", format)
    assert 0 < saved.error < 1e-2
    ran_elsewhere = any("verified on cpu alone" in note for note in saved.notes)
    assert ran_elsewhere == (format == "onnx" and not onnx_runs_on_the_device())


@pytest.mark.parametrize("has_plan", [True, False])
def test_fine_tuning(has_plan):
    model = language_model("llama").to(DEVICE).train()
    batch = prompts(model, 12, 12)
    batch |= {"labels": batch["input_ids"], "use_cache": False}
    way = {"dtype": torch.bfloat16}
    if has_plan:
        way = {"plan": castplan.convert(model, [batch], loss=lambda outputs: outputs.loss).plan}
    model(**batch).loss.backward()
    expected = model.lm_head.weight.grad
    model.zero_grad()
    with castplan.autocast(model, **way):
        loss = model(**batch).loss
    (loss * 1024).backward()
    assert 1e-5 < relative_error(expected, model.lm_head.weight.grad / 1024) < 5e-2


def test_the_command_line_takes_a_checkpoint_and_text(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    language_model("t5").save_pretrained("m")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"-": 0, "?": 3, "a": 4, "b": 5}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="-").save_pretrained("m")
    Path("prompts.txt").write_text("a b a\nb b a a b\n")
    given = f"--samples prompts.txt --device {DEVICE.type} --json"
    status, out, err = run_command(capfd, f"convert hf:m {given} -o m.pt2")
    assert status == 0, err
    assert json.loads(out)["verified_on"].startswith(DEVICE.type)
    status, out, err = run_command(capfd, f"check m.pt2 --against hf:m {given}")
    assert status == 0, err
    assert 0 < json.loads(out)["error"] < 1e-2
