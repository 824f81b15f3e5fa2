"""Does silero-vad, converted from streams, stay right over minutes of sound that the search never saw?

It needs espeak-ng, and `pip install --no-deps silero-vad`.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch

import castplan
from benchmarks.errors import l2_error
from benchmarks.manual import small, table
from benchmarks.results import Figures
from benchmarks.speech import recording

MODELS = ["silero_vad"]
CHUNKS = {16000: 512, 8000: 256}  # The model has a network for each rate, and each takes steps of one length.


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=int, default=600, help="of unseen sound")


def steps(seconds: int, rate: int, seed: int, is_unseen: bool = False) -> list[tuple[torch.Tensor, int]]:
    sound = torch.from_numpy(recording(seconds, rate, seed, is_unseen))
    return [(chunk[None], rate) for chunk in sound.unfold(0, CHUNKS[rate], CHUNKS[rate])]


@torch.no_grad()
def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    path = Path(find_spec("silero_vad").origin).with_name("data") / f"{name}.jit"
    streams = [castplan.Stream(steps(15, rate, seed)) for rate in CHUNKS for seed in range(3)]
    saved = castplan.convert(path, streams).save(folder / "vad.pt").path
    for rate in CHUNKS:
        unseen = steps(options.seconds, rate, 100, is_unseen=True)
        want, got = (torch.cat([model(*step) for step in unseen]) for model in map(torch.jit.load, (path, saved)))
        figures = {"error": l2_error(want, got), "worst step": float((got - want).abs().max())}
        yield f"{rate} Hz", figures | {"size": saved.stat().st_size / path.stat().st_size}


def report(results: dict[str, Figures]) -> str:
    rows = [
        [rate, f"{run['size']:.2f}", small(run["error"]), small(run["worst step"])] for rate, run in results.items()
    ]
    return table(["Rate", "Size", "L2 error", "The most that a step's probability moves"], rows)
