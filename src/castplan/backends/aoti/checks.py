"""The C++ with which an AOTInductor package checks its inputs."""

from collections.abc import Collection, Sequence
from importlib.resources import files
from string import Template

from castplan.backends.writing import guards
from castplan.base.characters import quoted_as_bytes
from castplan.fx.portable import Exportable
from castplan.inputs.conditions import SIZE, holds, operation
from castplan.inputs.interface import Interface
from castplan.inputs.sentences import sentence
from castplan.inputs.sizes import shapes_of


def fixed_sizes(interface: Interface, shapes: Sequence[Sequence[int | None]]) -> list[guards.Guard]:
    """A guard for each size that the compiler fixed. It may fix more than the model does, as when it unrolls an RNN."""
    slots = [(index, slot) for index, slot in enumerate(interface.slots) if slot.dtype]
    conditions = [
        operation("Eq", SIZE[index, axis], size)
        for (index, _), shape in zip(slots, shapes, strict=True)
        for axis, size in enumerate(shape)
        if size is not None
    ]
    return [guards.Guard(condition, sentence(condition, interface.names)) for condition in conditions]


def input_checks(
    source: Exportable, written: Collection[int], device: str, shapes: Sequence[Sequence[int | None]]
) -> str:
    """C++ that runs before each call. A stock package checks nothing, and reads any input as if it fitted.

    `written` are the inputs that the model changes in place.
    """
    interface = source.interface
    slots = [(index, slot) for index, slot in enumerate(interface.slots) if slot.dtype]
    handles = {index: handle for handle, (index, _) in enumerate(slots)}
    lines = [
        f"castplan_apart(inputs[{handles[one]}], inputs[{handles[other]}], {quoted_as_bytes(why)});"
        for one, other, why in source.separate_inputs()
    ]
    for index, slot in slots:
        dtype = str(slot.dtype).removeprefix("torch.")
        message = quoted_as_bytes(f"This file needs {slot.name} to be a {slot.rank}-D {slot.dtype} tensor")
        elsewhere = quoted_as_bytes(f"This file needs {slot.name} on the {device} device that it was loaded on")
        place = f"aoti_torch_device_type_{device}(), device_index"
        lines.append(f"castplan_on_device(inputs[{handles[index]}], {place}, {elsewhere});")
        dense = quoted_as_bytes(f"This file writes to {slot.name}, and so needs it to be contiguous")
        messages = f"{message}, {dense if index in written else 'nullptr'}"
        lines.append(f"castplan_admit(inputs[{handles[index]}], aoti_torch_dtype_{dtype}(), {slot.rank}, {messages});")

    language = guards.in_cpp(lambda index, axis: f"castplan_size(inputs[{handles[index]}], {axis})")
    for guard in dict.fromkeys((*guards.guards_of(interface), *fixed_sizes(interface, shapes))):
        lines.append(
            f"castplan_require({guards.translate(guard.condition, language)}, {quoted_as_bytes(guard.message)});"
        )
    template = files("castplan.backends.aoti").joinpath("checks.cpp.in").read_text()
    return Template(template).substitute(checks="\n  ".join(lines))


def narrower_than_model(interface: Interface, shapes: Sequence[Sequence[int | None]]) -> list[guards.Guard]:
    return [guard for guard in fixed_sizes(interface, shapes) if guard.condition not in interface.sizes.limits()]


def fits(required: Sequence[guards.Guard], inputs: Sequence[object]) -> bool:
    return all(holds(guard.condition, shapes_of(inputs)) for guard in required)
