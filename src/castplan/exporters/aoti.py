"""An AOTInductor package, for `torch._inductor.aoti_load_package` and C++'s `AOTIModelPackageLoader`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from string import Template

from torch.export.passes import move_to_device_pass

from castplan.devices import is_present
from castplan.errors import CastplanError, summary
from castplan.exporters import guards
from castplan.exporters._compat import compile_package
from castplan.exporters.job import Job, Written
from castplan.exporters.reloading import verify_torch_file
from castplan.files import ArchiveFile
from castplan.frontends.exported._compat import quiet
from castplan.frontends.exported.portable import Source, custom_operators
from castplan.frontends.interface import Interface
from castplan.frontends.sizes import holds, shapes_of

_GUARD_TEMPLATES = {
    **guards.infix(add="+", sub="-", mul="*", div="/", eq="==", lt="<", **{"and": "&&", "or": "||"}),
    **{name: f"std::{function}({{}}, {{}})" for name, function in {"pow": "pow", "min": "fmin", "max": "fmax"}.items()},
    "floor": "std::floor({})",
    "round": "std::nearbyint({})",
    "not": "(!{})",
    "where": "({} ? {} : {})",
}


def write(job: Job[Source]) -> Written:
    if not is_present(job.device):
        raise CastplanError(
            f"AOTInductor compiles for a device that is present, and this machine has no {job.device}. Save a .pt2 "
            "with that device, and compile it there with torch._inductor.aoti_compile_and_package."
        )
    interface = job.source.interface
    if numbers := [slot.name for slot in interface.slots if not slot.dtype and not slot.is_fixed]:
        raise CastplanError(f"An AOTInductor package takes only tensors, unlike {numbers[0]}. Save a .pt2 or a .pt.")
    program = job.source.exported(fix_ones=True)  # Inductor would not broadcast a free size of 1
    program = program if job.device == job.source.device else move_to_device_pass(program, job.device)
    archive = job.path.with_name("package.pt2")  # the stock loader insists on this suffix
    try:
        with quiet(), ArchiveFile(archive) as file:
            shapes = compile_package(program, file, lambda shapes: _input_checks(interface, _fixed(interface, shapes)))
    except (OSError, CastplanError):
        raise
    except Exception as error:
        raise CastplanError(
            f"AOTInductor cannot compile this model ({summary(error)}). It needs a C++ compiler, such as g++, and a "
            "fake kernel for each custom operator. Formats that need neither: pt2, torchscript."
        ) from error
    narrower = [guard for guard in _fixed(interface, shapes) if guard.condition not in interface.sizes.limits()]
    inputs = [shapes_of(job.source.plain_interface().gather(*case.batch)) for case in job.cases]
    fitting = [
        case for case, sizes in zip(job.cases, inputs, strict=True) if all(holds(g.condition, sizes) for g in narrower)
    ]
    written = verify_torch_file(replace(job, cases=fitting), "aoti", archive, custom_operators(program))
    archive.replace(job.path)
    notes = ["The package is machine code. Load it with this version of torch, on this kind of processor."]
    notes += [f"{guard.message}: the compiler fixed that size, although the model does not." for guard in narrower]
    if fixed := [f"{slot.name}={slot.fixed!r}" for slot in interface.slots if slot.is_fixed]:
        notes.append(f"It is compiled for {', '.join(fixed)}, and its loader ignores any other value.")
    return Written(written.errors, [*notes, *written.notes])


def _fixed(interface: Interface, shapes: Sequence[Sequence[int | None]]) -> list[guards.Guard]:
    """The compiler may fix more sizes than the model does: it unrolls an RNN."""
    slots = [(index, slot) for index, slot in enumerate(interface.slots) if slot.dtype]
    return [
        guards.Guard(f"s[{index}][{axis}] == {size}", f"This file needs {slot.name}.shape[{axis}] == {size}")
        for (index, slot), shape in zip(slots, shapes, strict=True)
        for axis, size in enumerate(shape)
        if size is not None
    ]


def _input_checks(interface: Interface, fixed: Sequence[guards.Guard]) -> str:
    """C++ that runs before each call. A stock package checks nothing, and reads any input as if it fitted."""
    slots = [(index, slot) for index, slot in enumerate(interface.slots) if slot.dtype]
    handles = {index: handle for handle, (index, _) in enumerate(slots)}
    lines = []
    for index, slot in slots:
        dtype = str(slot.dtype).removeprefix("torch.")
        message = json.dumps(f"This file needs {slot.name} to be a {slot.rank}-D {slot.dtype} tensor")
        lines.append(f"castplan_admit(inputs[{handles[index]}], aoti_torch_dtype_{dtype}(), {slot.rank}, {message});")

    language = guards.in_text(_GUARD_TEMPLATES, lambda index, axis: f"castplan_size(inputs[{handles[index]}], {axis})")
    for guard in dict.fromkeys((*guards.guards_of(interface), *fixed)):
        lines.append(f"castplan_require({guards.translate(guard.condition, language)}, {json.dumps(guard.message)});")
    template = files("castplan.exporters").joinpath("aoti_checks.cpp.in").read_text()
    return Template(template).substitute(checks="\n  ".join(lines))
