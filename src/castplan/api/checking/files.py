"""Tells a file's format from its content, and runs it with that format's own runtime."""

import mmap
import os
import platform
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from castplan.api.checking import _compat
from castplan.api.checking.matching import Declared, Named, match_inputs
from castplan.api.checking.reference import cause_of
from castplan.base.errors import CastplanError
from castplan.formats import torch_loader
from castplan.formats.formats import FORMATS
from castplan.formats.tvm.running import machine_of, run_library
from castplan.frontends.capture import is_torchscript, load
from castplan.fx.calling import interface_of
from castplan.metrics.outputs import difference, named_outputs
from castplan.torchlib._compat import pytree
from castplan.torchlib.samples import Batch
from castplan.torchlib.state import SEED

_LIBRARY_MARKS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ")  # Linux, macOS and Windows
# A library for another CPU cannot be loaded to ask it, but the messages of its input checks describe each input.
_TVM_INPUT = re.compile(rb'fn=main, loc=param\[(\d+)\], param=([\w.]+), annotation=R.Tensor\([^"]{0,999}?dtype="(\w+)"')
_ONNX_MARK = b"\x08"  # protobuf's first field, the IR version


@dataclass(frozen=True)
class Runs:
    outputs: Mapping[str, Sequence[Named]]  # by how the file was run, for each batch
    first_overflow: str | None = None


