"""Runs a case as on a CPU without bfloat16 arithmetic, which ranks the rivals differently. It needs Linux on x86."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

_SOURCE = Path(__file__).with_suffix(".c")
_LIBRARY = f"{_SOURCE.stem}.so"


def is_hidden() -> bool:
    return _LIBRARY in os.environ.get("LD_PRELOAD", "")


def run_again() -> int:
    """A library asks the CPU for its features as it loads, so only a new process can be told otherwise."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / _LIBRARY
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", _SOURCE, "-o", library], check=True)
        # castplan keeps its timings apart for each limit on oneDNN, so none of the real CPU's is used or replaced.
        hiding = {"LD_PRELOAD": str(library), "ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"}
        return subprocess.run([sys.executable, *sys.orig_argv[1:]], env=os.environ | hiding).returncode
