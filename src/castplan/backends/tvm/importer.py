"""Turns a flat program into a Relax module in which every op means what it means in torch.

TVM's own converters do most ops. They are given FP32 wherever torch computes in FP32 inside, because Relax would
compute in float16. Products and a few ops that they get wrong are written here.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import tvm
from torch import fx
from tvm import relax, te, tirx
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from castplan.backends.tvm.checks import IN_RANGE
from castplan.backends.tvm.flat import SYMBOLIC, FlatProgram, cannot_import
from castplan.backends.tvm.sizes import Size, Symbols, plain
from castplan.base.errors import CastplanError, summary
from castplan.core.graph import plain_name
from castplan.core.precisions import LOW_FORMATS
from castplan.core.rules import Kind
from castplan.fx import nodes
from castplan.inputs.arrays import as_array
from castplan.ops.aten import kind_of
from castplan.ops.casting import LOW

aten = torch.ops.aten
op = relax.op

_EXACT_RULES = (Kind.LOOKUP, Kind.FILL, Kind.MOVEMENT, Kind.CONVERSION)
_EXACT_OPS = ("relu", "max_pool2d", "max_pool3d")


def import_program(
    program: FlatProgram, in_blocks: Collection[fx.Node] = (), checks_indices: bool = False
) -> tuple[tvm.IRModule, Symbols]:
    """Products sum in FP32, and say so with `out_dtype`, except for those of `in_blocks`."""
    symbols = Symbols(map(nodes.example_of, program.inputs), program.sample.tensors())
    return _Importer(program, symbols, in_blocks, checks_indices).module(), symbols


class _Importer:
    def __init__(
        self, program: FlatProgram, symbols: Symbols, in_blocks: Collection[fx.Node], checks_indices: bool
    ) -> None:
        self.program, self.symbols, self.in_blocks, self.checks_indices = program, symbols, in_blocks, checks_indices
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
            aten.embedding.default: lambda node: self._taken(node, 0, node.args[1]),
            aten.index_select.default: lambda node: self._taken(node, *node.args[1:3]),
            aten.gather.default: lambda node: self._indexed(node, *node.args[1:3]),
            aten.scatter.src: lambda node: self._indexed(node, *node.args[1:3]),
            aten.scatter.value: lambda node: self._indexed(node, *node.args[1:3]),
            aten.index_put.default: self._index,
            aten.select.int: self._select,
            aten.slice.Tensor: self._slice,
            aten.view.default: self._reshape,
            aten.expand.default: lambda node: self.emit(op.broadcast_to(self._read(node.args[0]), self._shape(node))),
            aten.pow.Tensor_Scalar: self._power,
            aten.div.Tensor_mode: self._rounded_quotient,
            # ConvertLayout corrupts memory on some uses of Relax's own ops for these.
            aten.squeeze.dims: self._reshape,
            aten.unsqueeze.default: self._reshape,
        }

    def module(self) -> tvm.IRModule:
        for node in self.program.inputs:
            if any(isinstance(size, torch.SymInt) and size.node.expr.args for size in nodes.example_of(node).shape):
                raise cannot_import(node, "one of its sizes is a function of others")
            self.values[node] = relax.Var(node.name, relax.TensorType(self._shape(node), _dtype(node)))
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
            if not isinstance(nodes.example_of(node), SYMBOLIC):  # A size is computed where it is read.
                self.values[node] = self._convert(node)
        return [self._read(node) for node in self.program.outputs if isinstance(node, fx.Node)]

    def _convert(self, node: fx.Node) -> Any:
        try:
            result = self.own.get(node.target, self._stock)(node)
            if not isinstance(nodes.example_of(node), torch.Tensor):
                return result
            result = self.builder.normalize(result)
            shape, wanted = (
                [self.symbols.usual(plain(size)) for size in shape] for shape in (result.ty.shape, self._shape(node))
            )
        except CastplanError:
            raise
        except Exception as error:  # TVM's converters may raise anything.
            raise cannot_import(node, f"its converter fails ({summary(error)})") from error
        if shape != wanted:
            raise cannot_import(node, f"its converter gives the shape {shape} where torch gives {wanted}")
        return self._with_shape(self._cast(result, _dtype(node)), nodes.example_of(node).shape)

    def _with_shape(self, value: relax.Expr, shape: Sequence[Any]) -> relax.Expr:
        """Declares that the value has this shape. The virtual machine checks that when it runs."""
        named = list(map(self.symbols.named, shape))
        if list(map(str, map(plain, value.ty.shape))) == list(map(str, named)):
            return value
        return self.builder.match_cast(value, relax.TensorType(named, value.ty.dtype))

    def _operand(self, node: fx.Node, source: Any, dtype: str | None) -> Any:
        """To broadcast, TVM must see that free sizes are equal, where torch has only a guard that says so."""
        value = self._read(source, dtype)
        if not _is_tensor(source) or torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            return value
        own, shared = nodes.example_of(source).shape, nodes.example_of(node).shape
        pairs = zip(own, shared[len(shared) - len(own) :], strict=True)
        return self._with_shape(value, [size if isinstance(size, int) else other for size, other in pairs])

    def _read(self, source: Any, dtype: str | None = None) -> Any:
        if not isinstance(source, fx.Node):
            return relax.const(source, dtype)
        if isinstance(number := nodes.example_of(source), SYMBOLIC):
            size = self.symbols.size(number)
            return size if dtype is None else self.emit(self.builder.call_te(_scalar, size, dtype))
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
        others = (source for source in node.all_input_nodes if source.name not in replaced)
        self.stock.env = {source: self._operand(node, source, _widened(node, source)) for source in others}
        self.stock.env |= {source: replaced[source.name] for source in node.all_input_nodes if source.name in replaced}
        return converter(node)

    def _sum_dtype(self, node: fx.Node) -> str:
        return "float32" if _dtype(node) in LOW_FORMATS and node not in self.in_blocks else _dtype(node)

    def _matmul(self, node: fx.Node) -> relax.Expr:
        """Products of low numbers are exact in FP32, so attention's scores need no widened operands."""
        lows = [
            operand.all_input_nodes[0] for operand in node.all_input_nodes if operand.target is aten._to_copy.default
        ]
        is_widened = _dtype(node) == "float32" and len(lows) == 2 and _dtype(lows[0]) == _dtype(lows[1]) in LOW_FORMATS
        operands = lows if is_widened else node.args
        return self.emit(op.matmul(*map(self._read, operands), out_dtype=self._sum_dtype(node)))

    def _linear(self, node: fx.Node) -> relax.Expr:
        given = nodes.arguments_of(node)
        weight = self.emit(op.permute_dims(self._read(given["weight"])))
        product = self.emit(op.matmul(self._read(given["input"]), weight, out_dtype=self._sum_dtype(node)))
        if given.get("bias") is None:
            return product
        return self.emit(op.add(product, self._read(given["bias"], self._sum_dtype(node))))

    def _convolution(self, node: fx.Node) -> relax.Expr:
        given = nodes.arguments_of(node)
        rank, dtype = len(self._shape(node)) - 2, self._sum_dtype(node)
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
        if any(isinstance(parameter, fx.Node) for parameter in (mean, variance, gain, offset)):
            return self._stock(node)
        scale = (variance.float() + given["eps"]).rsqrt() * (1 if gain is None else gain)
        centred = op.subtract(self._read(source, "float32"), self._per_channel(source, mean, "float32"))
        result = op.multiply(centred, self._per_channel(source, scale, "float32"))
        if offset is not None:
            result = op.add(result, self._per_channel(source, offset, "float32"))
        return [self.emit(result)]

    def _per_channel(self, like: fx.Node, vector: Any, dtype: str) -> relax.Expr:
        shape = [1, self._shape(like)[1], *[1] * (len(self._shape(like)) - 2)]
        vector = self.program.constants.get(vector, vector) if isinstance(vector, fx.Node) else vector
        if isinstance(vector, torch.Tensor):
            return self._cast(_constant(vector.reshape(shape)), dtype)
        return self.emit(op.reshape(self._read(vector, dtype), shape))

    def _add(self, node: fx.Node, combine: Callable[..., relax.Expr]) -> relax.Expr:
        """This replaces TVM's converter, which drops `alpha`."""
        alpha, dtype = node.kwargs.get("alpha", 1), _dtype(node)
        is_plain = alpha == 1 and all(_is_tensor(operand) and _dtype(operand) == dtype for operand in node.args)
        dtype = "float32" if dtype in LOW_FORMATS and not is_plain else dtype
        left, right = (self._operand(node, operand, dtype) for operand in node.args)
        return self.emit(combine(left, right if alpha == 1 else op.multiply(right, self._read(alpha, dtype))))

    def _extreme(self, node: fx.Node, reduce: Callable[..., relax.Expr]) -> relax.Expr:
        given = nodes.arguments_of(node)
        source = self._read(node.args[0], "float32" if _dtype(node) == "bfloat16" else None)
        return self.emit(reduce(source, list(given.get("dim", ())) or None, given.get("keepdim", False)))

    def _power(self, node: fx.Node) -> relax.Expr:
        """The cube in a spelled-out GELU would be a call to the C library for each element."""
        base, exponent = nodes.arguments_of(node).values()
        if exponent != 3:
            return self._stock(node)
        x = self._read(base, _widened(node, base))
        return self.emit(x * x * x)

    def _reshape(self, node: fx.Node) -> relax.Expr:
        return self.emit(op.reshape(self._read(node.args[0]), self._shape(node)))

    def _rounded_quotient(self, node: fx.Node) -> relax.Expr:
        if node.kwargs.get("rounding_mode") != "floor" or nodes.example_of(node).is_floating_point():
            return self._stock(node)
        return self.emit(op.floor_divide(*(self._read(operand, _dtype(node)) for operand in node.args)))

    def _select(self, node: fx.Node) -> relax.Expr:
        source, axis, place = nodes.arguments_of(node).values()
        return self.emit(
            op.reshape(self._strided(source, axis, self._place(source, axis, place), 1, 1), self._shape(node))
        )

    def _slice(self, node: fx.Node) -> relax.Expr:
        """Torch has worked out the length, which TVM would write with a `min` that no later op can match."""
        given = nodes.arguments_of(node)
        source, axis = node.args[0], given.get("dim", 0)
        start = self._place(source, axis, given.get("start") or 0)
        return self._strided(source, axis, start, self._shape(node)[axis], given.get("step", 1))

    def _place(self, source: Any, axis: int, place: Any) -> Size:
        size, place = self._shape(source)[axis], self._read(place) if isinstance(place, fx.Node) else place
        if isinstance(place, int):
            return place if place >= 0 else plain(tirx.max(tirx.const(place, "int64") + size, 0))
        return tirx.Select(place < 0, tirx.max(place + size, 0), place)

    def _strided(self, source: Any, axis: int, start: Size, length: Size, step: int) -> relax.Expr:
        axis, end = axis % len(self._shape(source)), start + (length - 1) * step + 1
        part = op.strided_slice(self._read(source), [axis], [start], [end], [step], assume_inbound=True)
        return self.emit(part)

    def _index(self, node: fx.Node) -> relax.Expr:
        source, indices = list(nodes.arguments_of(node).values())[:2]
        named = [(index, size) for index, size in zip(indices, self._shape(source), strict=False) if index is not None]
        checked = {}
        for index, size in named:
            if indices.count(index) == 1 and _dtype(index) != "bool":
                checked[index.name] = self._in_range(index, size, may_count_back=True)
        return self._stock(node, **checked)

    def _indexed(self, node: fx.Node, axis: Any, index: Any) -> relax.Expr:
        size = self._shape(node.all_input_nodes[0])[axis]
        return self._stock(node, **{index.name: self._in_range(index, size, may_count_back=False)})

    def _taken(self, node: fx.Node, axis: Any, index: Any) -> relax.Expr:
        table = node.all_input_nodes[0]
        places = self._in_range(index, self._shape(table)[axis], may_count_back=False)
        taken = self.emit(op.take(self._read(table), places, axis, mode="clip"))
        return taken if self._shape(index) else self.emit(op.reshape(taken, self._shape(node)))

    def _in_range(self, index: fx.Node, size: Size, may_count_back: bool) -> relax.Expr:
        """Relax reads whatever memory an index points at, and does not count a negative one from the end."""
        places = self._read(index, "int64")
        if self.checks_indices:
            arguments = (places, relax.prim_value(size), relax.prim_value(int(may_count_back)))
            return self.emit(relax.call_dps_packed(IN_RANGE, arguments, places.ty))
        if not may_count_back:
            return places
        is_negative = op.less(places, self._read(0, "int64"))
        return self.emit(op.where(is_negative, op.add(places, self._read(size, "int64")), places))

    def _shape(self, node: fx.Node) -> list[Size]:
        return list(map(self.symbols.size, nodes.example_of(node).shape))