def format_of(path: Path) -> str:
    if not path.is_file():
        raise CastplanError(f"There is no file {path} to check. Check the path.")
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise CastplanError(f"Cannot read {path}: {error.strerror}.") from error
    if start.startswith(_LIBRARY_MARKS):
        return "tvm"
    if start.startswith(_ONNX_MARK):
        return "onnx"
    if not zipfile.is_zipfile(path):
        raise CastplanError(
            f"{path} is truncated, or is not a .pt2, TorchScript, ONNX, AOTInductor or TVM file. Write it again."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            is_package = any("data/aotinductor/" in name for name in archive.namelist())
    except zipfile.BadZipFile as error:
        raise CastplanError(f"{path} is damaged ({error}). Write it again.") from error
    return "aoti" if is_package else "torchscript" if is_torchscript(path) else "pt2"


def run_file(path: Path, format: str, batches: Sequence[Named], notes: set[str]) -> Runs:
    FORMATS[format].writer()  # says how to install the format's extra if it is missing
    if format == "onnx":
        from castplan.api.checking.onnx_file import run_onnx

        return Runs(*run_onnx(path, batches, notes))
    runner = {"pt2": _run_pt2, "torchscript": _run_torchscript, "aoti": _run_aoti, "tvm": _run_tvm}[format]
    how = "under qemu" if format == "tvm" and machine_of(path) != platform.machine() else "on this machine"
    return Runs({how: [named_outputs(each) for each in runner(path, batches, notes)]})


def _run_pt2(path: Path, batches: Sequence[Named], notes: set[str]) -> list[Any]:
    program: Any = load(path)
    interface = interface_of(program, None)
    declared = [Declared(slot.name, slot.dtype) for slot in interface.slots if not slot.is_fixed]
    examples = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    device = next((each.device for each in examples if isinstance(each, torch.Tensor)), torch.device("cpu"))

    def call(given: Named) -> Batch:
        tensors = iter(match_inputs(declared, given, notes))
        inputs = [slot.fixed if slot.is_fixed else next(tensors) for slot in interface.slots]
        return interface.batch_of(inputs).map(lambda tensor: tensor.to(device))

    return _run_torch(path, "pt2", path, list(map(call, batches)))


def _run_torchscript(path: Path, batches: Sequence[Named], notes: set[str]) -> list[Any]:
    module: Any = load(path)
    if not hasattr(module, "forward"):
        raise CastplanError(f"{path} has no forward method, which is the one that is checked.")
    arguments = [each for each in module.forward.schema.arguments[1:] if "Tensor" in str(each.type)]
    declared = [Declared(each.name, None, each.has_default_value()) for each in arguments]
    device = next((weight.device for weight in module.state_dict().values()), torch.device("cpu"))
    matched = (zip(declared, match_inputs(declared, given, notes), strict=True) for given in batches)
    calls = [Batch((), {each.name: x.to(device) for each, x in pairs if x is not None}) for pairs in matched]
    run = partial(_run_torch, path, "torchscript", path)
    return _in_any_float_dtype(run, calls, (torch.float16, torch.bfloat16), notes)


def _run_aoti(path: Path, batches: Sequence[Named], notes: set[str]) -> list[Any]:
    # Without that variable, a stock package reads any input as if it fitted.
    with patch.dict(os.environ, AOTI_RUNTIME_CHECK_INPUTS="1"), tempfile.TemporaryDirectory() as scratch:
        package = Path(shutil.copyfile(path, Path(scratch, "package.pt2")))  # the loader insists on this suffix
        try:
            structure, dtypes, device = _compat.package_inputs(package)
        except RuntimeError as error:
            raise CastplanError(
                f"Cannot load {path} ({cause_of(error)}). A package needs the version of torch and the kind of "
                "processor that it was compiled for."
            ) from error
        args, kwargs = structure.unflatten(range(structure.num_leaves))
        names = [""] * len(pytree.tree_leaves(args))
        names += [name for name, tree in kwargs.items() for _ in pytree.tree_leaves(tree)]
        if len(dtypes) != len(names):
            raise CastplanError(
                f"Cannot tell the dtypes of the inputs of {path}: it takes arguments that are not tensors, or lacks "
                "its C++ source. Check the .pt2 file that it was compiled from."
            )
        declared = list(map(Declared, names, dtypes))
        calls = [Batch(*structure.unflatten(match_inputs(declared, given, notes))) for given in batches]
        return _run_torch(path, "aoti", package, [call.map(lambda x: x.to(device).contiguous()) for call in calls])


def _run_tvm(path: Path, batches: Sequence[Named], notes: set[str]) -> list[Any]:
    def run(calls: Sequence[Batch]) -> list[Any]:
        return [run_library(path, call.args) for call in calls]

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        found = {int(number): (name.decode(), dtype.decode()) for number, name, dtype in _TVM_INPUT.findall(content)}
    if found and sorted(found) == list(range(len(found))):
        declared = [Declared(name, getattr(torch, dtype, None)) for _, (name, dtype) in sorted(found.items())]
        return run([Batch(tuple(match_inputs(declared, given, notes)), {}) for given in batches])
    notes.add(f"The library names no inputs, so it got {', '.join(name for name, _ in batches[0])}, in that order.")
    calls = [Batch(tuple(tensor for _, tensor in given), {}) for given in batches]
    return _in_any_float_dtype(run, calls, (torch.float16,), notes)


def _run_torch(path: Path, format: str, loadable: Path, batches: Sequence[Batch]) -> list[Any]:
    calls = [("forward", *batch) for batch in batches]
    try:
        *outputs, again = torch_loader.run(format, str(loadable), [*calls, calls[0]], SEED, stateful=False)
        if difference(outputs[0], again):  # it has state, and the reference starts afresh for each batch
            return torch_loader.run(format, str(loadable), calls, SEED, stateful=True)
    except Exception as error:
        raise CastplanError(
            f"{path} does not run on these samples ({cause_of(error)}). Check that it was made from this model, "
            "for these sizes and for a device that this machine has."
        ) from error
    return outputs


def _in_any_float_dtype(
    run: Callable[[Sequence[Batch]], list[Any]], calls: Sequence[Batch], lows: Sequence[torch.dtype], notes: set[str]
) -> list[Any]:
    """For the formats that do not declare their inputs' dtypes."""
    try:
        return run(calls)
    except CastplanError:
        for dtype in lows if any(x.is_floating_point() for x in calls[0].tensors()) else ():
            try:
                outputs = run([call.map(partial(_lowered, dtype)) for call in calls])
            except CastplanError:
                continue
            notes.add(f"The file refuses float32 inputs, so they were cast to {str(dtype).removeprefix('torch.')}.")
            return outputs
        raise


def _lowered(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
