"""A training step in C++ and in Python, with and without autocast, and the cost of entering a region.

python benchmarks/cpp_amp.py [--device cuda] [--threads N] [--rounds N]

The C++ program is kept in build/, and compiled again when its sources or torch change.
"""

import argparse
import contextlib
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch
from from_cpp import compiled
from torch import nn

SOURCE = Path(__file__).resolve().with_suffix(".cpp")
MODES = {"float32": "FP32, no guard", "bfloat16": "bfloat16 guard", "float16": "float16 guard and scaler"}
SIZES = ((32, 16, 300), (512, 128, 5))  # width, rows, repeats: overhead decides the first, and kernels the second


def seconds_each(repeats: int, device: str, work: Callable[[], None]) -> float:
    def now() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    work()
    start = now()
    for _ in range(repeats):
        work()
    return (now() - start) / repeats


def time_python(device: str, what: str, name: str, width: int, rows: int, repeats: int) -> float:
    dtype = getattr(torch, name)

    def enter() -> None:
        with torch.autocast(device, dtype):
            pass

    if what == "guard":
        return seconds_each(repeats, device, enter)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=dtype == torch.float16)
    x, y = torch.randn(2, rows, width, device=device)

    def step() -> None:
        optimizer.zero_grad()
        with contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device, dtype):
            loss = nn.functional.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return seconds_each(repeats, device, step)


def summary(seconds: list[float]) -> str:
    middle, low, high = (1e6 * pick(seconds) for pick in (statistics.median, min, max))
    digits = 2 if middle < 100 else 0
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a training step and an autocast region, in C++ and Python.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    tasks = {"Enter and leave a region": ("guard", "float16", 0, 0, 20_000)}
    for width, rows, repeats in SIZES:
        for name, mode in MODES.items():
            tasks[f"Step, {width} wide, {rows} rows: {mode}"] = ("step", name, width, rows, repeats)

    command = [str(compiled(SOURCE)), options.device, str(options.threads)]
    times: dict[str, tuple[list[float], list[float]]] = {label: ([], []) for label in tasks}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cpp:
        for _ in range(options.rounds):  # interleaved, so that a slow spell of the machine falls on all alike
            for label, task in tasks.items():
                print(*task, file=cpp.stdin, flush=True)
                times[label][0].append(float(cpp.stdout.readline()))
                times[label][1].append(time_python(options.device, *task))

    print(f"torch {torch.__version__}, {options.device}, threads: {options.threads}.", end=" ")
    print(f"Microseconds: the median of {options.rounds} rounds, and their range.\n")
    print("| | C++ | Python |\n|---|---|---|")
    for label, (in_cpp, in_python) in times.items():
        print(f"| {label} | {summary(in_cpp)} | {summary(in_python)} |")


if __name__ == "__main__":
    main()
