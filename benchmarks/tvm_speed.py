"""Times TVM libraries in float16 and in FP32 against eager PyTorch, on this machine and interleaved in one run.

python benchmarks/tvm_speed.py [MODEL ...] [--cpu CPU]

On an ARM server, this gives the real gain from float16.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import tvm
from tvm_models import MODELS, conversions, parse_arguments, weight_bytes

from castplan.formats.tvm.cpus import HOST, SERVERS, cpu_named

ROUNDS, CALLS = 10, 5


def loaded(path, tensors):
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]
    inputs = [tvm.runtime.tensor(tensor.numpy()) for tensor in tensors]
    return lambda: torch.from_numpy(main(*inputs).numpy())


def median_seconds(options):
    """In bursts with a pause before each, since a thread pool spins for a while after its work is done."""
    times = {name: [] for name in options}
    for _ in range(ROUNDS):
        for name, call in options.items():
            time.sleep(0.1)
            call()
            for _ in range(CALLS):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


@torch.no_grad()
def run(name, cpu, folder):
    model, samples, _ = MODELS[name]()
    options, sizes = {"PyTorch FP32": lambda: model(**samples[0]).logits}, {"PyTorch FP32": weight_bytes(model)}
    for label, result in conversions(model, samples).items():
        path = result.save(Path(folder, f"{name}-{label}.so"), format="tvm", cpu=cpu).path
        options[f"TVM {label}"] = loaded(path, list(samples[0].values()))
        sizes[f"TVM {label}"] = path.stat().st_size

    seconds, reference = median_seconds(options), options["PyTorch FP32"]()
    print(f"\n{name:<16}{'ms':>8}{'time':>8}{'size':>8}{'L2 error':>10}  top class")
    for label, call in options.items():
        logits = call()
        print(
            f"  {label:<14}{seconds[label] * 1e3:8.1f}{seconds[label] / seconds['PyTorch FP32']:8.2f}"
            f"{sizes[label] / sizes['PyTorch FP32']:8.2f}{(logits - reference).norm() / reference.norm():10.1e}"
            f"  {'same' if logits.argmax() == reference.argmax() else 'DIFFERENT'}"
        )
    print(f"  float16 takes {seconds['TVM float16'] / seconds['TVM FP32']:.2f} of the FP32 library's time.", flush=True)


def main():
    arguments = parse_arguments(__doc__, cpu={"choices": [HOST, *SERVERS], "default": HOST})
    if cpu_named(arguments.cpu).emulated_as:
        sys.exit(f"This machine cannot run {arguments.cpu} code, and time under qemu says nothing about speed.")
    # TVM would use half of the cores on x86, and would pin the thread that torch runs on too.
    os.environ.update(TVM_NUM_THREADS=str(torch.get_num_threads()), TVM_BIND_THREADS="0")
    cpu = cpu_named(HOST).target.attrs["mcpu"]
    print(f"{cpu}, {torch.get_num_threads()} threads; torch {torch.__version__}, TVM {tvm.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            run(name, arguments.cpu, folder)


if __name__ == "__main__":
    main()
