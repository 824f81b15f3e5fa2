"""How does castplan compare with TF32, autocast and `.half()` on a GPU, and does emulation predict its kernels?

It needs no network and no extra, and runs on the CPU if there is no GPU.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import castplan
from benchmarks.errors import l2_error
from benchmarks.manual import small
from benchmarks.results import Figures
from benchmarks.stock import compared, options_table
from castplan.capture.model import capture
from castplan.core.edits import edits
from castplan.inputs.samples import Batch
from castplan.metrics.outputs import compare
from castplan.report.comparison import Option, stock_options

MISPREDICTED = 1.5  # The largest ratio, either way, between the emulated error and the real one.


def transformer(scale: float) -> tuple[nn.Module, tuple[int, ...]]:
    rows, tokens, width = (int(size * scale) for size in (32, 256, 768))
    layers = (nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True, norm_first=True) for _ in range(6))
    return nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, 1000)), (rows, tokens, width)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        first, second = ([nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)] for _ in range(2))
        self.body = nn.Sequential(*first, nn.ReLU(), *second)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x + self.body(x)).relu()


def convnet(scale: float) -> tuple[nn.Module, tuple[int, ...]]:
    rows, side, width = (int(size * scale) for size in (32, 224, 256))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)
    return nn.Sequential(nn.Conv2d(3, width, 4, 4), *(Residual(width) for _ in range(8)), *head), (rows, 3, side, side)


BUILDERS = {"transformer": transformer, "convnet": convnet}
MODELS = list(BUILDERS)


@dataclass(frozen=True)
class Tf32(Option):
    def __call__(self, batch: Batch) -> Any:
        allow_tf32(True)
        try:
            return super().__call__(batch)
        finally:
            allow_tf32(False)


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--scale", type=float, help="by default 1 on a GPU, and 0.0625 on a CPU")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--eager-only", action="store_true")


def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    allow_tf32(False)
    torch.manual_seed(0)
    model, shape = BUILDERS[name](options.scale or (0.0625 if options.device.type == "cpu" else 1))
    model.eval().to(options.device)
    *samples, unseen = (torch.randn(shape, device=options.device) for _ in range(3))
    generic, native = (castplan.convert(model, samples, target=target) for target in ("generic", "native"))

    rivals = stock_options(model, [torch.float16]) | {"TF32": Tf32(model), "castplan": Option(generic.module)}
    if not options.eager_only:
        torch.compiler.reset()
        rivals |= {
            f"{label}, compiled": replace(own, module=torch.compile(own.module)) for label, own in rivals.items()
        }
    rivals["castplan `native`"] = Option(native.module)
    figures = {"options": compared(rivals, [Batch((unseen,), {})], options.device, options.rounds)}

    with torch.no_grad():
        captured, want = capture(model, unseen, None, None), model(unseen)
        emulate = captured.program.runner(edits(captured.program.graph, generic.plan), True)
        emulated = compare(want, emulate(captured.batches[0], None), "l2").error
        real = l2_error(want, generic.module(unseen))
    yield f"{name} on {options.device.type}", figures | {"emulated": emulated, "real": real}
    if not 1 / MISPREDICTED <= emulated / real <= MISPREDICTED:
        raise RuntimeError(f"Emulation is off by more than {MISPREDICTED} times.")


def report(results: dict[str, Figures]) -> str:
    predictions = [
        f"For the {title}, emulation predicts an error of {small(run['emulated'])}, and it is {small(run['real'])}."
        for title, run in results.items()
    ]
    return f"{options_table(results)}\n\n{' '.join(predictions)}"
