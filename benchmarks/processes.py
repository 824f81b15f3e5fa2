"""Work in other processes, and the memory of all of them together. Memory is read from /proc, so it needs Linux."""

import json
import logging
import multiprocessing
import os
import re
import subprocess
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import ROOT
from benchmarks.timing import timed

_UNMAPPED = ("Pss_Anon", "Pss_Shmem")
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
    readings, done = [_memory(os.getpid())], threading.Event()

    def watch() -> None:
        took = 0.0
        while not done.wait(max(0.05, took / _WATCHING_SHARE)):
            start = time.thread_time()
            readings.append(_memory(os.getpid()))
            took = time.thread_time() - start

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


def _memory(pid: int) -> tuple[int, int]:
    """Of a process and all below it. It reads few files, since each read waits for the busy thread to let go."""
    folder, own, below = Path(f"/proc/{pid}"), (0, 0), []
    with suppress(OSError):  # A worker may end while it is read.
        fields = dict(re.findall(r"^(Pss\w*): +(\d+)", (folder / "smaps_rollup").read_text(), re.M))
        own = 1024 * int(fields.get("Pss", 0)), sum(1024 * int(fields.get(kind, 0)) for kind in _UNMAPPED)
        for child in (folder / f"task/{pid}/children").read_text().split():
            # A process that is being started still shows all of its parent's memory as its own.
            if Path(f"/proc/{child}/cmdline").read_bytes() != (folder / "cmdline").read_bytes():
                below.append(_memory(int(child)))
    return sum(total for total, _ in (own, *below)), sum(unmapped for _, unmapped in (own, *below))
