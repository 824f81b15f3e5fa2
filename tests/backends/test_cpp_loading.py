import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from loaders import load
from models import Mlp, noise
from oracle import relative_error
from plans import PACKED, PREPACKED, native_plan
from torch.utils import cpp_extension

import castplan

pytestmark = pytest.mark.lengthy


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_cpp_gets_the_outputs_that_python_gets(tmp_path, monkeypatch):
    monkeypatch.setenv("AOTI_RUNTIME_CHECK_INPUTS", "1")  # as `castplan check` does; saving then tries a batch of 1
    model = Mlp()
    result = castplan.convert(model, noise(4, 16))
    script, package = result.save(tmp_path / "m.pt").path, result.save(tmp_path / "m.pt2", "aoti").path
    scripts = [script]
    if platform.machine() == "x86_64":
        kernels = {"body.0": PREPACKED, "body.2": PACKED, "head": PACKED}
        plan = native_plan(
            model, noise(4, 16), lambda op: {"dtype": "float32", "kernel": kernels.get(op.key.module, "default")}
        )
        scripts.append(castplan.convert(model, noise(4, 16), plan=plan).save(tmp_path / "native.pt").path)

    libraries = cpp_extension.library_paths()[0]
    command = ["c++", "-std=c++20", Path(__file__).with_name("load_files.cpp"), "-o", tmp_path / "load"]
    command += [f"-I{path}" for path in cpp_extension.include_paths()]
    command += [f"-L{libraries}", f"-Wl,--no-as-needed,-rpath,{libraries}"]  # the package looks for libtorch.so
    subprocess.run([*command, "-ltorch", "-ltorch_cpu", "-lc10"], check=True)
    printed = subprocess.run([tmp_path / "load", package, *scripts], check=True, capture_output=True, text=True).stdout

    x = torch.linspace(-2, 2, 7 * 16).reshape(7, 16)
    for line, module in zip(printed.splitlines(), (load(package, "aoti"), *map(load, scripts)), strict=True):
        outputs = torch.tensor([float(word) for word in line.split()]).reshape(7, 4)
        assert torch.equal(outputs, module(x))
        assert 0 < relative_error(model(x), outputs) < 1e-2
