"""Work in other processes, and the memory of all of them together. Memory is read from /proc, so it needs Linux."""

import json
import logging
import multiprocessing
import os
import re
import subprocess
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import ROOT
from benchmarks.timing import timed

_WATCHING_SHARE = 0.04  # Reading a large process's pages is slow, so the watcher takes at most this share of a core.


class Cost(NamedTuple):
    seconds: float
    memory: int  # How far the peak rose above the start, in bytes. A page that processes share counts once.
    unmapped_memory: int  # The same without mapped files, which the system can drop and read again.


def quieten() -> None:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def cost_of(function: Callable[[], Any]) -> tuple[Any, Cost]:
    readings, done = [_memory()], threading.Event()

    def watch() -> None:
        took = 0.0
        while not done.wait(max(0.05, took / _WATCHING_SHARE)):
            reading, took = timed(_memory)
            readings.append(reading)

    (watcher := threading.Thread(target=watch)).start()
    try:
        result, seconds = timed(function)
    finally:
        done.set()
        watcher.join()
    return result, Cost(seconds, *(max(kind) - kind[0] for kind in zip(*readings, strict=True)))


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=quieten) as pool:
        return pool.submit(function, *arguments).result()


def python_for(environment: str) -> Path:
    """Optimum and GenAI each pin a library, so `make optimum` and `make genai` build environments for them."""
    variable = f"{environment.upper()}_PYTHON"
    python = Path(os.environ.get(variable) or ROOT / f".venv-{environment}" / "bin" / "python")
    if not python.exists():
        raise FileNotFoundError(f"{python} is missing. Run `make {environment}`, or name another Python in {variable}.")
    return python


def in_environment(environment: str, function: str, **arguments: Any) -> Any:
    """Calls a function of `benchmarks.outside` there. Its arguments and its result are JSON data."""
    command = [python_for(environment), "-W", "ignore", "-m", "benchmarks.outside", function]
    request = json.dumps(arguments, default=str)
    done = subprocess.run(command, input=request, capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise RuntimeError(f"{function} failed in the environment of {environment}:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def _memory() -> tuple[int, int]:
    import psutil

    total = unmapped = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(OSError, psutil.Error):  # A worker may end while it is read.
            if process.pid != os.getpid() and process.cmdline() == psutil.Process(process.ppid()).cmdline():
                continue  # A process that is being started still shows all of its parent's memory as its own.
            fields = re.findall(r"^(Pss\w*): +(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text(), re.M)
            total += sum(1024 * int(size) for name, size in fields if name == "Pss")
            unmapped += sum(1024 * int(size) for name, size in fields if name in ("Pss_Anon", "Pss_Shmem"))
    return total, unmapped
