"""Builds ARM libraries in float16 and in FP32 with the same schedules, and counts what each executes under qemu.

python benchmarks/tvm_arm.py [MODEL ...] [--cpu CPU]

These are counts and estimates, not times. tvm_speed.py measures time, on an ARM server.
"""

import tempfile
from pathlib import Path

import torch
from tvm_models import MODELS, conversions, parse_arguments, weight_bytes
from tvm_profile import FLOAT16_MULTIPLY_ADD, MULTIPLY_ADD, cycles, executed, find_llvm_mca, profile

from castplan.formats.tvm.cpus import SERVERS

SHOWN_INSTRUCTIONS = 24


@torch.no_grad()
def run(name, cpu, folder):
    model, samples, _ = MODELS[name]()
    reference, llvm_mca = model(**samples[0]).logits, find_llvm_mca()
    print(f"\n{name} for {cpu}; counts are millions, for one call")
    print(f"{'size':>17}{'L2 error':>10}{'top class':>11}{'instructions':>14}{'multiply-adds':>15}", end="")
    print(f"{'on float16':>12}{'cycles':>9}", flush=True)
    profiles, estimates = {}, {}
    for label, result in conversions(model, samples).items():
        path = result.save(Path(folder, f"{name}-{label}.so"), format="tvm", cpu=cpu).path
        (logits,), blocks = profile(path, list(samples[0].values()), SERVERS[cpu])
        profiles[label], estimates[label] = blocks, cycles(blocks, cpu, llvm_mca) if llvm_mca else float("nan")
        print(
            f"  {label:<9}{path.stat().st_size / weight_bytes(model):6.3f}"
            f"{(logits - reference).norm() / reference.norm():10.1e}"
            f"{'same' if logits.argmax() == reference.argmax() else 'DIFFERENT':>11}"
            f"{executed(blocks) / 1e6:14.0f}{executed(blocks, MULTIPLY_ADD) / 1e6:15.0f}"
            f"{executed(blocks, FLOAT16_MULTIPLY_ADD) / 1e6:12.0f}{estimates[label] / 1e6:9.0f}",
            flush=True,
        )
    share = executed(profiles["float16"]) / executed(profiles["FP32"])
    by_cycles = (
        f"{estimates['float16'] / estimates['FP32']:.3f}" if llvm_mca else "unknown without llvm-mca 17 or later"
    )
    print(f"  float16 over FP32: instructions {share:.3f}, estimated cycles {by_cycles}. Its busiest loop has:")
    code = profiles["float16"][0].code
    print(*(f"    {line}" for line in code[len(code) // 3 :][:SHOWN_INSTRUCTIONS]), sep="\n", flush=True)


def main():
    arguments = parse_arguments(__doc__, cpu={"choices": list(SERVERS), "default": "neoverse-n1"})
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            run(name, arguments.cpu, folder)


if __name__ == "__main__":
    main()
