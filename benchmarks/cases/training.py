"""Is a training step under castplan as fast as one under `torch.autocast`, and does it save as little for backward?"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import castplan
from benchmarks.manual import table
from benchmarks.models import Batch, load, many_inputs
from benchmarks.results import Figures
from benchmarks.stock import finished
from benchmarks.timing import race, speed_with_quartiles, timer

MODELS = ["distilbert-sst2", "distilgpt2", "resnet-50"]
STOCK = "torch.autocast"


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--compile", action="store_true")


def step(model: Any, batch: Batch, region: Callable[[], Any]) -> None:
    with region():
        loss = model(**batch).loss
    loss.backward()
    model.zero_grad()


def saved_bytes(model: Any, batch: Batch, region: Callable[[], Any]) -> int:
    """Each storage counts once. The FP32 weights do not count, since they are there anyway."""
    weights, saved = {weight.untyped_storage().data_ptr() for weight in model.parameters()}, {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with region(), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(**batch)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    model, device = load(name), options.device
    batch = many_inputs(model, options.rows)[0].samples[0]
    batch["labels"] = batch["input_ids"].clone() if model.can_generate() else torch.arange(options.rows) % 2
    if model.can_generate():
        model.loss_type = "ForCausalLM"  # Without it, transformers logs a warning, which breaks a compiled graph.
    model, batch = model.to(device), {key: tensor.to(device) for key, tensor in batch.items()}
    plan = castplan.convert(model, batch, dtype=options.dtype, tolerance=None).plan
    dtype, model = getattr(torch, options.dtype), model.train()
    regions = {
        STOCK: partial(torch.autocast, device.type, dtype),
        "A plan": partial(castplan.autocast, model, plan),
        "No plan": partial(castplan.autocast, model, dtype=dtype),
    }
    torch.compiler.reset()
    runner = torch.compile(model) if options.compile else model
    steps = {way: partial(finished, partial(step, runner, batch, region), device) for way, region in regions.items()}
    for call in steps.values():
        call()  # The first call compiles.
    times = race({way: timer(call) for way, call in steps.items()}, options.rounds)
    figures = {way: {"seconds": times[way], "bytes": saved_bytes(runner, batch, regions[way])} for way in regions}
    yield Path(name).name + (", compiled" if options.compile else ""), figures


def report(results: dict[str, Figures]) -> str:
    rows = [
        [
            title,
            way,
            speed_with_quartiles(own["seconds"], run[STOCK]["seconds"]),
            f"{own['bytes'] / run[STOCK]['bytes']:.3f}",
        ]
        for title, run in results.items()
        for way, own in run.items()
        if way != STOCK
    ]
    return table(["Model", "With", "Speed", "Saved bytes"], rows)
