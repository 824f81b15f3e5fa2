"""Builds ARM libraries at each precision with the same schedules, and counts what each executes under qemu.

python benchmarks/tvm_arm.py [MODEL ...] [--cpu CPU ...] [--plans PLAN ...]

These are counts and estimates, not times. tvm_speed.py measures time, on an ARM server.
"""

import tempfile
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode
from tvm_models import MODELS, PLANS, converted, parse_arguments, weight_bytes
from tvm_profile import cycles, executed, find_llvm_mca, profile

from castplan.core.arm_cpus import BY_NAME

# The products that one instruction makes, for the widest one that each plan may use.
PRODUCTS = {"FP32": 4, "float16": 8, "bfloat16": 16}


@torch.no_grad()
def run(name, cpu, plans, folder):
    model, samples, unseen = MODELS[name]()
    core, llvm_mca, batch = BY_NAME[cpu], find_llvm_mca(), unseen[0]
    with FlopCounterMode(display=False) as counter:
        reference = model(**batch).logits
    baseline = None
    for label in (each for each in plans if core.has_bfmmla or each != "bfloat16"):
        result = converted(label, model, samples, cpu)
        path = result.save(Path(folder, "model.so"), format="tvm", cpu=cpu).path
        (logits,), blocks = profile(path, list(batch.values()), core.qemu_model)
        took = cycles(blocks, core.name, llvm_mca) if llvm_mca else float("nan")
        baseline = baseline or took
        peak = core.pipes * PRODUCTS.get(label, PRODUCTS["bfloat16" if core.has_bfmmla else "float16"])
        cells = (
            f"{path.stat().st_size / weight_bytes(model):.2f}",
            f"{(logits - reference).norm() / reference.norm():.1e}",
            f"{executed(blocks) / 1e6:.0f} M",
            f"{took / 1e6:.0f} M",
            f"{took / baseline:.2f}",
            f"{counter.get_total_flops() / 2 / peak / took:.0%}",
        )
        print(f"| {name} | {cpu} | {label} | {' | '.join(cells)} |", flush=True)


def main():
    cpus = {
        "nargs": "+",
        "choices": list(BY_NAME),
        "default": [f"neoverse-{each}" for each in ("n1", "v1", "n2", "v2")],
    }
    arguments = parse_arguments(__doc__, cpu=cpus, plans={"nargs": "+", "choices": PLANS, "default": PLANS})
    print("| Model | CPU | Plan | Size | L2 error | Instructions | Cycles | Against the first | Share of the peak |")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            for cpu in arguments.cpu:
                run(name, cpu, arguments.plans, folder)


if __name__ == "__main__":
    main()
