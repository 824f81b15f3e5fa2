"""Runs an ONNX file in ONNX Runtime, with the provider for the device."""

import platform
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime

from ...base.log import log
from ...base.onnx_providers import CPU, CUDA, providers_for
from ...onnxlib.cuda import load_cuda_libraries, no_cuda_provider
from ...onnxlib.files import read_model
from ...worker.session import BaseSession, Input, Options, UnsupportedFileError
from .declared import declared_inputs, has_bfloat16

_NO_BFLOAT16 = "ONNX Runtime's CPU provider cannot run this bfloat16 file, so only strict rounding checked it."
_BFLOAT16_ENDS = "NumPy cannot pass ONNX Runtime bfloat16 inputs or outputs, so only strict rounding checked the file."


class Session(BaseSession):
    def __init__(self, path: Path, options: Options) -> None:
        self._path = path
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        device = str(options.get("device", "cpu"))
        wants_cuda = device.startswith("cuda")
        has_cuda = wants_cuda and load_cuda_libraries()
        if wants_cuda and not has_cuda:
            _without_cuda(device, options)
        try:
            providers = providers_for(device) if has_cuda else [CPU]
            self._session = onnxruntime.InferenceSession(path.resolve(), settings, providers=providers)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            if not has_cuda and has_bfloat16(read_model(path).graph):  # A GPU is what such a file is for.
                raise UnsupportedFileError(_NO_BFLOAT16) from error
            raise
        if has_cuda and CUDA not in self._session.get_providers():  # It moves to the CPU if CUDA does not start.
            _without_cuda(device, options)
        self._session.disable_fallback()
        if any("bfloat16" in port.type for port in (*self._session.get_inputs(), *self._session.get_outputs())):
            raise UnsupportedFileError(_BFLOAT16_ENDS if has_cuda else _NO_BFLOAT16)

    def inputs(self) -> list[Input]:
        return declared_inputs(read_model(self._path).graph)

    def shapes(self) -> list[list[int | None]]:
        return [[size if isinstance(size, int) else None for size in port.shape] for port in self._session.get_inputs()]

    def runs_on(self) -> str:
        return "cuda" if CUDA in self._session.get_providers() else "cpu"

    def low_arithmetic(self) -> list[str]:
        if self.runs_on() == "cuda":
            return ["bfloat16", "float16"]
        return ["float16"] if platform.machine().lower() in ("aarch64", "arm64") else []

    def bind(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
        names = [port.name for port in self._session.get_inputs()]
        return partial(self._session.run, None, dict(zip(names, args, strict=True)) | kwargs)

    def run(self, *call: Any) -> dict[str, Any]:
        try:
            outputs = self.bind(*call)()
        except Exception as error:  # ONNX Runtime gives the sizes that it expected on the lines after the first.
            raise RuntimeError(" ".join(str(error).split())) from error
        return {port.name: output for port, output in zip(self._session.get_outputs(), outputs, strict=True)}


def _without_cuda(device: str, options: Options) -> None:
    if options.get("require_device"):
        raise no_cuda_provider(device)
    log.info("ONNX Runtime has no working CUDA provider for %s, so the file runs on the CPU", device)
