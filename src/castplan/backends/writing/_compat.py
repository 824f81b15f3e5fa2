"""The private torch API that the formats need."""

import io
import shlex
import sys
import sysconfig
import typing
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.base.errors import CastplanError
from castplan.process._compat import replaced

Shapes = list[list[int | None]]


def define(weights: nn.Module, source: str) -> torch.jit.ScriptModule:
    """A ScriptModule with these weights and the methods in `source`."""
    known = {"torch": torch, "Tensor": torch.Tensor, "annotate": torch.jit.annotate, **vars(typing)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated
        module = torch.jit._recursive.create_script_module(weights, lambda _: (), share_types=False)
    module._c._define(module._concrete_type, source, known.get)
    return torch.jit._recursive.wrap_cpp_module(module._c)


def compile_package(
    program: ExportedProgram, file: typing.Any, checks: Callable[[Shapes], str], options: Mapping[str, object]
) -> Shapes:
    """`checks(shapes)` is C++ that defines `castplan_check_inputs`, given the sizes that the compiler fixed.

    `options` are Inductor's. Returns those sizes.
    """
    from torch._inductor import config
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
    from torch._inductor.virtualized import V

    stock, inserted = CppWrapperCpu.generate_input_output_runtime_checks, []

    def with_ours(wrapper: typing.Any) -> None:
        stock(wrapper)
        tensors = [value for value in V.graph.graph_inputs.values() if hasattr(value, "get_size")]
        sizes = [map(V.graph.sizevars.simplify, tensor.get_size()) for tensor in tensors]
        inserted.append([[int(size) if size.is_number else None for size in shape] for shape in sizes])
        ours = "CastplanNoAutocast region; castplan_check_inputs(in, this->device_idx_)"
        call = f"#define __check_inputs_outputs(in, out) {ours}; __check_inputs_outputs(in, out)"
        getattr(wrapper.prefix, "splice_aot", wrapper.prefix.splice)(f"{checks(inserted[-1])}\n{call}\n")
        wrapper.header.splice("#include <c10/core/impl/LocalDispatchKeySet.h>")

    # Inductor's caches do not know about our checks. Those hold the real lower bounds, and its own would refuse every
    # size of 1.
    configs = {**options, "fx_graph_cache": False, "aot_inductor.check_lowerbound": False}
    if hasattr(config.aot_inductor, "enable_line_tables"):  # Torch 2.11 writes none.
        configs["aot_inductor.enable_line_tables"] = False  # They name the working folder, and every header.
    CppWrapperCpu.generate_input_output_runtime_checks = with_ours  # type: ignore[method-assign, assignment]
    try:
        with torch.no_grad(), _compiling_without_paths():  # Inductor freezes weights only without gradients.
            torch._inductor.aoti_compile_and_package(program, package_path=file, inductor_configs=configs)
    finally:
        CppWrapperCpu.generate_input_output_runtime_checks = stock  # type: ignore[method-assign]
    if not inserted:
        raise CastplanError("This version of torch gives a package no way to check its inputs. Save a .pt2 instead.")
    return inserted[-1]


def _compiling_without_paths() -> AbstractContextManager[None]:
    """An assertion's message names its file, which lies in the user's environment or in Inductor's cache."""
    from torch._inductor import cpp_builder
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    stock = cpp_builder._get_os_related_cpp_cflags
    folders = {Path(torch.__file__).parent: "torch", sysconfig.get_path("include"): "python", cache_dir(): "inductor"}
    maps = [f"ffile-prefix-map={shlex.quote(f'{folder}={name}')}" for folder, name in folders.items()]
    maps = [] if sys.platform == "win32" else maps  # MSVC has no such option.
    return replaced(cpp_builder, "_get_os_related_cpp_cflags", lambda compiler: [*stock(compiler), *maps])


def saved_as_if_on(tensors: Any, device: torch.device) -> bytes:
    """What `torch.save` would write if they were on that device."""
    content, tag = io.BytesIO(), device.type if device.type == "meta" else f"{device.type}:{device.index or 0}"
    with replaced(torch.serialization, "location_tag", lambda _: tag):
        torch.save(tensors, content)
    return content.getvalue()


def guarded_equalities(tensor: torch.Tensor) -> list[tuple[Any, Any]]:
    """The pairs of sizes that the trace of this fake tensor took to be equal, each in both orders."""
    sizes: Any = tensor.shape
    environment = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    pairs = [guard.expr.args for guard in environment.guards if guard.expr.is_Equality] if environment else []
    return [*pairs, *(pair[::-1] for pair in pairs)]
