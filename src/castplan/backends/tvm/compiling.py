"""Compiles a Relax module into a shared library that holds its weights."""

import math
from pathlib import Path

import tvm
from tvm import relax, te, tirx, topi
from tvm_ffi.libinfo import find_dlpack_include_path, find_include_path

from castplan.backends.tvm.checks import relax_pipeline
from castplan.backends.tvm.cpus import Cpu
from castplan.backends.tvm.intrinsics import pipeline_for
from castplan.backends.tvm.lowering import lower_products
from castplan.backends.tvm.schedules import scheduled
from castplan.backends.tvm.sizes import Symbols
from castplan.base.errors import CastplanError, summary


def compile_library(module: tvm.IRModule, cpu: Cpu, symbols: Symbols, checks: str, linker: str, path: Path) -> None:
    """`checks` is the C++ of the functions that the module calls."""
    # LLVM shares common subexpressions anyway, and TVM's doing so would hide the patterns that intrinsics replace.
    settings = tvm.transform.PassContext(opt_level=3, config={"tirx.disable_cse_tir": True})
    source = path.with_name("checks.cpp")
    source.write_text(checks)
    flags = ["-O2", f"-I{find_include_path()}", f"-I{find_dlpack_include_path()}"]
    try:
        with cpu.target, settings:
            ready = _optimised(module, cpu, symbols)
            executable = relax.build(ready, cpu.target, relax_pipeline=relax_pipeline(), tir_pipeline=pipeline_for(cpu))
        executable.export_library(
            str(path), addons=[str(source)], cc=linker, options=flags, workspace_dir=str(path.parent)
        )
    except OSError:
        raise
    except Exception as error:  # TVM's errors share no base class.
        raise CastplanError(
            f"TVM cannot compile the model for {cpu.name} ({summary(error)}). Check the free space, or save in "
            'another format, such as "pt2".'
        ) from error


def _optimised(module: tvm.IRModule, cpu: Cpu, symbols: Symbols) -> tvm.IRModule:
    # Constants are not folded, as that would store a float16 weight in FP32 wherever an FP32 op reads it.
    fuse = tvm.transform.Sequential(
        [
            relax.backend.DispatchSortScan(),
            relax.transform.LegalizeOps({"relax.nn.gelu": _gelu}),
            relax.transform.AnnotateTIROpPattern(),
            relax.transform.FuseOps(),
            relax.transform.FuseTIR(),
            relax.transform.RewriteDataflowReshape(),
            relax.transform.DeadCodeElimination(),
        ]
    )
    module = fuse(lower_products(module, cpu, symbols))
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            module[name] = scheduled(function, cpu)
    return module


def _gelu(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """Computes erf as a ratio of polynomials, which is right to about 1e-7 and, unlike C's erf, vectorises."""

    def gelu(x: te.Tensor) -> te.Tensor:
        erf = topi.fast_erf if str(x.dtype) == "float32" else topi.erf
        half, root_half = (tirx.const(number, str(x.dtype)) for number in (0.5, math.sqrt(0.5)))
        return x * (half + erf(x * root_half) * half)

    return builder.call_te(gelu, call.args[0])
