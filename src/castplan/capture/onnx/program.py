"""An ONNX model that can be run under a plan, with strict rounding, and rewritten."""

import hashlib
import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy
import onnx_ir as ir
import torch
from torch import nn

from castplan.capture.onnx.calling import results_of
from castplan.capture.onnx.describe import OP, VALUE, describe
from castplan.capture.onnx.integers import is_layer, layer_at
from castplan.capture.onnx.module import OnnxModule, module_for
from castplan.capture.onnx.rewrite import Rewriter, Stored
from castplan.core.edits import Edits
from castplan.core.plan import Fingerprints
from castplan.inputs.arrays import as_tensor
from castplan.onnxlib.integers import OLDEST_OPSET, Spelling
from castplan.onnxlib.interpreter import Interpreter, NodeFailure, described
from castplan.onnxlib.kernels import Kernels, signature_of
from castplan.onnxlib.nodes import subgraphs_of
from castplan.onnxlib.noise import with_fixed_noise
from castplan.process._compat import pytree
from castplan.programs.onnx_source import OnnxSource
from castplan.programs.program import Call, Inputs, OpFailure, Probe, Run


class OnnxProgram:
    """Implements `CallProgram`. Every run is the same, so nothing is emulated."""

    entries = ("forward",)
    layers: Collection[int] = ()
    is_torch = False
    device = torch.device("cpu")

    def __init__(self, model: ir.Model, original: OnnxModule, kernels: Kernels, files: Sequence[Path]) -> None:
        """`model` has the types of its values. `original` runs the user's file, with fixed noise."""
        self.graph, self.notes = describe(model), list[str]()
        self._model, self._original, self._kernels, self._files = model, original, kernels, files
        self._names, self._stored = original.calling.names, Stored()
        for node in model.graph.all_nodes():
            if not subgraphs_of(node):
                signature_of(node)  # Each trial's copy then has it already.
        self._fp32 = with_fixed_noise(model)

    @cached_property
    def fingerprints(self) -> Fingerprints:
        weights = [value for value in _weights_in(self._model) if VALUE in value.meta]
        values = hashlib.sha256()
        for value in weights:
            values.update(value.const_value.tobytes())
        shapes = hashlib.sha256(repr([(value.name, value.const_value.shape.numpy()) for value in weights]).encode())
        return Fingerprints(shapes.hexdigest()[:16], self.graph.fingerprint, values.hexdigest()[:16])

    @cached_property
    def encodable(self) -> Collection[int]:
        is_new_enough = self._model.opset_imports.get("", 0) >= OLDEST_OPSET
        return {node.meta[OP] for node in self._model.graph if is_new_enough and OP in node.meta and is_layer(node)}

    def entry_of(self, inputs: Inputs) -> str:
        return "forward"

    def positions(self, inputs: Inputs) -> Mapping[str, Any]:
        structure = pytree.tree_structure(list(inputs))
        return dict(zip(self._names, structure.unflatten(range(structure.num_leaves)), strict=True))

    def admit(self, inputs: Inputs) -> None:
        self._original.calling.flatten(inputs, {})

    def in_turn(self, entry: str) -> AbstractContextManager[None]:
        return nullcontext()  # An ONNX model has no state of its own.

    def observe(self, inputs: Inputs, probe: Probe | None = None) -> Any:
        if probe:
            probe.on_inputs(dict(zip(self._names, inputs, strict=True)))
        return self._run(self._fp32, probe, inputs, None)

    def reference(self, inputs: Inputs) -> Any:
        return self._original(*inputs)

    def runner(self, edits: Edits, emulate: bool, probe: Probe | None = None) -> Run:
        return partial(self._run, with_fixed_noise(_in_standard_ops(self._rewritten(edits))), probe)

    def build(self, edits: Edits) -> OnnxModule:
        return module_for(_in_standard_ops(self._rewritten(edits)), self._original.calling.file, self._names)

    def converted(self, edits: Edits, example: Inputs, outputs: Any) -> OnnxSource:
        module = self.build(edits)
        model = self._rewritten(edits) if edits.encoded else module.model
        return OnnxSource(module, model, module.calling.names, module.calling.feeds, self._files)

    def call(self, module: nn.Module, inputs: Inputs) -> Callable[[], Any]:
        return partial(module, *inputs)

    def size_limits(self) -> list[str]:
        return [
            f"{value.name}: dimension {axis} must be {size}"
            for value in self._original.calling.inputs
            for axis, size in enumerate(value.shape or ())
            if isinstance(size, int) and size >= 0
        ]

    def original(self, borrows_weights: bool = False) -> nn.Module | None:
        return None

    def forget_trials(self) -> None:
        self._stored = Stored()

    def weight_bytes(self, edits: Edits | None) -> int:
        model = self._rewritten(edits) if edits else self._model
        return sum(weight.const_value.nbytes for weight in _weights_in(model))

    def _rewritten(self, edits: Edits) -> ir.Model:
        rewriter = Rewriter(self._model, self.graph, edits, self._stored)
        model, self._stored = rewriter.rewrite(), rewriter.stored
        return model

    def _run(self, model: ir.Model, probe: Probe | None, inputs: Inputs, trial_batch: int | None) -> Any:
        calling = module_for(model, self._original.calling.file, self._names).calling
        feeds = dict(zip(calling.inputs, calling.feeds(inputs), strict=True))
        interpreter = Interpreter(self._kernels, partial(_show, probe, set()) if probe else None)
        try:
            outputs = interpreter.run(model.graph, feeds)
        except NodeFailure as failure:
            raise OpFailure(
                RuntimeError(failure.cause), failure.node.meta.get(OP), described(failure.node)
            ) from failure
        return results_of([value.name for value in model.graph.outputs], outputs)


