"""What do a training step and an autocast region cost in C++, beside Python?"""

import contextlib
import statistics
import subprocess
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils import cpp_extension

import castplan
from benchmarks.manual import table
from benchmarks.results import Figures
from benchmarks.stock import finished
from benchmarks.timing import race, timed

MODELS = ["two-layers"]
MODES = {"float32": "FP32, no guard", "bfloat16": "bfloat16 guard", "float16": "float16 guard and scaler"}
SIZES = ((32, 16, 300), (512, 128, 5))  # Width, rows and repeats. Overhead decides the first, and kernels the second.


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=7)


def compiled(program: Path) -> Path:
    libraries = cpp_extension.library_paths()[0]
    command = ["c++", "-std=c++20", "-O2", "-DNDEBUG", Path(__file__).with_suffix(".cpp"), "-o", program]
    command += [f"-I{path}" for path in (castplan.get_include(), *cpp_extension.include_paths())]
    command += [f"-L{libraries}", f"-Wl,-rpath,{libraries},--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run(command, check=True)
    return program


def work_for(device: torch.device, what: str, dtype: torch.dtype, width: int, rows: int) -> Callable[[], None]:
    def enter() -> None:
        with torch.autocast(device.type, dtype):
            pass

    if what == "guard":
        return enter
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=dtype == torch.float16)
    inputs, targets = torch.randn(2, rows, width, device=device)

    def step() -> None:
        optimizer.zero_grad()
        with contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype):
            loss = nn.functional.mse_loss(model(inputs), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def measure(name: str, options: Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    torch.set_num_threads(1)
    tasks = {"Enter and leave a region": ("guard", "float16", 0, 0, 20_000)}
    for width, rows, repeats in SIZES:
        tasks |= {
            f"{width} wide, {rows} rows: {MODES[dtype]}": ("step", dtype, width, rows, repeats) for dtype in MODES
        }
    command = [compiled(folder / "program"), options.device.type, "1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:

        def in_cpp(*task: object) -> float:
            print(*task, file=program.stdin, flush=True)
            return float(program.stdout.readline())

        def in_python(what: str, dtype: str, width: int, rows: int, repeats: int) -> float:
            finished(work := work_for(options.device, what, getattr(torch, dtype), width, rows), options.device)
            return timed(partial(finished, lambda: [work() for _ in range(repeats)], options.device))[1] / repeats

        for title, task in tasks.items():
            yield title, race({"C++": partial(in_cpp, *task), "Python": partial(in_python, *task)}, options.rounds)


def report(results: dict[str, Figures]) -> str:
    def cell(seconds: list[float]) -> str:
        middle, low, high = (1e6 * pick(seconds) for pick in (statistics.median, min, max))
        digits = 2 if middle < 100 else 0
        return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"

    return table(
        ["Microseconds", "C++", "Python"], ([title, *map(cell, run.values())] for title, run in results.items())
    )
