"""Tokens a second from `generate()`: FP32, the stock options and `castplan.apply`, interleaved in one run.

python benchmarks/generation.py [MODEL ...]
"""

import argparse
import copy
import statistics
from functools import partial

import torch
import transformers
from models import processor
from real_inputs import MODELS

import castplan
from castplan.torchlib.timing import interleaved

LANGUAGE_MODELS = ("distilgpt2", "flan-t5-small")


def run(name: str, device: torch.device, tokens: int, seconds: float) -> None:
    model, samples, unseen = MODELS[name]()
    model.to(device)
    result = castplan.convert(model, samples, target="native", metric="logits")
    options = {
        "FP32": model,
        ".half()": copy.deepcopy(model).half(),
        ".bfloat16()": copy.deepcopy(model).bfloat16(),
        "castplan.apply": castplan.apply(model, result.plan),
    }
    prompt = {key: unseen[0][key].to(device) for key in ("input_ids", "attention_mask")}
    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    calls = {option: partial(module.generate, **prompt, **settings) for option, module in options.items()}
    generated = {option: call()[0, -tokens:] for option, call in calls.items()}
    times = interleaved(calls, device, seconds)

    print(f"\n{name}: {tokens} tokens after a prompt of {prompt['input_ids'].shape[1]}; plan: {result.report.chosen}")
    print(f"  {'':16}{'tokens/s':>9}  {'against FP32 (quartiles)':26}tokens until one differs")
    for option, each in times.items():
        ratios = [fp32 / own for fp32, own in zip(times["FP32"], each, strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        same = int((generated[option] == generated["FP32"]).cumprod(0).sum())
        speedup = f"{middle:.2f}x ({low:.2f} to {high:.2f})"
        print(f"  {option:16}{tokens / statistics.median(each):9.1f}  {speedup:26}{same} of {tokens}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help=f"any of {', '.join(LANGUAGE_MODELS)}; by default all"
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens in each call")
    parser.add_argument("--seconds", type=float, default=30, help="time spent timing each model")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(LANGUAGE_MODELS):
        parser.error(f"unknown model {', '.join(sorted(unknown))}; choose from {', '.join(LANGUAGE_MODELS)}")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{processor(arguments.device)}; torch {torch.__version__}, transformers {transformers.__version__}")
    for name in arguments.models or LANGUAGE_MODELS:
        run(name, arguments.device, arguments.tokens, arguments.seconds)


if __name__ == "__main__":
    main()
