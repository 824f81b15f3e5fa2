"""Each kind of language model that needs something of its own, beside the model at lengths that no sample had."""

import copy
from dataclasses import replace

import onnx
import pytest
import torch
import transformers
from language_models import VOCABULARY
from oracle import watch

import castplan
from benchmarks.plain_folders import PlainFolder, stepwise

pytestmark = pytest.mark.lengthy

TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PLAIN = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "initializer_range": 0.1}
GATED = PLAIN | {"intermediate_size": 48, "num_key_value_heads": 1}


def model_of(kind, **settings):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(kind, **TOKENS | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def text(length):
    return torch.randint(3, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(length))


def converted(model):
    return castplan.convert(model, {"input_ids": text(9)}, task="generate")


def folder_of(model, tmp_path, format="onnx"):
    return converted(model).save(tmp_path / format, format).path


def error_after(prompt, folder, model):
    tokens = text(prompt + 5)
    got, want = PlainFolder(folder).stepwise(tokens, prompt), stepwise(copy.deepcopy(model), tokens, prompt)
    return ((got - want).norm(dim=-1) / want.norm(dim=-1)).max()


def dtypes_of(result, module="", name=""):
    return {op.dtype for op in result.plan.ops if op.key.module.endswith(module) and op.key.name.endswith(name)}


def test_long_rope_is_right_on_both_sides_and_refuses_a_stale_cache(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [6.0] * 8}
    # The sample would cross the switch while it is continued.
    model = model_of(
        "phi3", **GATED, rope_parameters=rope, original_max_position_embeddings=36, max_position_embeddings=144
    )
    folder = folder_of(model, tmp_path)
    assert error_after(31, folder, model) < 1e-2
    assert error_after(37, folder, model) < 1e-2
    with pytest.raises(Exception, match="at most 36"):
        error_after(36, folder, model)

    # With padding the mask is past the switch before the positions are.
    session, mask = PlainFolder(folder), (torch.arange(41) >= 4).long()[None]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    session.step(input_ids=text(40), attention_mask=mask[:, :40], position_ids=positions[:, :40])
    with pytest.raises(Exception, match="out of data bounds"):
        session.step(input_ids=text(1), attention_mask=mask, position_ids=positions[:, 40:])


def test_dynamic_rope_follows_the_length_and_is_not_paged(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
    model = model_of("llama", **GATED, rope_parameters=rope, max_position_embeddings=48)
    saved = converted(model).save(tmp_path / "m", "openvino")
    assert max(error_after(prompt, saved.path, model) for prompt in (3, 46, 200)) < 1e-2
    assert any("Paged attention" in note for note in saved.notes)


def test_openvino_raises_for_a_position_that_the_table_lacks(tmp_path):
    folder = folder_of(model_of("gpt2", **PLAIN, n_positions=50), tmp_path, "openvino")
    inputs = {"input_ids": text(1), "attention_mask": torch.ones(1, 1, dtype=torch.long)}
    assert PlainFolder(folder).step(**inputs, position_ids=torch.tensor([[49]])).isfinite().all()
    with pytest.raises(RuntimeError, match="An index is out of range"):
        PlainFolder(folder).step(**inputs, position_ids=torch.tensor([[50]]))


def test_scores_with_a_bias_by_position_stay_fp32():
    model = model_of("bloom", **PLAIN)
    result = converted(model)
    assert dtypes_of(result, name="baddbmm") == {"float32"}
    assert dtypes_of(result, module="query_key_value") == {"float16"}
    kernels = watch(result.module, input_ids=text(9))
    assert kernels.dtypes("baddbmm") == {torch.float32}
    assert kernels.dtypes_with(model.transformer.h[0].self_attention.query_key_value.weight) == {torch.float16}


def test_attention_with_large_queries_and_keys_stays_fp32():
    model = model_of("qwen2", **GATED)
    attention = model.model.layers[0].self_attn
    attention.q_proj.bias.data.uniform_(-150, 150)
    attention.k_proj.bias.data.uniform_(-150, 150)
    result = converted(model)
    assert dtypes_of(result, "q_proj") == dtypes_of(result, name="dot_product_attention") == {"float32"}
    assert dtypes_of(result, "up_proj") == {"float16"}
    kernels = watch(result.module, input_ids=text(9))
    query, key, _ = (product.dtype for name, _, product in kernels.calls if name == "addmm")
    assert query == key == torch.float32
    assert kernels.dtypes("_scaled_dot_product_flash_attention_for_cpu") == {torch.float32}
    assert kernels.dtypes_with(model.model.layers[0].mlp.up_proj.weight) == {torch.float16}


@pytest.mark.parametrize("format", ["onnx", pytest.param("openvino", marks=pytest.mark.slow)])
def test_experts_are_saved_and_their_router_stays_fp32(tmp_path, format):
    model = model_of("olmoe", **GATED, num_experts=5, num_experts_per_tok=2)
    result = converted(model)
    assert [dtype for name, dtype in result.plan.weights.items() if name.endswith("gate.weight")] == ["float32"]
    assert dtypes_of(result, "experts", "grouped_mm_fallback") == {"float16"}
    folder = result.save(tmp_path / "m", format).path
    assert max(error_after(prompt, folder, model) for prompt in (1, 30)) < 1e-2
    with pytest.raises(castplan.ToleranceError, match="may get another expert"):
        replace(result, plan=result.plan.with_tolerance(1e-6), _origin=None).save(tmp_path / "tight", format)


@pytest.mark.slow
def test_a_layer_that_reads_anothers_cache_adds_none(tmp_path):
    sharing = {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2}
    model = model_of("gemma4_text", **GATED | sharing, global_head_dim=8, hidden_size_per_layer_input=0)
    for layer in model.model.layers:  # Nothing else scales the scores.
        layer.self_attn.q_norm.weight.data.fill_(0.1)
    folder = folder_of(model, tmp_path)
    assert len(onnx.load(folder / "model.onnx", load_external_data=False).graph.output) == 3
    assert max(error_after(prompt, folder, model) for prompt in (1, 50)) < 1e-2


CHUNKED = {"head_dim": 16, "attention_chunk_size": 8, "moe_layers": [], "intermediate_size_mlp": 48}
LOCAL = {"hidden_size": 32, "num_heads": 2, "num_layers": 1, "attention_types": [[["local"], 1]], "window_size": 6}


@pytest.mark.parametrize(
    ("kind", "settings", "format"),
    [
        pytest.param("llama4_text", GATED | CHUNKED, "onnx", marks=pytest.mark.slow),
        ("gpt_neo", LOCAL, "onnx"),
        ("mpt", PLAIN, "onnx"),
        ("falcon", PLAIN | {"alibi": True, "num_attention_heads": 8}, "onnx"),
        pytest.param("falcon", PLAIN | {"alibi": True, "num_attention_heads": 8}, "openvino", marks=pytest.mark.slow),
        pytest.param(
            "megatron-bert",
            GATED | {"is_decoder": True, "max_position_embeddings": 800},
            "onnx",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_folder_is_right_from_one_token_to_a_long_prompt(tmp_path, kind, settings, format):
    model = model_of(kind, **settings)
    folder = folder_of(model, tmp_path, format)
    assert max(error_after(prompt, folder, model) for prompt in (1, 700)) < 1e-2
