"""What converting and saving for OpenVINO costs, beside a plain export with no check.

python benchmarks/search_cost.py [MODEL ...]

Each side runs in a fresh process. Memory is that of it and its workers together, read from /proc, so this needs Linux.
"""

import argparse
import io
import sys
import tempfile
import threading
import time
from contextlib import redirect_stderr, suppress
from pathlib import Path

import peers
import psutil
import torch
from conversion import LARGE, in_fresh_process
from models import processor
from real_inputs import MODELS, batched, turn_cache_off

import castplan
from castplan.report.text import table

LOOSER = 3e-2


def memory():
    process = psutil.Process()
    return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True)))


def cost(function):
    """Its result, its seconds, and how far memory rose above where it stood."""
    before, peaks, done = memory(), [], threading.Event()

    def watch():
        while not done.wait(0.25):
            with suppress(psutil.Error):  # A worker may end while it is read.
                peaks.append(memory())

    (watcher := threading.Thread(target=watch)).start()
    start = time.perf_counter()
    try:
        return function(), time.perf_counter() - start, max(peaks, default=before) - before
    finally:
        done.set()
        watcher.join()


def loaded(name):
    model, samples, unseen = (MODELS | LARGE)[name]()
    turn_cache_off(model)
    if model.can_generate() and model.config.is_encoder_decoder:
        samples = [dict(batch, decoder_input_ids=unseen[0]["decoder_input_ids"]) for batch in samples]
    with torch.no_grad():
        model(**samples[0])
    return model, [dict(batch) for batch in samples], batched(unseen[0], 2)


@torch.no_grad()
def plain_export(name):
    import openvino

    def export(model, example):
        with tempfile.TemporaryDirectory() as folder:
            path = peers.onnx_peers(model, example, Path(folder))["ONNX Runtime FP32"].path
            openvino.save_model(openvino.convert_model(path), path.with_suffix(".xml"))
            openvino.compile_model(path.with_suffix(".xml"), "CPU")

    model, _, example = loaded(name)
    torch.onnx.export(torch.nn.Linear(8, 8), (torch.randn(2, 8),), verbose=False)  # Imports are paid once.
    return cost(lambda: export(model, example))[1:]


def conversion(name):
    def convert(model, samples):
        result = castplan.convert(model, samples, target="openvino", dtype="float16", progress=False)
        with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
            result.save(Path(folder, "model.xml"))
        return result

    model, samples, _ = loaded(name)
    # The first run pays for the imports, and the second shows what a worker's own libraries take.
    worker = [cost(lambda: convert(torch.nn.Linear(8, 8), torch.randn(2, 8)))[2] for _ in range(2)][-1]
    result, seconds, peak = cost(lambda: convert(model, samples))
    again = cost(lambda: result.at(tolerance=LOOSER))[1]
    return seconds, peak - worker, again, sum(each.nbytes for each in model.parameters())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    rows = [("", "Time", "Against a plain export", "at()", "Memory", "Plain export's memory")]
    for name in parser.parse_args().models:
        plain, plain_peak = in_fresh_process(plain_export, name)
        seconds, peak, again, weights = in_fresh_process(conversion, name)
        ratios = seconds / plain, again / seconds, peak / weights, plain_peak / weights
        rows.append((name, f"{seconds:.0f} s", *(f"{ratio:.2f}" for ratio in ratios)))
        print(*rows[-1], file=sys.stderr)
    print(processor(torch.device("cpu")), *table(rows), sep="\n")


if __name__ == "__main__":
    main()
