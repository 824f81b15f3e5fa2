"""Writes the bfloat16 arithmetic that a model's own code asks for as FP32 with the same rounding.

ONNX Runtime has no kernels for it, and OpenVINO would leave the rounding out, which a trained model has learnt.
"""

import math
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from castplan.core.plan import Plan
from castplan.core.precisions import BFLOAT16
from castplan.onnxlib.nodes import in_fp32

_BFLOAT16, _FP32 = ir.DataType.BFLOAT16, ir.DataType.FLOAT
_ROUNDING = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Exp", "Log", "Cast", "MatMul", "ReduceSum", "CumSum")
_FRACTION_BITS = 7
_TINY = 2.0**-100  # Its logarithm is finite, and a 128th of it is still a normal number.


def emulate_own_bfloat16(model: ir.Model, plan: Plan) -> None:
    """Changes the model only if it generates and its plan is not itself in bfloat16."""
    graph = model.graph
    made = [(node, value) for node in graph for value in node.outputs if value.dtype == _BFLOAT16]
    if not made or plan.cache is None or plan.policy.dtype == BFLOAT16.name:
        return
    for weight in graph.initializers.values():
        if weight.dtype == _BFLOAT16 and weight.const_value is not None:
            weight.const_value, weight.type = in_fp32(weight.const_value), ir.TensorType(_FP32)
    for node, value in made:
        value.type = ir.TensorType(_FP32)
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", _FP32)
        elif "value" in node.attributes:
            node.attributes["value"] = ir.AttrTensor("value", in_fp32(node.attributes["value"].as_tensor()))
        if node.op_type in _ROUNDING:
            readers, tape = list(value.uses()), ir.tape.Tape()
            rounded = _rounded(tape, value)
            rounded.type, rounded.shape = ir.TensorType(_FP32), value.shape
            graph.insert_after(node, tape.nodes)
            for reader, position in readers:
                reader.replace_input_with(position, rounded)
    NameFixPass()(model)


def _rounded(tape: Any, value: ir.Value) -> ir.Value:
    """Rounds as bfloat16 does. The logarithm can be off only next to a power of two, to which both spacings round."""

    def number(constant: float) -> ir.Value:
        return tape.op("Constant", [], {"value_float": float(constant)})

    size = tape.op("Clip", [tape.op("Abs", [value]), number(_TINY), number(1 / _TINY)])
    exponent = tape.op("Floor", [tape.op("Div", [tape.op("Log", [size]), number(math.log(2))])])
    spacing = tape.op("Pow", [number(2), tape.op("Sub", [exponent, number(_FRACTION_BITS)])])
    return tape.op("Mul", [tape.op("Round", [tape.op("Div", [value, spacing])]), spacing])
