"""Puts in the instructions that LLVM never picks by itself, holds sums in registers, and keeps NaN."""

import math
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from castplan.backends.tvm.cpus import Cpu
from castplan.backends.tvm.sizes import is_fixed

PIPELINE = "castplan"

# TVM has no bfloat16 vectors, so these take the bits as integers. LLVM inlines them.
_ON_ARM = """
declare <4 x float> @llvm.aarch64.neon.bfmmla(<4 x float>, <8 x bfloat>, <8 x bfloat>)
declare <4 x float> @llvm.aarch64.neon.bfdot.v4f32.v8bf16(<4 x float>, <8 x bfloat>, <8 x bfloat>)

define <4 x float> @castplan_quads(<4 x float> %sums, i64 %upper, i64 %lower, <4 x i32> %columns) {
  %row = insertelement <2 x i64> poison, i64 %upper, i32 0
  %rows = insertelement <2 x i64> %row, i64 %lower, i32 1
  %a = bitcast <2 x i64> %rows to <8 x bfloat>
  %b = bitcast <4 x i32> %columns to <8 x bfloat>
  %result = call <4 x float> @llvm.aarch64.neon.bfmmla(<4 x float> %sums, <8 x bfloat> %a, <8 x bfloat> %b)
  ret <4 x float> %result
}
"""
_ON_X86 = "declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)"
_PAIRS = """
define <{n} x float> @castplan_pairs(<{n} x float> %sums, <{n} x i32> %row, <{n} x i32> %columns) {{
  %a = bitcast <{n} x i32> %row to <{m} x bfloat>
  %b = bitcast <{n} x i32> %columns to <{m} x bfloat>
  %result = call <{n} x float> @llvm.{name}(<{n} x float> %sums, <{m} x bfloat> %b, <{m} x bfloat> %a)
  ret <{n} x float> %result
}}
"""


def words_product(rows: list[Any], columns: Any) -> Any:
    """Stands for the products of bfloat16 numbers that are packed in words, until the loops are vectorised."""
    return (rows[0] ^ rows[1] if rows[1:] else rows[0]).astype("float32") * columns.astype("float32")


def pipeline_for(cpu: Cpu) -> Any:
    """TVM's usual lowering, and then the substitutions on its vectorised code."""
    lower, *finalizers = tirx.get_tir_pipeline("default")

    @tirx.transform.prim_func_pass(opt_level=0)
    def substitute(function: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
        imports: list[bool] = []

        def summed(add: tirx.Add) -> Any:
            if (result := _with_words(add, cpu)) is not None:
                imports.append(True)
                return result
            return _with_fmlal(add) if "fp16fml" in cpu.features else add

        body = tvm_ffi.structural_map(function.body, (tirx.Add, summed))
        body = tvm_ffi.structural_map(body, (tirx.Max, lambda node: _keeping_nan(node, "maximum", cpu)))
        body = tvm_ffi.structural_map(body, (tirx.Min, lambda node: _keeping_nan(node, "minimum", cpu)))
        body = tvm_ffi.structural_map(body, (tirx.AllocBuffer, lambda node: _in_registers(node, cpu)))
        if imports:
            body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_helpers(cpu)), body)
        return function.with_body(body)

    tirx.register_tir_pipeline(PIPELINE, lambda: (tvm.transform.Sequential([lower, substitute]), *finalizers))
    return PIPELINE


def _in_registers(allocation: tirx.AllocBuffer, cpu: Cpu) -> tirx.AllocBuffer:
    """TVM puts a buffer of 1 KB or more on the heap, and a tile's sums would then be stored after every term."""
    buffer = allocation.buffer
    bits = math.prod(map(int, buffer.shape)) * buffer.dtype.bits if all(map(is_fixed, buffer.shape)) else math.inf
    if bits > cpu.vector_registers * cpu.vector_bits:
        return allocation
    return tirx.AllocBuffer(buffer, {**allocation.annotations, "disable_lower_builtin": tirx.const(True)})


def _helpers(cpu: Cpu) -> str:
    if cpu.is_arm:
        return _ON_ARM + _PAIRS.format(n=4, m=8, name="aarch64.neon.bfdot.v4f32.v8bf16")
    return _ON_X86 + _PAIRS.format(n=16, m=32, name="x86.avx512bf16.dpbf16ps.512")


def _with_words(add: tirx.Add, cpu: Cpu) -> Any:
    """`sums + words_product(...)`, one register at a time. It is None for any other sum."""
    if not isinstance(add.b, tirx.Mul):
        return None
    rows, columns = _before_widening(add.b.a, "uint"), _before_widening(add.b.b, "uint32")
    if rows is None or columns is None or not isinstance(rows, tirx.Broadcast):
        return None
    lanes, word = cpu.vector_bits // 32, rows.value
    name, row = ("quads", [word.a, word.b]) if str(word.ty) == "uint64" else ("pairs", [tirx.Broadcast(word, lanes)])

    def register(start: int) -> Any:
        operands = _slice(add.a, start, lanes), *row, _slice(columns, start, lanes)
        return tirx.call_pure_extern(f"float32x{lanes}", f"castplan_{name}", *operands)

    return _joined(register, add.ty.dtype.lanes, lanes)


def _with_fmlal(add: tirx.Add) -> Any:
    """`sums + float32(a) * float32(b)`. `fmlal` takes the lower half of each factor, and `fmlal2` the upper."""
    if add.ty.dtype.lanes % 8:
        return add
    if isinstance(add.b, tirx.Mul):
        a, b = _before_widening(add.b.a, "float16"), _before_widening(add.b.b, "float16")
    else:  # Multiplying by one widens and adds in a single instruction.
        a, b = tirx.Broadcast(tirx.const(1, "float16"), add.ty.dtype.lanes), _before_widening(add.b, "float16")
    if a is None or b is None:
        return add

    def register(start: int) -> Any:
        name, factors = "fmlal2" if start % 8 else "fmlal", (_slice(factor, start // 8 * 8, 8) for factor in (b, a))
        return tirx.call_llvm_pure_intrin("float32x4", f"llvm.aarch64.neon.{name}", _slice(add.a, start, 4), *factors)

    return _joined(register, add.ty.dtype.lanes, 4)


def _keeping_nan(extreme: Any, name: str, cpu: Cpu) -> Any:
    """TVM's own maximum and minimum drop a NaN on their left, so that ReLU would turn one into 0."""
    a, b = extreme.a, extreme.b
    if not str(extreme.ty).startswith("float"):
        return extreme
    if not cpu.is_arm and isinstance(getattr(b, "value", None), float | tirx.FloatImm):
        return type(extreme)(b, a)  # With the constant on the left, that is still one instruction on x86.
    return tirx.call_llvm_pure_intrin(str(extreme.ty), f"llvm.{name}", a, b)


def _before_widening(factor: Any, dtype: str) -> Any:
    if isinstance(factor, tirx.Broadcast):
        scalar = _before_widening(factor.value, dtype)
        return None if scalar is None else tirx.Broadcast(scalar, factor.lanes)
    is_widened = isinstance(factor, tirx.Cast) and str(factor.ty).startswith("float32")
    return factor.value if is_widened and str(factor.value.ty).startswith(dtype) else None


def _joined(register: Callable[[int], Any], lanes: int, step: int) -> Any:
    parts = [register(start) for start in range(0, lanes, step)]
    return tirx.Shuffle(parts, list(range(lanes))) if parts[1:] else parts[0]


def _slice(vector: Any, start: int, lanes: int) -> Any:
    return tirx.Shuffle([vector], list(range(start, start + lanes)))
