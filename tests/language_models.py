"""Small transformers models with random weights, each with a batch of prompts."""

import torch
import transformers

VOCABULARY = 512
_SMALL = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4} | _SMALL

CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, n_positions=160, **_SMALL),
    "llama": lambda: transformers.LlamaConfig(num_key_value_heads=2, tie_word_embeddings=True, **_LLAMA),
    "mistral": lambda: transformers.MistralConfig(num_key_value_heads=2, sliding_window=12, **_LLAMA),
    "qwen3": lambda: transformers.Qwen3Config(num_key_value_heads=2, head_dim=24, **_LLAMA),
    "gpt_bigcode": lambda: transformers.GPTBigCodeConfig(n_embd=64, n_layer=2, n_head=4, **_SMALL),
    "t5": lambda: transformers.T5Config(
        d_model=64, d_kv=8, d_ff=128, num_layers=2, num_heads=4, decoder_start_token_id=0, **_SMALL
    ),
    "whisper": lambda: transformers.WhisperConfig(
        d_model=64,
        num_mel_bins=8,
        max_source_positions=20,
        max_target_positions=160,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in _WHISPER.items()},
        **_SMALL,
    ),
}
_WHISPER = {"layers": 2, "attention_heads": 4, "ffn_dim": 128}


def language_model(kind):
    torch.manual_seed(0)
    config = CONFIGS[kind]()
    if kind == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq.from_config(config).eval()
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return auto.from_config(config).eval()


def prompts_for(model, *lengths):
    """One batch, padded on the side that the model needs."""
    if model.main_input_name != "input_ids":
        return {model.main_input_name: torch.randn(len(lengths), 8, 40)}
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask}
