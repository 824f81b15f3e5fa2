"""Makes an ONNX graph fail for sizes that it was not captured for. ONNX has no assertion, but a reshape can fail."""

from typing import Any

import onnx_ir as ir

from castplan.formats import guards
from castplan.torchlib.conditions import SIZE, operation
from castplan.torchlib.interface import Interface

_OPS = {"eq": "Equal", "lt": "Less"}  # the other primitives have their own names, capitalised


def enforce_sizes(graph: ir.Graph, interface: Interface) -> None:
    """Fixed sizes are in the inputs' declared shapes, which runtimes check by themselves."""
    inputs = dict(zip((i for i, slot in enumerate(interface.slots) if not slot.is_fixed), graph.inputs, strict=True))
    tape = ir.tape.Tape()
    made: dict[Any, ir.Value] = {}

    def op(kind: str, *operands: ir.Value, name: str | None = None, **attributes: Any) -> ir.Value:
        key = kind, operands, repr(attributes)
        if key not in made:
            made[key] = tape.op(kind, operands, attributes, name=name)
        return made[key]

    def size(index: int, axis: int | None = None) -> ir.Value:
        value = inputs[index] if axis is None else op("Shape", inputs[index], start=axis, end=axis + 1)
        return op("Cast", value, to=ir.DataType.DOUBLE)

    def number(value: float) -> ir.Value:
        if value not in made:
            made[value] = tape.op("Constant", [], {"value": ir.tensor([value], ir.DataType.DOUBLE)})
        return made[value]

    declared = {
        operation("Eq", SIZE[index, axis], int(str(length)))
        for index, value in inputs.items()
        for axis, length in enumerate(value.shape or ())
        if str(length).isdigit()  # the exporter may give a fixed size as a name, such as "8"
    }
    language = guards.Language(size, number, lambda name, *operands: op(_OPS.get(name, name.capitalize()), *operands))
    ones = []
    for guard in guards.guards_of(interface):
        if guard.condition not in declared:
            one = op("Constant", value_ints=[1])
            length = op("Where", guards.translate(guard.condition, language), one, op("Constant", value_ints=[2]))
            ones.append(op("Reshape", one, length, name=guard.message))  # runtimes print the failing node's name
    if not ones:
        return

    # Every output depends on the guards, so that no optimiser drops them.
    passed = op("ReduceMin", op("Concat", *ones, axis=0), keepdims=0)
    for position, output in enumerate(graph.outputs):
        guarded = op("Reshape", output, op("Mul", op("Shape", output), passed), allowzero=1)
        guarded.type, guarded.shape = output.type, output.shape
        graph.outputs[position] = guarded
    graph.extend(tape.nodes)
