"""Which of transformers' causal language models convert, tiny and with random weights, and are their folders right?"""

import contextlib
import copy
import re
import traceback
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import castplan
from benchmarks.manual import table
from benchmarks.plain_folders import PlainFolder, stepwise
from benchmarks.results import Figures, read
from castplan.base.errors import summary

MODELS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 128
MOST_WEIGHTS = 5_000_000
LIMIT = 2e-2  # Twice the tolerance, since the text is fresh.
PROMPTS, STEPS = (1, 23, 450), 8  # The last is longer than any that castplan tries.

# Words of each kind of refusal, and what the manual calls it.
CAUSES = {
    "was not written": "its file misses the tolerance",
    "does not compute what the model does": "the captured steps differ from the model's `generate()`",
    "The FP32 model itself fails": "the model itself fails on a padded batch, or on several tokens after a past",
}
OUTCOMES = {
    "converted": "Converted and right",
    "no attention cache": "Refused by name: a linear-attention, state-space or compressed cache, or none",
    "no tiny model": "Not tried, because the case cannot make a tiny model",
}

# Configs have many names for each size.
_NAMES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim intermediate_size ffn_dim "
    "n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size",
    16: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank sliding_window attention_chunk_size window_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_key_value_heads "
    "num_experts_per_tok moe_topk moe_k eos_token_id",
    1: "n_shared_experts n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}


def tiny_settings(config):
    given = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    settings = {name: SIZES[name] for name in given if name in SIZES and not isinstance(given[name], list | dict)}
    settings = {name: size for name, size in settings.items() if given[name] is not None or name != "sliding_window"}
    for name, value in given.items():
        if isinstance(
            part := getattr(config, name, None) if isinstance(value, dict) else None, transformers.PreTrainedConfig
        ):
            settings[name] = value | tiny_settings(part)
        elif isinstance(value, list) and len(value) == layers:  # It keeps two kinds of layer, if there are.
            settings[name] = [value[0], next((other for other in value if other != value[0]), value[0])]
    if "kv_lora_rank" in settings:  # Latent attention has all its heads, and works out their size itself.
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]
        settings.pop("head_dim", None)
    return settings | ({"is_decoder": True} if "is_decoder" in given else {})


def tiny_model(kind):
    config = transformers.AutoConfig.for_model(kind, **tiny_settings(transformers.AutoConfig.for_model(kind)))
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    if sum(weight.numel() for weight in empty.parameters()) > MOST_WEIGHTS:
        raise ValueError("Its config has sizes that this case does not know.")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    model.generate(text(5), max_new_tokens=2, do_sample=False)
    return model


def text(length):
    return torch.randint(3, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(length))


def outcome(kind, format, folder):
    try:
        model = tiny_model(kind)
    except Exception as error:
        return "no tiny model", summary(error)
    try:
        result = castplan.convert(copy.deepcopy(model), [{"input_ids": text(n)} for n in (6, 11)], task="generate")
        result.save(folder, format)
    except castplan.CastplanError as error:
        is_other_cache = "The kinds that can be saved" in str(error)
        return "no attention cache" if is_other_cache else "refused", " ".join(str(error).split())[:400]
    except Exception as error:
        return "crashed", traceback.format_exception(error)[-2] + summary(error)
    worst = 0.0
    for prompt in PROMPTS:
        tokens, want = text(prompt + STEPS), None
        with contextlib.suppress(IndexError, RuntimeError, ValueError):
            want = stepwise(copy.deepcopy(model), tokens, prompt)
        try:
            got = PlainFolder(folder).stepwise(tokens, prompt)
        except Exception as error:
            if want is None:
                continue
            return "refuses a length", summary(error)
        if want is None:
            return "silently wrong", f"It answers a prompt of {prompt} tokens, for which the model fails."
        worst = max(worst, float(((got - want).norm(dim=-1) / want.norm(dim=-1)).nan_to_num(torch.inf).max()))
    return "converted" if worst <= LIMIT else "silently wrong", f"{worst:.1e}"


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--format", default="onnx", choices=["onnx", "openvino"])
    parser.add_argument("--go-on", action="store_true", help="leave out the types that already have a result")


def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    if not options.go_on or name not in read(options.results, "architectures"):
        verdict, detail = outcome(name, options.format, folder / "folder")
        yield name, {"outcome": verdict, "detail": without_folders(detail)}


def without_folders(message: str) -> str:
    return re.sub(r"(?<![\w.])/\S*/", "", message)


def report(results: dict[str, Figures]) -> str:
    kinds: dict[str, list[str]] = {}
    for name, run in sorted(results.items()):
        cause = next((cause for words, cause in CAUSES.items() if words in run["detail"]), run["detail"][:100])
        kind = f"Refused: {cause}" if run["outcome"] == "refused" else OUTCOMES.get(run["outcome"], run["outcome"])
        kinds.setdefault(kind, []).append(f"`{name}`")
    rows = [
        [kind, len(own), ", ".join([*own[:3], "…"] if kind in OUTCOMES.values() else own)]
        for kind, own in sorted(kinds.items())
    ]
    counts = Counter(run["outcome"] for run in results.values())
    with_cache = len(results) - counts["no attention cache"] - counts["no tiny model"]
    return (
        f"Of the {with_cache} types that were tried and have an attention cache, {counts['converted']} convert, and "
        f"{counts['silently wrong']} are silently wrong.\n\n{table(['Outcome', 'Count', 'Types'], rows)}"
    )
