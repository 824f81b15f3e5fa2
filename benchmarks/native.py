"""The native target against every stock option, torch.compile and ONNX Runtime, interleaved in one run.

python benchmarks/native.py [MODEL ...] [--rows 1 16]
"""

import argparse
import copy
import logging
import statistics
import tempfile
import warnings
from pathlib import Path

import onnxruntime
import torch
import transformers
from models import processor
from real_inputs import MODELS, Logits, batched, turn_cache_off

import castplan
from castplan.base.errors import figure
from castplan.inputs.samples import Batch
from castplan.metrics.outputs import compare
from castplan.process.timing import interleaved, seconds_for
from castplan.report.comparison import FP32, Option, stock_options
from castplan.report.text import table

TOLERANCE = 1e-2
HOPELESS = 3  # times slower than FP32 on one row; such an option would take minutes on sixteen
CPU = torch.device("cpu")


def in_onnx_runtime(model, example):
    """The FP32 model through the stock exporter, with all of ONNX Runtime's optimisations."""
    sizes = (tuple({0: torch.export.Dim.AUTO} for _ in example),)
    wrapped, options = Logits(model, list(example)).eval(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or it slows the next option down
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(
            wrapped, tuple(example.values()), path, dynamic_shapes=sizes, input_names=list(example), verbose=False
        )
        session = onnxruntime.InferenceSession(path, options)

    def run(batch):
        feeds = {each.name: batch.kwargs[each.name].numpy() for each in session.get_inputs()}
        return {"logits": torch.from_numpy(session.run(None, feeds)[0])}

    return run


def compiled(model, dtype):
    """With frozen, prepacked weights, which is the fastest that torch.compile gets on a CPU."""
    option = Option(torch.compile(copy.deepcopy(model).to(dtype), dynamic=False), dtype)

    def run(batch):
        with torch._inductor.config.patch(freezing=True):
            return option(batch)

    return run


@torch.no_grad()
def run(name: str, sizes: list[int], seconds: float, rivals: bool) -> list[float]:
    model, samples, unseen = MODELS[name]()
    turn_cache_off(model)
    is_language_model = model.can_generate()
    metric = "logits" if is_language_model else "l2"
    if model.config.is_encoder_decoder:
        samples = [dict(batch, decoder_input_ids=unseen[0]["decoder_input_ids"]) for batch in samples]

    one = Batch((), batched(unseen[0], 1))
    stock = stock_options(model, [torch.float16, torch.bfloat16])
    alone = {label: min(seconds_for(lambda o=option: o(one), CPU) for _ in range(2)) for label, option in stock.items()}
    slow = [label for label in stock if alone[label] > HOPELESS * alone[FP32]]
    stock = {label: option for label, option in stock.items() if label not in slow}
    others = {}
    if rivals:
        torch.compiler.reset()
        others = {
            f"compiled {label}": compiled(model, dtype)
            for label, dtype in (("FP32", torch.float32), ("bfloat16", torch.bfloat16))
        }
        others["ONNX Runtime FP32"] = in_onnx_runtime(model, batched(unseen[0], 2))

    ratios = []
    for rows in sizes:
        seen = [batched(batch, rows) for batch in samples[: 4 if rows == 1 else 1]]
        result = castplan.convert(model, seen, target="native", metric=metric, tolerance=TOLERANCE)
        options = {**stock, **others, "castplan native": Option(result.module)}
        batch = Batch((), batched(unseen[0], rows))
        errors = worst_errors(options, [batch], metric)
        # castplan must hold the tolerance on its samples too, and so must a stock option. The others take one size.
        any_size = {label: option for label, option in options.items() if label not in others}
        seen_errors = worst_errors(any_size, [Batch((), each) for each in seen], metric)
        times = interleaved({label: lambda o=option, b=batch: o(b) for label, option in options.items()}, CPU, seconds)

        def against(label, other, times=times):
            return statistics.quantiles([a / b for a, b in zip(times[other], times[label], strict=True)])

        within = [label for label in stock if max(errors[label], seen_errors[label]) <= TOLERANCE]
        best = max(within, key=lambda label: against(label, FP32)[1])
        lines = [
            (
                label,
                figure(seen_errors[label]) if label in seen_errors else "",
                figure(errors[label]),
                f"{statistics.median(times[label]) * 1e3:.1f} ms",
                spread(against(label, FP32)),
            )
            for label in options
        ]
        print(
            f"\n{name}, batch {rows}, metric {metric}",
            *table([("", "error on samples", "on the timed batch", "latency", "speed (quartiles)"), *lines]),
            sep="\n",
        )
        if slow:
            print(f"  Over {HOPELESS} times slower than FP32 on one row, so not timed: {', '.join(slow)}.")
        ratio = against("castplan native", best)
        print(
            f"  native ({result.report.chosen}) against {best}, the fastest stock option "
            f"within {TOLERANCE}: {spread(ratio)}",
            flush=True,
        )
        ratios.append(ratio[1])
    return ratios


def worst_errors(options, batches, metric):
    references = [options[FP32](batch)["logits"] for batch in batches]

    def worst(option):
        pairs = zip(references, batches, strict=True)
        return max(compare(reference, option(batch)["logits"], metric).error for reference, batch in pairs)

    return {label: worst(option) for label, option in options.items()}


def spread(quartiles):
    return "{1:.2f}x ({0:.2f}-{2:.2f})".format(*quartiles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16], help="batch sizes")
    parser.add_argument("--seconds", type=float, default=8, help="time spent timing each table")
    parser.add_argument("--stock-only", action="store_true", help="leave out torch.compile and ONNX Runtime")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{processor(CPU)}; torch {torch.__version__}, onnxruntime {onnxruntime.__version__}")
    names = arguments.models or MODELS
    ratios = [each for name in names for each in run(name, arguments.rows, arguments.seconds, not arguments.stock_only)]
    print(
        f"\nAgainst the fastest stock option: least {min(ratios):.2f}x, "
        f"geometric mean {statistics.geometric_mean(ratios):.2f}x"
    )


if __name__ == "__main__":
    main()
