"""Turns a flat program into a Relax module in which every op means what it means in torch.

TVM's own converters do most ops. They are given FP32 wherever torch computes in FP32 inside, because Relax would
compute in float16. Products and a few ops that they get wrong are written here.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
import tvm
from torch import fx
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from castplan.base.errors import CastplanError, summary
from castplan.formats.tvm.flat import FlatProgram, cannot_import
from castplan.fx import nodes
from castplan.planning.graph import plain_name
from castplan.planning.rules import Kind
from castplan.torchlib.aten import kind_of

aten = torch.ops.aten
op = relax.op

_EXACT_RULES = (Kind.LOOKUP, Kind.FILL, Kind.MOVEMENT, Kind.CONVERSION)
_EXACT_OPS = ("relu", "max_pool2d", "max_pool3d")


def import_program(program: FlatProgram, in_blocks: Collection[fx.Node] = ()) -> tvm.IRModule:
    """Products sum in FP32, and say so with `out_dtype`, except for those of `in_blocks`."""
    return _Importer(program, in_blocks).module()


class _Importer:
    def __init__(self, program: FlatProgram, in_blocks: Collection[fx.Node]) -> None:
        self.program, self.in_blocks = program, in_blocks
        self.builder = relax.BlockBuilder()
        self.emit = self.builder.emit
        self.stock = ExportedProgramImporter()
        self.stock.block_builder = self.builder
        self.values: dict[fx.Node, Any] = {}
        self.own: dict[Any, Callable[..., relax.Expr]] = {
            aten.convolution.default: self._convolution,
            aten.linear.default: self._linear,
            aten.matmul.default: self._matmul,
            aten.mm.default: self._matmul,
            aten.bmm.default: self._matmul,
            aten._native_batch_norm_legit_no_training.default: self._batch_norm,
            aten.add.Tensor: lambda node: self._add(node, op.add),
            aten.sub.Tensor: lambda node: self._add(node, op.subtract),
            aten.amax.default: lambda node: self._extreme(node, op.max),
            aten.amin.default: lambda node: self._extreme(node, op.min),
            aten.index.Tensor: self._index,
            aten.pow.Tensor_Scalar: self._power,
            aten.div.Tensor_mode: self._rounded_quotient,
            # ConvertLayout corrupts memory on some uses of Relax's own ops for these.
            aten.squeeze.dims: self._reshape,
            aten.unsqueeze.default: self._reshape,
        }

    def module(self) -> tvm.IRModule:
        for node in self.program.inputs:
            self.values[node] = relax.Var(node.name, relax.TensorType(_shape(node), _dtype(node)))
        failure = None
        with self.builder.function("main", list(self.values.values())):
            with self.builder.dataflow():
                try:
                    outputs = self._body()
                except CastplanError as error:  # It is raised below, because a function left open prints a warning.
                    failure, outputs = error, []
                result = self.builder.emit_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
            self.builder.emit_func_output(result)
        if failure:
            raise failure
        return relax.transform.DeadCodeElimination()(self.builder.get())

    def _body(self) -> list[relax.Expr]:
        for node in self.program.ops:
            self.values[node] = self._convert(node)
        return [self._read(node) for node in self.program.outputs if isinstance(node, fx.Node)]

    def _convert(self, node: fx.Node) -> Any:
        try:
            result = self.own.get(node.target, self._stock)(node)
            if not isinstance(nodes.example_of(node), torch.Tensor):
                return result
            result = self.builder.normalize(result)
            shape = [int(size) for size in result.ty.shape]
        except CastplanError:
            raise
        except Exception as error:  # TVM's converters may raise anything.
            raise cannot_import(node, f"its converter fails ({summary(error)})") from error
        if shape != _shape(node):
            raise cannot_import(node, f"its converter gives the shape {shape} where torch gives {_shape(node)}")
        return self._cast(result, _dtype(node))

    def _read(self, source: Any, dtype: str | None = None) -> Any:
        if not isinstance(source, fx.Node):
            return relax.const(source, dtype)
        if source not in self.values:
            value = self.program.constants[source]
            self.values[source] = _constant(value) if isinstance(value, torch.Tensor) else value
        return self.values[source] if dtype is None else self._cast(self.values[source], dtype)

    def _cast(self, value: relax.Expr, dtype: str) -> relax.Expr:
        return value if str(value.ty.dtype) == dtype else self.emit(op.astype(value, dtype))

    def _stock(self, node: fx.Node, **replaced: relax.Expr) -> Any:
        converter = self.stock.convert_map.get(getattr(node.target, "__name__", ""))
        if converter is None:
            raise cannot_import(node, "it has no converter for this op")
        self.stock.env = {
            source: replaced[source.name] if source.name in replaced else self._read(source, _widened(node, source))
            for source in node.all_input_nodes
        }
        return converter(node)

    def _sum_dtype(self, node: fx.Node) -> str:
        return "float32" if _dtype(node) == "float16" and node not in self.in_blocks else _dtype(node)

    def _matmul(self, node: fx.Node) -> relax.Expr:
        return self.emit(op.matmul(*map(self._read, node.args), out_dtype=self._sum_dtype(node)))

    def _linear(self, node: fx.Node) -> relax.Expr:
        given = nodes.arguments_of(node)
        weight = self.emit(op.permute_dims(self._read(given["weight"])))
        product = self.emit(op.matmul(self._read(given["input"]), weight, out_dtype=self._sum_dtype(node)))
        if given.get("bias") is None:
            return product
        return self.emit(op.add(product, self._read(given["bias"], self._sum_dtype(node))))

    def _convolution(self, node: fx.Node) -> relax.Expr:
        given = nodes.arguments_of(node)
        rank, dtype = len(_shape(node)) - 2, self._sum_dtype(node)
        names = {"stride": "strides", "padding": "padding", "dilation": "dilation"}
        window = {theirs: (list(given[ours]) * rank)[:rank] for ours, theirs in names.items()}
        convolve = getattr(op.nn, f"conv{rank}d")
        operands = self._read(given["input"]), self._read(given["weight"])
        product = self.emit(convolve(*operands, **window, groups=given["groups"], out_dtype=dtype))
        if given["bias"] is None:
            return product
        return self.emit(op.add(product, self._per_channel(node, given["bias"], dtype)))

    def _batch_norm(self, node: fx.Node) -> list[relax.Expr]:
        given = nodes.arguments_of(node)
        source = given["input"]
        mean, variance, gain, offset = (
            given[name] if given[name] is None else self.program.constants.get(given[name], given[name])
            for name in ("running_mean", "running_var", "weight", "bias")
        )
        if any(isinstance(each, fx.Node) for each in (mean, variance, gain, offset)):
            return self._stock(node)
        scale = (variance.float() + given["eps"]).rsqrt() * (1 if gain is None else gain)
        centred = op.subtract(self._read(source, "float32"), self._per_channel(source, mean, "float32"))
        result = op.multiply(centred, self._per_channel(source, scale, "float32"))
        if offset is not None:
            result = op.add(result, self._per_channel(source, offset, "float32"))
        return [self.emit(result)]

    def _per_channel(self, like: fx.Node, vector: Any, dtype: str) -> relax.Expr:
        shape = [1, _shape(like)[1], *[1] * (len(_shape(like)) - 2)]
        vector = self.program.constants.get(vector, vector) if isinstance(vector, fx.Node) else vector
        if isinstance(vector, torch.Tensor):
            return self._cast(_constant(vector.reshape(shape)), dtype)
        return self.emit(op.reshape(self._read(vector, dtype), shape))

    def _add(self, node: fx.Node, combine: Callable[..., relax.Expr]) -> relax.Expr:
        """This replaces TVM's converter, which drops `alpha`."""
        alpha, dtype = node.kwargs.get("alpha", 1), _dtype(node)
        is_plain = alpha == 1 and all(isinstance(each, fx.Node) and _dtype(each) == dtype for each in node.args)
        dtype = "float32" if dtype == "float16" and not is_plain else dtype
        left, right = (self._read(each, dtype) for each in node.args)
        return self.emit(combine(left, right if alpha == 1 else op.multiply(right, self._read(alpha, dtype))))

    def _extreme(self, node: fx.Node, reduce: Callable[..., relax.Expr]) -> relax.Expr:
        given = nodes.arguments_of(node)
        return self.emit(
            reduce(self._read(node.args[0]), list(given.get("dim", ())) or None, given.get("keepdim", False))
        )

    def _power(self, node: fx.Node) -> relax.Expr:
        """The cube in a spelled-out GELU would be a call to the C library for each element."""
        base, exponent = nodes.arguments_of(node).values()
        if exponent != 3:
            return self._stock(node)
        x = self._read(base, _widened(node, base))
        return self.emit(x * x * x)

    def _reshape(self, node: fx.Node) -> relax.Expr:
        return self.emit(op.reshape(self._read(node.args[0]), _shape(node)))

    def _rounded_quotient(self, node: fx.Node) -> relax.Expr:
        if node.kwargs.get("rounding_mode") != "floor" or nodes.example_of(node).is_floating_point():
            return self._stock(node)
        return self.emit(op.floor_divide(*(self._read(each, _dtype(node)) for each in node.args)))

    def _index(self, node: fx.Node) -> relax.Expr:
        """Relax does not count a negative index from the end."""
        source, indices = nodes.arguments_of(node).values()
        wrapped = {}
        for index, size in zip(indices, _shape(source), strict=False):
            if index is not None and indices.count(index) == 1:
                places, zero, length = (self._read(each, _dtype(index)) for each in (index, 0, size))
                wrapped[index.name] = self.emit(op.where(op.less(places, zero), op.add(places, length), places))
        return self._stock(node, **wrapped)


