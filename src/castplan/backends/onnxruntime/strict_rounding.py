"""Runs an ONNX file as a device with real half arithmetic would: every value is rounded to its declared type."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ...onnxlib.files import read_model
from ...onnxlib.interpreter import Interpreter, described
from ...onnxlib.kernels import BFLOAT16, Kernels
from ...onnxlib.nodes import subgraphs_of
from ...worker.session import BaseSession, Input, Options
from .declared import declared_inputs, declared_shapes

_INFINITIES = {numpy.dtype("float16"): 0x7C00, BFLOAT16: 0x7F80}  # As bits, which are far quicker to compare.


class Session(BaseSession):
    def __init__(self, path: Path, options: Options) -> None:
        self.model = read_model(path)
        InlinePass()(self.model)
        self.model.graph.sort()  # Other converters write nodes out of order.
        self._kernels = Kernels(self.model.opset_imports)
        self._interpreter = Interpreter(self._kernels, self._note_overflow)

    def inputs(self) -> list[Input]:
        return declared_inputs(self.model.graph)

    def shapes(self) -> list[list[int | None]]:
        return declared_shapes(self.model.graph)

    def bind(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """`kwargs` are for inputs that have a default."""
        graph = self.model.graph
        feeds = dict(zip((value for value in graph.inputs if not value.is_initializer()), args, strict=True))
        feeds |= {value: kwargs[value.name] for value in graph.inputs if value.name in kwargs}
        return lambda: dict(
            zip((value.name for value in graph.outputs), self._interpreter.run(graph, feeds), strict=True)
        )

    def _note_overflow(self, node: ir.Node | None, inputs: Sequence[Any], results: Mapping[ir.Value, Any]) -> None:
        if node is None or self.first_overflow or not any(map(_has_infinity, results.values())):
            return
        if node.op_type in ("Constant", "Identity") or subgraphs_of(node):
            return
        for rounded, exact in zip(results.values(), self._kernels.run(node, inputs, rounds=False), strict=False):
            if _has_infinity(rounded) and (overflows := numpy.isinf(rounded) & numpy.isfinite(exact)).any():
                self.first_overflow = f"{described(node)}, which reaches {numpy.abs(exact[overflows]).max():.3g}"


def _has_infinity(value: Any) -> bool:
    bits = _INFINITIES.get(getattr(value, "dtype", None))  # type: ignore[arg-type]
    return bits is not None and bool((value.view(numpy.uint16) & 0x7FFF == bits).any())
