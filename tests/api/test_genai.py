"""OpenVINO GenAI on a folder. Where it is not installed, OpenVINO's own rewrite for paged attention still runs."""

import importlib

import pytest
import tokenizers
import torch
import transformers
from language_models import VOCABULARY, language_model

import castplan
from benchmarks.plain_folders import PlainFolder, steps_of
from castplan.base.openvino_import import import_openvino

pytestmark = pytest.mark.lengthy
openvino = import_openvino()

PROMPTS = ["the quick fox", "a lazy dog jumps over the brown fox, and then over another one, and then it sleeps", "a"]


def saved_with_tokenizer(kind, folder):
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(PROMPTS, VOCABULARY, min_frequency=1, special_tokens=["<pad>", "<s>", "</s>"])
    pieces.add_tokens([f"<{number}>" for number in range(pieces.get_vocab_size(), VOCABULARY)])
    pieces.save(str(folder / "pieces.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "pieces.json"), pad_token="<pad>", eos_token="</s>"
    )
    tokenizer.save_pretrained(folder / "source")
    language_model(kind).save_pretrained(folder / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "source")
    return model, tokenizer, castplan.convert(model, PROMPTS[:1], task="generate").save(folder / "m", "openvino")


def paged(saved):
    graph = openvino.Core().read_model(saved.path / "openvino_model.xml")
    importlib.import_module("openvino._offline_transformations").paged_attention_transformation(graph)
    return graph


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved_with_tokenizer("llama", tmp_path_factory.mktemp("llama"))


def test_plain_causal_attention_can_be_paged(llama):
    kinds = [layer.get_type_name() for layer in paged(llama[2]).get_ordered_ops()]
    assert kinds.count("PagedAttentionExtension") == 2
    assert "ReadValue" not in kinds
    assert any("keeps its cache in FP32" in note for note in llama[2].notes)


def test_a_folder_that_can_be_paged_still_checks_its_mask_and_its_beams(llama):
    right = next(steps_of(torch.tensor([[5, 6]]), 2))
    with pytest.raises(RuntimeError, match="attention_mask"):
        PlainFolder(llama[2].path).step(**right | {"attention_mask": torch.tensor([[1, 1, 1]])})
    with pytest.raises(RuntimeError, match="out of range"):
        PlainFolder(llama[2].path).step(**right, beam_idx=torch.tensor([3], dtype=torch.int32))


@pytest.mark.slow
def test_a_window_is_not_lost_by_paging(tmp_path):
    saved = saved_with_tokenizer("mistral", tmp_path)[2]
    assert any("Paged attention" in note for note in saved.notes)
    with pytest.raises(RuntimeError, match="undeclared parameters"):
        paged(saved)


@pytest.mark.parametrize("way", ["default", "SDPA", "PA", "continuous batching"])
def test_genai_continues_text_as_the_model_does(llama, way):
    genai = pytest.importorskip("openvino_genai", reason="needs OpenVINO GenAI: make test-genai")
    model, tokenizer, saved = llama
    scheduler = genai.SchedulerConfig()
    scheduler.num_kv_blocks, scheduler.max_num_batched_tokens = 32, 8
    options = {"default": {}, "continuous batching": {"scheduler_config": scheduler}}
    pipeline = genai.LLMPipeline(saved.path, "CPU", **options.get(way, {"ATTENTION_BACKEND": way}))
    got = pipeline.generate(pipeline.get_tokenizer().encode(PROMPTS), max_new_tokens=6).tokens
    for prompt, tokens in zip(PROMPTS, got, strict=True):
        assert tokens == model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6)[0, -6:].tolist()
    assert pipeline.get_tokenizer().decode(tokenizer(PROMPTS[1])["input_ids"]) == PROMPTS[1]
