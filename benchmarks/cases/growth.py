"""Do the time and memory of converting grow no faster than the job, at ten times the layers, samples or weights?"""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks.cases.cost import cost_of_converting
from benchmarks.manual import table
from benchmarks.processes import in_fresh_process
from benchmarks.results import Figures

# The layers, the batches and the width.
SIZES = {"base": (6, 8, 384), "layers": (60, 8, 384), "samples": (6, 80, 384), "weights": (6, 8, 1216)}
MODELS = list(SIZES)


class Block(nn.Module):
    def __init__(self, width: int, offset: float) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.offset = offset
        self.down.bias.data += offset  # Every digit goes to the offset, so only a search finds this layer.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.3 * (self.down(nn.functional.gelu(self.up(self.norm(x)))) - self.offset)


def stack(layers: int, batches: int, width: int) -> tuple[nn.Module, list[torch.Tensor]]:
    torch.manual_seed(0)
    blocks = (Block(width, 8000 if number == layers // 2 else 0) for number in range(layers))
    return nn.Sequential(*blocks).eval(), [torch.randn(32, width) for _ in range(batches)]


def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    figures = in_fresh_process(cost_of_converting, partial(stack, *SIZES[name]), folder)
    yield name, figures | {"layers": SIZES[name][0], "batches": SIZES[name][1]}


def report(results: dict[str, Figures]) -> str:
    def cells(run: Figures) -> list[object]:
        weights, memory = (f"{run[kind] / 1e6:.0f} MB" for kind in ("weight bytes", "memory"))
        return [run["layers"], run["batches"], weights, f"{run['seconds']:.1f} s", memory]

    return table(["Layers", "Batches", "Weights", "Time", "Memory"], map(cells, results.values()))
