"""One node alone in ONNX Runtime: computed in FP32, and rounded to the types of its results."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper

LOW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
BFLOAT16 = ir.DataType.BFLOAT16.numpy()
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype")
_THREADED = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Attention", "MultiHeadAttention", "LSTM", "GRU")
SIGNATURE = "castplan_signature"  # A key of a node's meta, which a copy of the node keeps.


class Kernels:
    """Nodes of one kind share a session for each mix of input types."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = dict(opsets)
        self._made: dict[Hashable, _Kernel] = {}

    def run(self, node: ir.Node, inputs: Sequence[Any], rounds: bool = True) -> list[Any]:
        key: tuple[Hashable, ...] = (
            signature_of(node),
            tuple(map(_type_key, inputs)),
            tuple(output.dtype for output in node.outputs),
            rounds,
        )
        if _is_function(node.op_type, self._opsets[node.domain], node.domain):
            key += (tuple(getattr(operand, "shape", None) for operand in inputs),)
        if key not in self._made:
            self._made[key] = _Kernel(node, inputs, self._opsets, rounds)
        return self._made[key].run(inputs)


@cache
def _is_function(op_type: str, opset: int, domain: str) -> bool:
    """ONNX Runtime expands an op that it has no kernel for, and may need the sizes of its inputs for that."""
    if not onnx.defs.has(op_type, opset, domain):
        return False
    schema = onnx.defs.get_schema(op_type, opset, domain)
    is_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    return is_function and (domain, op_type) not in _ops_with_kernels()


@cache
def _ops_with_kernels() -> set[tuple[str, str]]:
    return {
        (kernel.domain, kernel.op_name) for kernel in onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    }


def signature_of(node: ir.Node) -> bytes:
    """The node without its names. Whoever changes the node's attributes afterwards must make a new node."""
    if SIGNATURE not in node.meta:
        proto = ir.serde.serialize_node(node)
        inputs = [f"in{number}" if name else "" for number, name in enumerate(proto.input)]
        outputs = [f"out{number}" if name else "" for number, name in enumerate(proto.output)]
        bare = helper.make_node(proto.op_type, inputs, outputs, domain=proto.domain)
        bare.attribute.extend(proto.attribute)
        node.meta[SIGNATURE] = bare.SerializeToString()
    return node.meta[SIGNATURE]


class _Kernel:
    """The session itself casts float16, many times faster than NumPy. It cannot be given bfloat16."""

    def __init__(self, node: ir.Node, inputs: Sequence[Any], opsets: Mapping[str, int], rounds: bool) -> None:
        proto = onnx.NodeProto.FromString(signature_of(node))
        self._names, self._wanted = list(proto.input), list(proto.output)
        given = {name: value for name, value in zip(self._names, inputs, strict=True) if name}
        self._dtypes = _result_types(node, proto, given, opsets) if rounds else [None] * len(self._wanted)
        for attribute in proto.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in LOW:
                attribute.i = ir.DataType.FLOAT
            elif attribute.t.data_type in LOW:
                attribute.t.CopyFrom(onnx.numpy_helper.from_array(_widened(onnx.numpy_helper.to_array(attribute.t))))

        nodes, self._in_half = [proto], {name for name, value in given.items() if _type_key(value) == numpy.float16}
        for position, name in enumerate(self._names):
            if name in self._in_half:
                proto.input[position] = f"wide_{name}"
                nodes.insert(0, helper.make_node("Cast", [name], [f"wide_{name}"], to=ir.DataType.FLOAT))
        is_tensor = not (
            node.op_type.startswith(("Sequence", "Optional", "SplitToSequence")) or node.op_type == "Identity"
        )
        for position, name in enumerate(self._wanted):
            if name and is_tensor and self._dtypes[position] == ir.DataType.FLOAT16:
                proto.output[position], self._dtypes[position] = f"wide_{name}", None
                nodes.append(helper.make_node("Cast", [f"wide_{name}"], [name], to=ir.DataType.FLOAT16))

        with_sizes = _is_function(node.op_type, opsets[node.domain], node.domain)
        declared = [
            helper.make_value_info(name, _type_of(self._fed(name, value), with_sizes)) for name, value in given.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in self._wanted if name]
        imports = [helper.make_opsetid(*item) for item in ({"": 18} | dict(opsets)).items()]
        model = helper.make_model(
            helper.make_graph(nodes, "node", declared, results), opset_imports=imports, ir_version=10
        )
        options = plain_options()
        options.enable_cpu_mem_arena = False
        if node.op_type not in _THREADED:
            options.intra_op_num_threads = 1  # Otherwise each session would keep a pool of threads.
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        feeds = {name: self._fed(name, value) for name, value in zip(self._names, inputs, strict=True) if name}
        results = map(_owned, self._session.run(None, feeds))
        return [
            _rounded(next(results), dtype) if name else None
            for name, dtype in zip(self._wanted, self._dtypes, strict=True)
        ]

    def _fed(self, name: str, value: Any) -> Any:
        return value if name in self._in_half else _widened(value)


def plain_options() -> Any:
    """With these, ONNX Runtime computes each node as it is written, and keeps quiet."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # A packed weight changes the order of a sum. Without it, a whole file gives the bits that its nodes give alone.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _result_types(
    node: ir.Node, proto: onnx.NodeProto, given: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[Any]:
    """Each result's low dtype, or None."""

    def element(type: onnx.TypeProto) -> int:
        return type.tensor_type.elem_type or type.sequence_type.elem_type.tensor_type.elem_type

    types = {name: _type_of(value) for name, value in given.items()}
    low = next((element(type) for type in types.values() if element(type) in LOW), None)
    found: list[Any] = [value.dtype for value in node.outputs[: len(proto.output)]]
    names_a_type = any(attribute.name in _TYPE_ATTRIBUTES or attribute.HasField("t") for attribute in proto.attribute)
    if None in found and (low or names_a_type):
        if onnx.defs.has(proto.op_type, opsets[proto.domain], proto.domain):
            schema = onnx.defs.get_schema(proto.op_type, opsets[proto.domain], proto.domain)
            inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types)
            found = [element(inferred[name]) if name in inferred else low for name in proto.output]
        else:  # A runtime's own op is taken to keep its input's dtype.
            found = [low if position == 0 else dtype for position, dtype in enumerate(found)]
    return [ir.DataType(number) if number in LOW else None for number in found]


def _owned(value: Any) -> Any:
    """In older versions of ONNX Runtime, a sequence's items point into the inputs, and do not keep them alive."""
    return [item.copy() for item in value] if isinstance(value, list) else value


def _rounded(value: Any, dtype: ir.DataType | None) -> Any:
    if dtype is None or value is None:
        return value
    if isinstance(value, list):
        return [_rounded(item, dtype) for item in value]
    with numpy.errstate(over="ignore"):
        return value.astype(dtype.numpy())


def _type_key(value: Any) -> Hashable:
    return ("list", value[0].dtype if value else None) if isinstance(value, list) else getattr(value, "dtype", None)


def _type_of(value: Any, with_sizes: bool = False) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else numpy.empty(0, "float32")))
    is_text = value.dtype.kind in "OUS"
    dtype = ir.DataType.STRING if is_text else helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_type_proto(dtype, value.shape if with_sizes else None)


def _widened(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_widened, value))
    return value.astype(numpy.float32) if value.dtype in (numpy.float16, BFLOAT16) else value
