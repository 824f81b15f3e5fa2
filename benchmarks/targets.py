"""Each target's saved file against the peers, with a fresh conversion for each model and batch size.

python benchmarks/targets.py [MODEL ...] [--rows 1 16] [--targets TARGET ...] [--keep FOLDER]

Every file runs in a process of its own, which cannot import castplan.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import peers
import torch
import transformers
from from_cpp import cpp_timer
from models import processor
from real_inputs import MODELS, batched, turn_cache_off

import castplan
from castplan.backends.runtimes import RUNTIMES
from castplan.base.errors import figure
from castplan.inputs.samples import Batch
from castplan.process._compat import pytree
from castplan.process.timing import in_rounds, seconds_for
from castplan.report.comparison import FP32, Option, stock_options
from castplan.report.text import table
from castplan.worker.process import Worker
from castplan.worker.session import seconds_per_call

TOLERANCE = 1e-2
HOPELESS = 3  # An option that is this many times slower than FP32 on one row would take minutes on sixteen.
CLEARLY_SLOWER = 1.25
BASE = f"torch {FP32}"
CPU = torch.device("cpu")
# For each target: the name of its file, its format, and the runtime that loads it.
FILES = {
    "native": ("model.pt", "torchscript", "torch.script.session"),
    "aoti": ("model.pt2", "aoti", "aoti.session"),
    "onnxruntime": ("model.onnx", "onnx", "onnxruntime.session"),
    "openvino": ("model.xml", "openvino", "openvino.session"),
}
MODULE, FROM_CPP = "native, result.module", "native, from C++"


class Entry(NamedTuple):
    """One way to run the model."""

    runtime: str
    logits: Callable  # It takes a dict of inputs.
    seconds: Callable  # It takes a dict of inputs, and times one round.
    weight_bytes: int | None = None
    remark: str = ""


class Result(NamedTuple):
    against_own_runtime: dict[str, float]
    against_all: float
    fastest: str
    fastest_peer: str
    file_against_module: dict[str, float]
    worst_error: float
    slowest_conversion: dict[str, float]


def error_of(expected, logits, is_language_model):
    """Written out here, so that the figures do not rest on castplan's own metrics."""
    expected, logits = expected.double(), logits.double()
    error = ((logits - expected).norm() / expected.norm()).nan_to_num(torch.inf).item()
    moved = (logits.softmax(-1) - expected.softmax(-1)).abs().sum(-1).mean().item() / 2
    return max(error, moved) if is_language_model else error


def in_torch(option):
    def seconds(inputs):
        return seconds_per_call(partial(option, Batch((), inputs)))

    return Entry("torchscript", lambda inputs: option(Batch((), inputs))["logits"], seconds)


def in_worker(stack, peer, by_name=False):
    runtime = next(each for each in RUNTIMES if each.name == peer.runtime)
    session = runtime.open(peer.path, {"load_options": peer.load_options}, stack.enter_context(Worker()))

    def batch(inputs):
        given = Batch((), inputs).map(lambda each: each.to(peer.input_dtype) if each.is_floating_point() else each)
        if not runtime.is_torch and (names := [each.name for each in session.inputs]) and set(names) == set(inputs):
            return Batch(tuple(given.kwargs[name] for name in names), {})
        return given if by_name else Batch(tuple(given.kwargs.values()), {})

    parts = (peer.path, peer.path.with_suffix(".bin"), peer.path.with_name(f"{peer.path.name}.data"))
    return Entry(
        peer.runtime,
        lambda inputs: pytree.tree_leaves(session.run(batch(inputs)))[0],
        lambda inputs: session.time(batch(inputs)),
        sum(part.stat().st_size for part in parts if part.exists()),
    )


def peer_files(model, example, rows, folder, targets, has_bfloat16):
    def sized(count):
        return batched(example, max(count, 2))  # Export would fix a size of 1.

    found = {}
    if {"onnxruntime", "openvino"} & set(targets):
        found |= peers.onnx_peers(model, sized(2), folder)
    if "openvino" in targets:
        found |= peers.openvino_peers(model, sized(2), folder)
    if "aoti" in targets:
        found["AOTInductor FP32"] = peers.aoti_peer(model, sized(rows), folder, torch.float32)
    if "aoti" in targets and has_bfloat16:
        found["AOTInductor bfloat16"] = peers.aoti_peer(model, sized(rows), folder, torch.bfloat16)
    return found


def converted(stack, model, seen, metric, targets, folder):
    """The entries of castplan's files, and the seconds that each took to convert and save."""
    entries, durations = {}, {}
    for target in targets:
        name, format, runtime = FILES[target]
        (folder / target).mkdir(exist_ok=True)
        start = time.perf_counter()
        result = castplan.convert(model, seen, target=target, metric=metric, tolerance=TOLERANCE, progress=False)
        with redirect_stderr(StringIO()):
            saved = result.save(folder / target / name, format)
        durations[target] = time.perf_counter() - start
        entry = in_worker(stack, peers.Peer(saved.path, runtime, saved.load_options), by_name=True)
        entries[target] = entry._replace(remark=f"{result.report.chosen}, {durations[target]:.0f} s")
        if target == "native":
            entries[MODULE] = in_torch(Option(result.module))
            entries[FROM_CPP] = Entry(runtime, *stack.enter_context(cpp_timer(saved.path, folder)))
    return entries, durations


