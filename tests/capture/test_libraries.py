"""Small models of other libraries, as their users hold them."""

import copy

import diffusers
import peft
import pytest
import sentence_transformers
import torch
import transformers
from oracle import error_of, relative_error, watch

import castplan

pytestmark = pytest.mark.lengthy


def test_a_sentence_transformer(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    config = transformers.BertConfig(
        vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    model = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu", local_files_only=True).eval()

    result, texts = castplan.convert(model, [model.preprocess(["a b c", "b"])]), ["c a", "a b c c a b", "b"]
    embeddings = result.module(model.preprocess(texts))["sentence_embedding"]
    assert 0 < relative_error(model.encode(texts, convert_to_tensor=True), embeddings) < 1e-2
    served = castplan.apply(model, result.plan)
    assert 0 < relative_error(*(each.encode(texts, convert_to_tensor=True) for each in (model, served))) < 1e-2


@pytest.mark.slow
def test_a_diffusers_unet_takes_any_batch():
    model = diffusers.UNet2DModel(
        block_out_channels=(4, 4),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=2,
        mid_block_type=None,
    ).eval()
    module = castplan.convert(model, (torch.randn(2, 3, 8, 8), torch.tensor([5, 700]))).module
    for rows in (1, 70):
        assert 0 < error_of(module, model, torch.randn(rows, 3, 8, 8), torch.randint(1000, (rows,))) < 1e-2


@pytest.fixture(scope="module")
def planned():
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    torch.manual_seed(0)
    base = transformers.LlamaForCausalLM(config).eval()
    return base, castplan.convert(base, {"input_ids": torch.randint(32, (2, 6))}).plan


def with_adapters(base):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(base, config).eval()


@pytest.mark.parametrize("order", ["apply first", "adapters first"])
def test_adapters_are_served_around_a_base_that_has_a_plan(planned, order):
    (base, plan), ids = planned, torch.randint(32, (2, 9))
    model = with_adapters(copy.deepcopy(base))
    served = with_adapters(castplan.apply(base, plan)) if order == "apply first" else castplan.apply(model, plan)
    kernels = watch(served, input_ids=ids)
    assert relative_error(model(input_ids=ids).logits, kernels.outputs.logits) < 1e-2
    assert kernels.dtypes_with(base.model.layers[0].mlp.up_proj.weight.t()) == {torch.float16}


def test_adapters_train_around_a_base_that_has_a_plan(planned):
    (base, plan), ids = planned, torch.randint(32, (2, 9))
    model = with_adapters(copy.deepcopy(base))
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    expected = torch.autograd.grad(model(input_ids=ids, labels=ids).loss * 1024, adapters)
    with castplan.autocast(model, plan):
        loss = model(input_ids=ids, labels=ids).loss
        kernels = watch(model, input_ids=ids)
    assert 0 < relative_error(expected, torch.autograd.grad(loss * 1024, adapters)) < 2e-2
    assert kernels.dtypes_with(base.model.layers[0].mlp.up_proj.weight.t()) == {torch.float16}
