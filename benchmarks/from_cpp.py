"""Builds the benchmarks' C++ programs, and runs a TorchScript file in one that has no Python in it."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils import cpp_extension

import castplan


def compiled(source: Path) -> Path:
    """The program is kept in build/, and compiled again when its sources or torch change."""
    program = source.parent.parent / "build" / f"{source.stem}-{torch.__version__}"
    sources = [source, *Path(castplan.get_include()).rglob("*.h")]
    if not program.exists() or any(each.stat().st_mtime > program.stat().st_mtime for each in sources):
        program.parent.mkdir(exist_ok=True)
        libraries = cpp_extension.library_paths()[0]
        command = ["c++", "-std=c++20", "-O2", "-DNDEBUG", str(source), "-o", str(program)]
        command += [f"-I{path}" for path in (castplan.get_include(), *cpp_extension.include_paths())]
        command += [f"-L{libraries}", f"-Wl,-rpath,{libraries},--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]
        subprocess.run(command, check=True)
    return program


@contextmanager
def cpp_timer(path: Path, folder: Path):
    """Gives two functions of a dict of inputs: one for the file's logits, and one for the seconds of a call."""
    given, taken = folder / "inputs.pt", folder / "outputs.pt"
    command = [compiled(Path(__file__).resolve().with_suffix(".cpp")), path, given, taken]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(request, inputs):
            torch.save(dict(inputs), given)
            print(request, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        def logits(inputs):
            ask("run", inputs)
            return torch.load(taken, weights_only=False)["logits"]

        yield logits, lambda inputs: ask("time", inputs)
