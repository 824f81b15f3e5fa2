"""`castplan doctor`: what this machine can do, measured, and the command for each thing that it lacks."""

import json
import platform
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from importlib.util import find_spec

import torch
from torch.nn import functional

from castplan.backends.torch import integers
from castplan.backends.torch.op_timing import kernel_call
from castplan.backends.writing.formats import FORMATS
from castplan.base.log import caught
from castplan.base.sizes import size
from castplan.base.tools import Tool, arm_tools, host_compiler
from castplan.cli.terminal import stdout_reserved
from castplan.core.precisions import FLOAT16_WEIGHTS, INT8_FIXED
from castplan.core.targets import TARGETS
from castplan.kernels.registry import KERNELS
from castplan.ops.layers import Layer
from castplan.process.timing import interleaved, medians
from castplan.report.text import table
from castplan.search.shapes import LayerShape, Workload

_WORTHWHILE = 1.15  # A smaller gain is within the noise of so short a measurement.
_SECONDS = 0.25  # Each workload is timed for this long.
_FEW_ROWS, _MANY_ROWS, _CONVOLUTION = "linear, few rows", "linear, many rows", "convolution"
_PACKED, _PACKING = "packed float16", KERNELS["packed-float16"]
_HF_PACKAGES = ("transformers", "PIL", "imagecodecs", "pi_heif", "tifffile", "soundfile")


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    # Speeds over FP32's by kernel and workload, or None if there is no such kernel.
    speedups: dict[str, dict[str, float | None]]
    advice: str


@dataclass(frozen=True)
class Need:
    name: str
    purpose: str
    is_present: bool
    install_command: str


def run(as_json: bool) -> str:
    with stdout_reserved(), torch.no_grad():
        devices = [_examined(device) for device in _devices()]
    needs = _needs()
    versions = {
        "castplan": metadata.version("castplan"),
        "torch": str(torch.__version__),
        "Python": platform.python_version(),
    }
    if as_json:
        data = {"versions": versions, "devices": list(map(asdict, devices)), "needs": list(map(asdict, needs))}
        return json.dumps(data, indent=2)

    lines = [", ".join(map(" ".join, versions.items())) + f", {platform.system()} {platform.machine()}"]
    for device in devices:
        rows: list[tuple[str, ...]] = [("speed against FP32", _FEW_ROWS, _MANY_ROWS, _CONVOLUTION)]
        for kernel, speedups in device.speedups.items():
            rows.append((kernel, *("-" if x is None else f"{x:.2f}x" for x in speedups.values())))
        lines += ["", f"{device.name}: {device.description}", *table(rows), f"  Here: {device.advice}"]
    if len(devices) == 1:
        lines += ["", f"GPU: {_why_no_gpu()}"]
    lines += ["", "For the fastest file on machines like this one, name the runtime that will load it:"]
    lines += table([(f"--target {target.name}", target.runtime) for target in TARGETS.values() if target.is_timed])
    lines += ["For the smallest file, or for other machines: --target generic, with --dtype float16, int8 or int4.", ""]
    lines += table([(n.name, n.purpose, "ok" if n.is_present else f"missing: {n.install_command}") for n in needs], "")
    return "\n".join(lines)


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    return [torch.device("cpu"), *(torch.device(f"{getattr(accelerator, 'type', '')}:{n}") for n in range(count))]


def _why_no_gpu() -> str:
    if shutil.which("nvidia-smi") and torch.version.cuda is None:
        return "a driver is installed, but this torch has no CUDA. See pytorch.org/get-started for one that has."
    return "none that torch can use. Files for one can still be written here, with --device cuda."


