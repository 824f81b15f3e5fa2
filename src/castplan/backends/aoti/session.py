"""Runs an AOTInductor package. With the option `check_inputs`, a stock one refuses inputs that do not fit."""

import os
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from ...base.errors import CastplanError
from ...base.generation import PAST
from ...process.tf32 import true_fp32
from ...worker.session import BaseSession, Input, Options
from ..torch._compat import load_package, pytree
from ..torch.base_session import TorchSession

_CHECK_INPUTS = "AOTI_RUNTIME_CHECK_INPUTS"


class Session(TorchSession):
    def load(self) -> tuple[Any, str | None]:
        with self.path.open("rb") as file:  # Given a path, the loader would insist on its suffix.
            package, self._structure = load_package(file, torch.device(self.options.get("device") or "cpu").index)
        return package, package.get_metadata().get("AOTI_DEVICE_KEY")

    def inputs(self) -> list[Input]:
        with zipfile.ZipFile(self.path) as archive:  # Only the source of its input checks names the dtypes.
            source = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("wrapper.cpp"))
        dtypes = re.findall(r"_expected_dtype = aoti_torch_dtype_(\w+)\(\)", source.decode(errors="replace"))
        args, kwargs = self._structure.unflatten(range(self._structure.num_leaves))
        names = [""] * len(pytree.tree_leaves(args))
        names += [name for name, tree in kwargs.items() for _ in pytree.tree_leaves(tree)]
        if len(dtypes) != len(names):
            raise CastplanError(
                f"Cannot tell the dtypes of the inputs of {self.path.name}: it takes arguments that are not tensors, "
                "or lacks its C++ source. Check the .pt2 file that it was compiled from."
            )
        return [(name, dtype, False) for name, dtype in zip(names, dtypes, strict=True)]

    def arrange(self, inputs: list[Any]) -> Any:
        return self._structure.unflatten([tensor.contiguous() for tensor in inputs])

    def run(self, *call: Any) -> Any:
        before = os.environ.get(_CHECK_INPUTS, "0")
        os.environ[_CHECK_INPUTS] = "1" if self.options.get("check_inputs") else before
        try:
            return super().run(*call)
        finally:
            os.environ[_CHECK_INPUTS] = before


class Part(BaseSession):
    """A package in a folder that generates. Its cache stays in torch, since NumPy has no bfloat16."""

    def __init__(self, path: Path, options: Options) -> None:
        self._whole = Session(path, options)
        self._words = {key: text.split() for key, text in self._whole.module.get_metadata().items()}
        if "cache_shapes" not in self._words:
            raise CastplanError(f'{path.name} does not name its inputs. Save it with task="generate".')
        self._dtypes = [getattr(torch, str(dtype)) for _, dtype, _ in self._whole.inputs()]

    def inputs(self) -> list[Input]:
        return [(name, None, False) for name in self._words["inputs"]]

    def runs_on(self) -> str:
        return self._whole.runs_on()

    def shapes(self) -> list[list[int | None]]:
        sizes = map(int, self._words["cache_shapes"])
        is_cache = (name.startswith(PAST) and ".encoder." not in name for name in self._words["inputs"])
        return [[None, next(sizes), None, next(sizes)] if holds_cache else [None, None] for holds_cache in is_cache]

    def run(self, *call: Any) -> dict[str, Any]:
        tensors = [torch.as_tensor(value).to(dtype) for value, dtype in zip(call[1], self._dtypes, strict=True)]
        with true_fp32():
            outputs = pytree.tree_leaves(self._whole.bind("forward", *self._whole.arrange(tensors))())
        named = dict(zip(self._words["outputs"], outputs, strict=True))
        return named | ({"logits": named["logits"].float().cpu().numpy()} if "logits" in named else {})
