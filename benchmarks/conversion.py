"""What converting costs in time and memory, how that grows, and the bytes that the result moves.

python benchmarks/conversion.py [MODEL ...] [--growth]

Each measurement runs in a fresh process. Peak memory is read from /proc, so this needs Linux.
"""

import argparse
import copy
import ctypes
import multiprocessing
import re
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from models import processor
from real_inputs import MODELS, Logits, text_case, turn_cache_off
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import castplan
from castplan.report.text import table

LARGE = {
    "flan-t5-base": lambda: text_case("google/flan-t5-base", transformers.AutoModelForSeq2SeqLM),
    "bart-large-mnli": lambda: text_case("facebook/bart-large-mnli", transformers.AutoModelForSequenceClassification),
}


def memory(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def cost(function):
    """Its result, its seconds, and how far memory rose above where it stood."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = memory("VmRSS"), time.perf_counter()
    result = function()
    return result, time.perf_counter() - start, memory("VmHWM") - before


def export(model, batch, free):
    sizes = (tuple(dict.fromkeys(range(value.dim()), torch.export.Dim.AUTO) for value in batch.values()),)
    torch.export.export(Logits(model, list(batch)), tuple(batch.values()), dynamic_shapes=sizes if free else None)


class ActivationBytes(TorchDispatchMode):
    """Read and written by ops that are not views. Weights are left out."""

    def __init__(self, module):
        super().__init__()
        self.total = 0
        self._weights = {each.untyped_storage().data_ptr() for each in (*module.parameters(), *module.buffers())}
        self._cast_weights = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        read, written = ([x for x in tree_leaves(each) if torch.is_tensor(x)] for each in ((args, kwargs), result))
        if function is torch.ops.aten._to_copy.default and self._is_weight(read[0]):  # autocast's copy of a weight
            self._cast_weights.append(result)
            self._weights.add(result.untyped_storage().data_ptr())
        elif not function.is_view and function is not torch.ops.aten._unsafe_view.default:
            self.total += sum(x.nbytes for x in (*read, *written) if not self._is_weight(x))
        return result

    def _is_weight(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._weights


def moved(module, batch, autocast=False):
    with torch.autocast("cpu", torch.float16, enabled=autocast), ActivationBytes(module) as counter:
        module(**batch)
    return counter.total


@torch.no_grad()
def measure(name: str, metric: str) -> tuple[str, ...]:
    model, samples, unseen = (MODELS | LARGE)[name]()
    turn_cache_off(model)
    if model.can_generate() and model.config.is_encoder_decoder:
        samples = [dict(batch, decoder_input_ids=unseen[0]["decoder_input_ids"]) for batch in samples]
    samples = [dict(batch) for batch in samples]
    weights = sum(each.nbytes for each in model.parameters())
    castplan.convert(nn.Linear(8, 8), torch.randn(2, 8))  # imports, which are paid once
    model(**samples[0])

    _, passes, forward_memory = cost(lambda: [model(**batch) and None for batch in samples])
    fixed, free = (cost(lambda free=free: export(model, unseen[-1], free))[1] for free in (False, True))
    result, seconds, peak = cost(lambda: castplan.convert(model, samples, io="low", metric=metric))
    pins = sum(op.rule == "measured" for op in result.plan.ops)

    low = {key: value.half() if value.is_floating_point() else value for key, value in unseen[0].items()}
    ours = moved(result.module, low)
    return (
        name,
        f"{result.report.error:.1e}",
        f"{result.report.lowered_share:.1%}",
        f"{result.report.weight_ratio:.3f}",
        str(pins),
        f"{seconds:.1f} s",
        f"{seconds / (free + passes):.1f}x",
        f"{seconds / (fixed + passes):.1f}x",
        f"{(peak - forward_memory) / weights:.2f}",
        f"{ours / moved(copy.deepcopy(model).half(), low):.2f}",
        f"{ours / moved(model, unseen[0], autocast=True):.2f}",
    )


class Block(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(256), nn.Linear(256, 512), nn.Linear(512, 256)
        self.offset = offset
        self.down.bias.data += offset  # every digit goes to the offset, so only a search finds this layer

    def forward(self, x):
        return x + 0.3 * (self.down(nn.functional.gelu(self.up(self.norm(x)))) - self.offset)


def grow(layers: int, samples: int) -> tuple[float, int]:
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(8000 if number == layers // 2 else 0) for number in range(layers)))
    castplan.convert(nn.Linear(8, 8), torch.randn(2, 8))
    result, *figures = cost(lambda: castplan.convert(model, (torch.randn(64, 256) for _ in range(samples))))
    assert any(op.rule == "measured" for op in result.plan.ops)
    return tuple(figures)


def quietly(function, *arguments):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return function(*arguments)


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(quietly, function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS | LARGE)}")
    parser.add_argument("--growth", action="store_true", help="instead, ten times the layers and the samples")
    parser.add_argument("--metric", default="auto")
    arguments = parser.parse_args()
    print(f"{processor(torch.device('cpu'))}; torch {torch.__version__}")
    if arguments.growth:
        sizes = (12, 8), (120, 8), (12, 80)
        costs = [in_fresh_process(grow, *size) for size in sizes]
        for (layers, samples), (seconds, peak) in zip(sizes, costs, strict=True):
            growth = f"{seconds / costs[0][0]:.1f}x the time, {peak / costs[0][1]:.1f}x the memory"
            print(f"{layers:>4} layers, {samples:>3} batches: {seconds:5.1f} s, {peak / 1e6:4.0f} MB   {growth}")
        return
    header = (
        *("", "error", "FLOPs low", "weights", "pins", "time", "/ free export", "/ fixed export", "memory / weights"),
        *("bytes / .half()", "/ autocast"),
    )
    print(
        *table([header, *(in_fresh_process(measure, name, arguments.metric) for name in arguments.models or MODELS)]),
        sep="\n",
    )


if __name__ == "__main__":
    main()
