"""FP32, the stock low-precision options and castplan on pretrained models, interleaved in one run.

python benchmarks/models.py [MODEL ...]
"""

import argparse
import platform
import re
import time
from pathlib import Path

import torch
import transformers
from real_inputs import MODELS, turn_cache_off

import castplan
from castplan.inputs.samples import Batch
from castplan.report.comparison import Option, measure, render, stock_options

TOLERANCE = 1e-2


def processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    features = sorted(set(re.findall(r"\b(avx2|avx512f|avx512_bf16|avx512_fp16|amx_bf16|asimdhp)\b", text)))
    return f"{name[1] if name else platform.processor()} ({', '.join(features)}), {torch.get_num_threads()} threads"


def run(name: str, device: torch.device, seconds: float) -> None:
    model, samples, unseen = MODELS[name]()
    model.to(device)
    turn_cache_off(model)
    batches = [Batch((), batch).map(lambda tensor: tensor.to(device)) for batch in unseen]

    options = stock_options(model, [torch.float16, torch.bfloat16])
    stock = list(options)
    took = []
    for target in ("generic", "native"):
        start = time.perf_counter()
        result = castplan.convert(model, samples, target=target, tolerance=TOLERANCE)
        took.append(f"{target} {time.perf_counter() - start:.0f} s")
        options[f"castplan {target}"] = Option(result.module)

    rows = measure(options, batches, {"L2 error": "l2", "logits error": "logits"}, seconds)
    shapes = ", ".join(
        f"{key} {tuple(value.shape)}" for key, value in unseen[0].items() if key.endswith(("input_ids", "values"))
    )
    print(f"\n{name}: timed on {shapes}\n{render(rows)}")
    rival = min(
        (row for row in rows if row.name in stock and row.errors["logits error"] <= TOLERANCE),
        key=lambda row: row.seconds,
    )
    print(
        f"  native ({result.report.chosen}) runs at {rival.seconds / rows[-1].seconds:.2f}x the speed of {rival.name}, "
        f"the fastest stock option within {TOLERANCE}.\n  Converting took: {', '.join(took)}.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=20, help="time spent timing each model")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown model {', '.join(sorted(unknown))}; choose from {', '.join(MODELS)}")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{processor(arguments.device)}; torch {torch.__version__}, transformers {transformers.__version__}")
    for name in arguments.models or MODELS:
        run(name, arguments.device, arguments.seconds)


if __name__ == "__main__":
    main()
