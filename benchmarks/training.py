"""A training step under castplan against one under `torch.autocast`: its speed, and the bytes saved for backward.

python benchmarks/training.py [MODEL ...] [--compile] [--rows 8] [--device cuda]
"""

import argparse
import statistics
import warnings
from functools import partial

import torch
from real_inputs import MODELS, batched, turn_cache_off

import castplan
from castplan.process.timing import interleaved

NAMES = ("distilbert-sst2", "distilgpt2", "resnet-50")


def labelled(model, batch):
    rows = len(next(iter(batch.values())))
    return batch | {"labels": batch["input_ids"].clone() if model.can_generate() else torch.arange(rows) % 2}


def step(model, batch, region):
    with region():
        loss = model(**batch).loss
    loss.backward()
    model.zero_grad()


def saved_bytes(model, batch, region):
    """Each storage counts once. The FP32 weights do not count, since they are there anyway."""
    weights, saved = {each.untyped_storage().data_ptr() for each in model.parameters()}, {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with region(), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(**batch)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


def measure(name, options):
    model, samples, _ = MODELS[name]()
    turn_cache_off(model)
    if model.can_generate():
        model.loss_type = "ForCausalLM"  # Without it, transformers logs a warning, which breaks a compiled graph.
    batch = labelled(model, batched(dict(samples[0]), options.rows))
    model, batch = model.to(options.device), {key: value.to(options.device) for key, value in batch.items()}
    plan = castplan.convert(model, batch, dtype=options.dtype, tolerance=None).plan
    dtype, model = getattr(torch, options.dtype), model.train()
    regions = {
        "torch.autocast": partial(torch.autocast, options.device.type, dtype),
        "a plan": partial(castplan.autocast, model, plan),
        "no plan": partial(castplan.autocast, model, dtype=dtype),
    }
    torch.compiler.reset()
    runner = torch.compile(model) if options.compile else model
    steps = {way: partial(step, runner, batch, region) for way, region in regions.items()}
    times = interleaved(steps, options.device, options.seconds, options.rounds)
    sizes = {way: saved_bytes(runner, batch, region) for way, region in regions.items()}
    for way in list(regions)[1:]:
        ratios = [theirs / ours for theirs, ours in zip(times["torch.autocast"], times[way], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        seconds, share = statistics.median(times[way]), sizes[way] / sizes["torch.autocast"]
        print(f"| {name} | {way} | {seconds:.2f} s | {middle:.2f} ({low:.2f}-{high:.2f}) | {share:.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=30, help="the least time spent on each model")
    parser.add_argument("--rounds", type=int, default=5, help="the fewest rounds")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Model | With | Step | Speed against autocast | Saved bytes against autocast |\n|---|---|---|---|---|")
    for name in options.models or NAMES:
        measure(name, options)


if __name__ == "__main__":
    main()