def _in_standard_ops(model: ir.Model) -> ir.Model:
    Spelling(model).spell_out()
    return model


def _weights_in(model: ir.Model) -> list[Any]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def _show(
    probe: Probe, shown: set[ir.Value], node: ir.Node | None, inputs: Sequence[Any], results: Mapping[ir.Value, Any]
) -> None:
    """Shows the probe a node's results and its call. A weight is shown when it is first read."""
    weights = {
        value: array
        for value, array in zip(node.inputs if node else (), inputs, strict=True)
        if value is not None and value.const_value is not None and not value.is_graph_input() and value not in shown
    }
    shown.update(weights)
    for value, array in {**weights, **results}.items():
        if VALUE in value.meta and isinstance(array, numpy.ndarray | numpy.generic):
            probe.on_value(value.meta[VALUE], _shared(array))
    if node is not None and OP in node.meta:
        layer = layer_at(node, list(map(_shared, inputs[:2]))) if is_layer(node) else None
        probe.on_op(node.meta[OP], Call(tuple, (), {}, None, _flops(node, inputs, next(iter(results.values()))), layer))


def _shared(array: Any) -> torch.Tensor:
    """The array as a tensor. A probe only reads it, so even a read-only weight needs no copy."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        if array.dtype in (numpy.float32, numpy.int64):
            return torch.from_numpy(numpy.asarray(array))
        return as_tensor(numpy.asarray(array))


def _flops(node: ir.Node, inputs: Sequence[Any], result: Any) -> int:
    match node.op_type if node.domain == "" else "":
        case "MatMul":
            return 2 * result.size * inputs[0].shape[-1]
        case "Gemm":
            return 2 * result.size * inputs[0].shape[0 if node.attributes.get_int("transA") else 1]
        case "Conv" | "ConvTranspose":
            return 2 * (result if node.op_type == "Conv" else inputs[0]).size * math.prod(inputs[1].shape[1:])
        case "LSTM" | "GRU" | "RNN":
            return 2 * math.prod(inputs[0].shape[:2]) * (inputs[1].size + inputs[2].size)
        case "Attention":
            return 2 * (inputs[0].size + result.size) * inputs[1].shape[-2]
        case "Einsum":  # This is exact for a product of two matrices.
            return 2 * math.isqrt(math.prod(array.size for array in (*inputs[:2], result)))
    return 0
