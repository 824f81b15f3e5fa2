"""Times TVM libraries against TVM's FP32 build, PyTorch, ONNX Runtime and OpenVINO, interleaved in one run.

python benchmarks/tvm_speed.py [MODEL ...] [--cpu CPU] [--plans PLAN ...] [--sizes]

On an ARM server, this gives the real gain from float16.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
import tvm
from real_inputs import Logits
from tvm_models import MODELS, PLANS, converted, parse_arguments, weight_bytes

from castplan.backends.tvm.cpus import cpu_named
from castplan.base.openvino_import import import_openvino
from castplan.core.arm_cpus import BY_NAME, HOST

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


def peers(model, batch, folder):
    """Both in FP32, from torch's own export at this size."""
    path, feeds = Path(folder, "peer.onnx"), {name: tensor.numpy() for name, tensor in batch.items()}
    torch.onnx.export(
        Logits(model, list(batch)).eval(), tuple(batch.values()), path, input_names=list(batch), verbose=False
    )
    session = onnxruntime.InferenceSession(path)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = import_openvino().compile_model(path, "CPU", settings)
    return {
        "ONNX Runtime FP32": lambda: torch.from_numpy(session.run(None, feeds)[0]),
        "OpenVINO FP32": lambda: torch.from_numpy(compiled(feeds)[0]),
    }


@torch.no_grad()
def run(name, arguments, folder):
    model, samples, unseen = MODELS[name]()
    batch, sizes = unseen[0], {}
    options = {"PyTorch FP32": lambda: model(**batch).logits, **peers(model, batch, folder)}
    for plan in arguments.plans:
        result = converted(plan, model, samples, arguments.cpu)
        path = result.save(Path(folder, f"{name}-{plan}.so"), format="tvm", cpu=arguments.cpu).path
        options[f"TVM {plan}"] = loaded(path, list(batch.values()))
        sizes[f"TVM {plan}"] = path.stat().st_size / weight_bytes(model)

    seconds, reference = median_seconds(options), options["PyTorch FP32"]()
    for label, call in options.items():
        speed, error = (
            seconds[f"TVM {arguments.plans[0]}"] / seconds[label],
            (call() - reference).norm() / reference.norm(),
        )
        time_and_speed = f"{seconds[label] * 1e3:.1f} ms | {speed:.2f}"
        print(f"| {name} | {label} | {time_and_speed} | {sizes.get(label, 1):.2f} | {error:.1e} |", flush=True)


@torch.no_grad()
def run_sizes(arguments, folder):
    """One library with free sizes, against one that is built for each size."""
    model, samples, _ = MODELS["distilbert-sst2"]()
    free = converted("float16", model, samples).save(Path(folder, "free.so"), format="tvm", cpu=arguments.cpu).path
    for rows, length in ((1, 7), (4, 7), (1, 100), (4, 100)):
        batch = {name: tensor[:1, :1].repeat(rows, length) for name, tensor in samples[0].items()}
        batch["input_ids"], path = torch.randint(1000, 20000, (rows, length)), Path(folder, f"{rows}-{length}.so")
        converted("float16", model, [batch]).save(path, format="tvm", cpu=arguments.cpu, fixed_sizes=True)
        options = {each: loaded(each, list(batch.values())) for each in (free, path)}
        seconds, reference = median_seconds(options), model(**batch).logits
        error = (options[free]() - reference).norm() / reference.norm()
        print(
            f"{rows} by {length}: free sizes take {seconds[free] / seconds[path]:.2f} of the time. Error {error:.1e}."
        )


def main():
    arguments = parse_arguments(
        __doc__,
        cpu={"choices": [HOST, *BY_NAME], "default": HOST},
        plans={"nargs": "+", "choices": PLANS, "default": PLANS},
        sizes={"action": "store_true"},
    )
    if cpu_named(arguments.cpu).emulated_as:
        sys.exit(f"This machine cannot run {arguments.cpu} code, and time under qemu says nothing about speed.")
    # TVM would use half of the cores on x86, and would pin the thread that torch runs on too.
    os.environ.update(TVM_NUM_THREADS=str(torch.get_num_threads()), TVM_BIND_THREADS="0")
    cpu = cpu_named(HOST).target.attrs["mcpu"]
    print(f"{cpu}, {torch.get_num_threads()} threads; torch {torch.__version__}, TVM {tvm.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.sizes:
            return run_sizes(arguments, folder)
        print("| Model | Option | Time | Speed against the first plan | Size | L2 error |")
        for name in arguments.models:
            run(name, arguments, folder)


if __name__ == "__main__":
    main()
