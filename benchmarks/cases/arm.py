"""How many cycles does an ARM library take at each precision, by qemu's counts and llvm-mca's estimates?

It needs `make arm-tools` and llvm-mca 17 or later. On an ARM server, the case `tvm` gives real times.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.cases.tvm import PLANS, library_for
from benchmarks.errors import l2_error
from benchmarks.manual import grid, small
from benchmarks.models import few_inputs, load, weight_bytes
from benchmarks.results import Figures
from benchmarks.tvm_profile import cycles, find_llvm_mca, profile
from castplan.core.arm_cpus import BY_NAME

MODELS = ["distilbert-sst2", "resnet-50"]
PRODUCTS = {"FP32": 4, "float16": 8, "bfloat16": 16}  # What the widest instruction of each plan makes at once.


def add_options(parser: ArgumentParser) -> None:
    cores = [f"neoverse-{core}" for core in ("n1", "v1", "n2", "v2")]
    parser.add_argument("--cpus", nargs="+", choices=list(BY_NAME), default=cores)


@torch.no_grad()
def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    if not (llvm_mca := find_llvm_mca()):
        raise FileNotFoundError("This needs llvm-mca 17 or later: apt-get install llvm-19")
    model = load(name)
    samples, (batch, *_) = few_inputs(model)
    with FlopCounterMode(display=False) as counter:
        want = model(**batch).logits
    for cpu in options.cpus:
        core, figures = BY_NAME[cpu], {}
        for plan in (plan for plan in PLANS if core.has_bfmmla or plan != "bfloat16"):
            path = library_for(plan, model, samples, cpu, folder)
            (got,), blocks = profile(path, list(batch.values()), core.qemu_model)
            took = cycles(blocks, core.name, llvm_mca)
            peak = core.pipes * PRODUCTS.get(plan, PRODUCTS["bfloat16" if core.has_bfmmla else "float16"])
            figures[plan] = {"size": path.stat().st_size / weight_bytes(model), "error": l2_error(want, got)}
            figures[plan] |= {"cycles": took, "share of the peak": counter.get_total_flops() / 2 / peak / took}
        yield f"{Path(name).name} on {cpu}", figures


def report(results: dict[str, Figures]) -> str:
    def cell(own: Figures, fp32: Figures) -> str:
        return f"{small(own['error'])}, {own['cycles'] / fp32['cycles']:.2f}, {own['share of the peak']:.0%}"

    columns = {"FP32's cycles": {title: f"{run['FP32']['cycles'] / 1e6:.0f} M" for title, run in results.items()}}
    for plan in PLANS:
        if cells := {title: cell(run[plan], run["FP32"]) for title, run in results.items() if plan in run}:
            columns[plan] = cells
    return grid("Model", columns)