@torch.no_grad()
def run(name, arguments, folder):
    model, samples, unseen = MODELS[name]()
    turn_cache_off(model)
    is_language_model = model.can_generate()
    metric = "logits" if is_language_model else "l2"
    if model.config.is_encoder_decoder:
        samples = [dict(batch, decoder_input_ids=unseen[0]["decoder_input_ids"]) for batch in samples]

    one = Batch((), batched(unseen[0], 1))
    stock = stock_options(model, [torch.float16, torch.bfloat16])
    alone = {label: min(seconds_for(partial(option, one), CPU) for _ in range(2)) for label, option in stock.items()}
    slow = [label for label in stock if alone[label] > HOPELESS * alone[FP32]]
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported() and ".bfloat16()" not in slow
    slow += [] if has_bfloat16 else ["AOTInductor bfloat16"]

    for rows in arguments.rows:
        files = peer_files(model, unseen[0], rows, folder, arguments.targets, has_bfloat16)
        if arguments.peers_only:
            continue
        seen = [batched(batch, rows) for batch in samples[: 4 if rows == 1 else 1]]
        timed = batched(unseen[0], rows)
        with ExitStack() as stack:
            ours, durations = converted(stack, model, seen, metric, arguments.targets, folder)
            theirs = {f"torch {label}": in_torch(option) for label, option in stock.items() if label not in slow}
            theirs |= {label: in_worker(stack, peer) for label, peer in files.items()}
            entries = theirs | ours
            errors = dict.fromkeys(entries, 0.0)
            for inputs in (*seen, *unseen, timed):
                expected = model(**inputs).logits
                for label, entry in entries.items():
                    errors[label] = max(errors[label], error_of(expected, entry.logits(inputs), is_language_model))
            timers = {label: partial(entry.seconds, timed) for label, entry in entries.items()}
            times = timed_closely(timers, theirs, errors, arguments)
        print(f"\n{name}, batch {rows}, metric {metric}")
        yield f"{name}, {rows}", report(theirs, ours, errors, times, durations, model)
        print(f"  Not timed, as this CPU runs them over {HOPELESS} times slower than FP32: {', '.join(slow) or 'none'}")


def timed_closely(timers, theirs, errors, arguments):
    """After two rounds of everything, the time goes to castplan's files and to the peers that could be the best."""
    first = in_rounds(timers, 0, 2)

    def is_out(label):
        rivals = [
            peer for peer in theirs if theirs[peer].runtime == theirs[label].runtime and errors[peer] <= TOLERANCE
        ]
        return label not in rivals or min(first[label]) > CLEARLY_SLOWER * min(min(first[peer]) for peer in rivals)

    close = {
        label: timer for label, timer in timers.items() if label not in theirs or label == BASE or not is_out(label)
    }
    return first | in_rounds(close, arguments.seconds, arguments.rounds)


def report(theirs, ours, errors, times, durations, model):
    def ratios(label, other):
        return statistics.quantiles([a / b for a, b in zip(times[other], times[label], strict=False)])

    def fastest(labels):
        return min(labels, key=lambda label: statistics.median(times[label]))

    fp32_bytes = sum(weight.nbytes for weight in model.parameters())
    correct = [label for label in theirs if errors[label] <= TOLERANCE]
    targets = [label for label in ours if label in FILES]
    own = {each: fastest(peer for peer in correct if theirs[peer].runtime == ours[each].runtime) for each in targets}
    lines = [
        (
            f"castplan {label}" if label in ours else label,
            figure(errors[label]) + ("" if errors[label] <= TOLERANCE else " MISS"),
            f"{entry.weight_bytes / fp32_bytes:.2f}" if entry.weight_bytes else "",
            f"{statistics.median(times[label]) * 1e3:.1f} ms",
            spread(ratios(label, BASE)),
            spread(ratios(label, own[label])) if label in own else "",
            entry.remark,
        )
        for label, entry in (theirs | ours).items()
    ]
    header = ("", "worst error", "size", "latency", "against torch FP32", "against its runtime's best", "")
    print(*table([header, *lines]), sep="\n", flush=True)
    return Result(
        {target: ratios(target, peer)[1] for target, peer in own.items()},
        ratios(fastest(targets), fastest(correct))[1],
        fastest(targets),
        fastest(correct),
        {label: ratios(label, MODULE)[1] for label in ("native", FROM_CPP) if label in ours},
        max(errors[label] for label in ours),
        durations,
    )


def spread(quartiles):
    return "{1:.2f}x ({0:.2f}-{2:.2f})".format(*quartiles)


def summarise(results, targets):
    header = ("", *targets, "fastest of all", "native file / module", "worst error")
    lines = [
        (
            row,
            *(f"{each.against_own_runtime[target]:.2f}" for target in targets),
            f"{each.against_all:.2f} ({each.fastest} / {each.fastest_peer})",
            " and ".join(f"{ratio:.2f}" for ratio in each.file_against_module.values()),
            figure(each.worst_error),
        )
        for row, each in results.items()
    ]
    print("\nEach target against the fastest correct peer in its runtime. The native file is from Python and C++.")
    print(*table([header, *lines]), sep="\n")
    mean = statistics.geometric_mean(each.against_all for each in results.values())
    longest = {target: max(each.slowest_conversion[target] for each in results.values()) for target in targets}
    print(f"\nThe fastest file against the fastest correct peer, as a geometric mean: {mean:.2f}")
    print("The longest conversion and save:", ", ".join(f"{name} {each:.0f} s" for name, each in longest.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16], help="batch sizes")
    parser.add_argument("--targets", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--seconds", type=float, default=60, help="the least time spent timing each table")
    parser.add_argument("--rounds", type=int, default=5, help="the fewest rounds for each table")
    parser.add_argument("--keep", type=Path, help="keep the files here, and reuse the peers' files in a later run")
    parser.add_argument("--peers-only", action="store_true", help="only write the peers' files, for --keep")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{processor(CPU)}; torch {torch.__version__}", flush=True)
    results = {}
    for name in arguments.models or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (arguments.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            results |= dict(run(name, arguments, folder))
    if results:
        summarise(results, arguments.targets)


if __name__ == "__main__":
    main()
