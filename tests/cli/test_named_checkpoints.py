"""The model, its adapter and its tokenizer are those of the checkpoint that was named."""

import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import peft
import pytest
import safetensors.torch
import text_models
import torch
import transformers

import castplan
from castplan.backends.writing.preprocessing import write_preprocessing
from castplan.capture.generation.prompts import prompt_in, read_prompts
from castplan.cli.loading import loaded
from castplan.cli.subject import Subject
from castplan.models.checkpoints import Checkpoint, checkpoint_of, tokenizer_in

pytestmark = pytest.mark.lengthy

FORWARDS, BACKWARDS = ["one", "two", "three"], ["three", "two", "one"]
TOKENS = torch.tensor([[1, 2, 3, 2]])


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    Path("p.txt").write_text("one two two\nthree\n")


def tokenizer_of(words, **settings):
    vocabulary = {word: number for number, word in enumerate(["<end>", *words])}
    return text_models.tokenizer_of(vocabulary, eos_token="<end>", **settings)


def saved(folder, words=FORWARDS, **settings):
    sizes = {"vocab_size": 6, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    model.save_pretrained(folder)
    if words:
        tokenizer_of(words, **settings).save_pretrained(folder)
    return model


def on_the_hub(revision, digit):
    """The folder of this revision of team/model in the hub's cache."""
    references = Path("hub/models--team--model/refs")
    references.mkdir(parents=True, exist_ok=True)
    (references / revision).write_text(digit * 40)
    return references.parent / "snapshots" / (digit * 40)


def from_python(name, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def from_the_command_line(name):
    with loaded(Subject(name, [Path("p.txt")], (), None)) as subject:
        return subject


def first_word(model):
    return read_prompts(model, "one")[0].kwargs["input_ids"].item()


def test_each_revision_and_subfolder_has_its_own_tokenizer():
    saved(on_the_hub("old", "a"), BACKWARDS)
    saved(on_the_hub("main", "b"), FORWARDS)
    saved(on_the_hub("main", "b") / "small", ["two", "one"], chat_template={"default": "d", "tools": "t"})
    for name, options, token in [
        ("hf:team/model", {}, 1),
        ("hf:team/model@old", {"revision": "old"}, 3),
        ("hf:team/model/small", {"subfolder": "small"}, 2),
    ]:
        subject = from_the_command_line(name)
        assert subject.batches[0].kwargs["input_ids"][0, 0] == token
        assert first_word(subject.model) == first_word(from_python("team/model", **options)) == token
    assert tokenizer_in(checkpoint_of(subject.model)).chat_template == {"default": "d", "tools": "t"}


def test_a_subfolder_is_told_apart_after_training_and_in_half_precision():
    saved("run", FORWARDS)
    saved("run/best", BACKWARDS)
    model = from_python("run", subfolder="best", dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data *= 1.1
    assert first_word(model) == 3


def test_a_tokenizer_is_not_guessed():
    saved(on_the_hub("old", "a"), BACKWARDS)
    shutil.copytree(on_the_hub("old", "a"), on_the_hub("main", "b"))
    assert first_word(from_python("team/model")) == 3
    tokenizer_of(FORWARDS).save_pretrained(on_the_hub("main", "b"))
    assert first_word(from_the_command_line("hf:team/model@old").model) == 3

    saved("bare", words=None)
    saved("grown")
    grown = from_python("grown")
    grown.resize_token_embeddings(9, mean_resizing=False)
    causes = {"tokenizers differ": from_python("team/model"), "bare has none": from_python("bare"), "size": grown}
    for cause, model in causes.items():
        with pytest.raises(castplan.CastplanError, match=f"tokenizer is not known.*{cause}"):
            first_word(model)
    with pytest.raises(castplan.CastplanError, match="Text needs a tokenizer"):
        from_the_command_line("hf:bare")


def test_a_folder_has_every_template_and_none_of_the_user_s_paths(tmp_path):
    templates = {"default": "{{ messages }}", "search": "{{ documents }}"}
    saved("source", chat_template=templates, lexicon_file="/elsewhere/lexicon", extra_special_tokens=["/"])
    model = from_python(tmp_path / "source")
    model.config.teacher = {"_name_or_path": "source", "weights": str(tmp_path / "source"), "label": "/m/01"}
    folder = castplan.convert(model, ["one two three"], task="generate").save("out", format="onnx").path
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.chat_template, tokenizer("two /")["input_ids"]) == (templates, [2, 4])
    assert json.loads((folder / "config.json").read_text())["teacher"] == {"label": "/m/01"}
    text = "".join(path.read_text() for path in folder.glob("*.json"))
    assert not any(secret in text for secret in (str(tmp_path), "/elsewhere", "one two three", "TokenizersBackend"))


def test_a_processor_is_written_whole():
    vocabulary = {"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3}
    extractor = transformers.WhisperFeatureExtractor(feature_size=12)
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[("a", "b")])
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained("source")
    Path("source/normalizer.json").write_text('{"colour": "color"}')
    for folder in ("source", "out"):
        transformers.WhisperConfig().save_pretrained(folder)
    assert write_preprocessing(Checkpoint("source"), Path("out"), takes_text=False) == []
    processor = transformers.AutoProcessor.from_pretrained("out")
    assert (processor.feature_extractor.feature_size, processor.tokenizer.tokenize("abb")) == (12, ["ab", "b"])
    assert processor.tokenizer.normalize("Colour") == "color"
    assert json.loads(Path("out/preprocessor_config.json").read_text())["feature_size"] == 12


def adapted(base, folder):
    settings = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(from_python(base), settings).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def drop_weights(path, word):
    weights = safetensors.torch.load_file(path)
    safetensors.torch.save_file({name: weight.clone() for name, weight in weights.items() if word not in name}, path)


@pytest.mark.parametrize("folder", ["base", "apart"])
def test_an_adapter_is_loaded_and_hides_nothing(folder):
    saved("base")
    expected = adapted("base", folder)(TOKENS).logits
    for name in (f"hf:{folder}", f"hf:{folder}#AutoModelForCausalLM"):
        torch.testing.assert_close(from_the_command_line(name).model(TOKENS).logits, expected)
    tokenizer_of(BACKWARDS).save_pretrained(folder)
    assert first_word(from_the_command_line(f"hf:{folder}").model) == 3

    drop_weights("base/model.safetensors", "c_attn.weight")
    with pytest.raises(castplan.CastplanError, match=r"would be random: .*c_attn\.base_layer\.weight"):
        from_the_command_line(f"hf:{folder}")
    drop_weights(f"{folder}/adapter_model.safetensors", "lora_B")
    with pytest.raises(castplan.CastplanError, match=r"It lacks .*lora_B"):
        from_the_command_line(f"hf:{folder}")


def test_a_peft_model_generates_with_its_adapter_or_is_refused():
    saved("base")
    model = adapted("base", "adapter")
    result = castplan.convert(model, ["one two three"], task="generate")
    torch.testing.assert_close(result.module(TOKENS).logits, model(TOKENS).logits, atol=2e-3, rtol=0)
    assert not torch.allclose(from_python("base")(TOKENS).logits, model(TOKENS).logits, atol=2e-3)

    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(castplan.CastplanError, match="PromptTuningConfig works through peft's own forward"):
        castplan.convert(peft.get_peft_model(from_python("base"), settings), ["one"], task="generate")


@pytest.mark.parametrize(
    ("text", "side", "tokens"),
    [
        ("two\none two three\n", "right", [[1, 2, 3], [2, 0, 0]]),
        ("two\none two three\n", "left", [[1, 2, 3], [0, 0, 2]]),
        ("one two two one\n", "right", [[1, 2, 2, 1], [1, 2, 0, 0]]),
    ],
)
def test_text_samples_end_with_a_padded_batch(text, side, tokens):
    saved("model", padding_side=side)
    Path("p.txt").write_text(text)
    model, (*_, batch), origins = from_the_command_line("hf:model")
    assert batch.kwargs["input_ids"].tolist() == tokens
    assert batch.kwargs["attention_mask"].equal(batch.kwargs["input_ids"].sign())
    assert origins[-1].startswith("the padded batch of line")
    prompt = prompt_in(model, batch)
    assert prompt["input_ids"].tolist() == [sorted(row, key=bool) for row in tokens]
    assert prompt["attention_mask"].equal(prompt["input_ids"].sign())
