"""Emits ARM's `fmlal`, which multiplies float16 and sums in FP32. LLVM never picks it by itself."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

PIPELINE = "castplan_fmlal"


def _pipeline() -> tuple[Any, ...]:
    """TVM's usual lowering, and then the substitution on its vectorised code."""
    lower, *finalizers = tirx.get_tir_pipeline("default")

    @tirx.transform.prim_func_pass(opt_level=0)
    def substitute(function: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
        return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Add, _with_fmlal)))

    return tvm.transform.Sequential([lower, substitute]), *finalizers


def _with_fmlal(add: tirx.Add) -> Any:
    """`sums + float32(a) * float32(b)`, eight lanes at a time."""
    lanes = add.ty.dtype.lanes
    if lanes % 8 or not isinstance(add.b, tirx.Mul):
        return add
    a, b = _before_widening(add.b.a), _before_widening(add.b.b)
    if a is None or b is None:
        return add
    halves = [
        tirx.call_llvm_pure_intrin(
            "float32x4",
            f"llvm.aarch64.neon.{name}",
            _slice(add.a, start + offset, 4),
            _slice(b, start, 8),
            _slice(a, start, 8),
        )
        for start in range(0, lanes, 8)
        for name, offset in (("fmlal", 0), ("fmlal2", 4))
    ]
    return tirx.Shuffle(halves, list(range(lanes)))


def _before_widening(factor: Any) -> Any:
    if isinstance(factor, tirx.Broadcast):
        scalar = _before_widening(factor.value)
        return None if scalar is None else tirx.Broadcast(scalar, factor.lanes)
    is_widened = isinstance(factor, tirx.Cast) and str(factor.ty).startswith("float32")
    return factor.value if is_widened and str(factor.value.ty).startswith("float16") else None


def _slice(vector: Any, start: int, lanes: int) -> Any:
    return tirx.Shuffle([vector], list(range(start, start + lanes)))


tirx.register_tir_pipeline(PIPELINE, _pipeline)
