"""FP32, TF32, autocast, .half() and castplan on a GPU, eager and compiled, and emulation against the real kernels.

python benchmarks/gpu.py

It needs no network and no extra: the models are built here, with seeded weights.
"""

import argparse
import sys
from dataclasses import dataclass

import torch
from torch import nn

import castplan
from castplan.capture.model import capture
from castplan.core.edits import edits
from castplan.inputs.samples import Batch
from castplan.metrics.outputs import compare
from castplan.report.comparison import Option, measure, render, stock_options

MISPREDICTED = 1.5  # the largest ratio, either way, between the emulated error and the real one


def transformer(scale):
    width = int(768 * scale)
    layers = (nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True, norm_first=True) for _ in range(6))
    return nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, 1000)), (
        int(32 * scale),
        int(256 * scale),
        width,
    )


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        first, second = ([nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)] for _ in range(2))
        self.body = nn.Sequential(*first, nn.ReLU(), *second)

    def forward(self, x):
        return (x + self.body(x)).relu()


def convnet(scale):
    width, side = int(256 * scale), int(224 * scale)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)
    return nn.Sequential(nn.Conv2d(3, width, 4, 4), *(Residual(width) for _ in range(8)), *head), (
        int(32 * scale),
        3,
        side,
        side,
    )


@dataclass(frozen=True)
class Tf32(Option):
    def __call__(self, batch):
        allow_tf32(True)
        try:
            return super().__call__(batch)
        finally:
            allow_tf32(False)


def allow_tf32(allowed):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def run(build, device, scale, seconds, compiles) -> bool:
    torch.manual_seed(0)
    model, shape = build(scale)
    model.eval().to(device)
    *samples, unseen = (torch.randn(shape, device=device) for _ in range(3))
    generic, native = (castplan.convert(model, samples, target=target) for target in ("generic", "native"))

    options = stock_options(model, [torch.float16]) | {"TF32": Tf32(model)}
    options |= {"castplan": Option(generic.module), "castplan native": Option(native.module)}
    if compiles:
        torch.compiler.reset()
        eager = {name: option for name, option in options.items() if name != "castplan native"}
        for name, option in eager.items():
            options[f"{name}, compiled"] = type(option)(
                torch.compile(option.module), option.input_dtype, option.autocast
            )
    rows = measure(options, [Batch((unseen,), {})], {"error": "l2"}, seconds)
    print(f"\n{build.__name__}, input {shape}\n{render(rows)}")

    with torch.no_grad():
        captured = capture(model, unseen, None, None)
        reference, (inputs,) = model(unseen), captured.batches
        emulated, real = (
            compare(
                reference,
                captured.program.runner(edits(captured.program.graph, generic.plan), emulate)(inputs, None),
                "l2",
            ).error
            for emulate in (True, False)
        )
    print(f"  Emulation predicts an error of {emulated:.2e}; the real kernels give {real:.2e}.", flush=True)
    return 1 / MISPREDICTED <= emulated / real <= MISPREDICTED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--scale", type=float, help="by default 1 on a GPU, and 0.0625 on a CPU")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--eager-only", action="store_true")
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("this machine has no CUDA GPU")
    name = torch.cuda.get_device_name(arguments.device) if arguments.device.type == "cuda" else arguments.device
    libraries = f", CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}" if torch.version.cuda else ""
    print(f"{name}; torch {torch.__version__}{libraries}")
    allow_tf32(False)
    scale = arguments.scale or (0.0625 if arguments.device.type == "cpu" else 1)
    settings = arguments.device, scale, arguments.seconds, not arguments.eager_only
    predicted = [run(build, *settings) for build in (transformer, convnet)]
    if not all(predicted):
        sys.exit(f"Emulation is off by more than {MISPREDICTED} times.")


if __name__ == "__main__":
    main()
