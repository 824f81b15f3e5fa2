"""Reduces an exported program to what TVM takes: straight-line, functional ops on tensors of fixed sizes."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from castplan.errors import CastplanError, summary
from castplan.frontends.exported import nodes

aten = torch.ops.aten

# Decomposed, these would put reshapes between a product and its activation, or compute results that nothing reads.
_KEPT_WHOLE = (
    aten.linear.default,
    aten.matmul.default,
    aten.layer_norm.default,
    aten.max_pool2d.default,
    aten.max_pool3d.default,
    aten.silu.default,
)
_OTHER_FORMATS = 'Save in another format, such as "pt2".'


@dataclass(frozen=True)
class FlatProgram:
    graph: fx.Graph
    constants: Mapping[fx.Node, Any]  # weights, arguments that are not tensors, and what follows from them alone
    inputs: Sequence[fx.Node]
    outputs: Sequence[Any]  # a node for each tensor; anything else is itself

    @property
    def ops(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "call_function" and node not in self.constants]

    def with_fixed_outputs(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The model's outputs, given the tensors among them."""
        remaining = iter(tensors)
        return [next(remaining) if isinstance(output, fx.Node) else output for output in self.outputs]


def flatten(program: ExportedProgram) -> FlatProgram:
    _check_ops(program.graph)
    program = _decomposed(program)
    signature = program.graph_signature
    if changed := [str(spec.target) for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT]:
        raise CastplanError(
            f"The model changes {', '.join(changed)} in place, and a TVM library keeps no state and leaves its inputs "
            f"alone. Return the new value instead. Or: {_OTHER_FORMATS}"
        )

    weights = {**program.state_dict, **program.constants}
    constants, inputs = {}, []
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind is not InputKind.USER_INPUT:
            constants[node] = weights[str(spec.target)].detach().cpu()
        elif isinstance(nodes.example_of(node), torch.Tensor):
            inputs.append(node)
        else:
            constants[node] = nodes.example_of(node)

    for node in program.graph.nodes:
        if node.op == "call_function":
            if "device" in node.kwargs:
                node.update_kwarg("device", torch.device("cpu"))
            _fold(node, constants)
    outputs: Any = program.graph.output_node().args[0]
    return FlatProgram(program.graph, constants, inputs, outputs)


def cannot_import(node: fx.Node, why: str) -> CastplanError:
    where = f" at {line}" if (line := nodes.source_of(node)) else ""
    return CastplanError(
        f"TVM cannot import {nodes.name_of(node) or node.name}{where}: {why}. Write that step with other ops, or save "
        'in another format, such as "pt2".'
    )


def run_node(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    assert callable(node.target)
    return node.target(*args, **kwargs)


def _check_ops(graph: fx.Graph) -> None:
    for node in graph.nodes:
        name, tensors = nodes.name_of(node), nodes.tensors_of(node)
        if any(tensor.dtype == torch.bfloat16 for tensor in tensors):
            raise CastplanError('The tvm format has no bfloat16 kernels. Convert with dtype="float16".')
        if name in (nodes.COND, nodes.WHILE_LOOP):
            raise cannot_import(node, "a library holds no control flow")
        if any(not isinstance(size, int) for tensor in tensors for size in tensor.shape):
            raise cannot_import(node, "the size of its result depends on the data")


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    table = torch.export.default_decompositions()
    for op in _KEPT_WHOLE:
        table.pop(op, None)
    table[aten.scaled_dot_product_attention.default] = _attention
    table[aten.addmm.default] = table[aten.baddbmm.default] = _scaled_product
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's own use of its own class
            program = program.run_decompositions(table)
    except Exception as error:
        raise CastplanError(
            f"torch cannot decompose the converted graph for TVM ({summary(error)}). {_OTHER_FORMATS}"
        ) from error
    for node in list(program.graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
        elif torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise cannot_import(node, "it draws random numbers")
    return program


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """The scores stay FP32, as they do inside torch's kernel: no range check has seen them."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query.float() @ key.float().transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        is_blind = scores.amax(-1, keepdim=True) == -math.inf
        weights = scores.softmax(-1).masked_fill(is_blind, 0.0)
    return torch.dropout(weights, dropout_p, dropout_p > 0).to(value.dtype) @ value


def _scaled_product(
    addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    if (alpha, beta) == (1, 1):
        return torch.nn.functional.linear(a, b.t(), addend) if a.dim() == 2 else a @ b + addend
    product = a.float() @ b.float() * alpha  # it may not fit float16 until it is scaled
    return (product + addend.float() * beta if beta else product).to(a.dtype)


def _fold(node: fx.Node, constants: dict[fx.Node, Any]) -> None:
    """Computes an op on constants now, unless its result would make the library larger."""
    if all(source in constants for source in node.all_input_nodes):
        read = sum(_bytes(source) for source in node.all_input_nodes)
        if _bytes(node) <= max(read, 4096):
            constants[node] = run_node(node, constants)


def _bytes(node: fx.Node) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in nodes.tensors_of(node))