def _examined(device: torch.device) -> Device:
    if device.type == "cpu":
        description = f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    elif device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        description = f"{properties.name}, {size(properties.total_memory)}"
    else:
        description = "GPU"

    scale = 1 if device.type == "cpu" else 4  # A GPU needs more work to show its arithmetic.
    noise = partial(torch.randn, device=device)
    matrix = noise(3072 * scale, 768 * scale)
    workloads: dict[str, tuple[Callable[..., object], torch.Tensor, torch.Tensor]] = {
        _FEW_ROWS: (functional.linear, noise(4, 768 * scale), matrix),
        _MANY_ROWS: (functional.linear, noise(96 * scale**2, 768 * scale), matrix),
        _CONVOLUTION: (functional.conv2d, noise(scale**2, 64 * scale, 28, 28), noise(64 * scale, 64 * scale, 3, 3)),
    }
    kernels = ["float16", "bfloat16", *([_PACKED] if _PACKING.supports((), FLOAT16_WEIGHTS, device) else [])]
    in_bytes = {scheme.precision.name: scheme for scheme in integers.available(device)}
    speedups: dict[str, dict[str, float | None]] = {kernel: {} for kernel in (*kernels, *in_bytes)}
    for workload, (function, x, weight) in workloads.items():
        calls = {kernel: call for kernel in ("float32", *kernels) if (call := _call(kernel, function, x, weight))}
        geometry = ((0, 0), (1, 1), (1, 1), 1) if workload == _CONVOLUTION else ()
        layer = Workload(tuple(x.shape), (LayerShape(tuple(weight.shape), geometry),))
        offered = (name for name in in_bytes if not geometry or name == INT8_FIXED.name)
        calls |= {name: integers.call_of(layer, in_bytes[name]) for name in offered}
        seconds = medians(interleaved(calls, device, _SECONDS, fewest_rounds=3))
        for kernel in speedups:
            speedups[kernel][workload] = seconds["float32"] / seconds[kernel] if kernel in seconds else None
    return Device(str(device), description, speedups, advice_for(speedups))


def _call(
    kernel: str, function: Callable[..., object], x: torch.Tensor, weight: torch.Tensor
) -> Callable[[], object] | None:
    """None if the device has no such kernel."""
    if kernel == _PACKED:
        return kernel_call(_PACKING, FLOAT16_WEIGHTS, Layer(x, weight, None, False, ())) if weight.dim() == 2 else None
    try:
        call = partial(function, x.to(getattr(torch, kernel)), weight.to(getattr(torch, kernel)))
        call()
    except (RuntimeError, TypeError):
        caught("This device has no %s kernel for %s.", kernel, function)
        return None
    return call


def advice_for(speedups: Mapping[str, Mapping[str, float | None]]) -> str:
    """Arithmetic shows with many rows. With few, reading the weights is all that takes time."""
    gains = {kernel: speedups[kernel][_MANY_ROWS] or 0.0 for kernel in ("float16", "bfloat16")}
    in_bytes = max((own[_MANY_ROWS] or 0.0 for kernel, own in speedups.items() if "int8" in kernel), default=0.0)
    if in_bytes >= max(_WORTHWHILE, *gains.values()):
        return (
            "--target native, with --dtype auto. On many rows its int8 arithmetic is the fastest, and is used "
            "where the tolerance allows."
        )
    # float16 has three more bits, so it wins a tie.
    if gains["float16"] >= max(_WORTHWHILE, gains["bfloat16"] / _WORTHWHILE):
        return "--target native --dtype float16. Its float16 arithmetic is fast, so a generic result gains too."
    if gains["bfloat16"] >= _WORTHWHILE:
        return (
            "--target native, with --dtype auto. Its bfloat16 arithmetic is the fastest, and is used where the "
            "tolerance allows."
        )
    if any((gain or 0) >= _WORTHWHILE for gain in speedups.get(_PACKED, {}).values()):
        return (
            "--target native --dtype float16, which packs the weights. It has no fast half arithmetic, so a generic "
            "result is slower than FP32."
        )
    return "nothing was faster than FP32. --target native keeps FP32's speed, and generic halves the weights."


def _needs() -> list[Need]:
    def tool(found: Tool, purpose: str) -> Need:
        return Need(found.name, purpose, found.path is not None, found.install_command)

    cross_compiler, emulator, runtime = arm_tools()
    extras = (format for format in FORMATS.values() if format.needs)
    cmake = shutil.which("cmake") is not None
    return [
        Need("hf extra", "hf: models", all(map(find_spec, _HF_PACKAGES)), 'pip install ".[hf]"'),
        *(
            Need(f"{extra.name} extra", f"{extra.name} files", not extra.missing, extra.install_command)
            for extra in extras
        ),
        tool(host_compiler(), "aoti and tvm files, C++"),
        Need("cmake", "the C++ examples", cmake, "pip install cmake"),
        tool(cross_compiler, "building for ARM"),
        tool(emulator, "running ARM files here"),
        tool(runtime, "running ARM files here"),
    ]
