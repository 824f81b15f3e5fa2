"""The private torch API that the runtimes need."""

from typing import IO, Any

from torch.utils import _pytree as pytree

__all__ = ["load_package", "pytree"]


def load_package(file: IO[bytes], device_index: int | None) -> tuple[Any, pytree.TreeSpec]:
    """An AOTInductor package, and how it nests its (args, kwargs)."""
    from torch._inductor import aoti_load_package

    package = aoti_load_package(file, device_index=-1 if device_index is None else device_index)
    # The outputs' structure is read too, so that a class that is not registered fails now and not in a call.
    inputs, _ = map(pytree.treespec_loads, package.loader.get_call_spec())
    return package, inputs
