"""Tokens a second, and the time to the first token: castplan's folder and `apply` beside the peers, in one run.

make optimum && python benchmarks/generation.py [MODEL ...] [--keep FOLDER] [--only-torch]
"""

import argparse
import copy
import ctypes
import gc
import statistics
import tempfile
import time
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import transformers
from language_cases import NAMES, language_case, long_prompt
from models import processor
from optimum_client import Optimum, greedily, reference_for

import castplan
from castplan.process.timing import in_rounds
from castplan.report.text import table

MODELS = ("distilgpt2", "SmolLM2")
TOLERANCE, LONG = 1e-2, 512
FP32, FOLDER = "FP32", "castplan's OpenVINO folder"
IN_FP32 = {"INFERENCE_PRECISION_HINT": "f32"}
OPTIMUM_SETTINGS = {
    "Optimum, default": {},
    "Optimum, FP32 arithmetic": IN_FP32,
    "Optimum, FP32 arithmetic, float16 cache": IN_FP32 | {"KV_CACHE_PRECISION": "f16"},
    "Optimum, FP32 arithmetic and cache": IN_FP32 | {"KV_CACHE_PRECISION": "f32"},
}


class InTorch:
    def __init__(self, model):
        self.model = model

    def seconds(self, prompt, tokens):
        prompt, start = {key: each.to(self.model.device) for key, each in prompt.items()}, time.perf_counter()
        self.model.generate(**prompt, **greedily(tokens)).cpu()
        return time.perf_counter() - start

    def error(self, prompt, reference):
        def force(tokens, scores):
            return torch.full_like(scores, -torch.inf).scatter(1, reference.sequences[:, tokens.shape[1], None], 0)

        options = {"logits_processor": [force], "output_logits": True, "return_dict_in_generate": True}
        prompt = {key: each.to(self.model.device) for key, each in prompt.items()}
        return reference.error(
            torch.stack(self.model.generate(**prompt, **greedily(len(reference.logits)), **options).logits)
        )


class InOptimum:
    def __init__(self, optimum, name, gives_logits=True):
        self.optimum, self.name, self.gives_logits = optimum, name, gives_logits

    def seconds(self, prompt, tokens):
        return self.optimum.generate(self.name, prompt, **greedily(tokens))[1]

    def error(self, prompt, reference):
        return reference.error(self.optimum.forced_logits(self.name, prompt, reference)) if self.gives_logits else 0.0


def heap_bytes():
    """What glibc's allocator has handed out and not got back, which includes the kernels' own packs."""

    class Info(ctypes.Structure):
        _fields_ = tuple((f"field{number}", ctypes.c_size_t) for number in range(10))

    gc.collect()
    info = ctypes.CDLL(None).mallinfo2
    info.restype = Info
    return info().field4 + info().field7  # Mapped blocks, and the others.


def outside_torch(name, case, folder, optimum):
    ours, theirs = folder / f"{name}-openvino", folder / f"{name}-optimum"
    if not ours.exists():
        castplan.convert(case.model, case.samples, task="generate", target="openvino").save(ours)
    if not theirs.exists():
        optimum.ask("export_openvino", NAMES[name], str(theirs))
    optimum.ask("load", FOLDER, "intel", "OVModelForCausalLM", str(ours), {})
    for label, settings in OPTIMUM_SETTINGS.items():
        optimum.ask("load", label, "intel", "OVModelForCausalLM", str(theirs), {"ov_config": settings})
    optimum.ask("load_ctranslate2", "CTranslate2, FP32", NAMES[name], str(folder / f"{name}-ctranslate2"))
    options = {label: InOptimum(optimum, label) for label in (*OPTIMUM_SETTINGS, FOLDER)}
    return {"CTranslate2, FP32": InOptimum(optimum, "CTranslate2, FP32", gives_logits=False)} | options


@torch.no_grad()
def run(name, arguments, folder):
    model, samples, unseen = case = language_case(name)
    model.to(arguments.device)
    result = castplan.convert(model, samples, task="generate", target="native")
    plan, chosen, before = result.plan, result.report.chosen, heap_bytes()
    options = {FP32: InTorch(model), "castplan.apply": InTorch(castplan.apply(model, plan))}
    options["castplan.apply"].seconds(unseen[0], arguments.tokens)
    held = (heap_bytes() - before) / sum(weight.nbytes for weight in model.parameters())
    options[".bfloat16()"] = InTorch(copy.deepcopy(model).bfloat16())
    with ExitStack() as stack:
        if not arguments.only_torch:
            options |= outside_torch(name, case, folder, stack.enter_context(Optimum()))
        prompts = [{key: each.to(arguments.device) for key, each in unseen[n].items()} for n in (0, 2)]
        references = [reference_for(model, prompt, arguments.tokens) for prompt in prompts]
        errors = {label: max(map(each.error, prompts, references)) for label, each in options.items()}

        correct = [label for label in OPTIMUM_SETTINGS if errors.get(label, 1) <= TOLERANCE]

        def timed(prompt, tokens):
            def seconds(option):
                time.sleep(0.1)  # The threads of the last runtime keep spinning for a while.
                return option.seconds(prompt, tokens)

            timers = {label: partial(seconds, each) for label, each in options.items()}
            in_rounds(timers, 0, 1)
            close = {label: timers[label] for label in (*correct, FOLDER) if label in timers}
            return in_rounds(timers, 0, 4), in_rounds(close, arguments.seconds, 5) if correct else {}

        decoding, close_decoding = timed(unseen[0], arguments.tokens)
        first, close_first = timed(long_prompt(case, LONG), 1)

    def against(times, label, other):
        ratios = [theirs / own for theirs, own in zip(times[other], times[label], strict=False)]
        return "{1:.2f}x ({0:.2f}-{2:.2f})".format(*statistics.quantiles(ratios))

    print(f"\n{name}: {arguments.tokens} new tokens, and the first after {LONG}.")
    print(f"apply has {chosen}, in {held:.2f} of the memory.")
    lines = [
        (
            label,
            f"{errors[label]:.1e}" + " MISS" * (errors[label] > TOLERANCE) if errors[label] else "",
            f"{arguments.tokens / statistics.median(decoding[label]):.1f}",
            against(decoding, label, FP32),
            f"{statistics.median(first[label]) * 1e3:.0f} ms",
        )
        for label in options
    ]
    print(*table([("", "error", "tokens/s", "against FP32", "first token"), *lines]), sep="\n")
    if correct:  # These are near each other, so they have further rounds of their own.
        for what, times in {"Tokens a second": close_decoding, "First token": close_first}.items():
            best = min(correct, key=lambda label: statistics.median(times[label]))
            print(f"  {what}, the folder against {best}: {against(times, FOLDER, best)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens in each call")
    parser.add_argument("--seconds", type=float, default=30, help="the least time spent on each timing")
    parser.add_argument("--only-torch", action="store_true", help="leave out the folder and its peers")
    parser.add_argument("--keep", type=Path, help="keep the folders here, and reuse them in a later run")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown model {', '.join(sorted(unknown))}; choose from {', '.join(MODELS)}")

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{processor(arguments.device)}; torch {torch.__version__}, transformers {transformers.__version__}")
    for name in arguments.models or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            run(name, arguments, arguments.keep or Path(scratch))


if __name__ == "__main__":
    main()
