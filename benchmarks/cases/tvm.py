"""How fast is a TVM library on this machine, beside TVM's FP32 build, torch, ONNX Runtime and OpenVINO?

On an ARM server, this gives the real gain from float16.
"""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tvm

import castplan
from benchmarks.errors import l2_error
from benchmarks.manual import grid, small
from benchmarks.models import Batch, FirstOutput, few_inputs, load
from benchmarks.peers import opened, plain_export
from benchmarks.results import Figures
from benchmarks.timing import race, speed_with_quartiles, timer
from castplan.backends.tvm.cpus import cpu_named
from castplan.core.arm_cpus import BY_NAME, HOST

MODELS = ["distilbert-sst2", "resnet-50"]
# FP32 is built with the same schedules. "bfloat16" is that dtype throughout, whatever its error is.
PLANS = {
    "FP32": {"keep_fp32": "*"},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16", "tolerance": None},
    '`target="tvm"`': {"target": "tvm"},
}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--cpu", choices=[HOST, *BY_NAME], default=HOST)
    parser.add_argument("--rounds", type=int, default=9)


def library_for(plan: str, model: torch.nn.Module, samples: list[Batch], cpu: str, folder: Path) -> Path:
    settings = PLANS[plan] | ({"cpu": cpu} if "target" in PLANS[plan] else {})
    result = castplan.convert(model, samples, metric="l2", progress=False, **settings)
    return result.save(folder / f"{cpu}-{list(PLANS).index(plan)}.so", format="tvm", cpu=cpu).path


def loaded(path: Path, inputs: tuple[torch.Tensor, ...]) -> Callable[[], Any]:
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]
    tensors = [tvm.runtime.tensor(tensor.numpy()) for tensor in inputs]
    return lambda: main(*tensors).numpy()


@torch.no_grad()
def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    if cpu_named(options.cpu).emulated_as:
        raise RuntimeError(f"This machine cannot run {options.cpu} code, and time under qemu says nothing about speed.")
    # TVM would use half of the cores on x86, and would pin the thread that torch runs on too.
    os.environ.update(TVM_NUM_THREADS=str(torch.get_num_threads()), TVM_BIND_THREADS="0")
    model = load(name)
    samples, (batch, *_) = few_inputs(model)
    inputs, want = tuple(batch.values()), model(**batch).logits
    calls = {f"TVM {plan}": loaded(library_for(plan, model, samples, options.cpu, folder), inputs) for plan in PLANS}
    plain_export(FirstOutput(model, list(batch)), batch, folder)
    calls["ONNX Runtime"] = partial(opened("onnxruntime", folder / "fp32.onnx").run, inputs)
    calls["OpenVINO"] = partial(opened("openvino", folder / "fp32.onnx", INFERENCE_PRECISION_HINT="f32").run, inputs)
    calls["torch"] = lambda: model(**batch).logits
    errors = {label: l2_error(want, torch.as_tensor(call())) for label, call in calls.items()}
    times = race({label: timer(call) for label, call in calls.items()}, options.rounds)
    yield Path(name).name, {label: {"error": errors[label], "seconds": times[label]} for label in calls}


def report(results: dict[str, Figures]) -> str:
    def cell(own: Figures, fp32: Figures) -> str:
        return f"{small(own['error'])}, {speed_with_quartiles(own['seconds'], fp32['seconds'])}"

    columns = {name: {label: cell(own, run["TVM FP32"]) for label, own in run.items()} for name, run in results.items()}
    return grid("L2 error, speed", columns)
