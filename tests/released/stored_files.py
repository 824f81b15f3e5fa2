"""Writes the files that users store, with the outputs that they gave. Run it once with each release:

python tests/released/stored_files.py tests/released/version-N
"""

import dataclasses
import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import castplan


def mlp():
    """Its second layer overflows float16, so a plan rescales it. It takes only widths that are multiples of 8."""
    torch.manual_seed(0)
    layers = nn.Unflatten(-1, (-1, 8)), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.LayerNorm(16), nn.Softmax(-1)
    with torch.no_grad():
        layers[3].weight *= 2e5
    return nn.Sequential(*layers).eval()


def convnet():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, 4)
    return nn.Sequential(*layers).eval()


def attention():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()


def native_plan(model, sample):
    """The same on any machine, with each kind of kernel."""
    plan = castplan.convert(model, sample).plan
    kernels = {"0": "prepacked", "4": "packed-float16", "5": "prepacked"}
    ops = (dataclasses.replace(op, dtype="float32", kernel=kernels.get(op.key.module, "default")) for op in plan.ops)
    return dataclasses.replace(plan, ops=tuple(ops), policy=dataclasses.replace(plan.policy, target="native"))


def write_mixed_attention(folder, sample):
    """One module's two linear ops differ: its last projection is FP32."""
    plan = castplan.convert(attention(), sample).plan
    ops = (
        dataclasses.replace(op, dtype="float32") if tuple(op.key) == ("self_attn", "aten::linear", 1) else op
        for op in plan.ops
    )
    kept = [dataclasses.replace(op, rule="measured") if op.dtype == "float32" else op for op in ops]
    plan = castplan.convert(attention(), sample, plan=dataclasses.replace(plan, ops=tuple(kept))).plan
    plan.save(folder / "attention-mixed.json")
    torch.save(castplan.apply(attention(), plan), folder / "attention-mixed.pickle")


def write_later_plans(folder, sample):
    """The first release knew neither of these targets. The second wrote them in versions 2 and 3 of the format."""
    options = {
        "onnxruntime": {"target": "onnxruntime"},
        "tvm": {"target": "tvm", "cpu": "graviton3"},
    }
    for name, chosen in options.items():
        castplan.convert(mlp(), sample, **chosen).plan.save(folder / f"mlp-for-{name}.json")


def main(folder):
    folder.mkdir(exist_ok=True)
    samples = {mlp: torch.randn(3, 32), convnet: torch.randn(2, 3, 6, 6), attention: torch.randn(2, 5, 8)}
    calls = {}
    for build, sample in samples.items():
        name, plan = build.__name__, native_plan(convnet(), sample) if build is convnet else None
        result = castplan.convert(build(), sample, plan=plan)
        result.plan.save(folder / f"{name}.json")
        served = castplan.apply(build(), result.plan)
        safetensors.torch.save_model(served, folder / f"{name}.safetensors")
        pinned = build()
        castplan.keep_fp32(pinned, nn.Linear, "aten::softmax")
        for kind, module in {"converted": result.module, "served": served, "pinned": pinned}.items():
            torch.save(module, folder / f"{name}-{kind}.pickle")
            with torch.no_grad():
                calls[f"{name}-{kind}"] = module(sample)
        calls[name] = sample
    safetensors.torch.save_file(calls, folder / "calls.safetensors")
    write_later_plans(folder, samples[mlp])
    write_mixed_attention(folder, samples[attention])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
