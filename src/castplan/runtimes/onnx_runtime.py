"""Runs an ONNX file in ONNX Runtime, on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime

from .onnx_file import declared_inputs, has_bfloat16, read_model
from .session import BaseSession, Input, Options, UnsupportedFileError

_NO_BFLOAT16 = "ONNX Runtime's CPU provider cannot run this bfloat16 file, so only strict rounding checked it."


class Session(BaseSession):
    def __init__(self, path: Path, options: Options) -> None:
        self._path = path
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(path.resolve(), settings, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no base class.
            if has_bfloat16(read_model(path).graph):
                raise UnsupportedFileError(_NO_BFLOAT16) from error
            raise
        if any("bfloat16" in each.type for each in (*self._session.get_inputs(), *self._session.get_outputs())):
            raise UnsupportedFileError(_NO_BFLOAT16)

    def inputs(self) -> list[Input]:
        return declared_inputs(read_model(self._path).graph)

    def bind(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
        names = [each.name for each in self._session.get_inputs()]
        return partial(self._session.run, None, dict(zip(names, args, strict=True)))

    def run(self, *call: Any) -> dict[str, Any]:
        try:
            outputs = self.bind(*call)()
        except Exception as error:  # ONNX Runtime gives the sizes that it expected on the lines after the first.
            raise RuntimeError(" ".join(str(error).split())) from error
        return {each.name: output for each, output in zip(self._session.get_outputs(), outputs, strict=True)}