def _widened(node: fx.Node, source: fx.Node) -> str | None:
    """The dtype in which torch computes `node` on `source`, if that is not the dtype of `source`."""
    operand, result = nodes.example_of(source), nodes.example_of(node)
    name = nodes.name_of(node)
    moves_data = nodes.shares_memory(node) or kind_of(name) in _EXACT_RULES
    if not isinstance(operand, torch.Tensor) or moves_data or plain_name(name) in _EXACT_OPS:
        return None
    if operand.dtype == torch.float16:
        return "float32"
    if operand.is_floating_point() or not isinstance(result, torch.Tensor):
        return None
    # TVM would round the scalar in `integers * 0.5` and `integers > 0.5`, and would sum booleans as booleans.
    if torch.Tag.pointwise in getattr(node.target, "tags", ()):
        is_fractional = result.is_floating_point() or any(isinstance(argument, float) for argument in node.args)
        return "float32" if is_fractional else None
    return _dtype(node) if plain_name(name) in ("sum", "cumsum", "prod") else None


def _constant(tensor: torch.Tensor) -> relax.Expr:
    return relax.const(tvm.runtime.tensor(tensor.contiguous().numpy()))


def _shape(node: fx.Node) -> list[int]:
    return list(nodes.example_of(node).shape)


def _dtype(node: fx.Node) -> str:
    return str(nodes.example_of(node).dtype).removeprefix("torch.")
