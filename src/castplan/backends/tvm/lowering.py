"""Replaces Relax's convolutions and matmuls with the kernels of `kernels.py`, and packs their weights."""

from collections.abc import Callable
from typing import Any

import numpy
import tvm
from tvm import relax, te

from castplan.backends.tvm import kernels
from castplan.backends.tvm.cpus import Cpu
from castplan.backends.tvm.product import Product
from castplan.backends.tvm.sizes import Size, Symbols, plain

CHANNELS_LAST = {
    "relax.nn.conv1d": ["NWC", "OIW"],
    "relax.nn.conv2d": ["NHWC", "OIHW"],
    "relax.nn.conv3d": ["NDHWC", "OIDHW"],
}
_TAKES_EPILOGUE = {"op_pattern": 4}  # With kOutEWiseFusable, TVM fuses in the elementwise ops that follow.

Tables = dict[relax.Expr, tuple[relax.Expr, Product]]  # The panels of each linear layer's weight, and their product.


def lower_products(module: tvm.IRModule, cpu: Cpu, symbols: Symbols) -> tvm.IRModule:
    module = relax.transform.ConvertLayout(CHANNELS_LAST)(module)
    products = _Products(module, cpu, symbols)
    module = _rewritten(module, products)
    return _rewritten(module, _Lookups(module, products.tables))


def _rewritten(module: tvm.IRModule, mutator: Any) -> tvm.IRModule:
    mutator.builder_.update_func(module.get_global_var("main"), mutator.visit_expr(module["main"]))
    return relax.transform.DeadCodeElimination()(mutator.builder_.get())


@relax.expr_functor.mutator
class _Products(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, cpu: Cpu, symbols: Symbols) -> None:
        super().__init__(module)
        self.cpu, self.symbols = cpu, symbols
        self.packed: dict[tuple[Any, ...], relax.Expr] = {}  # With this, a weight that two ops share is stored once.
        self.tables: Tables = {}

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        name = getattr(call.op, "name", "")
        # A bias that is being made channels-last is transposed now, and not in each call.
        if name == "relax.permute_dims" and _is_constant(call.args[0]) and call.ty.ndim > 2:
            return _constant(call.args[0].value.numpy().transpose([int(axis) for axis in call.attrs.axes]))
        is_product = name == "relax.matmul" or name in CHANNELS_LAST
        if not is_product or str(call.ty.dtype) not in ("float16", "float32"):
            return call
        return self._matmul(call) if name == "relax.matmul" else self._convolution(call)

    def _matmul(self, call: relax.Call) -> relax.Expr:
        left, right = call.args
        emit, shape = self.builder_.emit, _shape(call)
        if right.ty.ndim == 1:
            right, shape = emit(relax.op.expand_dims(right, 1)), (*shape, 1)
        if left.ty.ndim == 1:
            left, shape = emit(relax.op.expand_dims(left, 0)), (*shape[:-1], 1, shape[-1])
        product = Product(self.cpu, str(left.ty.dtype), str(call.ty.dtype), shape, _shape(left)[-1])

        def pack(b: te.Tensor) -> te.Tensor:
            return kernels.pack(lambda batch, column, _, k: b(*batch, k, column), _shape(right)[:-2], product)

        def kernel(a: te.Tensor, panels: te.Tensor) -> te.Tensor:
            return kernels.matmul(a, panels, product)

        if right.ty.ndim == 2 and (weight := self._weight(right)) is not None:
            result = self._call("dense", kernel, left, self._panels(weight, (1, 0), product))
        elif (weight := self._transposed_weight(right)) is not None:
            self.tables[weight] = self._panels(weight, (0, 1), product), product
            result = self._call("dense", kernel, left, self.tables[weight][0])
        else:
            result = self._call("matmul", lambda a, b: kernel(a, pack(b)), left, right)
        return result if len(shape) == call.ty.ndim else relax.op.reshape(emit(result), _shape(call))

    def _convolution(self, call: relax.Call) -> relax.Expr:
        image, weight = call.args
        _, channels, *window = _shape(weight)
        dtypes = str(image.ty.dtype), str(call.ty.dtype)
        width = self.symbols.usual(_shape(call)[-2])
        product = Product(self.cpu, *dtypes, _shape(call), channels, tuple(window), int(call.attrs.groups), width)

        def pack(w: te.Tensor) -> te.Tensor:
            return kernels.pack(lambda _, column, position, channel: w(column, channel, *position), (), product)

        def kernel(x: te.Tensor, panels: te.Tensor) -> te.Tensor:
            return kernels.convolution(x, panels, product, call.attrs)

        if (stored := self._weight(weight)) is None:
            return self._call("convolution", lambda x, w: kernel(x, pack(w)), image, weight)
        panels = self._panels(stored, (0, *range(2, weight.ty.ndim), 1), product)
        return self._call("convolution", kernel, image, panels)

    def _weight(self, operand: relax.Expr) -> relax.Expr | None:
        """The constant that the operand is, or is widened from. The kernel then widens it as it reads."""
        call = self._call_behind(operand, "relax.astype")
        operand = call.args[0] if call is not None and str(call.ty.dtype) == "float32" else operand
        return operand if _is_constant(operand) and "float" in str(operand.ty.dtype) else None

    def _transposed_weight(self, operand: relax.Expr) -> relax.Expr | None:
        call = self._call_behind(operand, "relax.permute_dims")
        if call is None or call.ty.ndim != 2 or list(call.attrs.axes or (1, 0)) != [1, 0]:
            return None
        return self._weight(call.args[0])

    def _call_behind(self, operand: relax.Expr, name: str) -> relax.Call | None:
        call = self.lookup_binding(operand) if isinstance(operand, relax.Var) else None
        return call if isinstance(call, relax.Call) and getattr(call.op, "name", "") == name else None

    def _panels(self, weight: relax.Expr, axes: tuple[int, ...], product: Product) -> relax.Expr:
        key = weight, axes, product.tile.columns, product.blocks.channels, product.depth
        if key not in self.packed:
            self.packed[key] = _constant(kernels.pack_constant(weight.value.numpy().transpose(axes), product))
        return self.packed[key]

    def _call(self, name: str, kernel: Callable[..., te.Tensor], *operands: relax.Expr) -> relax.Expr:
        return self.builder_.call_te(kernel, *operands, primfunc_name_hint=name, primfunc_attrs=_TAKES_EPILOGUE)


@relax.expr_functor.mutator
class _Lookups(relax.PyExprMutator):
    """An embedding that is tied to a linear layer reads that layer's panels, so the table is stored once."""

    def __init__(self, module: tvm.IRModule, tables: Tables) -> None:
        super().__init__(module)
        self.tables = tables

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        if getattr(call.op, "name", "") != "relax.take" or call.args[0] not in self.tables or int(call.attrs.axis or 0):
            return call
        panels, product = self.tables[call.args[0]]

        def lookup(data: te.Tensor, places: te.Tensor) -> te.Tensor:
            def element(*index: Any) -> Any:
                return kernels.unpacked(data, places(*index[:-1]), index[-1], product)

            return te.compute(_shape(call), element, name="lookup")

        return self.builder_.call_te(lookup, panels, call.args[1])


def _is_constant(value: relax.Expr) -> bool:
    return isinstance(value, tvm.ir.GenericConst)


def _constant(array: numpy.ndarray) -> relax.Expr:
    return relax.const(tvm.runtime.tensor(array.copy()))


def _shape(value: relax.Expr) -> tuple[Size, ...]:
    return tuple(map(plain, value.ty.shape))
