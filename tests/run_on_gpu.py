"""`make gpu`: the tests marked `device` and then the benchmark, on this checkout. It installs nothing."""

import argparse
import os
import platform
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHOWN = ("torch", "transformers", "onnxruntime", "openvino", "apache-tvm")
MOST_PROCESSES = 8  # Each one, and its worker, holds about 1 GB of the GPU's memory.


def commands():
    processes = min(MOST_PROCESSES, os.cpu_count() or 1)
    in_parallel = ["-n", str(processes), "--dist", "loadgroup"] if find_spec("xdist") else []
    tests = ["-m", "pytest", "-q", "--tb=short", "-m", "device", *in_parallel, "tests/cpp", "tests/devices"]
    # The benchmark comes last, so that it has the card to itself.
    benchmark = ["-m", "benchmarks", "gpu", "--results", "build/benchmarks"]
    return {"Tests": (tests, {"OMP_NUM_THREADS": "1"}), "Benchmark": (benchmark, {})}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "gpu-results.txt")
    output = parser.parse_args().output
    if missing := [name for name in ("torch", "pytest") if not find_spec(name)]:
        sys.exit(f"{sys.executable} needs {' and '.join(missing)}.")
    from on_device import PROJECT, Requirement, installed_version, unmet

    if missing := unmet(*(Requirement(line).name for line in PROJECT["dependencies"])):
        sys.exit(f"castplan cannot run in {sys.executable} without {', '.join(missing)}.")

    search_path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"}
    failed = []
    with output.open("w", encoding="utf-8") as results:

        def say(text):
            for stream in (sys.stdout, results):
                print(text, end="", file=stream, flush=True)

        versions = [f"{name} {installed_version(name) or 'is missing'}" for name in SHOWN]
        say(f"Python {platform.python_version()}, {', '.join(versions)}\n")
        for name, (arguments, settings) in commands().items():
            say(f"\n{name}\n")
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
            with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment | settings, **pipes) as child:
                for line in child.stdout:
                    say(line)
            failed += [name] if child.returncode else []
        say(f"\nFailed: {', '.join(failed)}.\n" if failed else "\nAll passed.\n")
    print(f"The results are in {output}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
