"""What the tests marked `device` share. They also run in environments that castplan did not set up."""

import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]

# On a CPU they repeat other tests, so they count as slow.
MARKS = [pytest.mark.device, pytest.mark.slow, pytest.mark.filterwarnings("error:RNN module weights are not part")]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

_LISTED = [*PROJECT["dependencies"], *(line for lines in PROJECT["optional-dependencies"].values() for line in lines)]
_REQUIREMENTS = {requirement.name: requirement for requirement in map(Requirement, reversed(_LISTED))}
_ONNX = ("onnx", "onnx-ir", "onnxscript", "onnxruntime")
_PACKAGES = {"onnx": _ONNX, "openvino": (*_ONNX, "openvino"), "tvm": ("apache-tvm", "apache-tvm-ffi")}


def installed_version(package):
    for name in (package, f"{package}-gpu"):
        for distribution in metadata.distributions(name=name):
            return distribution.version
    return None


def unmet(*packages):
    """Each package that is missing, or has a version that pyproject.toml does not allow."""
    found = []
    for package in packages:
        requirement, version = _REQUIREMENTS.get(package, Requirement(package)), installed_version(package)
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            found.append(f"{package}{requirement.specifier} (found {version or 'none'})")
    return found


def need(*packages):
    if missing := unmet(*packages):
        pytest.skip(f"needs {', '.join(missing)}", allow_module_level=True)


def need_format(format, device=DEVICE):
    """Skips unless a file of this format can be written for the device."""
    from castplan import CastplanError
    from castplan.backends.aoti.file import check_can_compile

    need(*_PACKAGES.get(format, ()))
    if format == "aoti":
        try:
            check_can_compile(torch.device(device))
        except CastplanError as error:
            pytest.skip(str(error))


def onnx_runs_on_the_device():
    import onnxruntime

    return DEVICE.type == "cpu" or "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def need_onnx_on_the_device():
    need_format("onnx")
    if not onnx_runs_on_the_device():
        pytest.skip("needs onnxruntime-gpu")


def load(path, format):
    """One of torch's own formats, by its stock loader."""
    if format == "aoti":
        from torch._inductor import aoti_load_package

        return aoti_load_package(str(path))
    return torch.jit.load(path) if format == "torchscript" else torch.export.load(path).module()
