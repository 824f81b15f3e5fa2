"""An AOTInductor package, for `torch._inductor.aoti_load_package` and C++'s `AOTIModelPackageLoader`."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from castplan.backends.aoti.checks import fits, input_checks, narrower_than_model
from castplan.backends.writing._compat import Shapes, compile_package
from castplan.backends.writing.archives import copy_archive
from castplan.backends.writing.indices import checked_classes, without_negative_indices
from castplan.backends.writing.job import Job, Written
from castplan.backends.writing.torch_files import written_for_torch
from castplan.base.errors import CastplanError, summary
from castplan.base.files import ArchiveFile
from castplan.base.scratch import Scratch, needing_temporary_room
from castplan.base.tools import host_compiler
from castplan.fx import nodes
from castplan.fx._compat import quiet
from castplan.fx.calling import user_placeholders
from castplan.fx.portable import Exportable, custom_operators
from castplan.fx.replacing import with_ops_replaced
from castplan.inputs.interface import Slot
from castplan.process.devices import is_present

MACHINE_CODE_NOTE = "The package is machine code. Load it with this version of torch, on this kind of processor."
_NAME = "package.pt2"  # Torch insists on this suffix.


class Package(NamedTuple):
    folder: Scratch
    shapes: Shapes  # The sizes that the compiler fixed.
    operators: list[str]

    @property
    def path(self) -> Path:
        return self.folder.path / _NAME


def write(job: Job[Exportable]) -> Written:
    check_can_compile(job.device)
    interface = job.source.interface
    if others := [slot.name for slot in interface.slots if not slot.dtype and not _is_none(slot)]:
        raise CastplanError(
            f"An AOTInductor package takes only tensors, and its loader would ignore any value of {others[0]}. "
            "Pass that as a tensor, or leave it out of the samples and give it a default, or save a .pt2 or a .pt."
        )
    package = compiled(job)
    narrower = narrower_than_model(interface, package.shapes)
    fitting = [case for case in job.cases if fits(narrower, job.source.plain_interface().gather(*case.batch))]
    shutil.copyfile(package.path, job.path)
    notes = [MACHINE_CODE_NOTE]
    notes += [f"{guard.message}: the compiler fixed that size, although the model does not." for guard in narrower]
    if job.plan.policy.target == "aoti" and job.source.is_stateful:
        notes.append("The model writes to its own state, so its weights are not frozen, and it may be slower for that.")
    index = "" if job.device.type == "cpu" or job.device.index is None else f", device_index={job.device.index}"
    loader = f"torch._inductor.aoti_load_package(path{index})"
    return written_for_torch(replace(job, cases=fitting), loader, package.operators, notes)


def check_can_compile(device: torch.device) -> None:
    if not is_present(device):
        raise CastplanError(
            f"AOTInductor compiles for a device that is present, and this machine has no {device}. Save a .pt2 "
            "with that device, and compile it there with torch._inductor.aoti_compile_and_package."
        )
    if device.type == "cuda" and torch.version.cuda and import_module("torch.utils.cpp_extension").CUDA_HOME is None:
        raise CastplanError(
            f"An AOTInductor package for a GPU needs the CUDA toolkit {torch.version.cuda}, which torch's wheel does "
            "not bring. Install it and set CUDA_HOME, or save a .pt2."
        )
    if sys.platform == "linux" and "CXX" not in os.environ:  # Otherwise Inductor looks for another compiler.
        host_compiler().require("An AOTInductor package")


def compiled(job: Job[Exportable], metadata: Mapping[str, str] | None = None) -> Package:
    source = with_ops_replaced(job.source, _with_checked_indices)
    program = source.exported(fix_ones=True)  # Inductor would not broadcast a free size of 1.
    program = program if job.device == job.source.device else move_to_device_pass(program, job.device)
    folder, options = Scratch(), _options(job) | ({"aot_inductor.metadata": dict(metadata)} if metadata else {})
    checks = partial(input_checks, job.source, _written_inputs(program), job.device.type)
    try:
        with needing_temporary_room(), quiet():
            with ArchiveFile(stock := folder.path / f"stock-{_NAME}") as file:
                shapes = compile_package(program, file, checks, options)
            copy_archive(stock, folder.path / _NAME, {"*.cpp": _without_commands})
            stock.unlink()
    except (OSError, CastplanError):
        raise
    except Exception as error:  # The compiler runs the user's fake kernels, and its errors share no base class.
        raise CastplanError(
            f"AOTInductor cannot compile this model ({summary(error)}). It needs a C++ compiler, such as g++, room in "
            "the temporary folder, and a fake kernel for each custom operator. Other formats: pt2, torchscript."
        ) from error
    return Package(folder, shapes, custom_operators(program))


def _with_checked_indices(node: fx.Node) -> Callable[..., Any] | None:
    """Inductor in torch 2.11 counts a negative index from the end, where torch itself refuses it."""
    operator: Any = node.target
    return checked_classes(node) or without_negative_indices(node, operator)


def _is_none(slot: Slot) -> bool:
    return slot.is_fixed and slot.fixed is None


def _written_inputs(program: ExportedProgram) -> set[int]:
    written = nodes.written_placeholders(program.graph)
    return {position for position, node in enumerate(user_placeholders(program)) if node in written}


def _without_commands(source: bytes) -> bytes:
    """Inductor's comments give the commands that it ran and the files that it made, with their whole paths."""
    return re.sub(rb"(?m)^\s*//.*[/\\]\w.*$", b"", source)


def _options(job: Job[Exportable]) -> dict[str, Any]:
    return {
        # Inductor would skip the rounding between fused ops. An FP32 plan has none, and is compiled as stock code is.
        "emulate_precision_casts": job.plan.lowers_anything,
        # Frozen weights are folded and laid out for this CPU's kernels, which only a plan timed with them can expect.
        "freezing": job.plan.policy.target == "aoti" and not job.source.is_stateful,
        # Both kinds of folding would take a model's state for a constant.
        "joint_graph_constant_folding": not job.source.is_stateful,
    }
