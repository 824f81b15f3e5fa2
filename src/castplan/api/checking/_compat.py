"""The private torch API that checking needs."""

import re
import zipfile
from pathlib import Path

import torch

from castplan.torchlib._compat import pytree


def package_inputs(package: Path) -> tuple[pytree.TreeSpec, list[torch.dtype], str]:
    """How an AOTInductor package nests its (args, kwargs), each tensor's dtype, and its device."""
    from torch._inductor import aoti_load_package

    loaded = aoti_load_package(str(package))
    with zipfile.ZipFile(package) as archive:  # only the source of its input checks names the dtypes
        source = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("wrapper.cpp"))
    names = re.findall(r"_expected_dtype = aoti_torch_dtype_(\w+)\(\)", source.decode(errors="replace"))
    structure = pytree.treespec_loads(loaded.loader.get_call_spec()[0])
    return structure, [getattr(torch, name) for name in names], loaded.get_metadata().get("AOTI_DEVICE_KEY", "cpu")