def _scalar(size: Size, dtype: str) -> te.Tensor:
    return te.compute((), lambda: size.astype(dtype), name="size")


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and isinstance(nodes.example_of(argument), torch.Tensor)


def _widened(node: fx.Node, source: fx.Node) -> str | None:
    """The dtype in which torch computes `node` on `source`, if that is not the dtype of `source`."""
    operand, result = nodes.example_of(source), nodes.example_of(node)
    name = nodes.name_of(node)
    moves_data = nodes.shares_memory(node) or kind_of(name) in _EXACT_RULES
    if isinstance(operand, SYMBOLIC) and torch.Tag.pointwise in getattr(node.target, "tags", ()):
        like = next(nodes.example_of(other) for other in node.all_input_nodes if _is_tensor(other))
        return "float32" if like.is_floating_point() or result.is_floating_point() else "int64"
    if not isinstance(operand, torch.Tensor) or moves_data:
        return None
    if plain_name(name) in _EXACT_OPS and operand.dtype != torch.bfloat16:  # TVM cannot reduce in bfloat16.
        return None
    if operand.dtype in LOW:
        return "float32"
    if operand.is_floating_point() or not isinstance(result, torch.Tensor):
        return None
    # TVM would round the scalar in `integers * 0.5` and `integers > 0.5`, and would sum booleans as booleans.
    if torch.Tag.pointwise in getattr(node.target, "tags", ()):
        is_fractional = result.is_floating_point() or any(isinstance(argument, float) for argument in node.args)
        return "float32" if is_fractional else None
    return _dtype(node) if plain_name(name) in ("sum", "cumsum", "prod") else None


def _constant(tensor: torch.Tensor) -> relax.Expr:
    return relax.const(tvm.runtime.tensor(as_array(tensor.contiguous())))


def _dtype(node: Any) -> str:
    return str(nodes.example_of(node).dtype).removeprefix("torch.")
